"""OpenTelemetry spans that continue a request's trace.

They are made afterwards, from the result's own timings, so that no ranking code knows of tracing.
"""

import logging
import os
import time

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from rerankq.logs import loggable
from rerankq.reranker import CompletedRequest
from rerankq_client.messages import Result

NS_PER_MS = 10**6

Attributes = dict[str, str | int]


class Tracer:
    """Exports a span for each request. The standard OTEL_* variables choose the collector and the sampler."""

    def __init__(self) -> None:
        service = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME", "rerankq")})
        self._provider = TracerProvider(resource=service)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("rerankq")
        self._propagator = TraceContextTextMapPropagator()
        # It would quote each malformed tracestate header.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()

    def trace(self, completed: CompletedRequest) -> None:
        result, now = completed.result, time.time_ns()
        headers = {name: value.decode(errors="replace") for name, value in completed.headers if value}
        at = min(int(completed.sent_at * 10**9), now - int(result.latency_ms.total * NS_PER_MS))
        whole = self._tracer.start_span(
            "rerank", self._propagator.extract(headers), SpanKind.CONSUMER, start_time=at
        )
        if whole.is_recording():
            whole.set_attributes(_outcome(result))
            if result.error:
                whole.set_status(StatusCode.ERROR, result.error.code)
            inside = set_span_in_context(whole)
            for name, ms, attributes in _steps(result):
                step = self._tracer.start_span(name, inside, attributes=attributes, start_time=at)
                at = min(at + int(ms * NS_PER_MS), now)
                step.end(at)
        whole.end(now)


def _outcome(result: Result) -> Attributes:
    return _named(
        request_id=loggable(result.id),
        status=result.status,
        reason=result.reason,
        # That of a refused request may be any text.
        pipeline=None if result.error else result.pipeline,
    )


def _steps(result: Result) -> list[tuple[str, float, Attributes]]:
    stages = [
        (f"stage {stage.name}", stage.ms, _named(**stage.model_dump(exclude={"name", "ms"})))
        for stage in result.stages
    ]
    return [("queue", result.latency_ms.queue, {}), *stages]


def _named(**values: str | int | None) -> Attributes:
    return {f"rerankq.{name}": value for name, value in values.items() if value is not None}
