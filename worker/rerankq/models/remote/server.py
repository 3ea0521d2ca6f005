"""Calls an OpenAI-compatible server, within its limits and never past a deadline."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import openai
from aiolimiter import AsyncLimiter

from rerankq.config import ModelConfig
from rerankq.ranking.protocol import Urgency
from rerankq.scheduling.slots import Slots

FIRST_BACKOFF_S = 0.2
MAX_WAIT_S = 30
TOP_LOGPROBS = 20
RETRIED_STATUSES = {408, 409, 429}

HINTS = {
    401: "check api_key",
    403: "check api_key",
    404: "check the model's name and base_url",
    400: "check the model's name and params",
}


class Ask(NamedTuple):
    system: str | None
    user: str
    max_tokens: int
    wants_logprobs: bool


class Reply(NamedTuple):
    text: str
    logprobs: list[tuple[str, float]]
    """The likeliest first tokens."""
    is_cut_off: bool


class HungError(TimeoutError):
    """No call at all was answered while this one waited."""


class ServerError(Exception):
    """A call failed for good. The message never quotes the server, which could echo a key or a prompt."""

    def __init__(self, cause: Exception, *, lacked_time: bool = False) -> None:
        self.lacked_time = lacked_time
        """Whether only a deadline kept it from being tried again."""
        self.is_hang = isinstance(cause, HungError)
        self.status = getattr(cause, "status_code", None)
        hint = HINTS.get(self.status or 0, "check base_url and that the server is up")
        super().__init__(f"{f'HTTP {self.status}' if self.status else type(cause).__name__}: {hint}")

    @property
    def blames_the_prompt(self) -> bool:
        return self.status in (400, 413, 422)


class Server:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        # Always a key of our own: the SDK would otherwise send OPENAI_API_KEY to any base_url.
        api_key = config.api_key.get_secret_value() if config.api_key else "none"
        # Retries are ours, since each must count against max_qps and the deadline.
        self._client = openai.AsyncOpenAI(
            base_url=config.base_url, api_key=api_key, max_retries=0, timeout=None
        )
        self._rate = AsyncLimiter(1, 1 / config.max_qps) if config.max_qps else None
        self._slots = Slots(config.max_concurrency)
        self._bulk_slots = asyncio.Semaphore(max(config.max_concurrency // 2, 1))
        self._answered_at = self._found_hung_at = 0.0
        self.seconds_per_call = 0.0

    async def close(self) -> None:
        await self._client.close()

    async def listed_models(self) -> list[str]:
        """Empty where the server does not say."""
        with contextlib.suppress(Exception):
            async with asyncio.timeout(self._config.timeout_seconds):
                return [model.id for model in (await self._client.models.list()).data]
        return []

    async def ask(
        self, ask: Ask, urgency: Urgency, is_complete: Callable[[str], bool] | None = None
    ) -> Reply:
        """With `is_complete`, the reply is streamed, and ends as soon as that holds. Raises `ServerError`."""
        retries = 0
        while True:
            try:
                return await self._in_turn(ask, urgency, is_complete)
            # Anything at all, since the SDK passes on whatever a malformed reply or a broken stream raises.
            except Exception as error:
                wait_s = _wait_before_retry(error, retries) if retries < self._config.max_retries else None
                if wait_s is None or (urgency.deadline and time.monotonic() + wait_s >= urgency.deadline):
                    raise ServerError(error, lacked_time=wait_s is not None) from None
            await asyncio.sleep(wait_s)
            retries += 1

    async def _in_turn(self, ask: Ask, urgency: Urgency, is_complete: Callable[[str], bool] | None) -> Reply:
        queued_at = time.monotonic()
        async with self._bulk_slots if urgency.bulk else contextlib.nullcontext(), self._slots.held(urgency):
            # Calls that queued behind a hang have waited for it too, and need not each find it again.
            if self._found_hung_at > queued_at:
                raise HungError
            if self._rate:
                await self._rate.acquire()
            return await self._timed(ask, is_complete)

    async def _timed(self, ask: Ask, is_complete: Callable[[str], bool] | None) -> Reply:
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._config.timeout_seconds):
                reply = await (self._streamed(ask, is_complete) if is_complete else self._whole(ask))
        except TimeoutError:
            if self._answered_at > started:
                raise
            self._found_hung_at = time.monotonic()
            raise HungError from None
        self._answered_at = time.monotonic()
        seconds = time.monotonic() - started
        self.seconds_per_call += (seconds - self.seconds_per_call) / (4 if self.seconds_per_call else 1)
        return reply

    async def _whole(self, ask: Ask) -> Reply:
        choice = (await self._client.chat.completions.create(**self._arguments(ask))).choices[0]
        tokens = choice.logprobs.content if choice.logprobs else None
        logprobs = [(top.token, float(top.logprob)) for top in tokens[0].top_logprobs or ()] if tokens else []
        return Reply(str(choice.message.content or ""), logprobs, choice.finish_reason == "length")

    async def _streamed(self, ask: Ask, is_complete: Callable[[str], bool]) -> Reply:
        text, choice = "", None
        async with await self._client.chat.completions.create(**self._arguments(ask), stream=True) as chunks:
            async for chunk in chunks:
                for choice in chunk.choices[:1]:
                    text += (piece := choice.delta.content or "")
                    if "]" in piece and is_complete(text):
                        return Reply(text, [], is_cut_off=False)
        if choice is None:
            raise ValueError("the stream held no completion")
        return Reply(text, [], choice.finish_reason == "length")

    def _arguments(self, ask: Ask) -> dict[str, Any]:
        params = self._config.params
        body: dict[str, Any] = {"temperature": 0}
        if "max_completion_tokens" not in params:
            body["max_tokens"] = ask.max_tokens
        if ask.wants_logprobs:
            body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        messages = [{"role": "system", "content": ask.system}] if ask.system else []
        messages.append({"role": "user", "content": ask.user})
        return {"model": self._config.model, "messages": messages, "extra_body": body | params}


def _wait_before_retry(error: Exception, attempt: int) -> float | None:
    """None where trying again would not help. A call that timed out has been waited for long enough."""
    backoff_s = FIRST_BACKOFF_S * 2.0**attempt * random.uniform(0.75, 1.25)
    if isinstance(error, openai.APIStatusError):
        if error.status_code < 500 and error.status_code not in RETRIED_STATUSES:
            return None
        wait_s = max(
            _retry_after_s(error.response.headers.get("retry-after", "")), min(backoff_s, MAX_WAIT_S)
        )
        return wait_s if wait_s <= MAX_WAIT_S else None
    return None if isinstance(error, TimeoutError) else min(backoff_s, MAX_WAIT_S)


def _retry_after_s(header: str) -> float:
    with contextlib.suppress(ValueError):
        return float(header)
    with contextlib.suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0
