"""The serving pipelines, as the offline commands run them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from rerankq.concurrency import for_each
from rerankq.config import Config
from rerankq.errors import ConfigError
from rerankq.messages import Request
from rerankq.offline.console import progress
from rerankq.offline.running.recorded_models import recorded
from rerankq.offline.running.session import Session
from rerankq.offline.running.store import key_of
from rerankq.offline.running.tracing import StageTrace, traces
from rerankq.ranking.stage import Stage
from rerankq.reranker import Reranker


@dataclass(frozen=True, slots=True)
class Outcome:
    served: dict[int, float | None]
    """The `relevance_score` of each result by its index, best first, whatever the request's `top_n`."""
    stages: list[StageTrace]
    fault: str | None
    """Why the result is not `ok`."""


OUTCOME = TypeAdapter(Outcome)


@dataclass(frozen=True)
class Bench:
    reranker: Reranker
    runner: asyncio.Runner
    session: Session

    def run(self, pipeline: str, requests: Sequence[Request], activity: str) -> list[Outcome]:
        conditions = self.session.conditions
        outcomes: dict[int, Outcome] = {}
        rank = self._rank_once if conditions.deadlines else self._rank
        changes: dict[str, object] = {"pipeline": pipeline, "top_n": None, "return_documents": False}
        if not conditions.deadlines:
            changes |= {"deadline_ms": None, "deadline_at": None}

        async def run_one(number: int) -> None:
            outcomes[number] = await rank(requests[number].model_copy(update=changes))
            advance()

        with progress(activity, len(requests)) as advance:
            self.runner.run(for_each(range(len(requests)), run_one, conditions.concurrency))
        for fault, count in Counter(each.fault for each in outcomes.values() if each.fault).items():
            self.session.complaints.add(f"{activity}: {count} of {len(requests)} results are not ok: {fault}")
        return [outcomes[number] for number in range(len(requests))]

    def stages(self, pipeline: str) -> list[Stage]:
        return self.reranker.pipelines[pipeline].stages

    async def _rank(self, request: Request) -> Outcome:
        traces.set(stages := list[StageTrace]())
        result = await self.reranker.submit(request)
        if result.error:
            order = list(range(len(request.documents)))
            untouched = [StageTrace(order) for _ in self.stages(request.pipeline)]
            return Outcome(dict.fromkeys(order), untouched, result.error.message)
        return Outcome({each.index: each.relevance_score for each in result.results}, stages, result.reason)

    async def _rank_once(self, request: Request) -> Outcome:
        """A replayed answer would meet any deadline, so under deadlines only whole outcomes are kept."""
        key = key_of(self.reranker.config.model_dump_json(), request.to_json().decode())
        if stored := self.session.store.get(key, lasting=False):
            return OUTCOME.validate_json(stored)
        outcome = await self._rank(request)
        self.session.store.put({key: OUTCOME.dump_json(outcome)}, lasting=False)
        return outcome


def with_pipelines(config: Config, names: Sequence[str]) -> Config:
    """A copy with only these pipelines, so that no other model is loaded."""
    if unknown := [name for name in names if name not in config.pipelines]:
        raise ConfigError(f"there is no pipeline {unknown[0]!r}; the pipelines are {list(config.pipelines)}")
    config = config.model_copy(deep=True)
    config.pipelines = {name: config.pipelines[name] for name in names}
    return config


@contextlib.contextmanager
def open_bench(config: Config, session: Session) -> Iterator[Bench]:
    reranker, deadlines = Reranker(config), session.conditions.deadlines
    # The cache would hide what calls cost, and probes have no place in one that workers share.
    reranker.config.cache.enabled = False
    if not deadlines:
        for settings in reranker.config.pipelines.values():
            settings.deadline_ms = None
    # A loop runs only while models do, so that Ctrl-C stops all other work at once.
    with asyncio.Runner() as runner:
        runner.run(reranker.__aenter__())
        try:
            for pipeline in reranker.pipelines.values():
                pipeline.stages[:] = [
                    recorded(stage, config, session.store, replays=not deadlines) for stage in pipeline.stages
                ]
            yield Bench(reranker, runner, session)
        finally:
            runner.run(reranker.__aexit__())
