"""The alerts, the dashboard and the autoscaler's queries, against a real Prometheus."""

import asyncio
import contextlib
import re
import subprocess
from pathlib import Path

import orjson
import pytest
import yaml

from benchmarks.texts import PASSAGES, QUERY
from rerankq import RerankClient
from rerankq.dev_broker import free_port
from rerankq.server.metrics import Metrics
from rerankq.server.supervisor import Supervisor
from tests.support.commands import get, started, until_ready
from tests.support.helpers import eventually
from tests.support.programs import needs, output_of

ROOT = Path(__file__).parents[2]
OPS = ROOT / "ops"
RULES = yaml.safe_load((OPS / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
SCALING_QUERIES = {
    trigger["name"]: trigger["metadata"]["query"]
    for trigger in yaml.safe_load((OPS / "kubernetes/scaling.yaml").read_text())["spec"]["triggers"]
    if trigger["type"] == "prometheus"
}


def metric_names(text):
    return set(re.findall(r"(?<![:\w])(?:rerankq|process)_\w+", text))


def queries_that_must_have_data():
    panels = orjson.loads((OPS / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries += SCALING_QUERIES.values()
    return [query.replace("$__rate_interval", "1m").replace("$job", "rerankq") for query in queries]


@contextlib.asynccontextmanager
async def prometheus(folder, target_port):
    job = {"job_name": "rerankq", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
    settings = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(yaml.dump(settings))
    port = free_port()
    flags = (
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    )
    process = await asyncio.create_subprocess_exec(
        "prometheus", *flags, cwd=folder, stderr=subprocess.DEVNULL
    )

    async def ask(query):
        status, text = await get(port, "/api/v1/query", query=query)
        assert status in (200, 503, None), text
        return orjson.loads(text)["data"]["result"] if status == 200 else []

    try:
        yield ask
    finally:
        process.kill()
        await process.wait()


@needs("prometheus")
async def test_prometheus_scrapes_a_worker_and_every_query_finds_data(config, tmp_path):
    port = free_port()
    async with (
        prometheus(tmp_path, port) as ask,
        started("serve", "--processes", 1, "--http-port", port, config=config),
        RerankClient(config=config) as client,
    ):
        await until_ready(port)
        unanswered = queries_that_must_have_data()

        async def all_have_data():
            await client.rerank(f"{QUERY} {asyncio.get_running_loop().time()}", PASSAGES[:2])
            unanswered[:] = [query for query in unanswered if not await ask(query)]
            return not unanswered

        with contextlib.suppress(AssertionError):
            await eventually(all_have_data, 60)
        assert unanswered == []
        assert await ask("rate(rerankq_batch_tokens_sum[1m]) > 0")
        for name in metric_names(" ".join(rule["expr"] for rule in RULES)):
            assert await ask(name), name


@needs("promtool")
async def test_the_rules_are_valid_and_each_alert_is_tested():
    tests = sorted(OPS.glob("prometheus/tests/*"))
    await output_of("promtool", "check", "config", OPS / "prometheus/prometheus.yml")
    await output_of("promtool", "test", "rules", *tests)
    tested = set(re.findall(r'alertname="(\w+)"', "".join(path.read_text() for path in tests)))
    assert tested == {rule["alert"] for rule in RULES if "alert" in rule}


@needs("promtool")
@pytest.mark.parametrize(
    ("trigger", "cut_short", "expected"),
    [
        pytest.param("degraded", "0+150x40", 1, id="overload"),
        pytest.param("degraded", "0x19 150 300x20", 0, id="the first 30 s of a hang"),
        pytest.param("busy", "0x40", 0, id="no forward pass yet"),
        pytest.param("degraded", None, None, id="degraded, not scraped"),
        pytest.param("busy", None, None, id="busy, not scraped"),
    ],
)
async def test_the_autoscalers_queries(trigger, cut_short, expected, tmp_path):
    series = {
        'rerankq_results_total{job="rerankq", traffic="live", reason="deadline"}': cut_short,
        'rerankq_ready{job="rerankq"}': "1x40",
    }
    test = {
        "interval": "15s",
        "input_series": [{"series": name, "values": values} for name, values in series.items() if cut_short],
        "promql_expr_test": [
            {
                "expr": f"round(max_over_time(({SCALING_QUERIES[trigger]})[5m:15s]), 0.01)",
                "eval_time": "9m",
                "exp_samples": [] if expected is None else [{"labels": "{}", "value": expected}],
            }
        ],
    }
    (path := tmp_path / "test.yml").write_text(yaml.dump({"tests": [test]}))
    await output_of("promtool", "test", "rules", path)


async def test_the_manual_lists_exactly_the_metrics_that_exist(config):
    families = [*Metrics().registry.collect(), *(await Supervisor(config, {0: None}).metrics()).collect()]
    exported = {each.name + "_total" * (each.type == "counter") for each in families}
    documented = metric_names((ROOT / "docs/monitoring.md").read_text())
    assert documented == {name for name in exported if name.startswith("rerankq_")}
