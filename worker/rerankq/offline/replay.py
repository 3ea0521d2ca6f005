"""Stores each answer that a model gives with its cost, and replays it, so that no call is paid for twice."""

import contextlib
import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import orjson

from rerankq.cache import score_keys
from rerankq.concurrency import for_each
from rerankq.config import Config, ModelConfig, RemoteModelConfig
from rerankq.ranking.comparator import ComparisonMethod
from rerankq.ranking.pipeline import Candidate, Stage, StageOutcome
from rerankq.ranking.pointwise import Pointwise
from rerankq.ranking.types import (
    Comparison,
    Excerpt,
    Judge,
    Priority,
    RankingMethod,
    Score,
    Scorer,
    ScoreRequest,
    ScoreSink,
)
from rerankq_client.errors import RerankqError
from rerankq_client.messages import Request

# Another release may tokenize or score differently, so it finds none of this one's answers.
RELEASE = version("rerankq")
LOCK_TIMEOUT_S = 60
# These tell servers' models apart if they have no revision, and so no fingerprint.
IDENTIFYING_KEYS = {"model", "base_url", "params", "profile", "tokenizer", "context_tokens"}


class CallStore:
    """Models' answers in an SQLite file, as hashes and numbers with no text.

    A `persistent` answer, whose key includes the model's fingerprint, is kept across runs. Others are deleted
    when their run completes. A `fresh` run reuses only its own answers, to resume.
    """

    def __init__(self, database: sqlite3.Connection, *, fresh: bool) -> None:
        self.calls_made = self.calls_reused = 0.0
        self.has_gaps = False
        self._database = database
        self._fresh = fresh
        self._used_for_this_run: set[bytes] = set()

    def get(self, key: bytes, *, persistent: bool) -> bytes | None:
        query = "SELECT answer FROM answers WHERE key = ?"
        row = self._database.execute(query, [self._storage_key(key, persistent)]).fetchone()
        return row[0] if row else None

    def put(self, answers: Mapping[bytes, bytes], *, persistent: bool) -> None:
        rows = {self._storage_key(key, persistent): answer for key, answer in answers.items()}
        if persistent:
            rows |= answers
        with self._database:
            self._database.executemany("REPLACE INTO answers VALUES (?, ?)", rows.items())

    def end_run(self) -> None:
        """Where calls went unanswered, the same command may yet fill the gaps, so the run is not over."""
        if self._fresh or not self.has_gaps:
            with self._database:
                self._database.executemany("DELETE FROM answers WHERE key = ?", zip(self._used_for_this_run))

    def _storage_key(self, key: bytes, persistent: bool) -> bytes:
        if persistent and not self._fresh:
            return key
        key += b"fresh" if self._fresh else b"unpinned"
        self._used_for_this_run.add(key)
        return key


@contextlib.contextmanager
def open_store(path: Path, *, fresh: bool) -> Iterator[CallStore]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_S)) as database:
            database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, answer BLOB) WITHOUT ROWID"
            )
            store = CallStore(database, fresh=fresh)
            yield store
            store.end_run()
    except sqlite3.Error as error:
        raise RerankqError(f"cannot keep model calls in {path}: {error}") from error


@dataclass(slots=True)
class Cost:
    """What model calls cost. Inputs that ran together share it evenly, so counts need not be whole."""

    seconds: float = 0
    calls: float = 0
    replies: float = 0
    repaired: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.seconds + other.seconds,
            self.calls + other.calls,
            self.replies + other.replies,
            self.repaired + other.repaired,
        )

    def __truediv__(self, count: int) -> "Cost":
        return Cost(self.seconds / count, self.calls / count, self.replies / count, self.repaired / count)


@dataclass(slots=True)
class StageTrace:
    """What a stage did with a request. Candidates are identified by their indexes in the request."""

    order: list[int]
    """Every candidate: as the stage found them while it runs, and then as it left them."""
    scores: dict[int, float] = field(default_factory=dict)
    excerpts: dict[int, Excerpt] = field(default_factory=dict)
    """What was scored of the candidates that did not fit."""
    repaired: set[int] = field(default_factory=set)
    """The candidates about which a reply needed repair, or was unusable."""
    finished: bool = False
    cost: Cost = field(default_factory=Cost)
    """With what stored answers cost when they were given."""
    timed_until: float = 0
    """The moment up to which the stage's time has been shared out among answers."""

    @property
    def valid_scores(self) -> dict[int, float]:
        """Without repaired ones, and without fallback scores."""
        return {index: score for index, score in self.scores.items() if index not in self.repaired}


traces: ContextVar[list[StageTrace]] = ContextVar("traces")
"""Of the request that the current task is ranking. The last is of the stage that is running."""


class TracedStage(Stage):
    """A stage that adds a `StageTrace` to `traces` each time that it runs."""

    async def run(self, request: Request, order: list[Candidate], priority: Priority) -> StageOutcome:
        readable = [candidate.index for candidate in order]
        blank = sorted(set(range(len(request.documents))) - set(readable))
        started = time.perf_counter()
        traces.get().append(trace := StageTrace(readable + blank, timed_until=started))
        outcome = await super().run(request, order, priority)
        name = self.config.name
        trace.cost.seconds += time.perf_counter() - started
        trace.order = [candidate.index for candidate in outcome.order] + blank
        trace.scores = {each.index: each.scores[name] for each in outcome.order if name in each.scores}
        trace.excerpts = {each.index: each.excerpt for each in outcome.order if each.excerpt}
        trace.finished = not outcome.incomplete_reason
        return outcome


@dataclass(slots=True)
class Scoring(Comparison):
    """A comparison of one passage, as which a score is stored."""

    truncated: bool = False
    """A passage with an excerpt was still read whole if its chunks covered it."""


AskModel = Callable[[ScoreRequest, list[Comparison], ScoreSink], Awaitable[None]]


@dataclass(frozen=True)
class CallRecorder:
    """Replays stored answers, and asks the model for the rest. A score is a comparison of one passage."""

    store: CallStore
    identity: str
    persistent: bool
    """Whether `identity` changes whenever the model does."""
    server_concurrency: int | None
    """A server is asked for each input separately, so that each reply is stored as soon as it is paid for."""
    replays: bool

    async def answer(
        self, request: ScoreRequest, comparisons: list[Comparison], sink: ScoreSink, ask: AskModel
    ) -> None:
        missing = [each for each in comparisons if not (self.replays and self._replay(request, each, sink))]
        if self.server_concurrency:
            at_once = min(len(missing), self.server_concurrency)
            await for_each(missing, lambda each: self._record(request, [each], sink, ask), at_once)
        elif missing:
            await self._record(request, missing, sink, ask)

    def _replay(self, request: ScoreRequest, comparison: Comparison, sink: ScoreSink) -> bool:
        [key] = self._keys(request, [comparison])
        if (stored := self.store.get(key, persistent=self.persistent)) is None:
            return False
        answer, cost_fields = orjson.loads(stored)
        answer["excerpts"] = [each and Excerpt(*each) for each in answer["excerpts"]]
        for name in answer.keys() - {"positions"}:
            setattr(comparison, name, answer[name])
        if comparison.scores is None:
            sink.failure = "model_error"
            sink.unusable += comparison.positions
        cost = Cost(**cost_fields)
        _charge([comparison], cost)
        self.store.calls_reused += cost.calls
        return True

    async def _record(
        self, request: ScoreRequest, comparisons: list[Comparison], sink: ScoreSink, ask: AskModel
    ) -> None:
        own = ScoreSink()
        try:
            await ask(request, comparisons, own)
        finally:
            sink.failure = sink.failure or own.failure
            sink.unusable += own.unusable
            self._save(request, comparisons, own)

    def _save(self, request: ScoreRequest, comparisons: list[Comparison], own: ScoreSink) -> None:
        trace, now, stats = traces.get()[-1], time.perf_counter(), own.stats
        cost = Cost(now - trace.timed_until, stats.calls, stats.replies, stats.repaired)
        trace.timed_until = now
        # The stage's own clock has these seconds already.
        _charge(comparisons, replace(cost, seconds=0))
        # A reply that was unusable is an answer too. One that was stopped halfway is not.
        answered = [
            each for each in comparisons if (each.scores or stats.repaired) and own.failure != "deadline"
        ]
        answers = {
            key: orjson.dumps([each, cost / len(answered)], default=list)
            for key, each in zip(self._keys(request, answered), answered, strict=True)
        }
        self.store.put(answers, persistent=self.persistent)
        self.store.calls_made += stats.calls
        self.store.has_gaps |= len(answered) < len(comparisons)

    def _keys(self, request: ScoreRequest, comparisons: list[Comparison]) -> list[bytes]:
        inputs = (
            [request.passages[position]._replace(version=None) for position in each.positions]
            for each in comparisons
        )
        return score_keys(self.identity, request.query, inputs)


def _charge(comparisons: list[Comparison], cost: Cost) -> None:
    trace = traces.get()[-1]
    trace.cost += cost
    if cost.repaired:
        trace.repaired.update(trace.order[position] for each in comparisons for position in each.positions)


class RecordedJudge:
    """A judge behind a `CallRecorder`."""

    def __init__(self, judge: Judge, recorder: CallRecorder) -> None:
        self.info = judge.info
        self.expected_seconds = judge.expected_seconds
        self._judge = judge
        self._recorder = recorder

    async def compare(self, request: ScoreRequest, comparisons: list[Comparison], sink: ScoreSink) -> None:
        await self._recorder.answer(request, comparisons, sink, self._judge.compare)


class RecordedScorer:
    """A scorer behind a `CallRecorder`."""

    def __init__(self, scorer: Scorer, recorder: CallRecorder) -> None:
        self.info = scorer.info
        self.expected_seconds = scorer.expected_seconds
        self._scorer = scorer
        self._recorder = recorder

    async def score(self, request: ScoreRequest, sink: ScoreSink) -> None:
        singles = {position: Scoring([position]) for position in request.passages}
        try:
            await self._recorder.answer(request, list(singles.values()), sink, self._ask)
        finally:
            for position, single in singles.items():
                if single.scores:
                    sink.scores[position] = Score(
                        single.scores[0], single.truncated, single.query_truncated, single.excerpts[0]
                    )
            # These may still get a fallback score.
            trace = traces.get()[-1]
            trace.repaired.update(trace.order[position] for position in sink.unusable)

    async def _ask(self, request: ScoreRequest, singles: list[Comparison], sink: ScoreSink) -> None:
        by_position = {single.positions[0]: single for single in singles}
        try:
            await self._scorer.score(request.only(by_position), sink)
        finally:
            for position, score in sink.scores.items():
                single = by_position[position]
                assert isinstance(single, Scoring)
                single.scores, single.excerpts = [score.value], [score.excerpt]
                single.truncated, single.query_truncated = score.truncated, score.query_truncated


def recorded(stage: Stage, config: Config, store: CallStore, *, replays: bool) -> TracedStage:
    """The same stage, with a recorder in front of each of its models."""

    def with_recorder(method: RankingMethod, model: ModelConfig) -> RankingMethod:
        fingerprint = method.model.info.fingerprint
        identity = fingerprint or model.model_dump_json(include=IDENTIFYING_KEYS) + repr(config.profiles)
        recorder = CallRecorder(
            store,
            identity=repr(
                (RELEASE, identity, stage.config.mode, stage.config.readout, stage.config.group_size)
            ),
            persistent=fingerprint is not None,
            server_concurrency=model.max_concurrency if isinstance(model, RemoteModelConfig) else None,
            replays=replays,
        )
        if isinstance(method, Pointwise):
            return replace(method, model=RecordedScorer(method.model, recorder))
        assert isinstance(method, ComparisonMethod)
        return replace(method, model=RecordedJudge(method.model, recorder))

    models = [config.models[name] for name in stage.config.models]
    return TracedStage(stage.config, list(map(with_recorder, stage.methods, models)), stage.calibration)
