"""The back end for an OpenAI-compatible chat server, read from log-probabilities or from text."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import openai
from tokenizers import Tokenizer

from rerankq.backends.base import model_fingerprint
from rerankq.backends.languages import SupportedLanguages
from rerankq.backends.model_files import without_waiting_at_exit
from rerankq.backends.profiles import format_for_stage, named_profile
from rerankq.backends.remote.caller import HttpStatusError, RemoteCaller, RemoteCallError
from rerankq.backends.remote.chat_prompts import ChatPromptBuilder, open_tokenizer
from rerankq.config import BaseStageConfig, ChatModelConfig, Config, PointwiseConfig
from rerankq.logs import log
from rerankq.prompt_formats import REPLY_TOKENS_PER_LABEL, Profile, Readout
from rerankq.ranking.parsing import has_complete_ranking, parse_choice, parse_decimal, parse_permutation
from rerankq.ranking.types import (
    Comparison,
    ModelError,
    ModelInfo,
    Passage,
    Priority,
    Score,
    ScoreRequest,
    ScoreSink,
    yes_logit,
)

DEFAULT_CONTEXT_TOKENS = 8192
SHORT_REPLY_TOKENS = 24
TOP_LOGPROBS = 20
PROBE = "Is Paris the capital of France? Answer Yes or No."


class ChatRequest(NamedTuple):
    """One chat completion to ask for."""

    system: str | None
    user: str
    max_tokens: int
    wants_logprobs: bool


class ChatReply(NamedTuple):
    """The parts of a chat completion that are read."""

    text: str
    logprobs: list[tuple[str, float]]
    """The likeliest first tokens."""
    is_cut_off: bool


class ChatClient:
    """Speaks the chat completions protocol. It makes single attempts, and `RemoteCaller` does the rest."""

    def __init__(self, config: ChatModelConfig) -> None:
        self._config = config
        # Always a key of our own: the SDK would otherwise send OPENAI_API_KEY to any base_url.
        api_key = config.api_key.get_secret_value() if config.api_key else "none"
        self._client = openai.AsyncOpenAI(
            base_url=config.base_url, api_key=api_key, max_retries=0, timeout=None
        )

    async def close(self) -> None:
        await self._client.close()

    async def listed_models(self) -> list[str]:
        """Empty if the server does not say."""
        with contextlib.suppress(Exception):
            async with asyncio.timeout(self._config.timeout_seconds):
                return [model.id for model in (await self._client.models.list()).data]
        return []

    async def complete(
        self, request: ChatRequest, is_complete: Callable[[str], bool] | None = None
    ) -> ChatReply:
        """With `is_complete`, the reply is streamed, and ends as soon as that holds."""
        try:
            return await (self._streamed(request, is_complete) if is_complete else self._whole(request))
        except openai.APIStatusError as error:
            raise HttpStatusError(error.status_code, error.response.headers.get("retry-after", "")) from None

    async def _whole(self, request: ChatRequest) -> ChatReply:
        choice = (await self._client.chat.completions.create(**self._arguments(request))).choices[0]
        tokens = choice.logprobs.content if choice.logprobs else None
        logprobs = [(top.token, float(top.logprob)) for top in tokens[0].top_logprobs or ()] if tokens else []
        return ChatReply(str(choice.message.content or ""), logprobs, choice.finish_reason == "length")

    async def _streamed(self, request: ChatRequest, is_complete: Callable[[str], bool]) -> ChatReply:
        text, choice = "", None
        async with await self._client.chat.completions.create(
            **self._arguments(request), stream=True
        ) as chunks:
            async for chunk in chunks:
                for choice in chunk.choices[:1]:
                    piece = choice.delta.content or ""
                    text += piece
                    if "]" in piece and is_complete(text):
                        return ChatReply(text, [], is_cut_off=False)
        if choice is None:
            raise ValueError("the stream held no completion")
        return ChatReply(text, [], choice.finish_reason == "length")

    def _arguments(self, request: ChatRequest) -> dict[str, Any]:
        params = self._config.params
        body: dict[str, Any] = {"temperature": 0}
        if "max_completion_tokens" not in params:
            body["max_tokens"] = request.max_tokens
        if request.wants_logprobs:
            body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        messages = [{"role": "system", "content": request.system}] if request.system else []
        messages.append({"role": "user", "content": request.user})
        return {"model": self._config.model, "messages": messages, "extra_body": body | params}


async def open_chat_backend(
    model: ChatModelConfig, config: Config, resources: AsyncExitStack
) -> "ChatBackend":
    profile = named_profile(model.profile or "chat", config.profiles)
    tokenizer = await without_waiting_at_exit(open_tokenizer, model.tokenizer) if model.tokenizer else None
    client, caller = ChatClient(model), RemoteCaller(model, deduplicate=config.cache.enabled)
    resources.push_async_callback(client.close)
    resources.callback(caller.close)
    return ChatBackend(model, profile, tokenizer, client, caller)


async def _gives_logprobs(client: ChatClient, caller: RemoteCaller) -> bool:
    """Whether the log-probabilities of a reply's first token hold the answer."""

    async def ask(request: ChatRequest) -> ChatReply:
        return await caller.call_with_retries(lambda: client.complete(request), Priority(time.monotonic()))

    try:
        reply = await ask(ChatRequest(None, PROBE, 1, wants_logprobs=True))
    except RemoteCallError as error:
        # Some servers refuse the option. Any other failure must not be mistaken for that.
        if not error.is_bad_prompt:
            raise
        reply = await ask(ChatRequest(None, PROBE, SHORT_REPLY_TOKENS, wants_logprobs=False))
    likeliest = sorted(reply.logprobs, key=lambda top: -top[1])[:1]
    return _answer_logprobs(likeliest, ["Yes", "No"]) is not None


@dataclass(frozen=True)
class ChatBackend:
    """The back end of a model on a chat server."""

    config: ChatModelConfig
    profile: Profile
    tokenizer: Tokenizer | None
    client: ChatClient
    caller: RemoteCaller
    gives_logprobs: bool = False
    """Found by `connect`."""

    async def connect(self) -> Self:
        try:
            gives_logprobs = await _gives_logprobs(self.client, self.caller)
        except RemoteCallError as error:
            raise error.as_model_error() from None
        model = self.config.model
        if (listed := await self.client.listed_models()) and model not in listed:
            log.warning("the server answers, but does not list this model", model=model, listed=listed[:10])
        log.info("model server reached", model=model, gives_logprobs=gives_logprobs)
        return replace(self, gives_logprobs=gives_logprobs)

    def variants(self) -> list[Self]:
        return [replace(self, gives_logprobs=each) for each in (True, False)]

    def scorer(self, stage: PointwiseConfig) -> "ChatScorer":
        return ChatScorer(self, stage)

    def judge(self, stage: BaseStageConfig) -> "ChatJudge":
        return ChatJudge(self, stage)

    def readout_for(self, stage: BaseStageConfig) -> Readout:
        usual: Readout = "logits" if self.gives_logprobs else "text"
        readout = stage.readout or (self.profile.listwise_readout if stage.mode == "listwise" else usual)
        if readout == "logits" and not self.gives_logprobs:
            raise ModelError('its server gives no log-probabilities, so it needs readout = "text"')
        return readout


class _ChatStageModel:
    """A chat model as one stage prompts it."""

    def __init__(self, backend: ChatBackend, stage: BaseStageConfig) -> None:
        config, readout = backend.config, backend.readout_for(stage)
        self._backend = backend
        self._reads_logprobs = readout == "logits"
        self._reads_ranking = stage.mode == "listwise" and readout == "text"
        self._form = form = format_for_stage(backend.profile, stage, readout)
        if not form.chat or (form.reply_start and self._reads_logprobs):
            raise ModelError(
                "its profile's prompt is not a plain chat turn, which is all that a server takes"
            )
        self._reply_tokens = 1 if self._reads_logprobs else SHORT_REPLY_TOKENS
        if self._reads_ranking:
            self._reply_tokens += REPLY_TOKENS_PER_LABEL * stage.group_size
        context = config.context_tokens or backend.profile.context_tokens or DEFAULT_CONTEXT_TOKENS
        self._builder = ChatPromptBuilder(
            form, backend.tokenizer, context, self._reply_tokens, stage.group_size
        )
        identity = config.model, config.revision, config.base_url, config.params, config.tokenizer
        # With no revision, nothing would show that the server's model has changed.
        fingerprint = model_fingerprint(form, *identity, readout, context) if config.revision else None
        self.info = ModelInfo(
            name=f"{config.model}@{config.revision}" if config.revision else config.model,
            fingerprint=fingerprint,
            takes_instruction=form.takes_instruction,
            can_read=SupportedLanguages.named(config.scripts, config.languages).can_read,
            gives_probabilities=not self._reads_logprobs,
            calibration_fingerprints=[fingerprint] if fingerprint else [],
        )

    async def _ask(
        self,
        prompt: str,
        request: ScoreRequest,
        sink: ScoreSink,
        is_complete: Callable[[str], bool] | None = None,
    ) -> ChatReply | None:
        body = ChatRequest(self._form.system, prompt, self._reply_tokens, self._reads_logprobs)
        send = functools.partial(self._backend.client.complete, body, is_complete)
        return await self._backend.caller.call(send, body, request, sink)


class ChatScorer(_ChatStageModel):
    """A chat model as a pointwise scorer, with one call for each passage or window."""

    def expected_seconds(self, passages: list[Passage]) -> float:
        return self._backend.caller.expected_seconds(len(passages))

    async def score(self, request: ScoreRequest, sink: ScoreSink) -> None:
        frame = await asyncio.to_thread(self._builder.frame, request.query, 1)

        async def score_one(position: int) -> None:
            passage, max_chunks = request.passages[position], request.query.max_chunks
            prompts, cut = await asyncio.to_thread(self._builder.prompts, frame, passage, max_chunks)
            values = []
            for prompt in prompts:
                if (reply := await self._ask(prompt, request, sink)) is None:
                    return
                value, repaired = self._parse(reply)
                if repaired:
                    sink.stats.repaired += 1
                if value is None:
                    sink.unusable.append(position)
                    sink.failure = "model_error"
                    return
                values.append(value)
            best, query_truncated = max(values), frame.budget.query_truncated
            if cut:
                sink.scores[position] = cut.score(best, values.index(best), query_truncated)
            else:
                sink.scores[position] = Score(best, False, query_truncated)

        await self._backend.caller.for_each(request, list(request.passages), score_one)

    def _parse(self, reply: ChatReply) -> tuple[float | None, bool]:
        """The score, or None, and whether the reply needed repair."""
        if not self._reads_logprobs:
            return parse_decimal(reply.text, is_cut_off=reply.is_cut_off)
        if (logprobs := _answer_logprobs(reply.logprobs, self._form.answers)) is None:
            return None, True
        return yes_logit(logprobs, self._form.offset), False


class ChatJudge(_ChatStageModel):
    """A chat model as a judge, with one call for each comparison."""

    def expected_seconds(self, passages: list[Passage]) -> float:
        return self._backend.caller.expected_seconds(1)

    async def compare(self, request: ScoreRequest, comparisons: list[Comparison], sink: ScoreSink) -> None:
        await self._backend.caller.for_each(
            request, comparisons, lambda each: self._compare_one(request, each, sink)
        )

    async def _compare_one(self, request: ScoreRequest, comparison: Comparison, sink: ScoreSink) -> None:
        passages = [request.passages[position] for position in comparison.positions]
        labels = self._form.labels_for(len(passages))
        frame = await asyncio.to_thread(self._builder.frame, request.query, len(passages))
        prompt, comparison.excerpts = await asyncio.to_thread(
            self._builder.group_prompt, frame, passages, request.long_documents
        )
        comparison.query_truncated = frame.budget.query_truncated
        is_complete = functools.partial(has_complete_ranking, labels=labels) if self._reads_ranking else None
        if (reply := await self._ask(prompt, request, sink, is_complete)) is None:
            return
        comparison.scores, repaired = self._parse(reply, labels)
        if repaired:
            sink.stats.repaired += 1
        if comparison.scores is None:
            sink.failure = "model_error"

    def _parse(self, reply: ChatReply, labels: list[str]) -> tuple[list[float] | None, bool]:
        """The passages' scores, or None, and whether the reply needed repair."""
        if self._reads_logprobs:
            scores = _answer_logprobs(reply.logprobs, self._form.answers[: len(labels)] or labels)
            return scores, scores is None
        if self._reads_ranking:
            parsed = parse_permutation(reply.text, labels)
        else:
            parsed = parse_choice(reply.text, labels, is_cut_off=reply.is_cut_off)
        return parsed.scores() if parsed.named else None, parsed.repaired


def _answer_logprobs(top_tokens: list[tuple[str, float]], answers: Sequence[str]) -> list[float] | None:
    """Each answer's log-probability, summed over its spellings, or None if the server listed no answer."""
    listed = [(token.strip(), logprob) for token, logprob in top_tokens if math.isfinite(logprob)]
    by_answer = [[logprob for token, logprob in listed if _spells(token, answer)] for answer in answers]
    if not any(by_answer):
        return None
    # An answer that is not listed is less likely than any that is.
    unlisted = min(logprob for _, logprob in listed) - math.log(len(answers) + 1)
    return [float(np.logaddexp.reduce(logprobs)) if logprobs else unlisted for logprobs in by_answer]


def _spells(token: str, answer: str) -> bool:
    # A single letter keeps its case, since "a" is a word.
    return token == answer if len(answer) == 1 else token.lower() == answer.lower()
