"""The supervisor behind `--gpus` and `--processes`: starts a process for each worker, and restarts it."""

import asyncio
import contextlib
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import aiohttp
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from rerankq.concurrency import backoff_delays, first_of, usable_cores
from rerankq.config import Config, LocalModelConfig, RemoteModelConfig
from rerankq.console import ExitStatus
from rerankq.logs import log
from rerankq.server.app import WorkerService
from rerankq.server.probes import serve_probes
from rerankq_client.errors import ConfigError, RerankqError

PROBE_INTERVAL_S = 0.5
# Long, since importing torch from a slow disk holds up a worker's HTTP port.
MAX_SILENCE_S = 120
FIRST_RESTART_S = 0.5
MAX_RESTART_S = 30
STEADY_AFTER_S = 60


WORKER_COMMAND = (sys.executable, "-P", "-m", "rerankq", "supervised")
HTTP_TIMEOUT_S = 3
# For the final commit and leaving the group, beyond worker.drain_ms.
STOP_TIMEOUT_S = 25

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")

# By UUID, since CUDA and nvidia-smi may number the GPUs differently.
LIST_GPUS = ("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")


@dataclass(frozen=True)
class WorkerSpec:
    """One worker's part of the machine and of the configuration."""

    name: str
    config: Config
    environment: dict[str, str]


class Supervisor:
    """Runs several workers in one group, behind one HTTP port."""

    def __init__(self, config: Config, gpus: Mapping[int, str | None]) -> None:
        self._config = config
        self._workers = [WorkerProcess(spec) for spec in worker_specs(config, gpus)]

    @property
    def is_healthy(self) -> bool:
        """Whether any worker is running. One failing GPU is no reason to restart the others."""
        return any(worker.child for worker in self._workers)

    @property
    def is_ready(self) -> bool:
        return all(worker.is_ready for worker in self._workers)

    async def metrics(self) -> Collector:
        return MergedMetrics(await asyncio.gather(*(worker.metrics() for worker in self._workers)))

    async def run(self, stop: asyncio.Event) -> None:
        async with serve_probes(self, self._config.worker), asyncio.TaskGroup() as tasks:
            running = {worker.name: tasks.create_task(worker.run(stop)) for worker in self._workers}
        if unclean := [name for name, task in running.items() if not task.result()]:
            raise RerankqError(f"worker {unclean[0]} did not stop cleanly, so some results may be repeated")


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


# One worker's process


@dataclass(frozen=True)
class WorkerArgs:
    """What a worker's process reads from its stdin, which keeps secrets out of its command line."""

    name: str
    config: Config
    listener_fd: int

    @classmethod
    def receive(cls) -> Self:
        arguments: Self = pickle.load(sys.stdin.buffer)
        return arguments

    async def run(self, stop: asyncio.Event) -> None:
        """Runs the worker, in its own process. It stops if its stdin ends, as when the supervisor dies."""
        loop = asyncio.get_running_loop()

        def on_end_of_input() -> None:
            loop.remove_reader(sys.stdin)
            stop.set()

        loop.add_reader(sys.stdin, on_end_of_input)
        await WorkerService(self.config).run(stop, socket.socket(fileno=self.listener_fd))


class ChildProcess:
    """One run of a worker's process, and its private HTTP port."""

    def __init__(self, process: asyncio.subprocess.Process, http: aiohttp.ClientSession) -> None:
        self.process = process
        self.heard_at = time.monotonic()
        self._http = http

    async def get(self, path: str) -> str | None:
        """The body, unless the child refuses or does not answer."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.get(path) as response:
                self.heard_at = time.monotonic()
                return await response.text() if response.ok else None
        return None


@contextlib.asynccontextmanager
async def _running_child(spec: WorkerSpec) -> AsyncIterator[ChildProcess]:
    """On leaving, the child gets SIGTERM, time to finish and commit, and then SIGKILL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        arguments = WorkerArgs(spec.name, spec.config, listener.fileno())
        process = await asyncio.create_subprocess_exec(
            *WORKER_COMMAND,
            stdin=asyncio.subprocess.PIPE,
            env=os.environ | spec.environment,
            pass_fds=[listener.fileno()],
            # Signals from a terminal come through the supervisor, which then knows not to restart it.
            start_new_session=True,
        )
    assert process.stdin
    try:
        process.stdin.write(pickle.dumps(arguments))
        async with aiohttp.ClientSession(address, timeout=aiohttp.ClientTimeout(HTTP_TIMEOUT_S)) as http:
            yield ChildProcess(process, http)
    finally:
        process.stdin.close()
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), spec.config.worker.drain_ms / 1000 + STOP_TIMEOUT_S)
            except TimeoutError:
                process.kill()
        await process.wait()


class WorkerProcess:
    """Keeps one worker running, and restarts it when it exits or stops answering."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.name = spec.name
        self.child: ChildProcess | None = None
        self.is_ready = False
        self.restarts = 0
        self._spec = spec
        self._was_ever_ready = False

    async def run(self, stop: asyncio.Event) -> bool:
        """Returns after `stop`, with whether the worker stopped cleanly. Raises if it could never start."""
        delays = backoff_delays(FIRST_RESTART_S, MAX_RESTART_S)
        while not stop.is_set():
            started = time.monotonic()
            status = await self._run_once(stop)
            if stop.is_set():
                # A worker that was killed before it installed its signal handlers had no requests.
                return status in (0, -signal.SIGTERM)
            if status == ExitStatus.COULD_NOT_RUN and not self._was_ever_ready:
                raise RerankqError(f"worker {self.name} could not start, so all are stopped")
            if time.monotonic() - started > STEADY_AFTER_S:
                delays = backoff_delays(FIRST_RESTART_S, MAX_RESTART_S)
            delay_s = next(delays)
            log.error("a worker exited, and will restart", worker=self.name, status=status, delay_s=delay_s)
            self.restarts += 1
            await first_of(stop.wait(), asyncio.sleep(delay_s))
        return True

    async def metrics(self) -> tuple[str, list[Metric]]:
        text = await self.child.get("/metrics") if self.child else None
        return self.name, [
            GaugeMetricFamily("rerankq_worker_up", "Whether the worker answered this scrape", bool(text)),
            CounterMetricFamily("rerankq_worker_restarts", "Restarts of the worker", self.restarts),
            *text_string_to_metric_families(text or ""),
        ]

    async def _run_once(self, stop: asyncio.Event) -> int:
        try:
            async with _running_child(self._spec) as child:
                self.child = child
                log.info("worker started", worker=self.name, pid=child.process.pid)
                await first_of(stop.wait(), child.process.wait(), self._probe(child))
                self.is_ready = False
        finally:
            self.child = None
        return await child.process.wait()

    async def _probe(self, child: ChildProcess) -> None:
        while time.monotonic() - child.heard_at < MAX_SILENCE_S:
            self.is_ready = await child.get("/readyz") is not None
            self._was_ever_ready |= self.is_ready
            await asyncio.sleep(PROBE_INTERVAL_S)
        log.error("a worker does not answer, and is killed", worker=self.name)
        with contextlib.suppress(ProcessLookupError):
            child.process.kill()


# Dividing the machine


def worker_specs(config: Config, gpus: Mapping[int, str | None]) -> list[WorkerSpec]:
    """Divides cores and limits among workers. `gpus` has each one's GPU, or None for the CPU."""
    specs = []
    for place, (number, gpu) in enumerate(gpus.items()):
        own = config.model_copy(deep=True)
        for name in own.models_in_use:
            if isinstance(model := own.models[name], RemoteModelConfig):
                _divide_server_limits(name, model, place, len(gpus))
            else:
                _assign_device(name, model, has_gpu=gpu is not None)
        threads = str(max(_part(usable_cores(), place, len(gpus)), 1))
        environment = dict.fromkeys(THREAD_VARIABLES, threads) | {"CUDA_VISIBLE_DEVICES": gpu or ""}
        specs.append(WorkerSpec(str(number), own, environment))
    return specs


def _part(total: int, place: int, workers: int) -> int:
    """One worker's part of `total`. The first workers get the remainder."""
    part, remainder = divmod(total, workers)
    return part + 1 if place < remainder else part


def _divide_server_limits(name: str, model: RemoteModelConfig, place: int, workers: int) -> None:
    if model.max_concurrency < workers:
        raise ConfigError(f"models.{name}.max_concurrency is too low to be shared among {workers} workers")
    model.max_concurrency = _part(model.max_concurrency, place, workers)
    if model.max_qps:
        model.max_qps /= workers


def _assign_device(name: str, model: LocalModelConfig, *, has_gpu: bool) -> None:
    own = "cuda" if has_gpu else "cpu"
    if model.device not in ("auto", "cpu", own):
        reason = "--gpus gives each worker its GPU" if has_gpu else "--processes runs workers on the CPU"
        raise ConfigError(f"models.{name}.device is {model.device!r}, but {reason}")
    # Not left to choose, or a worker whose GPU is unusable would quietly run on the CPU.
    if model.device == "auto":
        model.device = own


def choose_gpus(choice: str) -> dict[int, str]:
    """For "all" or "0,2": each GPU's number among the visible ones, and its name for CUDA_VISIBLE_DEVICES."""
    if not re.fullmatch(r"all|[0-9]+(,[0-9]+)*", choice):
        raise ConfigError(f"--gpus takes 'all' or numbers such as 0,2, not {choice!r}")
    if not (visible := _visible_gpus()):
        raise ConfigError("--gpus found no GPU; --processes runs several workers on the CPU")
    numbers = range(len(visible)) if choice == "all" else [int(number) for number in choice.split(",")]
    if len(set(numbers)) < len(numbers):
        raise ConfigError(f"--gpus names a GPU twice in {choice}")
    if max(numbers) >= len(visible):
        raise ConfigError(f"there is no GPU {max(numbers)}: those visible are 0 to {len(visible) - 1}")
    return {number: visible[number] for number in numbers}


def _visible_gpus() -> list[str]:
    # Not from torch, whose import would cost the supervisor time and memory.
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.replace(",", " ").split() if name != "-1"]
    try:
        return subprocess.run(LIST_GPUS, capture_output=True, text=True, check=True).stdout.split()
    except FileNotFoundError:
        return []
    except subprocess.CalledProcessError as error:
        cause = " ".join((error.stdout + error.stderr).split())
        raise ConfigError(f"nvidia-smi cannot list the GPUs: {cause}") from error
