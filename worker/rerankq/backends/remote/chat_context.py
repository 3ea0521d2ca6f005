"""Tells whether a chat server truncated a prompt without saying so, as Ollama does.

A low `usage.prompt_tokens` proves nothing, since tokenizers differ and some servers leave cached tokens out.
Nor does a high one, since losing a few tokens loses the query. So the server is measured with filler text:
if its count stops growing with the prompt, that count is what it reports for every truncated prompt.
"""

import asyncio
import functools
import math
import secrets
import time
from dataclasses import replace
from itertools import cycle, islice

from rerankq.backends.remote.caller import RemoteCaller, RemoteCallError
from rerankq.backends.remote.chat_client import ChatClient, ChatDialect, ChatRequest
from rerankq.backends.remote.chat_probe import PROBE
from rerankq.backends.remote.chat_prompts import most_tokens
from rerankq.logs import log
from rerankq.ranking.types import Priority

# Each word is one token in the common vocabularies.
FILLER = ["the", "old", "man", "and", "his", "dog", "ran", "out", "into", "the", "sun", "and"]
MIN_CONTEXT_TOKENS, MIN_FILLER_WORDS = 256, 1024
SLACK_TOKENS = 8
# Our count of tokens is an estimate, and each prompt that is still too long wastes a call.
USABLE_SHARE = 0.9
# A filler is a few times as long as the prompt that called for it.
FILLER_TIME_FACTOR = 4
REMEASURE_S, RETRY_S = 600, 60


class TruncationDetector:
    """What is known of one server's context. It is measured only as far as prompts need."""

    def __init__(self, client: ChatClient, caller: RemoteCaller, dialect: ChatDialect) -> None:
        self.usable_tokens: int | None = None
        """How long a prompt may be. None until one has been truncated."""
        self._client = client
        self._caller = caller
        self._dialect = replace(dialect, reasoning_tokens=0)
        self._whole_tokens = MIN_CONTEXT_TOKENS
        """Prompts up to this long are not truncated."""
        self._truncated_count: int | None = None
        self._measurement: asyncio.Task[None] | None = None
        self._failed_at = -math.inf
        self._suspected_at: dict[str, float] = {}

    def surely_fits(self, prompt: str) -> bool:
        """Whether a prompt is known to be read whole, with no count from the server."""
        return self._truncated_count is None and most_tokens(prompt) <= self._whole_tokens

    async def was_truncated(self, prompt: str, counted: int) -> bool:
        """`counted` is the server's count of the prompt's tokens, or 0. May wait for a measurement."""
        if not counted:
            return False
        words = len(prompt.split())
        sign = _sign_of_truncation(words, counted)
        # Truncation leaves at least half of the context.
        needed = 2 * max(counted + SLACK_TOKENS, words)
        while not self._matches(words, counted) and (sign or not self._is_measured(needed)):
            if not self._measurement:
                if time.monotonic() < self._failed_at + RETRY_S:
                    return sign is not None
                if not self._is_new(sign) and self._is_measured(needed):
                    break
                filler_words = max(needed * 5 // 4, MIN_FILLER_WORDS)
                self._measurement = self._caller.in_background(self._measure(filler_words))
            # It outlasts this request's deadline, or with short deadlines none would ever finish.
            await asyncio.shield(self._measurement)
        if not self._matches(words, counted):
            return False
        assert self._truncated_count
        if self.usable_tokens != (usable := int(USABLE_SHARE * self._truncated_count)):
            self.usable_tokens = usable
            log.warning(
                "a model's server truncates long prompts, so they are now shortened to fit; "
                "raise its context length, or set context_tokens",
                model=self._client.config.model,
                context_tokens=self._truncated_count,
            )
        return True

    def _is_measured(self, tokens: int) -> bool:
        return tokens <= self._whole_tokens or self._truncated_count is not None

    def _matches(self, words: int, counted: int) -> bool:
        limit = self._truncated_count
        return limit is not None and (abs(counted - limit) <= SLACK_TOKENS or counted < limit < words)

    def _is_new(self, sign: str | None) -> bool:
        """Records a sign. It is worth a measurement now and then, since a server's settings can change."""
        if sign is None or time.monotonic() < self._suspected_at.get(sign, -math.inf) + REMEASURE_S:
            return False
        self._suspected_at[sign] = time.monotonic()
        return True

    async def _measure(self, words: int) -> None:
        try:
            if (limit := await self._find_limit(words)) is None:
                self._whole_tokens = max(self._whole_tokens, words)
            else:
                self._truncated_count = self._whole_tokens = limit
        except RemoteCallError as error:
            if error.is_bad_prompt:
                # A server that refuses what is too long does not truncate it.
                self._whole_tokens = max(self._whole_tokens, words)
            else:
                self._failed_at = time.monotonic()
                model = self._client.config.model
                log.warning("a server's context could not be measured", model=model, error=str(error))
        finally:
            self._measurement = None

    async def _find_limit(self, words: int) -> int | None:
        """The count at which the server stops, if it does within this many words."""
        if (counted := await self._count(words)) >= words:
            return None
        longer = await self._count(words * 3 // 2)
        # A count that is the same for a short prompt too is made up.
        is_limit = longer < 1.2 * counted and await self._count(0) < longer - SLACK_TOKENS
        return longer if is_limit else None

    async def _count(self, words: int) -> int:
        # The random start keeps it out of any prompt cache.
        prompt = " ".join([secrets.token_hex(4), *islice(cycle(FILLER), words), PROBE])
        send = functools.partial(self._client.complete, ChatRequest(None, prompt, 1, False), self._dialect)
        reply = await self._caller.call_with_retries(send, Priority(time.monotonic()), FILLER_TIME_FACTOR)
        return reply.prompt_tokens


def _sign_of_truncation(words: int, counted: int) -> str | None:
    if counted < words:
        return "fewer tokens than words"
    if counted > SLACK_TOKENS and (counted + 4) % MIN_CONTEXT_TOKENS <= SLACK_TOKENS:
        return "a usual size of context"
    return None
