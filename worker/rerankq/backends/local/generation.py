"""Generates a ranking such as [2] > [1] by constrained decoding with a KV cache.

The model is asked only where it has a choice. The brackets and the last label are filled in for it, several
tokens to a step. If its own greedy reply is a permutation, the result is exactly that reply.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from rerankq.backends.local.prompts import PromptBuilder
from rerankq.prompt_formats import REPLY_TOKENS_PER_LABEL
from rerankq.ranking.types import ModelError
from rerankq.scheduler.types import KVCache, Prompt, as_bytes

AFTER_LABEL = "] > ["

Choose = Callable[[list[int], list[int]], Awaitable[int | None]]
"""Given the tokens added since the last call, and those allowed next: the model's pick, or None to stop."""


def label_tokens(builder: PromptBuilder, labels: Sequence[str]) -> list[tuple[int, ...]]:
    """The tokens of each label, followed by AFTER_LABEL."""
    tokens = builder.answer_tokens([label + AFTER_LABEL for label in labels])
    if builder.form.reply_start != "[" or len(set(tokens)) < len(labels):
        raise ModelError(
            'to generate a ranking, it needs reply_start = "[" and distinct tokens for each label'
        )
    return tokens


async def generate_ranking(labels: Sequence[tuple[int, ...]], choose: Choose) -> AsyncIterator[int]:
    """Yields the labels' places, best first."""
    remaining = list(range(len(labels)))
    unsent: list[int] = []
    while remaining:
        possible, depth = remaining, 0
        while len(possible) > 1:
            allowed = sorted({labels[place][depth] for place in possible})
            token: int | None = allowed[0]
            if len(allowed) > 1:
                token = await choose(unsent, allowed)
                unsent = []
            if token is None:
                return
            unsent.append(token)
            possible = [place for place in possible if labels[place][depth] == token]
            depth += 1
        [chosen] = possible
        unsent += labels[chosen][depth:]
        remaining = [place for place in remaining if place != chosen]
        yield chosen


class ConstrainedDecoder:
    """Decodes one reply greedily among allowed tokens. `run_step` gives a step's logits, or None to stop."""

    def __init__(
        self, prompt: Prompt, label_count: int, run_step: Callable[[Prompt], Awaitable[list[float] | None]]
    ) -> None:
        self.was_overruled = False
        """Whether the model ever preferred a token that was not allowed."""
        self._prompt = prompt
        self._run_step = run_step
        self._kv_cache = KVCache(capacity=prompt.tokens + label_count * REPLY_TOKENS_PER_LABEL)

    @property
    def has_started(self) -> bool:
        return self._kv_cache.tokens > 0

    async def choose(self, unsent: list[int], allowed: list[int]) -> int | None:
        prompt, tokens = self._prompt, as_bytes(unsent)
        if not self.has_started:
            tokens = prompt.prefix + prompt.suffix + tokens
        output = prompt.output._replace(answer_ids=tuple(allowed))
        logits = await self._run_step(Prompt(b"", tokens, output, self._kv_cache))
        if not logits:
            return None
        self.was_overruled |= self._kv_cache.argmax_token not in allowed
        return allowed[logits.index(max(logits))]
