"""The in-process reranker, on which every front end is built, and the wiring of pipelines to models."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from rerankq.backends.base import Backend, naming_model
from rerankq.cache import CachedScorer, ScoreCache, open_cache
from rerankq.concurrency import backoff_delays, for_each
from rerankq.config import (
    ChatModelConfig,
    Config,
    ListwiseConfig,
    ModelConfig,
    PairwiseConfig,
    PipelineConfig,
    PointwiseConfig,
    SetwiseConfig,
    StageConfig,
    load_config,
)
from rerankq.logs import log, request_id, without_message
from rerankq.ranking.calibration import Calibration, calibration_fingerprints, load_calibration
from rerankq.ranking.listwise import Listwise
from rerankq.ranking.pairwise import Pairwise, Setwise
from rerankq.ranking.pipeline import Pipeline, Stage
from rerankq.ranking.pointwise import Pointwise
from rerankq.ranking.types import (
    ModelError,
    ModelUnavailableError,
    Priority,
    RankingMethod,
    UnavailableMethod,
)
from rerankq.routing import find_pipeline, pipelines_for_model, unknown_pipeline_message
from rerankq.scheduler.scheduler import SchedulerPool
from rerankq.scheduler.types import BatchReport
from rerankq_client.documents import absent_fields
from rerankq_client.errors import RerankqError, needing_extra
from rerankq_client.headers import Headers
from rerankq_client.messages import Document, Request, Result, build_request, too_many_documents

if TYPE_CHECKING:
    from rerankq.engines.registry import EngineFactory

# The margin for delivering a result never takes more than this share of a deadline.
MAX_MARGIN_SHARE = 0.25
# Building and serializing a huge result takes time that its deadline must cover.
RESULT_SECONDS_PER_DOCUMENT = 15e-6
ARROW_ROWS_IN_FLIGHT = 64
FIRST_RECONNECT_S, MAX_RECONNECT_S, RECONNECT_JITTER = 0.5, 10, 0.25


class Ranker(Protocol):
    """What a front end, such as the Kafka worker, needs of a `Reranker`."""

    async def submit(self, request: Request, *, sent_at: float, bulk: bool, margin_ms: float) -> Result:
        """Raises only `DeviceError`, and may be cancelled."""


@dataclass(frozen=True, slots=True)
class CompletedRequest:
    """What a front end reports to monitoring once a result has been delivered."""

    request: Request | None
    """None if the message held no valid request."""
    result: Result
    headers: Headers
    """The request's headers, which may continue a trace."""
    bulk: bool
    sent_at: float
    """The request's timestamp, in Unix time."""


class Reranker:
    """An in-process reranker, which loads its models on entering `async with`. Calls share forward passes.

    `config` is a `Config` or the path of a TOML file, and `model` is as `--model`.
    `tune_process` lets engines change settings of the whole process for speed, as the commands do.
    `on_batch` is called on the event loop after each forward pass. `engines` replaces the table of engines.
    With `allow_outage`, a model whose server is down does not fail the start: its stages give `model_error`
    until the server is back and has passed the start-up checks.
    """

    def __init__(
        self,
        config: Config | Path | str | None = None,
        *,
        model: str | None = None,
        tune_process: bool = False,
        on_batch: Callable[[BatchReport], None] | None = None,
        engines: "Sequence[EngineFactory] | None" = None,
        allow_outage: bool = False,
    ) -> None:
        self.config = load_config(config, model=model)
        self.pipelines: dict[str, Pipeline] = {}
        self._tune_process = tune_process
        self._engines = engines
        self._allow_outage = allow_outage
        self._reconnections: list[asyncio.Task[None]] = []
        self._schedulers = SchedulerPool(on_batch)
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        config = self.config
        async with AsyncExitStack() as resources:
            resources.push_async_callback(self._schedulers.close)
            cache = await open_cache(config.cache, resources)
            pipelines = {
                name: Pipeline(pipeline, [Stage(stage, []) for stage in pipeline.stages])
                for name, pipeline in config.pipelines.items()
            }
            stages = [stage for pipeline in pipelines.values() for stage in pipeline.stages]
            for name in config.models_in_use:
                backend = await self._open_backend(config.models[name], resources)
                own_stages = [stage for stage in stages if name in stage.config.models]
                await self._start_model(ModelBinding(name, backend, own_stages, cache), resources)
            self.pipelines = pipelines
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.pipelines = {}
        await self._resources.aclose()

    async def watch(self) -> None:
        """Raises `DeviceError` once a device is lost or stuck. Never returns.

        Raises `ModelError` if a server that was down at the start comes back, and fails its checks.
        """
        devices = asyncio.create_task(self._schedulers.health.watch())
        try:
            await asyncio.gather(devices, *map(asyncio.shield, self._reconnections))
        finally:
            devices.cancel()

    async def rerank(self, query: str, documents: Sequence[Document], **options: Any) -> Result:
        """Ranks `documents`. The options are a request's other fields, such as `top_n` and `deadline_ms`."""
        return await self.submit(build_request(query, documents, **options))

    async def submit(
        self, request: Request, *, sent_at: float | None = None, bulk: bool = False, margin_ms: float = 0
    ) -> Result:
        """Answers a request. Whatever goes wrong with it is reported in the result.

        Its deadline counts from `sent_at` (Unix time), and ranking ends `margin_ms` before that deadline.
        Raises `DeviceError` if a device has failed, so that another process can give a better answer.
        """
        if not self.pipelines:
            raise RuntimeError("use a Reranker inside `async with`, which loads its models")
        if (name := find_pipeline(self.config, request)) is None:
            return Result.refusing(
                request, "unknown_pipeline", unknown_pipeline_message(self.config, request)
            )
        if name != request.pipeline:
            request = request.model_copy(update={"pipeline": name})
        if problem := too_many_documents(len(request.documents), self.config.limits.max_documents):
            return Result.refusing(request, "too_large", problem)
        logged_as = request_id.set(request.id)
        try:
            priority = _priority(request, self.pipelines[name].config, sent_at, bulk, margin_ms)
            result = await self._rank(request, priority)
        except Exception as error:
            log.error("ranking failed", error=without_message(error))
            result = Result.refusing(
                request, "internal", f"ranking failed with {type(error).__name__}; see the log"
            )
        finally:
            request_id.reset(logged_as)
        self._schedulers.health.check()
        return result

    async def score_columns(self, queries: Any, candidates: Any, **options: Any) -> Any:
        """Scores an Arrow column of queries against one of lists of documents, as bulk work.

        Returns a list array of relevance scores in input order, with null where there is none. Needs pyarrow.
        """
        with needing_extra("arrow", "score_columns"):
            import pyarrow as pa
        if len(queries) != len(candidates):
            raise ValueError(f"there are {len(queries)} queries, but {len(candidates)} lists of candidates")
        scores: list[list[float | None] | None] = [None] * len(queries)

        async def score_row(row: int) -> None:
            if queries[row].is_valid and candidates[row].is_valid:
                try:
                    request = build_request(queries[row].as_py(), candidates[row].as_py(), **options)
                    scores[row] = _scores_in_input_order(request, await self.submit(request, bulk=True))
                except ValueError as error:
                    raise ValueError(f"row {row}: {error}") from error

        await for_each(range(len(queries)), score_row, ARROW_ROWS_IN_FLIGHT)
        return pa.array(scores, type=pa.list_(pa.float64()))

    async def _rank(self, request: Request, priority: Priority) -> Result:
        """Runs the request's pipeline, and warns of each option that was not followed."""
        pipeline, top_n = self.pipelines[request.pipeline], request.top_n or None
        cuts_left = request.truncation_direction.lower() == "left"
        if request.truncate and not cuts_left:
            result, is_cut = await pipeline.rank(request, priority), False
        else:
            # A document may miss the top because it was cut.
            result = await pipeline.rank(request.model_copy(update={"top_n": None}), priority)
            is_cut = "query_truncated" in result.warnings or any(each.truncated for each in result.results)
            result.results = result.results[:top_n]
        model, rank_fields, spans = request.model, request.rank_fields, request.relevant_spans
        warnings = {
            "model_ignored": model and request.pipeline not in pipelines_for_model(self.config, model),
            "rank_field_missing": rank_fields and absent_fields(request.documents, rank_fields),
            "raw_scores_ignored": request.raw_scores,
            "relevant_spans_ignored": spans and spans.get("mode") != "disabled",
            "return_embeddings_ignored": request.return_embeddings,
            "truncate_ignored": is_cut and not request.truncate,
            "truncation_direction_ignored": is_cut and cuts_left,
        }
        if any(warnings.values()):
            result.warnings = sorted([*result.warnings, *filter(warnings.get, warnings)])
        return result

    async def _start_model(self, binding: "ModelBinding", resources: AsyncExitStack) -> None:
        try:
            await binding.connect()
        except ModelUnavailableError as error:
            if not self._allow_outage:
                raise
            binding.mark_unavailable()
            log.error(
                "a model's server is unavailable; its stages give model_error until it is back",
                model=binding.backend.config.model,
                error=str(error),
            )
            self._reconnections.append(asyncio.create_task(binding.reconnect()))
            resources.push_async_callback(self._end_reconnection)

    async def _end_reconnection(self) -> None:
        task = self._reconnections.pop()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    async def _open_backend(self, model: ModelConfig, resources: AsyncExitStack) -> Backend:
        # Each back end is imported only if it is used, since torch takes seconds to load.
        with naming_model(model.model):
            if isinstance(model, ChatModelConfig):
                from rerankq.backends.remote.chat import open_chat_backend

                return await open_chat_backend(model, self.config, resources)
            from rerankq.backends.local.model import open_local_model

            return await open_local_model(
                model,
                self.config,
                self._schedulers,
                resources,
                engines=self._engines,
                tune_process=self._tune_process,
            )


def effective_deadline_s(
    request: Request, pipeline: PipelineConfig, sent_at: float, *, bulk: bool
) -> float | None:
    """The seconds that a request has from `sent_at`: by its own deadline, or if live by its pipeline's."""
    allowed_s = request.seconds_allowed(sent_at)
    if allowed_s is None and pipeline.deadline_ms is not None and not bulk:
        return pipeline.deadline_ms / 1000
    return allowed_s


def seconds_allowed(config: Config, request: Request, sent_at: float, *, bulk: bool) -> float | None:
    """As `effective_deadline_s`, in the request's pipeline. 0 if it has none, and so is refused at once."""
    name = find_pipeline(config, request)
    return 0 if name is None else effective_deadline_s(request, config.pipelines[name], sent_at, bulk=bulk)


def _priority(
    request: Request, pipeline: PipelineConfig, sent_at: float | None, bulk: bool, margin_ms: float
) -> Priority:
    now = time.time()
    sent_at = now if sent_at is None else min(sent_at, now)
    started = time.monotonic() - (now - sent_at)
    allowed_s = effective_deadline_s(request, pipeline, sent_at, bulk=bulk)
    if allowed_s is None:
        return Priority(started, None, bulk)
    margin_s = margin_ms / 1000 + RESULT_SECONDS_PER_DOCUMENT * len(request.documents)
    return Priority(started, started + allowed_s - min(margin_s, MAX_MARGIN_SHARE * allowed_s), bulk)


def _scores_in_input_order(request: Request, result: Result) -> list[float | None]:
    if result.error:
        raise ValueError(result.error.message)
    found = {ranked.index: ranked.relevance_score for ranked in result.results}
    return [found.get(index) for index in range(len(request.documents))]


# From settings to stages


@dataclass(frozen=True)
class ModelBinding:
    """Gives one model's ranking methods to the stages that use it."""

    name: str
    backend: Backend
    stages: list[Stage]
    cache: ScoreCache | None

    async def connect(self) -> None:
        """Runs the start-up checks. No stage gets the model unless it passes them for all."""
        with naming_model(self.backend.config.model):
            backend = await self.backend.connect()
        built = [_build_with_calibration(stage.config, backend) for stage in self.stages]
        if backend.config.self_check:
            for stage, (method, _) in zip(self.stages, built, strict=True):
                with _naming_stage(stage.config, backend):
                    await method.self_check()
        # The cache is added only now, so that it cannot answer the self-check for the model.
        for stage, (method, calibration) in zip(self.stages, built, strict=True):
            stage.set_method(self.name, self._cached(method), calibration)

    async def reconnect(self) -> None:
        """Tries `connect` for as long as the server is unavailable."""
        model = self.backend.config.model
        for delay_s in backoff_delays(FIRST_RECONNECT_S, MAX_RECONNECT_S, RECONNECT_JITTER):
            await asyncio.sleep(delay_s)
            try:
                await self.connect()
            except ModelUnavailableError:
                continue
            except RerankqError as error:
                log.error("a model's server is back, but cannot be used", model=model, error=str(error))
                raise
            log.info("a model's server is back, and has passed the start-up checks", model=model)
            return

    def mark_unavailable(self) -> None:
        """Makes the stages give `model_error`. Raises for settings that are wrong with any server."""
        for stage in self.stages:
            errors = []
            for variant in self.backend.variants():
                try:
                    method, calibration = _build_with_calibration(stage.config, variant)
                except ModelError as error:
                    errors.append(error)
                else:
                    stage.set_method(self.name, UnavailableMethod(method.model), calibration)
                    break
            else:
                raise errors[0]

    def _cached(self, method: RankingMethod) -> RankingMethod:
        if self.cache and isinstance(method, Pointwise) and (fingerprint := method.model.info.fingerprint):
            return replace(method, model=CachedScorer(method.model, fingerprint, self.cache))
        return method


def _naming_stage(stage: StageConfig, backend: Backend) -> AbstractContextManager[None]:
    return naming_model(backend.config.model, f" in the {stage.mode} stage {stage.name!r}")


def _build_with_calibration(stage: StageConfig, backend: Backend) -> tuple[RankingMethod, Calibration | None]:
    with _naming_stage(stage, backend):
        method = build_method(stage, backend)
        if isinstance(stage, PointwiseConfig) and stage.calibration:
            fingerprints = calibration_fingerprints(stage, method.model.info.calibration_fingerprints)
            return method, load_calibration(stage.calibration, fingerprints)
    return method, None


def build_method(stage: StageConfig, backend: Backend) -> RankingMethod:
    match stage:
        case PointwiseConfig():
            return Pointwise(backend.scorer(stage), stage)
        case ListwiseConfig():
            return Listwise(backend.judge(stage), stage)
        case PairwiseConfig():
            return Pairwise(backend.judge(stage), stage)
        case SetwiseConfig():
            return Setwise(backend.judge(stage), stage)
