"""Ranks in this process. The one place that wires pipelines to models."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

from rerankq.config import Config, ModelConfig, PipelineConfig, load_config
from rerankq.errors import ConfigError
from rerankq.logs import log, without_message
from rerankq.messages import Request, Result, build_request
from rerankq.ranking.cascade import Cascade
from rerankq.ranking.pointwise import PointwiseStage
from rerankq.ranking.protocol import Scorer, Urgency
from rerankq.scheduling.cache import CachedScorer, ScoreCache
from rerankq.scheduling.scheduler import Scheduler

# The margin for delivering a result never takes more than this share of a deadline.
MAX_MARGIN_SHARE = 0.25


class Reranker:
    """Loads its models on entering `async with`. Concurrent calls share forward passes.

    `config` is a `Config` or the path of a TOML file; `model` is as `--model`.
    """

    def __init__(self, config: Config | Path | str | None = None, *, model: str | None = None) -> None:
        self.config = load_config(config, model=model)
        self._pipelines: dict[str, Cascade] = {}
        self._schedulers: dict[str, Scheduler] = {}
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        try:
            cache = await self._open_cache()
            scorers = {
                name: await self._load(self.config.models[name], cache) for name in self.config.models_in_use
            }
        except BaseException:
            await self.__aexit__()
            raise
        self._pipelines = {name: _cascade(config, scorers) for name, config in self.config.pipelines.items()}
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pipelines, self._schedulers = {}, {}
        await self._resources.aclose()

    async def rerank(
        self, query: str, documents: Sequence[str | dict[str, Any] | None], **options: Any
    ) -> Result:
        """Rank `documents`. The options are a request's other fields, such as `top_n` and `deadline_ms`."""
        return await self.submit(build_request(query, documents, **options))

    async def submit(
        self, request: Request, *, sent_at: float | None = None, bulk: bool = False, margin_ms: float = 0
    ) -> Result:
        """Answer a request. Whatever goes wrong with it is reported in the result.

        Its deadline counts from `sent_at` (Unix time), and ranking ends `margin_ms` before that deadline.
        """
        if not self._pipelines:
            raise RuntimeError("use a Reranker inside `async with`, which loads its models")
        if (pipeline := self._pipelines.get(request.pipeline)) is None:
            message = (
                f"there is no pipeline {request.pipeline[:80]!r}; the pipelines are {list(self._pipelines)}"
            )
            return Result.refusing(request, "unknown_pipeline", message)
        if problem := self.config.limits.too_many_documents(len(request.documents)):
            return Result.refusing(request, "too_large", problem)
        try:
            return await pipeline.rank(request, _urgency(request, pipeline.config, sent_at, bulk, margin_ms))
        except Exception as error:
            log.error("ranking failed", id=request.id, error=without_message(error))
            return Result.refusing(
                request, "internal", f"ranking failed with {type(error).__name__}; see the log"
            )

    async def _open_cache(self) -> ScoreCache | None:
        config = self.config.cache
        if not config.enabled:
            return None
        if config.redis_url is None:
            return ScoreCache(config.max_entries, config.ttl_seconds)
        try:
            from rerankq.scheduling.redis_store import RedisStore
        except ModuleNotFoundError as error:
            raise ConfigError("cache.redis_url needs the redis package: pip install redis") from error
        store = RedisStore(
            config.redis_url.get_secret_value(), config.ttl_seconds, config.redis_timeout_ms / 1000
        )
        self._resources.push_async_callback(store.close)
        await store.connect()
        return ScoreCache(config.max_entries, config.ttl_seconds, store)

    async def _load(self, config: ModelConfig, cache: ScoreCache | None) -> Scorer:
        # Imported here because torch takes seconds to load.
        from rerankq.models.devices import choose_device
        from rerankq.models.loading import load_model
        from rerankq.models.local import LocalScorer

        device = str(choose_device(config.device))
        if device not in self._schedulers:
            self._schedulers[device] = Scheduler()
            self._resources.push_async_callback(self._schedulers[device].close)
        scheduler = self._schedulers[device]
        model = await asyncio.get_running_loop().run_in_executor(scheduler.device_thread, load_model, config)
        scorer = LocalScorer(model, scheduler, share_pairs=cache is not None)
        self._resources.callback(scorer.close)
        return CachedScorer(scorer, model.fingerprint, cache) if cache else scorer


def _cascade(config: PipelineConfig, scorers: dict[str, Scorer]) -> Cascade:
    stages = [PointwiseStage(stage, [scorers[name] for name in stage.models]) for stage in config.stages]
    return Cascade(config, stages)


def _urgency(
    request: Request, pipeline: PipelineConfig, sent_at: float | None, bulk: bool, margin_ms: float
) -> Urgency:
    now = time.time()
    sent_at = now if sent_at is None else min(sent_at, now)
    started = time.monotonic() - (now - sent_at)
    allowed_s = request.seconds_allowed(sent_at)
    if allowed_s is None and pipeline.deadline_ms is not None and not bulk:
        allowed_s = pipeline.deadline_ms / 1000
    if allowed_s is None:
        return Urgency(started, None, bulk)
    return Urgency(started, started + allowed_s - min(margin_ms / 1000, MAX_MARGIN_SHARE * allowed_s), bulk)
