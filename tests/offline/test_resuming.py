import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from aiohttp import web

from rerankq import Request
from rerankq.config import load_config
from rerankq.offline.runner import RunOptions, open_runner, open_session
from tests.support.judged import FILES, honest, write_worths

EVAL = f"eval {FILES} --probe-queries 0 --json"


@pytest.fixture(autouse=True)
def _four_queries(rerankq, configure):
    write_worths(4)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_after_an_interruption_no_answered_call_is_made_again(rerankq, configure, server, stop, status):
    configure({"revision": None, "max_concurrency": 1})
    server.script = lambda prompt: honest(prompt) if len(server.bodies) <= 7 else None
    with subprocess.Popen([sys.executable, "-m", "rerankq", *EVAL.split()]) as process:
        while len(server.bodies) <= 7 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(stop)
    assert process.returncode == status

    server.script, server.bodies = honest, []
    default = rerankq(EVAL)["pipelines"]["default"]
    assert (len(server.bodies), default["nDCG@10"], default["calls"]) == (12 - 7, 1, 3)


@pytest.mark.parametrize(
    ("first", "second", "option", "calls_again"),
    [
        ({}, {}, "", 0),
        ({}, {}, "--fresh", 12),
        ({}, {"revision": "2"}, "", 12),
        ({"revision": None}, {"revision": None}, "", 12),
    ],
)
def test_a_finished_run_is_reused_only_for_a_pinned_model(
    rerankq, configure, server, first, second, option, calls_again
):
    configure(first)
    rerankq(EVAL)
    configure(second)
    rerankq(f"{EVAL} {option}")
    assert len(server.bodies) == 12 + calls_again


def test_a_reused_call_counts_what_it_took_and_the_store_holds_no_text(rerankq, server):
    server.delay_s = 0.05
    rerankq(EVAL)
    assert rerankq(EVAL)["pipelines"]["default"]["latency_ms"]["p50"] >= 50
    assert b"worth" not in Path("calls.sqlite").read_bytes()


def test_only_the_calls_that_failed_are_made_again(rerankq, configure, server):
    configure({"revision": None})
    server.script = lambda prompt: web.Response(status=500) if "query 2" in prompt else honest(prompt)
    assert rerankq(EVAL, status=1)["pipelines"]["default"]["not_ok"] == 1
    server.script, server.bodies = honest, []
    assert (rerankq(EVAL)["pipelines"]["default"]["nDCG@10"], len(server.bodies)) == (1, 3)


@pytest.mark.parametrize(("settings", "fields"), [({"deadline_ms": 1e-6}, {}), ({}, {"deadline_ms": 0})])
def test_deadlines_count_only_when_asked(rerankq, configure, settings, fields):
    write_worths(4, **fields)
    configure(settings=settings)
    assert rerankq(EVAL)["pipelines"]["default"]["nDCG@10"] == 1
    assert rerankq(f"{EVAL} --deadlines", status=1)["pipelines"]["default"]["nDCG@10"] == 0.5


def test_under_deadlines_only_a_whole_outcome_is_reused(server):
    request = Request(query="q", documents=["worth 0.1", "worth 0.9"], deadline_ms=600_000)
    reordered = request.model_copy(update={"documents": request.documents[::-1]})
    with (
        open_session(RunOptions(Path("calls"), deadlines=True)) as session,
        open_runner(load_config(), session) as runner,
    ):
        made, reused, _ = runner.run("default", [request, request, reordered], "test")
    assert (reused, list(reused.served), len(server.bodies)) == (made, [1, 0], 4)
