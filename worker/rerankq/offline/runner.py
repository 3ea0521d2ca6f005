"""Runs requests through the serving pipelines for the offline commands, with every model call stored."""

import asyncio
import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path
from pydantic import TypeAdapter

from rerankq.concurrency import for_each
from rerankq.config import Config
from rerankq.console import print_note, progress
from rerankq.offline.datasets import ErrorCollector
from rerankq.offline.replay import RELEASE, CallStore, StageTrace, open_store, recorded, traces
from rerankq.ranking.pipeline import Stage
from rerankq.reranker import Reranker
from rerankq_client.errors import ConfigError
from rerankq_client.messages import Request


@dataclass(frozen=True)
class RunOptions:
    """How model calls are made and reused."""

    store: Path | None = None
    fresh: bool = False
    deadlines: bool = False
    concurrency: int = 1


@dataclass(frozen=True)
class Session:
    """One run of a command. If it is interrupted, running the command again resumes it."""

    options: RunOptions
    store: CallStore
    errors: ErrorCollector = field(default_factory=ErrorCollector)


@contextlib.contextmanager
def open_session(options: RunOptions) -> Iterator[Session]:
    path = options.store or user_cache_path("rerankq") / "calls.sqlite"
    with open_store(path, fresh=options.fresh or options.deadlines) as store:
        yield Session(options, store)
    print_note(
        f"{store.calls_made:,.0f} model calls were made, and {store.calls_reused:,.0f} reused from {path}"
    )


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a pipeline did with one request."""

    served: dict[int, float | None]
    """The `relevance_score` of each result by its index, best first, whatever the request's `top_n`."""
    stages: list[StageTrace]
    fault: str | None
    """Why the result is not `ok`."""


OUTCOME = TypeAdapter(Outcome)


@dataclass(frozen=True)
class PipelineRunner:
    """The serving pipelines, with a blocking interface."""

    reranker: Reranker
    loop: asyncio.Runner
    session: Session

    def run(self, pipeline: str, requests: Sequence[Request], activity: str) -> list[Outcome]:
        options = self.session.options
        outcomes: dict[int, Outcome] = {}
        rank = self._rank_once if options.deadlines else self._rank
        changes: dict[str, object] = {"pipeline": pipeline, "top_n": None, "return_documents": False}
        if not options.deadlines:
            changes |= {"deadline_ms": None, "deadline_at": None}

        async def run_one(number: int) -> None:
            outcomes[number] = await rank(requests[number].model_copy(update=changes))
            advance()

        with progress(activity, len(requests)) as advance:
            self.loop.run(for_each(range(len(requests)), run_one, options.concurrency))
        for fault, count in Counter(each.fault for each in outcomes.values() if each.fault).items():
            self.session.errors.add(f"{activity}: {count} of {len(requests)} results are not ok: {fault}")
        return [outcomes[number] for number in range(len(requests))]

    def stages(self, pipeline: str) -> list[Stage]:
        return self.reranker.pipelines[pipeline].stages

    async def _rank(self, request: Request) -> Outcome:
        stages: list[StageTrace] = []
        traces.set(stages)
        result = await self.reranker.submit(request)
        if result.error:
            order = list(range(len(request.documents)))
            untouched = [StageTrace(order) for _ in self.stages(request.pipeline)]
            return Outcome(dict.fromkeys(order), untouched, result.error.message)
        return Outcome({each.index: each.relevance_score for each in result.results}, stages, result.reason)

    async def _rank_once(self, request: Request) -> Outcome:
        """Ranks under a deadline, and stores the whole outcome. A replayed call would meet any deadline."""
        key = hashlib.sha256(
            RELEASE.encode() + self.reranker.config.model_dump_json().encode() + request.to_json()
        ).digest()
        if stored := self.session.store.get(key, persistent=False):
            return OUTCOME.validate_json(stored)
        outcome = await self._rank(request)
        self.session.store.put({key: OUTCOME.dump_json(outcome)}, persistent=False)
        return outcome


def with_pipelines(config: Config, names: Sequence[str]) -> Config:
    """A copy with only these pipelines, so that no other model is loaded."""
    if unknown := [name for name in names if name not in config.pipelines]:
        raise ConfigError(f"there is no pipeline {unknown[0]!r}; the pipelines are {list(config.pipelines)}")
    config = config.model_copy(deep=True)
    config.pipelines = {name: config.pipelines[name] for name in names}
    return config


@contextlib.contextmanager
def open_runner(config: Config, session: Session) -> Iterator[PipelineRunner]:
    reranker, deadlines = Reranker(config, tune_process=True), session.options.deadlines
    # The cache would hide what calls cost, and probes have no place in one that workers share.
    reranker.config.cache.enabled = False
    if not deadlines:
        for settings in reranker.config.pipelines.values():
            settings.deadline_ms = None
    # A loop runs only while models do, so that Ctrl-C stops all other work at once.
    with asyncio.Runner() as loop:
        loop.run(reranker.__aenter__())
        try:
            for pipeline in reranker.pipelines.values():
                pipeline.stages[:] = [
                    recorded(stage, config, session.store, replays=not deadlines) for stage in pipeline.stages
                ]
            yield PipelineRunner(reranker, loop, session)
        finally:
            loop.run(reranker.__aexit__())
