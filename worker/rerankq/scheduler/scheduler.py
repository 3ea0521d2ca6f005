"""The scheduling loop of one device: whenever it has room, it runs a batch of whatever is waiting."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import NamedTuple

from rerankq.logs import log, without_message
from rerankq.scheduler.policy import Batch, JobQueue, PriorityQueues, fill_batch
from rerankq.scheduler.types import BatchReport, DeviceError, Job, Prompt, ScheduledModel, WorkItem

# A pass is stuck once it has taken this many times its prediction, and also its model's time-out.
STUCK_FACTOR = 20
TICK_S = 0.25


class DeviceHealth:
    """Records whether any of a process's devices has failed. None recovers."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._has_failed = asyncio.Event()

    def fail(self, cause: str) -> None:
        self.failure = self.failure or cause
        self._has_failed.set()

    def check(self) -> None:
        if self.failure:
            raise DeviceError(self.failure)

    async def watch(self) -> None:
        await self._has_failed.wait()
        self.check()


class BatchOutcome(NamedTuple):
    """The logits of a batch, and what failed on the way to them."""

    logits: list[list[float]]
    splits: int = 0
    failed_prompts: int = 0
    error: str = ""
    """The type of the error on which the whole batch was halved."""


class Device:
    """Runs forward passes off the event loop. With a `queue_depth` of 2, one is prepared while one runs."""

    def __init__(self, name: str, health: DeviceHealth, queue_depth: int = 1) -> None:
        self.name = name
        self.queue_depth = queue_depth
        self.threads = ThreadPoolExecutor(queue_depth, thread_name_prefix="device")
        self._health = health
        self._is_closed = False

    async def run(self, model: ScheduledModel, prompts: Sequence[Prompt], expected_s: float) -> BatchOutcome:
        """A prompt that cannot run gets NaN. Raises `DeviceError` once the device is lost or stuck."""
        self._health.check()
        if self._is_closed:
            return BatchOutcome([[math.nan]] * len(prompts))
        running = asyncio.get_running_loop().run_in_executor(self.threads, _run_or_split, model, prompts)
        timeout_s = max(model.timeout_s, STUCK_FACTOR * expected_s)
        try:
            # Counted in ticks, so that any time for which this process was paused counts as one tick.
            for _ in range(math.ceil(timeout_s / TICK_S)):
                await asyncio.wait([running], timeout=TICK_S)
                if running.done():
                    return running.result()
            raise DeviceError(f"a forward pass of {model.name} is still running after {timeout_s:.0f} s")
        except DeviceError as error:
            self._health.fail(f"the device {self.name} has failed: {error}")
            raise

    async def close(self) -> None:
        """Waits for the current passes, unless they may never end. Later prompts get NaN."""
        self._is_closed = True
        await asyncio.to_thread(self.threads.shutdown, wait=not self._health.failure)


def _run_or_split(model: ScheduledModel, prompts: Sequence[Prompt]) -> BatchOutcome:
    """Runs a batch, and halves it on failure, so that a prompt that cannot run harms no other."""
    try:
        return BatchOutcome(model.engine.run(prompts))
    except Exception as error:
        error_type = type(error).__name__
        if len(prompts) == 1:
            log.error("the model failed on a prompt", error=without_message(error))
    # Outside the handler, whose traceback would keep the failed pass's memory alive.
    if len(prompts) > 1:
        half = len(prompts) // 2
        first, second = _run_or_split(model, prompts[:half]), _run_or_split(model, prompts[half:])
        return BatchOutcome(
            first.logits + second.logits,
            splits=1 + first.splits + second.splits,
            failed_prompts=first.failed_prompts + second.failed_prompts,
            error=error_type,
        )
    try:
        model.engine.run([model.probe])
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"{model.name} no longer runs its start-up prompt: {cause}") from None
    return BatchOutcome([[math.nan]], failed_prompts=1)


class Scheduler:
    """Batches jobs for one device, with no timer: an idle one starts at once, and batches grow under load."""

    def __init__(self, device: Device, on_batch: Callable[[BatchReport], None] | None = None) -> None:
        self.device = device
        self._on_batch = on_batch
        self._queues = PriorityQueues()
        self._context = Context()  # Its own, or a batch's logs would carry one request's id.
        self._running: dict[asyncio.Task[None], Batch] = {}
        self._last_ended_at = 0.0
        self._is_dispatch_pending = False

    async def run(self, job: Job) -> None:
        """Returns when the job is finished, with the logits in its items. Cancelling withdraws the job."""
        try:
            self._queues.add(job)
            self._dispatch_soon()
            await job.finished.wait()
        finally:
            job.close()

    def _dispatch_soon(self) -> None:
        # Not at once, so that the jobs of one iteration of the event loop share a batch.
        if not self._is_dispatch_pending:
            self._is_dispatch_pending = True
            asyncio.get_running_loop().call_soon(self._dispatch, context=self._context)

    def _dispatch(self) -> None:
        self._is_dispatch_pending = False
        try:
            self._start_batches()
        except Exception as error:
            # Any waiting job may be the cause, or may have items in a batch that now never runs.
            _fail([item for job in self._queues.clear() for item in job.items], error)

    def _start_batches(self) -> None:
        while len(self._running) < self.device.queue_depth and (choice := self._queues.choose()):
            queue, device_share = choice
            # A small batch is not queued behind another, since by waiting it can still grow.
            if self._running and not queue.fills_half_a_batch():
                return
            batch = fill_batch(queue.jobs, self._free_at(), device_share)
            if batch.items:
                task = asyncio.create_task(self._run_batch(batch, queue))
                self._running[task] = batch
                task.add_done_callback(self._on_batch_done)

    def _free_at(self) -> float:
        return max([time.monotonic(), *(batch.starts_at + batch.seconds for batch in self._running.values())])

    def _on_batch_done(self, task: asyncio.Task[None]) -> None:
        batch = self._running.pop(task)
        self._dispatch_soon()
        if not task.cancelled() and (error := task.exception()):
            _fail(batch.items, error)

    async def _run_batch(self, batch: Batch, queue: JobQueue) -> None:
        model, queued_at = batch.model, time.monotonic()
        try:
            outcome = await self.device.run(model, [item.prompt for item in batch.items], batch.seconds)
        except DeviceError:
            # The jobs end with no logits, and their callers find the cause in `DeviceHealth`.
            for job in batch.jobs:
                job.finished.set()
            return
        started_at = max(queued_at, self._last_ended_at)
        self._last_ended_at = time.monotonic()
        seconds = self._last_ended_at - started_at
        _adapt(batch, outcome, seconds)
        self._queues.charge(queue, seconds)
        for item, own_logits in zip(batch.items, outcome.logits, strict=True):
            item.logits = own_logits
        jobs = batch.jobs
        for job in jobs:
            job.update_progress()
        if self._on_batch:
            sizes = batch.tokens, len(batch.items), len(jobs)
            self._on_batch(BatchReport(model.name, *sizes, seconds, outcome.splits, model.limit.tokens))


def _adapt(batch: Batch, outcome: BatchOutcome, seconds: float) -> None:
    """Updates the model's latency estimate and batch limit from how a batch went."""
    model = batch.model
    if not outcome.splits:
        model.latency.observe(batch.tokens, seconds)
        model.limit.grow()
        return
    # If every prompt ran in the end, the batch's size was at fault, whatever an engine calls that error.
    if not outcome.failed_prompts:
        model.limit.shrink(batch.tokens)
    log.warning(
        "a batch failed, and was run in parts",
        model=model.name,
        error=outcome.error,
        tokens=batch.tokens,
        prompts=len(batch.items),
        failed_prompts=outcome.failed_prompts,
        batch_tokens=model.limit.tokens,
    )


def _fail(items: list[WorkItem], error: BaseException) -> None:
    """Gives NaN to the items that an unexpected error left without logits, so that no job waits for ever."""
    log.error("scheduling failed", error=without_message(error))
    for item in items:
        if item.logits is None:
            item.is_batched, item.logits = True, [math.nan]
    for job in {job for item in items for job in item.jobs}:
        job.update_progress()


class SchedulerPool:
    """A scheduler for each device that a process's models use."""

    def __init__(self, on_batch: Callable[[BatchReport], None] | None = None) -> None:
        self.health = DeviceHealth()
        self._on_batch = on_batch
        self._by_device: dict[str, Scheduler] = {}

    def for_device(self, name: str, queue_depth: int) -> Scheduler:
        if name not in self._by_device:
            self._by_device[name] = Scheduler(Device(name, self.health, queue_depth), self._on_batch)
        return self._by_device[name]

    async def close(self) -> None:
        while self._by_device:
            _, scheduler = self._by_device.popitem()
            await scheduler.device.close()
