"""Builds pipelines from a configuration: the one place that wires ranking methods to models."""

import contextlib
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Protocol

from rerankq.config import CacheConfig, Config, ModelConfig, StageConfig
from rerankq.errors import ModelError, on_one_line
from rerankq.extras import needing_extra
from rerankq.ranking.calibration import Calibration, fingerprints_of, load_calibration
from rerankq.ranking.cascade import Cascade
from rerankq.ranking.ordering import Ordering
from rerankq.ranking.pointwise import Pointwise
from rerankq.ranking.protocol import Judge, Scorer
from rerankq.ranking.stage import Method, Stage
from rerankq.scheduling.cache import CachedScorer, ScoreCache
from rerankq.scheduling.scheduler import Schedulers


class Backend(Protocol):
    """A model that stages share. Each method raises `ModelError` if the model cannot serve the stage."""

    def scorer(self, stage: StageConfig) -> Scorer: ...

    def judge(self, stage: StageConfig) -> Judge: ...


async def open_pipelines(
    config: Config, schedulers: Schedulers, resources: AsyncExitStack
) -> dict[str, Cascade]:
    """Load and prove every model in use. What must be closed afterwards goes on `resources`."""
    cache = await _open_cache(config.cache, resources)
    backends: dict[str, Backend] = {}
    for name in config.models_in_use:
        with _blaming(config.models[name]):
            backends[name] = await _open_backend(config.models[name], config, schedulers, resources)

    async def build(stage: StageConfig) -> Stage:
        methods = [await _method(backends[name], config.models[name], stage, cache) for name in stage.models]
        return Stage(stage, methods, _calibration(backends[stage.use], config.models[stage.use], stage))

    return {
        name: Cascade(pipeline, [await build(stage) for stage in pipeline.stages])
        for name, pipeline in config.pipelines.items()
    }


async def _open_backend(
    model: ModelConfig, config: Config, schedulers: Schedulers, resources: AsyncExitStack
) -> Backend:
    # Each is imported only if it is used: torch takes seconds to load.
    if model.base_url:
        from rerankq.models.remote.backend import open_remote

        return await open_remote(model, config, resources)
    from rerankq.models.local.backend import open_local

    return await open_local(model, config, schedulers, resources)


async def _method(
    backend: Backend, model: ModelConfig, stage: StageConfig, cache: ScoreCache | None
) -> Method:
    with _blaming(model, f" in the {stage.mode} stage {stage.name!r}"):
        scorer = backend.scorer(stage) if stage.mode == "pointwise" else None
        method: Method = (
            Pointwise(scorer, stage.fallback_score) if scorer else Ordering(backend.judge(stage), stage)
        )
        if model.self_check:
            await method.check()
    # The cache goes in front only now, so that it cannot vouch for the model.
    if scorer and scorer.fingerprint and cache:
        return Pointwise(CachedScorer(scorer, scorer.fingerprint, cache), stage.fallback_score)
    return method


def _calibration(backend: Backend, model: ModelConfig, stage: StageConfig) -> Calibration | None:
    if stage.calibration is None:
        return None
    with _blaming(model, f" in the stage {stage.name!r}"):
        fingerprints = fingerprints_of(stage, backend.scorer(stage).calibration_fingerprints)
        return load_calibration(stage.calibration, fingerprints)


@contextlib.contextmanager
def _blaming(model: ModelConfig, where: str = "") -> Iterator[None]:
    try:
        yield
    except (ModelError, OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot use the model {model.model}{where}: {on_one_line(error)}") from error


async def _open_cache(config: CacheConfig, resources: AsyncExitStack) -> ScoreCache | None:
    if not config.enabled:
        return None
    if config.redis_url is None:
        return ScoreCache(config.max_entries, config.ttl_seconds)
    with needing_extra("redis", "cache.redis_url"):
        from rerankq.scheduling.redis_store import RedisStore
    store = RedisStore(
        config.redis_url.get_secret_value(), config.ttl_seconds, config.redis_timeout_ms / 1000
    )
    resources.push_async_callback(store.close)
    await store.connect()
    return ScoreCache(config.max_entries, config.ttl_seconds, store)
