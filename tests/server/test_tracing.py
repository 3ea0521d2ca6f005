"""Spans as a collector receives them, over OTLP."""

import asyncio
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from rerankq import Config, Request
from rerankq.reranker import CompletedRequest
from rerankq.server.monitor import Monitor
from tests.support.fakes import TableScorer, pipeline_of, rank

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def spans_for(monkeypatch):
    async def export(traceparent):
        spans = []

        async def receive(request):
            for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            return web.Response()

        result = await rank(pipeline_of({"fast": TableScorer({"secret": 1})}), ["secret"], id="q-1")
        request = Request(query="secret", documents=["secret"])
        headers = [("traceparent", traceparent), ("tracestate", b"malformed")]
        async with RawTestServer(receive) as collector:
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str(collector.make_url("")))
            monitor = Monitor(Config(monitoring={"tracing": True}))
            monitor.on_completed(CompletedRequest(request, result, headers, False, time.time() - 1))
            await asyncio.to_thread(monitor.close)
        return {span.name: span for span in spans}

    return export


async def test_spans_continue_the_trace_of_the_request(spans_for, caplog):
    spans = await spans_for(f"00-{TRACE}-{PARENT}-01".encode())
    whole, queue, stage = spans["rerank"], spans["queue"], spans["stage fast"]
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    assert whole.parent_span_id.hex() == PARENT
    assert queue.parent_span_id == stage.parent_span_id == whole.span_id
    assert whole.start_time_unix_nano <= stage.start_time_unix_nano <= stage.end_time_unix_nano
    assert whole.end_time_unix_nano - whole.start_time_unix_nano >= 10**9
    assert {each.key: each.value.string_value for each in whole.attributes}["rerankq.request_id"] == "q-1"
    assert "secret" not in str(spans)
    assert "malformed" not in caplog.text


async def test_a_trace_that_is_not_sampled_gets_no_spans(spans_for):
    assert await spans_for(f"00-{TRACE}-{PARENT}-00".encode()) == {}


@pytest.mark.parametrize("traceparent", [b"\xff\x00", None])
async def test_an_unreadable_header_starts_a_new_trace(spans_for, traceparent):
    assert (await spans_for(traceparent))["rerank"].parent_span_id == b""
