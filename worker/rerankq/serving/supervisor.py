"""Runs several workers in one group, behind one HTTP port."""

import asyncio
from collections.abc import Iterable, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from rerankq.config import Config
from rerankq.errors import RerankqError
from rerankq.monitoring.http import serve_http
from rerankq.serving.keeper import Keeper
from rerankq.serving.shares import divide


class Supervisor:
    def __init__(self, config: Config, gpus: Mapping[int, str | None]) -> None:
        self._config = config
        self._keepers = [Keeper(share) for share in divide(config, gpus)]

    @property
    def is_healthy(self) -> bool:
        """One failing GPU is no reason to restart the workers on the others."""
        return any(keeper.child for keeper in self._keepers)

    @property
    def is_ready(self) -> bool:
        return all(keeper.is_ready for keeper in self._keepers)

    async def metrics(self) -> Collector:
        return MergedMetrics(await asyncio.gather(*map(_metrics_of, self._keepers)))

    async def run(self, stop: asyncio.Event) -> None:
        async with serve_http(self, self._config.worker), asyncio.TaskGroup() as tasks:
            keeping = {keeper.name: tasks.create_task(keeper.run(stop)) for keeper in self._keepers}
        if unclean := [name for name, task in keeping.items() if not task.result()]:
            raise RerankqError(f"worker {unclean[0]} did not stop cleanly, so some results may be repeated")


async def _metrics_of(keeper: Keeper) -> tuple[str, list[Metric]]:
    text = await keeper.child.get("/metrics") if keeper.child else None
    return keeper.name, [
        GaugeMetricFamily("rerankq_worker_up", "Whether the worker answered this scrape", bool(text)),
        CounterMetricFamily("rerankq_worker_restarts", "Times that the worker died", keeper.restarts),
        *text_string_to_metric_families(text or ""),
    ]


class MergedMetrics:
    """Several workers' metrics as one set, told apart by the label `worker`."""

    def __init__(self, by_worker: list[tuple[str, list[Metric]]]) -> None:
        self._by_worker = by_worker

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for worker, families in self._by_worker:
            for own in families:
                family = merged.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                for sample in own.samples:
                    family.add_sample(sample.name, sample.labels | {"worker": worker}, sample.value)
        return merged.values()
