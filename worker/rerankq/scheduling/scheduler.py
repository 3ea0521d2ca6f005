"""One scheduler per device. Whenever the device has room, it runs a batch of whatever is waiting."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context

from rerankq.errors import DeviceError
from rerankq.scheduling.batching import Batch, fill_batch
from rerankq.scheduling.device import Device, Health
from rerankq.scheduling.jobs import BatchReport, Job
from rerankq.scheduling.lanes import Lane, Lanes


class Scheduler:
    """Has no batching timer: an idle device starts at once, and batches grow while it is busy."""

    def __init__(self, device: Device, on_batch: Callable[[BatchReport], None] | None = None) -> None:
        self.device = device
        self._on_batch = on_batch
        self._lanes = Lanes()
        self._context = Context()  # Its own, or a batch's logs would carry one request's id.
        self._running: dict[asyncio.Task[None], Batch] = {}
        self._last_ended_at = 0.0
        self._is_about_to_serve = False

    async def run(self, job: Job) -> None:
        """Return when the job is finished, with its logits in its pairs. Cancelling withdraws it."""
        self._lanes.add(job)
        self._serve_soon()
        try:
            await job.finished.wait()
        finally:
            job.close()

    def _serve_soon(self) -> None:
        # Not at once, so that the jobs of one turn of the loop share a batch.
        if not self._is_about_to_serve:
            self._is_about_to_serve = True
            asyncio.get_running_loop().call_soon(self._serve, context=self._context)

    def _serve(self) -> None:
        self._is_about_to_serve = False
        while len(self._running) < self.device.queue_depth and (choice := self._lanes.choose()):
            lane, device_share = choice
            # A small batch is not queued behind another, since by waiting it can still grow.
            if self._running and not lane.fills_half_a_batch():
                return
            batch = fill_batch(lane.jobs, self._free_at(), device_share)
            if batch.pairs:
                task = asyncio.create_task(self._run(batch, lane))
                self._running[task] = batch
                task.add_done_callback(self._make_room)

    def _free_at(self) -> float:
        return max([time.monotonic(), *(batch.starts_at + batch.seconds for batch in self._running.values())])

    def _make_room(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        self._serve_soon()

    async def _run(self, batch: Batch, lane: Lane) -> None:
        queued_at = time.monotonic()
        try:
            logits = await self.device.run(batch.runner, [pair.prompt for pair in batch.pairs], batch.seconds)
        except DeviceError:
            # The jobs end with their pairs unscored, and whoever asked finds the cause on the device.
            for job in batch.jobs:
                job.finished.set()
            return
        started_at, self._last_ended_at = max(queued_at, self._last_ended_at), time.monotonic()
        seconds = self._last_ended_at - started_at
        batch.runner.speed.observe(batch.tokens, seconds)
        self._lanes.charge(lane, seconds)
        for pair, own in zip(batch.pairs, logits, strict=True):
            pair.logits = own
        jobs = batch.jobs
        for job in jobs:
            job.settle()
        if self._on_batch:
            self._on_batch(BatchReport(batch.runner.model, batch.tokens, len(logits), len(jobs), seconds))


class Schedulers:
    """A scheduler for each device that a process's models use."""

    def __init__(self, on_batch: Callable[[BatchReport], None] | None = None) -> None:
        self.health = Health()
        self._on_batch = on_batch
        self._by_device: dict[str, Scheduler] = {}

    def of(self, device: str, queue_depth: int) -> Scheduler:
        if device not in self._by_device:
            self._by_device[device] = Scheduler(Device(device, self.health, queue_depth), self._on_batch)
        return self._by_device[device]

    async def close(self) -> None:
        while self._by_device:
            await self._by_device.popitem()[1].device.close()
