"""Ranks in this process. `rank` and the worker are built on it."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

from rerankq.config import Config, PipelineConfig
from rerankq.config.loading import load_config
from rerankq.extras import needing_extra
from rerankq.logs import log, request_id, without_message
from rerankq.messages import Request, Result, build_request
from rerankq.pipelines import open_pipelines
from rerankq.ranking.cascade import Cascade
from rerankq.ranking.protocol import Urgency
from rerankq.scheduling.jobs import BatchReport
from rerankq.scheduling.scheduler import Schedulers

# The margin for delivering a result never takes more than this share of a deadline.
MAX_MARGIN_SHARE = 0.25
# Building and writing out a huge result takes time that its deadline must cover.
RESULT_SECONDS_PER_DOCUMENT = 15e-6


class Reranker:
    """Loads its models on entering `async with`. Concurrent calls share forward passes.

    `config` is a `Config` or the path of a TOML file; `model` is as `--model`. `on_batch` is told of each
    forward pass, on the event loop.
    """

    def __init__(
        self,
        config: Config | Path | str | None = None,
        *,
        model: str | None = None,
        on_batch: Callable[[BatchReport], None] | None = None,
    ) -> None:
        self.config = load_config(config, model=model)
        self.pipelines: dict[str, Cascade] = {}
        self._schedulers = Schedulers(on_batch)
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as resources:
            resources.push_async_callback(self._schedulers.close)
            self.pipelines = await open_pipelines(self.config, self._schedulers, resources)
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.pipelines = {}
        await self._resources.aclose()

    async def watch(self) -> None:
        """Raise `DeviceError` once a device is lost or stuck. Never returns."""
        await self._schedulers.health.watch()

    async def rerank(
        self, query: str, documents: Sequence[str | dict[str, Any] | None], **options: Any
    ) -> Result:
        """Rank `documents`. The options are a request's other fields, such as `top_n` and `deadline_ms`."""
        return await self.submit(build_request(query, documents, **options))

    async def score_columns(self, queries: Any, candidates: Any, **options: Any) -> Any:
        """Score an Arrow column of queries against one of lists of documents, as bulk work.

        Returns a list array of relevance scores in input order, with null where there is none. Needs pyarrow.
        """
        with needing_extra("arrow", "score_columns"):
            from rerankq.columns import score_columns

        return await score_columns(functools.partial(self.submit, bulk=True), queries, candidates, options)

    async def submit(
        self, request: Request, *, sent_at: float | None = None, bulk: bool = False, margin_ms: float = 0
    ) -> Result:
        """Answer a request. Whatever goes wrong with it is reported in the result.

        Its deadline counts from `sent_at` (Unix time), and ranking ends `margin_ms` before that deadline.
        Raises `DeviceError` if a device has failed, so that another process can give a better answer.
        """
        if not self.pipelines:
            raise RuntimeError("use a Reranker inside `async with`, which loads its models")
        if (pipeline := self.pipelines.get(request.pipeline)) is None:
            message = (
                f"there is no pipeline {request.pipeline[:80]!r}; the pipelines are {list(self.pipelines)}"
            )
            return Result.refusing(request, "unknown_pipeline", message)
        if problem := self.config.limits.too_many_documents(len(request.documents)):
            return Result.refusing(request, "too_large", problem)
        logged_as = request_id.set(request.id)
        try:
            result = await pipeline.rank(
                request, _urgency(request, pipeline.config, sent_at, bulk, margin_ms)
            )
        except Exception as error:
            log.error("ranking failed", error=without_message(error))
            message = f"ranking failed with {type(error).__name__}; see the log"
            result = Result.refusing(request, "internal", message)
        finally:
            request_id.reset(logged_as)
        self._schedulers.health.check()
        return result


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
    margin_s = margin_ms / 1000 + RESULT_SECONDS_PER_DOCUMENT * len(request.documents)
    return Urgency(started, started + allowed_s - min(margin_s, MAX_MARGIN_SHARE * allowed_s), bulk)
