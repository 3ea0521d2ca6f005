import io
import logging
import sys

import orjson
import pytest
from aiohttp import web

from rerankq import Config, Reranker
from rerankq.logs import log, log_to_stderr


@pytest.fixture
def stderr(monkeypatch):
    """Call it, with whether it is a terminal, to send the logs there."""

    def capture(*, is_terminal):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(logging.root, "handlers", [])
        log_to_stderr(logging.WARNING)
        return stream

    yield capture
    logging.captureWarnings(False)
    for name in ("rerankq", "aiokafka"):
        logging.getLogger(name).setLevel(logging.NOTSET)


async def test_what_goes_wrong_deep_in_a_request_is_logged_with_its_id(stderr, server):
    async with Reranker(Config(models={"m": server.settings(max_retries=0)})) as reranker:
        stream = stderr(is_terminal=False)
        server.script = lambda _: web.Response(status=500)
        await reranker.rerank("q", ["a"], id="q-17")
        log.warning("afterwards")
    assert [orjson.loads(line).get("request_id") for line in stream.getvalue().splitlines()] == ["q-17", None]


@pytest.mark.parametrize(
    ("id", "logged"), [("x" * 9999, "x" * 200), (2**70, str(2**70)), (0, 0), ('"\n', '"\n')]
)
def test_any_id_gives_one_short_line_of_json(stderr, id, logged):
    stream = stderr(is_terminal=False)
    log.warning("event", request_id=id)
    assert orjson.loads(stream.getvalue())["request_id"] == logged


def test_a_terminal_gets_readable_lines_and_no_control_sequence_from_an_id(stderr):
    stream = stderr(is_terminal=True)
    log.warning("plain words", request_id="\x1b]0;title\x07")
    assert "plain words" in (line := stream.getvalue())
    assert "{" not in line
    assert "\x1b]" not in line
