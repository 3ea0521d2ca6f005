import asyncio
import itertools
import time
from types import SimpleNamespace

import orjson
import pytest

from rerankq import Request, RerankClient, RerankqError, RerankTimeoutError
from rerankq.loadtest import (
    LoadTest,
    ResultSummary,
    TimedCall,
    Trial,
    arrivals,
    print_trials,
    run_open_loop,
    search_rates,
)
from tests.support.commands import run
from tests.support.kafka import GatedRanker, body, running_worker


async def test_every_call_starts_though_none_has_ended():
    all_started = asyncio.Barrier(20)

    async def call(item):
        await all_started.wait()
        return item

    calls = await run_open_loop(call, range(20), rate=500)
    assert [each.outcome for each in calls] == list(range(20))


async def test_a_stall_in_the_driver_counts_as_latency():
    async def call(item):
        time.sleep(0.3 if item == 0 else 0)  # noqa: ASYNC251

    last = (await run_open_loop(call, range(10), rate=100))[-1]
    assert last.ended_s >= last.started_s >= 0.2


def test_arrivals_are_uneven_and_have_the_exact_rate():
    times = arrivals(1000, rate=50)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert times[-1] == pytest.approx(20)
    assert max(gaps) > 4 / 50 > 100 * min(gaps) > 0


def trial(statuses, deadline_ms=None, rate=10):
    """The nth request is due at n / 10 s, and takes n ms."""
    calls = [
        TimedCall(ResultSummary(status, 4, 1), n / 10, 0, n / 1000)
        for n, status in enumerate(statuses, start=1)
    ]
    return Trial.of(calls, rate, deadline_ms)


def test_the_figures_of_a_trial():
    figures = trial(["ok"] * 70 + ["partial"] * 20 + ["timeout"] * 10)
    assert figures.statuses == {"ok": 0.7, "partial": 0.2, "fallback": 0, "error": 0, "timeout": 0.1}
    assert figures.latency_ms == pytest.approx({"p50": 50, "p95": 95, "p99": 99, "max": 100})
    assert (figures.results_per_second, figures.cached_share) == (pytest.approx(90 / 10.1), 0.25)
    assert figures.holds is None


@pytest.mark.parametrize(
    ("partial", "deadline_ms", "holds"), [(1, 200, True), (2, 200, False), (0, 99.5, True), (0, 98.5, False)]
)
def test_a_rate_holds_if_nearly_all_are_ranked_in_full_and_in_time(partial, deadline_ms, holds):
    assert trial(["partial"] * partial + ["ok"] * (100 - partial), deadline_ms).holds is holds


@pytest.mark.parametrize("start", [5, 37, 300])
async def test_the_search_closes_in_on_the_capacity_from_either_side(start):
    async def run_at(rate):
        return SimpleNamespace(rate=rate, holds=rate <= 37, requests=100)

    trials = await search_rates(run_at, start, max_trials=20)
    assert 37 / 1.1 <= max(each.rate for each in trials if each.holds) <= 37
    assert max(each.rate for each in trials) <= max(start, 2 * 37)
    assert len(trials) <= 8


@pytest.mark.parametrize(("holds", "requests"), [(None, 100), (False, 1)])
async def test_the_search_ends_where_there_is_nothing_to_find(holds, requests):
    async def run_at(rate):
        return SimpleNamespace(holds=holds, requests=requests)

    assert len(await search_rates(run_at, 1, max_trials=20)) == 1


@pytest.mark.parametrize(
    ("statuses", "verdict"),
    [
        (["ok", "partial"], "The highest rate with 99% ok within 600 ms is 10 requests/s."),
        (
            ["ok", "ok"],
            "The highest rate with 99% ok within 600 ms is 20 requests/s. No higher one was tried.",
        ),
        (["partial"], "No rate that was tried had 99% ok within 600 ms."),
    ],
)
def test_the_table_ends_with_a_verdict(statuses, verdict, capsys):
    print_trials(
        [trial([status], 600, 10 * n) for n, status in enumerate(statuses, start=1)], 600, as_json=False
    )
    assert capsys.readouterr().out.splitlines()[-1] == verdict


class RecordingRanker(GatedRanker):
    def __init__(self):
        super().__init__()
        self.requests = []

    async def submit(self, request, **options):
        self.requests.append(request)
        return await super().submit(request, **options)


async def test_load_drives_a_worker_with_queries_that_no_cache_has_seen(config):
    flags = "--rate", 20, "--seconds", 0.25, "--deadline-ms", 60_000, "--trials", 2, "--json"
    async with running_worker(config, ranker := RecordingRanker()):
        status, stdout, stderr = await run("load", "-", *flags, stdin=body(1), config=config)
    assert status == 0, stderr
    report = orjson.loads(stdout)
    assert [(each["requests"], each["statuses"]["ok"]) for each in report["trials"]] == [(5, 1), (10, 1)]
    assert report["highest_rate"] == 40
    queries = [request.query for request in ranker.requests if request.deadline_ms == 60_000]
    assert len(queries) == 15
    assert len(set(queries)) >= 14  # Two random numbers may be the same.


@pytest.mark.parametrize(
    ("rate", "error", "message"),
    [(1, RerankTimeoutError, "is a worker serving"), (1e9, RerankqError, "requests at most")],
)
async def test_a_run_that_cannot_work_ends_before_any_load_is_sent(config, rate, error, message):
    client = RerankClient(config=config, timeout=0.2)
    test = LoadTest(client, [Request(query="q", documents=[])], 10, 600, False)
    with pytest.raises(error, match=message):
        await test.run(rate, 1)
