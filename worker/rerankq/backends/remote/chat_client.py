"""The chat completions protocol, and the ways in which servers differ in it."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import openai

from rerankq.backends.remote.caller import HttpStatusError
from rerankq.backends.remote.chat_replies import ChatReply
from rerankq.config import ChatModelConfig

PATH = "/chat/completions"
SHORT_REPLY_TOKENS = 24
TOP_LOGPROBS = 20
LIMIT_PARAMS = {"max_tokens", "max_completion_tokens"}


class ChatRequest(NamedTuple):
    """One chat completion to ask for."""

    system: str | None
    user: str
    max_tokens: int
    wants_logprobs: bool


@dataclass(frozen=True)
class ChatDialect:
    """How one server is called. The defaults suit most, and the start-up probe changes the rest."""

    sends_key_header: bool = False
    """Whether the key is also sent as `api-key`, which is where Azure looks for it."""
    limit_param: str = "max_tokens"
    sends_temperature: bool = True
    top_logprobs: int = TOP_LOGPROBS
    reasoning_params: dict[str, Any] = field(default_factory=dict)
    reasoning_tokens: int = 0
    """How many tokens a reply may take before its answer."""
    reports_usage: bool = False
    streams: bool = True
    """False if a stream would lack the usage that a whole reply has."""

    def score_settings(self, *, reads_logprobs: bool) -> dict[str, Any]:
        """The choices that change scores, where they are not the defaults."""
        settings = dict(self.reasoning_params)
        if not self.sends_temperature:
            settings["temperature"] = None
        if reads_logprobs and self.top_logprobs != TOP_LOGPROBS:
            settings["top_logprobs"] = self.top_logprobs
        return settings


class ChatClient:
    """Speaks the chat completions protocol. It makes single attempts, and `RemoteCaller` does the rest."""

    def __init__(self, config: ChatModelConfig) -> None:
        self.config = config
        # Always a key of our own: the SDK would otherwise send OPENAI_API_KEY to any base_url.
        self._key = config.api_key.get_secret_value() if config.api_key else "none"
        url, _, query = config.base_url.partition("?")
        self._client = openai.AsyncOpenAI(
            base_url=url.rstrip("/").removesuffix(PATH),
            default_query=dict(parse_qsl(query, keep_blank_values=True)),
            api_key=self._key,
            max_retries=0,
            timeout=None,
        )

    async def close(self) -> None:
        await self._client.close()

    async def listed_models(self) -> list[str]:
        """Empty if the server does not say."""
        with contextlib.suppress(Exception):
            async with asyncio.timeout(self.config.timeout_seconds):
                return [model.id for model in (await self._client.models.list()).data]
        return []

    async def complete(
        self, request: ChatRequest, dialect: ChatDialect, can_stop: Callable[[str], bool] | None = None
    ) -> ChatReply:
        """With `can_stop`, the reply is streamed, and ends as soon as that holds for its text."""
        body = self._body(request, dialect)
        # A redirect to another host would drop the bearer token, but not this header.
        options: openai.RequestOptions = (
            {"headers": {"api-key": self._key}, "follow_redirects": False} if dialect.sends_key_header else {}
        )
        try:
            if not can_stop or not dialect.streams:
                return await self._whole(body, options)
            if dialect.reports_usage:
                body = {"stream_options": {"include_usage": True}} | body
            return await self._streamed(body, options, can_stop)
        except openai.APIStatusError as error:
            if error.code == "content_filter":
                return ChatReply(is_refused=True)
            raise HttpStatusError(error.status_code, error.response.headers.get("retry-after", "")) from None

    async def _whole(self, body: dict[str, Any], options: openai.RequestOptions) -> ChatReply:
        completion = await self._client.post(PATH, body=body, options=options, cast_to=object)
        if not isinstance(completion, dict) or "choices" not in completion:
            raise ValueError("the reply is no completion")
        reply = ChatReply()
        reply.add(completion)
        return reply

    async def _streamed(
        self, body: dict[str, Any], options: openai.RequestOptions, can_stop: Callable[[str], bool]
    ) -> ChatReply:
        reply, chunk = ChatReply(), None
        async with await self._client.post(
            PATH,
            body=body | {"stream": True},
            options=options,
            cast_to=object,
            stream=True,
            stream_cls=openai.AsyncStream[object],
        ) as chunks:
            async for chunk in chunks:
                added = reply.add(chunk) if isinstance(chunk, dict) else ""
                # Only at a label, or just after one, since the check reads all the text.
                if added and "]" in reply.text[-len(added) - 1 :] and can_stop(reply.text):
                    break
        if chunk is None:
            raise ValueError("the stream held no completion")
        return reply

    def _body(self, request: ChatRequest, dialect: ChatDialect) -> dict[str, Any]:
        params = self.config.params
        messages = [{"role": "system", "content": request.system}] if request.system else []
        messages.append({"role": "user", "content": request.user})
        body: dict[str, Any] = {"model": self.config.model, "messages": messages}
        if dialect.sends_temperature:
            body["temperature"] = 0
        if not LIMIT_PARAMS & params.keys():
            # OpenAI's reasoning models refuse a limit of one token, even with reasoning off.
            least = 1 if dialect.limit_param == "max_tokens" else SHORT_REPLY_TOKENS
            body[dialect.limit_param] = max(request.max_tokens, least) + dialect.reasoning_tokens
        if request.wants_logprobs:
            body |= {"logprobs": True, "top_logprobs": dialect.top_logprobs}
        return body | dialect.reasoning_params | params
