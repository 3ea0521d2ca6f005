"""rerankq and its peers behind one interface, each in a process of its own."""

import asyncio
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from benchmarks import harness
from benchmarks.measures import cpu_precision, logits_of, pairs_of
from rerankq import Config, Request, RerankClient, Reranker
from rerankq.concurrency import for_each

PEER_PACKAGES = ["gguf", "nncf", "onnx", "onnxruntime", "openvino", "sentence-transformers>=6"]
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "CI": "true",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
# The broker's JVM compiles its hot code only after this many requests.
WARM_UP_REQUESTS = 1000

Run = tuple[list[float], float]
"""Every pair's logit, in input order, and the seconds that they took."""

# The peers read only the start of a long document, and every contender must score the same tokens.
SAME_WORK = {"default": {"stages": [{"use": "default", "truncation": "start"}]}}


@dataclass
class Ours:
    """Timed from client to client through Kafka, or around a `Reranker`."""

    client: RerankClient | Reranker
    precision: str

    async def tune(self, sample: list[Request]) -> tuple[None, str]:
        """It has no setting to try."""
        await self.client.submit(sample[0])
        return None, self.precision

    async def run(self, requests: list[Request], in_flight: int) -> Run:
        results = {}

        async def send(place: int) -> None:
            results[place] = await self.client.submit(requests[place])

        started = time.perf_counter()
        await for_each(range(len(requests)), send, in_flight)
        seconds = time.perf_counter() - started
        return [logit for place in sorted(results) for logit in logits_of(results[place])], seconds


@dataclass
class Peer:
    """Timed in its own process, and handed all the requests in flight as one call. Paused when idle."""

    process: asyncio.subprocess.Process
    log: Path

    async def tune(self, sample: list[Request]) -> Any:
        return await self._ask(tune=pairs_of(sample))

    async def run(self, requests: list[Request], in_flight: int) -> Run:
        calls = [pairs_of(requests[at : at + in_flight]) for at in range(0, len(requests), in_flight)]
        return await self._ask(calls=calls)

    async def _ask(self, **order: object) -> Any:
        os.killpg(self.process.pid, signal.SIGCONT)
        self.process.stdin.write(json.dumps(order).encode() + b"\n")
        if not (reply := await self.process.stdout.readline()):
            raise SystemExit(f"a peer failed:\n{self.log.read_text()[-3000:]}")
        os.killpg(self.process.pid, signal.SIGSTOP)
        return json.loads(reply)


@contextlib.asynccontextmanager
async def worker(servers: str, model: str, precision: str) -> AsyncIterator[Ours]:
    """With every other setting at its default, caches included."""
    models = {"default": {"model": model, "device": "cpu", "precision": precision}}
    async with (
        harness.worker(servers, models=models, pipelines=SAME_WORK, cache={}) as config,
        RerankClient(config=config, timeout=None) as client,
    ):
        for _ in range(WARM_UP_REQUESTS):
            await client.rerank("warm", [])
        yield Ours(client, cpu_precision(precision))


@contextlib.asynccontextmanager
async def in_process(model: str, precision: str) -> AsyncIterator[Ours]:
    models = {"default": {"model": model, "device": "cpu", "precision": precision}}
    async with Reranker(Config(models=models, pipelines=SAME_WORK), tune_process=True) as reranker:
        yield Ours(reranker, cpu_precision(precision))


@contextlib.asynccontextmanager
async def peer(kind: str, **arguments: object) -> AsyncIterator[Peer]:
    python = _peers_python()
    with tempfile.NamedTemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *(python, "-m", "benchmarks.peers", kind, json.dumps(arguments)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | NO_TELEMETRY,
            limit=2**26,
            process_group=0,
        )
        try:
            yield Peer(process, Path(log.name))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


@functools.cache
def _peers_python() -> Path:
    """Installs the peers into the user's cache, unless they are there."""
    folder, uv = user_cache_path("rerankq") / "peers", [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--python", folder, *PEER_PACKAGES], check=True)
    return folder / "bin" / "python"
