"""Compares an engine's logits with those that it should give."""

import math
import statistics

from rerankq.scheduler.types import TOKEN_BYTES, Engine, KVCache, Prompt

Logits = list[list[float]]

# (absolute, relative), for any one logit. Half precision rounds differently where sums have another order.
TOLERANCE = {
    "fp32": (1e-3, 0),
    "fp16": (0.1, 0.02),
    "bf16": (0.4, 0.05),
    "fp8": (1.0, 0.1),
    "int8": (1.0, 0.1),
}
# Where the stock model runs in a higher precision, the mean error of a score is bounded too.
MAX_BF16_ERROR, MAX_8_BIT_ERROR = 0.1, 0.25
# In 8 bits it must also be small beside the scores' standard deviation, or it would change rankings.
MAX_8_BIT_SHARE = 0.05


def disagreement(found: Logits, expected: Logits, precision: str) -> str | None:
    """The first logit that is further from the expected one than its precision explains, if any."""
    absolute, relative = TOLERANCE[precision]
    for row, expected_row in zip(found, expected, strict=True):
        for logit, wanted in zip(row, expected_row, strict=True):
            if not abs(logit - wanted) <= absolute + relative * abs(wanted):
                return f"it gave a logit of {logit:.4f} in place of {wanted:.4f}"
    return None


def rounding_error(found: Logits, expected: Logits, precision: str) -> str | None:
    """How far bf16 or 8 bits have moved the scores, if that is too far."""
    scores, expected_scores = _scores(found), _scores(expected)
    error = statistics.fmean(abs(a - b) for a, b in zip(scores, expected_scores, strict=True))
    if not math.isfinite(error):
        return "its logits are not finite"
    spread = statistics.pstdev(expected_scores)
    allowed = MAX_BF16_ERROR if precision == "bf16" else min(MAX_8_BIT_ERROR, MAX_8_BIT_SHARE * spread)
    if error <= allowed:
        return None
    return (
        f"its mean logit error is {error:.3f}, and at most {allowed:.3f} is allowed "
        f"(the stock model's logits have a standard deviation of {spread:.2f})"
    )


def in_two_steps(engine: Engine, prompt: Prompt) -> list[float]:
    """A causal prompt's logits by the path that generates replies."""
    kv_cache = KVCache(prompt.tokens, wants_argmax=False)
    engine.run([Prompt(b"", prompt.prefix + prompt.suffix[:-TOKEN_BYTES], prompt.output, kv_cache)])
    return engine.run([Prompt(b"", prompt.suffix[-TOKEN_BYTES:], prompt.output, kv_cache)])[0]


def _scores(logits: Logits) -> list[float]:
    """Each prompt's one logit, or the difference between its two answers."""
    return [row[0] - row[1] if len(row) > 1 else row[0] for row in logits]
