"""Stands between a ranking method and its model: keeps each answer with its cost, and replays it."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import orjson

from rerankq.concurrency import for_each
from rerankq.offline.running.store import Store, key_of
from rerankq.offline.running.tracing import Cost, traces
from rerankq.ranking.protocol import Comparison, Scoresheet

Ask = Callable[[Scoresheet, list[Comparison]], Awaitable[None]]


@dataclass(frozen=True)
class Recorder:
    """A pointwise score counts here as a comparison of one passage."""

    store: Store
    identity: str
    is_pinned: bool
    """Whether `identity` changes whenever the model does."""
    server_slots: int | None
    """A server is asked for each input apart, so that each reply is kept as soon as it is paid for."""
    replays: bool

    async def fill(self, sheet: Scoresheet, comparisons: list[Comparison], ask: Ask) -> None:
        missing = [each for each in comparisons if not (self.replays and self._replay(sheet, each))]
        if self.server_slots:
            at_once = min(len(missing), self.server_slots)
            await for_each(missing, lambda each: self._record(sheet, [each], ask), at_once)
        elif missing:
            await self._record(sheet, missing, ask)

    def _replay(self, sheet: Scoresheet, comparison: Comparison) -> bool:
        if (stored := self.store.get(self._key(sheet, comparison), lasting=self.is_pinned)) is None:
            return False
        comparison.weights, comparison.truncated, comparison.query_truncated, fields = orjson.loads(stored)
        if comparison.weights is None:
            sheet.failure = "model_error"
            sheet.unusable += comparison.positions
        _charge([comparison], cost := Cost(**fields))
        self.store.calls_reused += cost.calls
        return True

    async def _record(self, sheet: Scoresheet, comparisons: list[Comparison], ask: Ask) -> None:
        failures = sheet.failed_in_a_row
        own = Scoresheet(sheet.question, sheet.passages, sheet.urgency, failed_in_a_row=failures)
        try:
            await ask(own, comparisons)
        finally:
            sheet.failure = sheet.failure or own.failure
            sheet.unusable += own.unusable
            sheet.failed_in_a_row = (
                own.failed_in_a_row and sheet.failed_in_a_row + own.failed_in_a_row - failures
            )
            self._keep(own, comparisons)

    def _keep(self, own: Scoresheet, comparisons: list[Comparison]) -> None:
        trace, now = traces.get()[-1], time.perf_counter()
        cost = Cost(now - trace.timed_until, own.calls, own.replies, own.repaired)
        trace.timed_until = now
        # The stage's own clock has these seconds already.
        _charge(comparisons, replace(cost, seconds=0))
        # A reply that was unusable is an answer too. One that was stopped halfway is not.
        answered = [
            each for each in comparisons if (each.weights or own.repaired) and own.failure != "deadline"
        ]
        answers = {
            self._key(own, each): orjson.dumps(
                [each.weights, each.truncated, each.query_truncated, cost / len(answered)]
            )
            for each in answered
        }
        self.store.put(answers, lasting=self.is_pinned)
        self.store.calls_made += own.calls
        self.store.has_gaps |= len(answered) < len(comparisons)

    def _key(self, sheet: Scoresheet, comparison: Comparison) -> bytes:
        texts = [sheet.passages[position].text for position in comparison.positions]
        return key_of(self.identity, *sheet.question, texts)


def _charge(comparisons: list[Comparison], cost: Cost) -> None:
    trace = traces.get()[-1]
    trace.cost += cost
    if cost.repaired:
        trace.doubtful.update(trace.order[position] for each in comparisons for position in each.positions)
