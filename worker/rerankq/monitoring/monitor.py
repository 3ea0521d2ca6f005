"""Hears of each result and each forward pass, and passes it on to metrics, logs and spans."""

import functools
from typing import get_args

from rerankq.config import Config
from rerankq.extras import needing_extra
from rerankq.kafka.responder import Answered
from rerankq.kafka.worker import Worker
from rerankq.logs import log, loggable
from rerankq.messages import ErrorCode, Request, Result
from rerankq.monitoring.meters import PipelineMeter
from rerankq.monitoring.metrics import Metrics
from rerankq.monitoring.result_log import ResultLog
from rerankq.monitoring.winners import Winners
from rerankq.scheduling.jobs import BatchReport

TRAFFIC = {False: "live", True: "bulk"}


class Monitor:
    def __init__(self, config: Config) -> None:
        self.metrics = metrics = Metrics()
        self._config = config
        self._meters = {
            (bulk, name): PipelineMeter(metrics, traffic, name, pipeline)
            for bulk, traffic in TRAFFIC.items()
            for name, pipeline in config.pipelines.items()
        }
        # With no pipeline, since a refused request may name any.
        self._errors = {
            (bulk, code): metrics.results.labels(traffic, "", "error", code)
            for bulk, traffic in TRAFFIC.items()
            for code in get_args(ErrorCode)
        }
        # One each, so that ok results cannot crowd out the others.
        self._ok_log = ResultLog(config.monitoring.result_logs_per_second)
        self._degraded_log = ResultLog(config.monitoring.result_logs_per_second)
        self._winners = Winners(config.monitoring.suspicious_wins)
        self._tracer = None
        if config.monitoring.tracing:
            with needing_extra("tracing", "monitoring.tracing"):
                from rerankq.monitoring.tracing import Tracer
            self._tracer = Tracer()

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()

    def follow(self, worker: Worker) -> None:
        """Read the gauges from `worker` at each scrape."""

        def lag(topic: str) -> int:
            return worker.lag().get(topic, 0)

        self.metrics.ready.set_function(lambda: worker.is_ready)
        self.metrics.in_flight.set_function(lambda: worker.in_flight)
        for bulk, traffic in TRAFFIC.items():
            topic, _ = self._config.kafka.topics(bulk=bulk)
            self.metrics.lag.labels(traffic).set_function(functools.partial(lag, topic))

    def on_batch(self, batch: BatchReport) -> None:
        self.metrics.batch_tokens.labels(batch.model).observe(batch.tokens)
        self.metrics.batch_requests.labels(batch.model).observe(batch.requests)
        self.metrics.device_busy.labels(batch.model).inc(batch.seconds)

    def on_answered(self, answered: Answered) -> None:
        request, result = answered.request, answered.result
        if result.error:
            self._errors[answered.bulk, result.error.code].inc()
        elif request:
            self._meters[answered.bulk, request.pipeline].count(answered)
            (self._ok_log if result.status == "ok" else self._degraded_log).write(result)
            self._note_winner(request, result)
        if self._tracer:
            self._tracer.trace(answered)

    def _note_winner(self, request: Request, result: Result) -> None:
        if self._winners.has_new_suspect(request, result):
            self.metrics.suspicious_winners.inc()
            log.warning(
                "a document wins for suspiciously many different queries",
                document_id=loggable(result.results[0].id),
                request_id=result.id,
                index=result.results[0].index,
            )
