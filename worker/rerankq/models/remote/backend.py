"""Finds out at start-up what a server can do, and offers its model to stages."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TypeVar

from tokenizers import Tokenizer

from rerankq.config import Config, ModelConfig, StageConfig
from rerankq.errors import ModelError
from rerankq.logs import log
from rerankq.models.fingerprints import fingerprint
from rerankq.models.profiles import format_for_stage, named_profile
from rerankq.models.remote.calls import Caller
from rerankq.models.remote.readers import RemoteJudge, RemoteScorer, answer_logprobs
from rerankq.models.remote.server import Ask, Server, ServerError
from rerankq.models.remote.wording import Wording, open_tokenizer
from rerankq.models.scripts import Literacy
from rerankq.prompt_formats import REPLY_TOKENS_PER_LABEL, Profile, Readout
from rerankq.ranking.protocol import Urgency

DEFAULT_CONTEXT_TOKENS = 8192
SHORT_REPLY_TOKENS = 24
PROBE = "Is Paris the capital of France? Answer Yes or No."

Reader = TypeVar("Reader", RemoteScorer, RemoteJudge)


@dataclass(frozen=True)
class RemoteBackend:
    config: ModelConfig
    profile: Profile
    tokenizer: Tokenizer | None
    caller: Caller
    gives_logprobs: bool

    def scorer(self, stage: StageConfig) -> RemoteScorer:
        return self._reader(RemoteScorer, stage)

    def judge(self, stage: StageConfig) -> RemoteJudge:
        return self._reader(RemoteJudge, stage)

    def _reader(self, kind: type[Reader], stage: StageConfig) -> Reader:
        config, readout = self.config, self._readout(stage)
        form = format_for_stage(self.profile, stage, readout)
        if not form.chat or (form.reply_start and readout == "logits"):
            raise ModelError(
                "its profile's prompt is not a plain chat turn, which is all that a server takes"
            )
        labels = stage.group_size if stage.mode == "listwise" else 0
        reply_tokens = 1 if readout == "logits" else SHORT_REPLY_TOKENS + REPLY_TOKENS_PER_LABEL * labels
        context = config.context_tokens or self.profile.context_tokens or DEFAULT_CONTEXT_TOKENS
        identity = config.model, config.revision, config.base_url, config.params, config.tokenizer
        return kind(
            name=f"{config.model}@{config.revision}" if config.revision else config.model,
            stage=stage,
            form=form,
            reads_logprobs=readout == "logits",
            reply_tokens=reply_tokens,
            wording=Wording(form, self.tokenizer, context - reply_tokens, stage.group_size),
            caller=self.caller,
            literacy=Literacy.named(config.scripts or ["any"]),
            # With no revision, nothing would show that the server's model has changed.
            fingerprint=fingerprint(form, *identity, readout, context) if config.revision else None,
        )

    def _readout(self, stage: StageConfig) -> Readout:
        usual = self.profile.listwise_readout if stage.mode == "listwise" else None
        readout = stage.readout or usual or ("logits" if self.gives_logprobs else "text")
        if readout == "logits" and not self.gives_logprobs:
            raise ModelError('its server gives no log-probabilities, so it needs readout = "text"')
        return readout


async def open_remote(model: ModelConfig, config: Config, resources: AsyncExitStack) -> RemoteBackend:
    profile = named_profile(model.profile or "chat", config.profiles)
    tokenizer = await asyncio.to_thread(open_tokenizer, model.tokenizer) if model.tokenizer else None
    server = Server(model)
    resources.push_async_callback(server.close)
    gives_logprobs = await _probe(server)
    if (listed := await server.listed_models()) and model.model not in listed:
        log.warning("the server answers, but does not list this model", model=model.model, listed=listed[:10])
    log.info("model reached", model=model.model, gives_logprobs=gives_logprobs)
    caller = Caller(server, model, share_calls=config.cache.enabled)
    return RemoteBackend(model, profile, tokenizer, caller, gives_logprobs)


async def _probe(server: Server) -> bool:
    """Whether the first token's log-probabilities hold the answer. Raises if the server will not serve."""
    urgency = Urgency(time.monotonic())
    try:
        try:
            reply = await server.ask(Ask(None, PROBE, 1, wants_logprobs=True), urgency)
        except ServerError as error:
            # Some servers refuse the option. Any other failure must not pass for that.
            if not error.blames_the_prompt:
                raise
            reply = await server.ask(Ask(None, PROBE, SHORT_REPLY_TOKENS, wants_logprobs=False), urgency)
    except ServerError as error:
        raise ModelError(f"its server failed with {error}") from None
    likeliest = reply._replace(logprobs=sorted(reply.logprobs, key=lambda top: -top[1])[:1])
    return answer_logprobs(likeliest, ["Yes", "No"]) is not None
