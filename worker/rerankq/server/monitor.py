"""Monitoring: passes each completed request and each forward pass on to metrics, logs and spans."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import TypeVar, get_args

from cachetools import TTLCache

from rerankq.config import WINNER_WINDOW_QUERIES, Config
from rerankq.logs import log, loggable, without_message
from rerankq.reranker import CompletedRequest
from rerankq.scheduler.types import BatchReport
from rerankq.server.metrics import TRAFFIC_LABELS, Metrics, PipelineMeter
from rerankq_client.errors import needing_extra
from rerankq_client.messages import ErrorCode, Request, Result

# "Order 1234?" and "order 99" are one query.
INSIGNIFICANT = bytes(byte for byte in range(128) if not chr(byte).isalpha())
# Texts are told apart by their start, since megabytes would hold up the event loop.
HASHED_CHARACTERS = 100_000
FAILURE_LOG_INTERVAL_S = 60

T = TypeVar("T")


class Monitor:
    """The observer that a front end and a `Reranker` report to. Its failures are logged, never raised."""

    def __init__(self, config: Config) -> None:
        self.metrics = metrics = Metrics()
        self._config = config
        self._meters = {
            (bulk, name): PipelineMeter(metrics, traffic, name, pipeline)
            for bulk, traffic in TRAFFIC_LABELS.items()
            for name, pipeline in config.pipelines.items()
        }
        # With no pipeline, since a refused request may name any.
        self._errors = {
            (bulk, code): metrics.results.labels(traffic, "", "error", code)
            for bulk, traffic in TRAFFIC_LABELS.items()
            for code in get_args(ErrorCode)
        }
        # One each, so that ok results cannot crowd out the others.
        self._ok_log = ResultLog(config.monitoring.result_logs_per_second)
        self._degraded_log = ResultLog(config.monitoring.result_logs_per_second)
        self._winners = WinnerTracker(config.monitoring.suspicious_wins)
        self._failed_lately: TTLCache[str, bool] = TTLCache(maxsize=10, ttl=FAILURE_LOG_INTERVAL_S)
        self._tracer = None
        if config.monitoring.tracing:
            with needing_extra("tracing", "monitoring.tracing"):
                from rerankq.server.tracing import Tracer
            self._tracer = Tracer()

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()

    def on_batch(self, batch: BatchReport) -> None:
        self._guarded("batch", self._record_batch, batch)

    def on_completed(self, completed: CompletedRequest) -> None:
        self._guarded("result", self._record_result, completed)
        if self._tracer:
            self._guarded("trace", self._tracer.trace, completed)

    def _guarded(self, step: str, record: Callable[[T], None], event: T) -> None:
        try:
            record(event)
        except Exception as error:
            if step not in self._failed_lately:
                self._failed_lately[step] = True
                log.error("monitoring failed; ranking continues", step=step, error=without_message(error))

    def _record_batch(self, batch: BatchReport) -> None:
        self.metrics.batch_tokens.labels(batch.model).observe(batch.tokens)
        self.metrics.batch_requests.labels(batch.model).observe(batch.requests)
        self.metrics.device_busy.labels(batch.model).inc(batch.seconds)
        self.metrics.batch_splits.labels(batch.model).inc(batch.splits)
        self.metrics.batch_token_limit.labels(batch.model).set(batch.token_limit)
        log.debug("batch ran", **batch._asdict())

    def _record_result(self, completed: CompletedRequest) -> None:
        request, result = completed.request, completed.result
        if result.error:
            self._errors[completed.bulk, result.error.code].inc()
        elif request and result.pipeline is not None:
            self._meters[completed.bulk, result.pipeline].count(completed)
            (self._ok_log if result.status == "ok" else self._degraded_log).write(result)
            self._note_winner(request, result)

    def _note_winner(self, request: Request, result: Result) -> None:
        if self._winners.has_new_suspect(request, result):
            self.metrics.suspicious_winners.inc()
            log.warning(
                "a document is ranked first for suspiciously many different queries",
                document_id=loggable(result.results[0].id),
                request_id=result.id,
                index=result.results[0].index,
            )


class ResultLog:
    """Logs a line for each result, up to a rate. At full load, a line for each would slow the worker."""

    def __init__(self, lines_per_second: int) -> None:
        self._lines_per_second = lines_per_second
        self._second = 0
        self._lines_left = 0
        self._skipped = 0

    def write(self, result: Result) -> None:
        if (second := int(monotonic())) != self._second:
            self._second, self._lines_left = second, self._lines_per_second
        if not self._lines_left:
            self._skipped += 1
            return
        log.info(
            "answered",
            request_id=result.id,
            pipeline=result.pipeline,
            status=result.status,
            reason=result.reason,
            ms=result.latency_ms.total,
            skipped=self._skipped,
        )
        self._lines_left -= 1
        self._skipped = 0


class WinnerTracker:
    """Finds documents that come first for suspiciously many different queries. It keeps only hashes."""

    def __init__(self, suspicious_wins: int, window: int = WINNER_WINDOW_QUERIES) -> None:
        self._suspicious_wins = suspicious_wins
        self._window = window
        self._winner_by_query: OrderedDict[int, int] = OrderedDict()
        self._wins: Counter[int] = Counter()
        self._suspects: set[int] = set()

    def has_new_suspect(self, request: Request, result: Result) -> bool:
        """Records the result's winner, and returns whether this win is the one that makes it a suspect."""
        if not result.results or result.results[0].relevance_score is None or len(request.documents) < 2:
            return False
        best = result.results[0]
        # With its text, since some programs number each request's documents from 0.
        winner = hash((best.id, request.text_of(request.documents[best.index])[:HASHED_CHARACTERS]))
        text = request.query[:HASHED_CHARACTERS]
        query = hash(text.casefold().encode(errors="replace").translate(None, INSIGNIFICANT))
        self._wins[winner] += 1
        if query in self._winner_by_query:
            self._forget_win(self._winner_by_query.pop(query))
        elif len(self._winner_by_query) == self._window:
            self._forget_win(self._winner_by_query.popitem(last=False)[1])
        self._winner_by_query[query] = winner
        if self._wins[winner] < self._suspicious_wins or winner in self._suspects:
            return False
        self._suspects.add(winner)
        return True

    def _forget_win(self, document: int) -> None:
        self._wins[document] -= 1
        if not self._wins[document]:
            self._wins.pop(document)
            self._suspects.discard(document)
