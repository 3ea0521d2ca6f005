"""Start-up checks of the fast paths against the stock tokenizer and the stock forward pass."""

from collections.abc import Callable

import torch

from rerankq.errors import ModelError
from rerankq.models.local.text.answers import reading_of
from rerankq.models.local.text.prompts import Prompter
from rerankq.models.user_text import PLACEHOLDER
from rerankq.ranking.asking import IRRELEVANT, PLAIN_QUESTION, RELEVANT
from rerankq.scheduling.engine import TOKEN_BYTES, Engine, KVCache, Prompt, Reading

LONG = " ".join(
    f"On day {day} the barge carried {day * 7} sacks of grain down the river." for day in range(60)
)

# (absolute, relative). Half precision rounds differently in kernels that add in another order.
TOLERANCE = {
    torch.float32: (1e-3, 0),
    torch.float16: (0.1, 0.02),
    torch.bfloat16: (0.4, 0.05),
    torch.float8_e4m3fn: (1.0, 0.1),
}


def probes(prompter: Prompter) -> list[Prompt]:
    """Two short prompts and a long one."""
    form = prompter.form
    others = [IRRELEVANT] if form.passage else []
    reading = reading_of(prompter, form.answers or (form.labels_for(2) if others else ()), check=False)
    frame = prompter.frame(PLAIN_QUESTION, 1 + len(others))
    return [
        prompter.group_prompt(frame, [text, *others], reading)[0] for text in (RELEVANT, IRRELEVANT, LONG)
    ]


def check_tokens(prompter: Prompter) -> None:
    """Filling the template's slots must give the ids that the stock tokenizer gives."""
    count, instruction = 2 if prompter.form.passage else 1, prompter.form.default_instruction
    frame = prompter.frame(PLAIN_QUESTION, count)
    prompt, truncated = prompter.group_prompt(frame, [RELEVANT] * count, Reading())
    if frame.query_truncated or any(truncated):
        return
    tokenizer = prompter.tokenizing.tokenizer.backend_tokenizer
    if texts := prompter.template(count, bool(instruction)).texts:
        values = {"query": PLAIN_QUESTION.query, "document": RELEVANT, "instruction": instruction}
        filled = [PLACEHOLDER.sub(lambda match: values[match[1]], text) for text in texts]
        expected = [id_ for text in filled for id_ in tokenizer.encode(text, add_special_tokens=False).ids]
    else:
        expected = tokenizer.encode(PLAIN_QUESTION.query, RELEVANT).ids
    if prompt.token_ids != expected:
        raise ModelError("its prompt is tokenized differently in pieces than as a whole")


def in_two_steps(engine: Engine, prompt: Prompt) -> list[float]:
    """A causal prompt's logits by the path that writes replies."""
    kv_cache = KVCache(prompt.tokens)
    engine.run([Prompt(b"", prompt.prefix + prompt.suffix[:-TOKEN_BYTES], prompt.reading, kv_cache)])
    return engine.run([Prompt(b"", prompt.suffix[-TOKEN_BYTES:], prompt.reading, kv_cache)])[0]


def disagreement(
    run: Callable[[], list[list[float]]], expected: list[list[float]], dtype: torch.dtype
) -> str | None:
    """What is wrong with a faster way to get the `expected` logits, if anything."""
    absolute, relative = TOLERANCE[dtype]
    try:
        found = run()
        pairs = [pair for rows in zip(found, expected, strict=True) for pair in zip(*rows, strict=True)]
    except Exception as error:
        return repr(error)
    agrees = all(abs(a - b) <= absolute + relative * abs(b) for a, b in pairs)
    return None if agrees else f"its logits were {found}, not {expected}"
