"""`demo`: a sample's round trip through a real broker and a real worker."""

import asyncio
import tempfile
from importlib.resources import files
from pathlib import Path

from rich.table import Table
from rich.text import Text

from rerankq.config import Config
from rerankq.console import open_console
from rerankq.dev_broker import LocalBroker
from rerankq.kafka.worker import Worker
from rerankq.reranker import Reranker
from rerankq_client.client import RerankClient
from rerankq_client.errors import RerankqError
from rerankq_client.messages import Request, Result
from rerankq_client.settings import KafkaConfig


async def run_demo(config: Config) -> None:
    lines = (files(__package__) / "sample.jsonl").read_bytes().splitlines()
    requests = [Request.model_validate_json(line) for line in lines]
    notes = open_console(stderr=True)
    notes.print("Starting Apache Kafka")
    with tempfile.TemporaryDirectory(prefix="rerankq-demo-") as folder:
        async with LocalBroker(Path(folder)) as broker:
            config.kafka = KafkaConfig(bootstrap_servers=broker.bootstrap_servers, partitions=2)
            notes.print(
                f"Starting a worker with {', '.join(config.models[m].model for m in config.models_in_use)}"
            )
            async with Reranker(config, tune_process=True) as reranker:
                results = await _round_trip(config, reranker, requests)

    console = open_console()
    for request, result in zip(requests, results, strict=True):
        if result.error:
            raise RerankqError(result.error.message)
        console.print(_before_and_after(request, result))
    kafka = config.kafka
    console.print(
        f"Sent to {kafka.requests_topic} and read from {kafka.results_topic} at {kafka.bootstrap_servers}."
    )


async def _round_trip(config: Config, reranker: Reranker, requests: list[Request]) -> list[Result]:
    worker, stop = Worker(config), asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(worker.run(reranker, stop))
        await worker.ready.wait()
        async with RerankClient(config=config) as client:
            results = await asyncio.gather(*map(client.submit, requests))
        stop.set()
    return results


def _before_and_after(request: Request, result: Result) -> Table:
    title = Text(f"\n{request.query}", style="bold")
    caption = f"{result.status} in {result.latency_ms.total:.0f} ms"
    table = Table(title=title, title_justify="left", caption=caption, caption_justify="left", expand=True)
    for heading in ("Before", "After", "Score"):
        table.add_column(heading, justify="right")
    table.add_column("Passage", ratio=1)
    for place, ranked in enumerate(result.results, start=1):
        score = "" if ranked.relevance_score is None else f"{ranked.relevance_score:.3f}"
        passage = Text(request.text_of(request.documents[ranked.index]))
        table.add_row(
            str(ranked.index + 1), str(place), score, passage, style="green" if place == 1 else None
        )
    return table
