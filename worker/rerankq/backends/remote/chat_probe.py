"""The start-up probe, which finds how a chat server must be called by trying one setting at a time.

It goes by which calls are accepted, never by a model's name or the wording of an error.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rerankq.backends.remote.caller import RemoteCaller, RemoteCallError
from rerankq.backends.remote.chat_client import (
    LIMIT_PARAMS,
    SHORT_REPLY_TOKENS,
    TOP_LOGPROBS,
    ChatClient,
    ChatDialect,
    ChatRequest,
)
from rerankq.backends.remote.chat_replies import ChatReply, answer_logprobs
from rerankq.ranking.parsing import answer_in
from rerankq.ranking.types import ModelError, Priority

PROBE = "Is Paris the capital of France? Answer Yes or No."
FOR_LOGPROBS = ChatRequest(None, PROBE, 1, wants_logprobs=True)
FOR_TEXT = ChatRequest(None, PROBE, SHORT_REPLY_TOKENS, wants_logprobs=False)

AZURE_TOP_LOGPROBS = 5
# The smaller ones are for servers that refuse a limit beyond their context.
REASONING_TOKENS = (8192, 2048, 512)
NO_REASONING: list[dict[str, Any]] = [
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": False}},
]
LITTLE_REASONING = [{"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}]
REASONING_PARAMS = {"reasoning_effort", "reasoning", "chat_template_kwargs", "enable_thinking", "thinking"}


class ChatProbe:
    """One run of the probe. Its methods raise `RemoteCallError` unless a failure is a refused setting."""

    def __init__(self, client: ChatClient, caller: RemoteCaller) -> None:
        self._client = client
        self._caller = caller
        self._params = client.config.params
        self._refusal: RemoteCallError | None = None
        self._reports_usage = False

    async def run(self) -> tuple[ChatDialect, bool]:
        """The server's dialect, and whether answers can be read from its log-probabilities."""
        dialect = ChatDialect()
        try:
            gives_logprobs = await self._gives_logprobs(dialect)
        except RemoteCallError as error:
            if error.status != 401 or not self._client.config.api_key:
                raise
            dialect = ChatDialect(sends_key_header=True)
            gives_logprobs = await self._gives_logprobs(dialect)
        if not gives_logprobs:
            dialect, gives_logprobs = await self._with_logprobs(await self._for_text(dialect))
        return await self._with_usage(dialect), gives_logprobs

    async def _for_text(self, usual: ChatDialect) -> ChatDialect:
        """A dialect in which the model's answer comes, after as little reasoning as it allows."""
        reply = await self._ask(FOR_TEXT, usual)
        if reply and not _lacked_tokens(reply):
            return await self._with_room(usual) if reply.has_reasoning else usual
        dialect, reply = await self._accepted(replace(usual, sends_temperature=False))
        user_set_limit = bool(LIMIT_PARAMS & self._params.keys())
        if _lacked_tokens(reply) or reply.has_reasoning or dialect.limit_param != usual.limit_param:
            dialect = await self._with_least_reasoning(dialect)
        with_temperature = replace(dialect, sends_temperature=True)
        if "temperature" in self._params or await self._ask(FOR_TEXT, with_temperature):
            dialect = with_temperature
        if _lacked_tokens(reply) and _lacked_tokens(await self._ask(FOR_TEXT, dialect) or reply):
            remedy = "raise the limit" if user_set_limit else "set a larger max_tokens"
            raise ModelError(
                f"its reasoning leaves no tokens for an answer: in params, {remedy} or turn reasoning off"
            )
        return dialect

    async def _accepted(self, bare: ChatDialect) -> tuple[ChatDialect, ChatReply]:
        """The first way to limit a reply that the server accepts."""
        dialects = [bare]
        if not LIMIT_PARAMS & self._params.keys():
            # A model that reasons may refuse a short limit too.
            renamed = replace(bare, limit_param="max_completion_tokens")
            dialects += [replace(renamed, reasoning_tokens=REASONING_TOKENS[0]), renamed]
        for dialect in dialects:
            if reply := await self._ask(FOR_TEXT, dialect):
                return dialect, reply
        assert self._refusal
        raise self._refusal

    async def _with_least_reasoning(self, dialect: ChatDialect) -> ChatDialect:
        if REASONING_PARAMS & self._params.keys():
            return await self._with_room(dialect)
        for params in NO_REASONING:
            off = replace(dialect, reasoning_params=params, reasoning_tokens=0)
            # A server may accept a setting, and ignore it.
            if (reply := await self._ask(FOR_TEXT, off)) and not (
                reply.has_reasoning or _lacked_tokens(reply)
            ):
                return off
        dialect = await self._with_room(dialect)
        for params in LITTLE_REASONING:
            if await self._ask(FOR_TEXT, little := replace(dialect, reasoning_params=params)):
                return little
        return dialect

    async def _with_room(self, dialect: ChatDialect) -> ChatDialect:
        """With tokens for reasoning, unless it has them already or the limit is the user's."""
        if dialect.reasoning_tokens or LIMIT_PARAMS & self._params.keys():
            return dialect
        for tokens in REASONING_TOKENS:
            if await self._ask(FOR_TEXT, roomy := replace(dialect, reasoning_tokens=tokens)):
                return roomy
        return dialect

    async def _with_logprobs(self, dialect: ChatDialect) -> tuple[ChatDialect, bool]:
        for count in TOP_LOGPROBS, AZURE_TOP_LOGPROBS:
            if reply := await self._ask(FOR_LOGPROBS, asking := replace(dialect, top_logprobs=count)):
                return (asking, True) if _starts_with_answer(reply) else (dialect, False)
        return dialect, False

    async def _with_usage(self, dialect: ChatDialect) -> ChatDialect:
        """Usage shows whether a prompt was truncated, so replies are streamed only if they keep it."""
        if not self._reports_usage:
            return dialect
        dialect, reply = replace(dialect, reports_usage=True), None
        # Whole replies are known to work, so no failure of a stream is a reason not to start.
        with contextlib.suppress(RemoteCallError):
            reply = await self._ask(FOR_TEXT, dialect, can_stop=lambda _: False)
        return replace(dialect, streams=bool(reply and reply.prompt_tokens))

    async def _gives_logprobs(self, dialect: ChatDialect) -> bool:
        reply = await self._ask(FOR_LOGPROBS, dialect)
        return reply is not None and _starts_with_answer(reply)

    async def _ask(
        self, request: ChatRequest, dialect: ChatDialect, can_stop: Callable[[str], bool] | None = None
    ) -> ChatReply | None:
        """None if the server refuses a setting."""
        try:
            reply = await self._caller.call_with_retries(
                lambda: self._client.complete(request, dialect, can_stop), Priority(time.monotonic())
            )
        except RemoteCallError as error:
            # OpenAI answers 403 where a model's log-probabilities are not on offer.
            if not error.is_bad_prompt and not (error.status == 403 and request.wants_logprobs):
                raise
            self._refusal = error
            return None
        self._reports_usage |= reply.prompt_tokens > 0
        return reply


def _starts_with_answer(reply: ChatReply) -> bool:
    likeliest = sorted(reply.logprobs, key=lambda top: -top[1])[:1]
    return not reply.has_reasoning and answer_logprobs(likeliest, ["Yes", "No"]) is not None


def _lacked_tokens(reply: ChatReply) -> bool:
    """Whether reasoning, shown or hidden, took all of a reply."""
    return (reply.is_cut_off or reply.has_reasoning) and not answer_in(reply.text)
