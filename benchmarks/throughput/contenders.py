"""rerankq and its peers behind one interface, each in a process of its own."""

import asyncio
import contextlib
import json
import os
import re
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
from benchmarks.measures import logits_of, pairs_of
from rerankq import Request, RerankClient
from rerankq.concurrency import for_each

# Two environments, since infinity-emb holds transformers and sentence-transformers back.
ENVIRONMENTS = {
    "loops": ["sentence-transformers>=6"],
    "runtimes": ["infinity-emb[torch,logging]", "onnx", "onnxruntime", "openvino"],
}
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "CI": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

Run = tuple[list[float], float]
"""Every pair's logit, in input order, and the seconds that they took."""


def peak_mib(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@dataclass
class Ours:
    """Timed from client to client, through Kafka."""

    client: RerankClient
    pid: int

    async def tune(self, sample: list[Request]) -> None:
        await self.client.submit(harness.changed(sample[0], documents=sample[0].documents[:4]))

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

    @property
    def pid(self) -> int:
        return self.process.pid

    async def tune(self, sample: list[Request]) -> Any:
        return await self._ask(tune=pairs_of(sample))

    async def run(self, requests: list[Request], in_flight: int) -> Run:
        calls = [pairs_of(requests[at : at + in_flight]) for at in range(0, len(requests), in_flight)]
        return await self._ask(calls=calls)

    async def _ask(self, **order: object) -> Any:
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.write(json.dumps(order).encode() + b"\n")
        if not (reply := await self.process.stdout.readline()):
            raise SystemExit(f"a peer failed:\n{self.log.read_text()[-3000:]}")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(reply)


@contextlib.asynccontextmanager
async def ours(servers: str, model: str, precision: str) -> AsyncIterator[Ours]:
    settings = {"model": model, "device": "cpu", "precision": precision, "cached_words": 0}
    async with (
        harness.worker_process(servers, models={"default": settings}) as (config, pid),
        RerankClient(config=config, timeout=None) as client,
    ):
        yield Ours(client, pid)


@contextlib.asynccontextmanager
async def peer(kind: str, **arguments: object) -> AsyncIterator[Peer]:
    python = _python_of(kind.partition(".")[0])
    with tempfile.NamedTemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *(python, "-m", "benchmarks.peers", kind, json.dumps(arguments)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | NO_TELEMETRY,
            limit=2**26,
        )
        try:
            yield Peer(process, Path(log.name))
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _python_of(environment: str) -> Path:
    """Installs the environment into the user's cache, unless it is there."""
    folder, uv = user_cache_path("rerankq") / "peers" / environment, [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--python", folder, *ENVIRONMENTS[environment]], check=True)
    return folder / "bin" / "python"
