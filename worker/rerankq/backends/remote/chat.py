"""The back end for an OpenAI-compatible chat server, read from log-probabilities or from text."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from tokenizers import Tokenizer

from rerankq.backends.base import model_fingerprint
from rerankq.backends.languages import SupportedLanguages
from rerankq.backends.model_files import without_waiting_at_exit
from rerankq.backends.profiles import format_for_stage, named_profile
from rerankq.backends.remote.caller import RemoteCaller, RemoteCallError
from rerankq.backends.remote.chat_client import SHORT_REPLY_TOKENS, ChatClient, ChatDialect, ChatRequest
from rerankq.backends.remote.chat_context import TruncationDetector
from rerankq.backends.remote.chat_probe import ChatProbe
from rerankq.backends.remote.chat_prompts import ChatFrame, ChatPromptBuilder, open_tokenizer
from rerankq.backends.remote.chat_replies import ChatReply, answer_logprobs
from rerankq.config import BaseStageConfig, ChatModelConfig, Config, PointwiseConfig
from rerankq.logs import log, log_throttled
from rerankq.prompt_formats import REPLY_TOKENS_PER_LABEL, Profile, Readout
from rerankq.ranking.calibration import calibration_fingerprints, load_calibration
from rerankq.ranking.parsing import has_complete_ranking, parse_choice, parse_decimal, parse_permutation
from rerankq.ranking.types import (
    Comparison,
    ModelError,
    ModelInfo,
    Passage,
    Score,
    ScoreRequest,
    ScoreSink,
    yes_logit,
)

DEFAULT_CONTEXT_TOKENS = 8192


class PromptTruncatedError(Exception):
    """The server read only part of a prompt, so its reply means nothing."""


async def open_chat_backend(
    model: ChatModelConfig, config: Config, resources: AsyncExitStack
) -> "ChatBackend":
    profile = named_profile(model.profile or "chat", config.profiles)
    tokenizer = await without_waiting_at_exit(open_tokenizer, model.tokenizer) if model.tokenizer else None
    client, caller = ChatClient(model), RemoteCaller(model, deduplicate=config.cache.enabled)
    resources.push_async_callback(client.close)
    resources.callback(caller.close)
    return ChatBackend(model, profile, tokenizer, client, caller)


@dataclass(frozen=True)
class ChatBackend:
    """The back end of a model on a chat server."""

    config: ChatModelConfig
    profile: Profile
    tokenizer: Tokenizer | None
    client: ChatClient
    caller: RemoteCaller
    # Found by `connect`.
    gives_logprobs: bool = False
    dialect: ChatDialect = field(default_factory=ChatDialect)

    @functools.cached_property
    def truncation(self) -> TruncationDetector:
        return TruncationDetector(self.client, self.caller, self.dialect)

    async def connect(self) -> Self:
        try:
            dialect, gives_logprobs = await ChatProbe(self.client, self.caller).run()
        except RemoteCallError as error:
            raise error.as_model_error() from None
        model, listed = self.config.model, await self.client.listed_models()
        # Ollama lists a name with its default tag.
        if listed and not {model, f"{model}:latest"} & set(listed):
            log.warning("the server answers, but does not list this model", model=model, listed=listed[:10])
        log.info("model server reached", model=model, gives_logprobs=gives_logprobs, **asdict(dialect))
        return replace(self, gives_logprobs=gives_logprobs, dialect=dialect)

    def variants(self) -> list[Self]:
        return [replace(self, gives_logprobs=each) for each in (True, False)]

    def scorer(self, stage: PointwiseConfig) -> "ChatScorer":
        if stage.calibration and self.gives_logprobs and not stage.readout:
            # A calibration that was fitted on decimals keeps them, though the server offers more.
            with contextlib.suppress(ModelError):
                scorer = ChatScorer(replace(self, gives_logprobs=False), stage)
                fingerprints = calibration_fingerprints(stage, scorer.info.calibration_fingerprints)
                load_calibration(stage.calibration, fingerprints)
                return scorer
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
        self._known_context = config.context_tokens or backend.profile.context_tokens
        context = self._known_context or DEFAULT_CONTEXT_TOKENS
        self._group_size = stage.group_size
        self._builder = functools.lru_cache(maxsize=32)(self._builder_for)
        self._builder(self._prompt_tokens())

        identity = config.model, config.revision, config.base_url, config.params, config.tokenizer
        # A calibration is checked before the server is reached, so only the cache's key has what was probed.
        configured = model_fingerprint(form, *identity, readout, context)
        probed = backend.dialect.score_settings(reads_logprobs=self._reads_logprobs)
        fingerprint = model_fingerprint(form, *identity, readout, context, probed) if probed else configured
        self.info = ModelInfo(
            name=f"{config.model}@{config.revision}" if config.revision else config.model,
            # With no revision, nothing would show that the server's model has changed.
            fingerprint=fingerprint if config.revision else None,
            takes_instruction=form.takes_instruction,
            can_read=SupportedLanguages.named(config.scripts, config.languages).can_read,
            gives_probabilities=not self._reads_logprobs,
            calibration_fingerprints=[configured] if config.revision else [],
        )

    def _builder_for(self, tokens: int) -> ChatPromptBuilder:
        tokenizer = self._backend.tokenizer
        return ChatPromptBuilder(self._form, tokenizer, tokens, self._reply_tokens, self._group_size)

    def _prompt_tokens(self) -> int:
        """The tokens for a prompt and its answer. Reasoning gets up to half of a context that is known."""
        reasoning, usable = self._backend.dialect.reasoning_tokens, self._backend.truncation.usable_tokens
        configured, measured = (
            context and context - min(reasoning, context // 2) for context in (self._known_context, usable)
        )
        tokens = configured or DEFAULT_CONTEXT_TOKENS
        return min(tokens, measured or tokens)

    async def _fitting(self, work: Callable[[ChatPromptBuilder], Awaitable[None]], sink: ScoreSink) -> None:
        """Runs `work` again with shorter prompts, for as long as the server truncates one."""
        tokens = self._prompt_tokens()
        while True:
            try:
                return await work(self._builder(tokens))
            except PromptTruncatedError:
                # If it seemed to fit, the server counts more tokens in this text than we do.
                usable = self._prompt_tokens()
                tokens = usable if usable < tokens else tokens * 2 // 3
            except ModelError as error:
                event = "a model's server truncates prompts; raise its context length, and set context_tokens"
                log_throttled(event, f"{self.info.name}: {error}")
                sink.failure = "model_error"
                return None

    async def _ask(
        self,
        prompt: str,
        request: ScoreRequest,
        sink: ScoreSink,
        can_stop: Callable[[str], bool] | None = None,
    ) -> ChatReply | None:
        """None if the call failed. Raises `PromptTruncatedError`."""
        backend = self._backend
        body = ChatRequest(self._form.system, prompt, self._reply_tokens, self._reads_logprobs)
        send = functools.partial(backend.client.complete, body, backend.dialect, can_stop)
        if (reply := await backend.caller.call(send, body, request, sink)) is None:
            return None
        if await backend.truncation.was_truncated(prompt, reply.prompt_tokens):
            raise PromptTruncatedError
        if reply.is_cut_off and reply.has_reasoning:
            event = "a model's reasoning used up its reply; set a larger limit or less reasoning in params"
            log_throttled(event, self.info.name)
        return reply


class ChatScorer(_ChatStageModel):
    """A chat model as a pointwise scorer, with one call for each passage or window."""

    def expected_seconds(self, passages: list[Passage]) -> float:
        return self._backend.caller.expected_seconds(len(passages))

    async def score(self, request: ScoreRequest, sink: ScoreSink) -> None:
        @functools.cache
        def frame_of(builder: ChatPromptBuilder) -> ChatFrame:
            return builder.frame(request.query, 1)

        async def score_one(position: int, builder: ChatPromptBuilder) -> None:
            passage, max_chunks = request.passages[position], request.query.max_chunks
            prompts, cut = await asyncio.to_thread(
                lambda: builder.prompts(frame_of(builder), passage, max_chunks)
            )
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
            best, query_truncated = max(values), frame_of(builder).budget.query_truncated
            if cut:
                sink.scores[position] = cut.score(best, values.index(best), query_truncated)
            else:
                sink.scores[position] = Score(best, False, query_truncated)

        await self._backend.caller.for_each(
            request,
            list(request.passages),
            lambda each: self._fitting(functools.partial(score_one, each), sink),
        )

    def _parse(self, reply: ChatReply) -> tuple[float | None, bool]:
        """The score, or None, and whether the reply needed repair."""
        if not self._reads_logprobs:
            return parse_decimal(reply.text, is_cut_off=reply.is_cut_off)
        if (logprobs := answer_logprobs(reply.logprobs, self._form.answers)) is None:
            return None, True
        return yes_logit(logprobs, self._form.offset), False


class ChatJudge(_ChatStageModel):
    """A chat model as a judge, with one call for each comparison."""

    def expected_seconds(self, passages: list[Passage]) -> float:
        return self._backend.caller.expected_seconds(1)

    async def compare(self, request: ScoreRequest, comparisons: list[Comparison], sink: ScoreSink) -> None:
        await self._backend.caller.for_each(
            request,
            comparisons,
            lambda each: self._fitting(functools.partial(self._compare_one, request, each, sink), sink),
        )

    async def _compare_one(
        self, request: ScoreRequest, comparison: Comparison, sink: ScoreSink, builder: ChatPromptBuilder
    ) -> None:
        passages = [request.passages[position] for position in comparison.positions]
        labels = self._form.labels_for(len(passages))
        frame = await asyncio.to_thread(builder.frame, request.query, len(passages))
        prompt, comparison.excerpts = await asyncio.to_thread(
            builder.group_prompt, frame, passages, request.long_documents
        )
        comparison.query_truncated = frame.budget.query_truncated
        can_stop = functools.partial(self._can_stop, prompt, labels) if self._reads_ranking else None
        if (reply := await self._ask(prompt, request, sink, can_stop)) is None:
            return
        comparison.scores, repaired = self._parse(reply, labels)
        if repaired:
            sink.stats.repaired += 1
        if comparison.scores is None:
            sink.failure = "model_error"

    def _can_stop(self, prompt: str, labels: list[str], text: str) -> bool:
        """Whether the rest of a streamed ranking is not needed."""
        if not self._backend.dialect.reports_usage:
            return has_complete_ranking(text, labels)
        # Usage comes last. It is given up only if the model talks on, and the prompt cannot have been cut.
        talks_on = not text.endswith("]")
        return (
            talks_on and has_complete_ranking(text, labels) and self._backend.truncation.surely_fits(prompt)
        )

    def _parse(self, reply: ChatReply, labels: list[str]) -> tuple[list[float] | None, bool]:
        """The passages' scores, or None, and whether the reply needed repair."""
        if self._reads_logprobs:
            scores = answer_logprobs(reply.logprobs, self._form.answers[: len(labels)] or labels)
            return scores, scores is None
        if self._reads_ranking:
            parsed = parse_permutation(reply.text, labels)
        else:
            parsed = parse_choice(reply.text, labels, is_cut_off=reply.is_cut_off)
        return parsed.scores() if parsed.named else None, parsed.repaired
