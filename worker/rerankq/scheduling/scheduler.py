"""One scheduler per device. Whenever the device is free, it runs a batch of whatever is waiting."""

import asyncio
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rerankq.logs import log, without_message
from rerankq.scheduling.batching import Batch, fill_batch
from rerankq.scheduling.jobs import Engine, Job, Prompt
from rerankq.scheduling.lanes import Lanes


class Scheduler:
    """Has no batching timer: an idle device starts at once, and batches grow while it is busy."""

    def __init__(self) -> None:
        self.device_thread = ThreadPoolExecutor(1, thread_name_prefix="device")
        self._lanes = Lanes()
        self._is_closed = False
        self._serving: asyncio.Task[None] | None = None

    async def run(self, job: Job) -> None:
        """Return when the job is finished, with its logits in its pairs. Cancelling withdraws it."""
        self._lanes.add(job)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        try:
            await job.finished.wait()
        finally:
            job.close()

    async def close(self) -> None:
        """Wait for the forward pass under way. Pairs that are still waiting fail."""
        self._is_closed = True
        await asyncio.to_thread(self.device_thread.shutdown)

    async def _serve(self) -> None:
        while choice := self._lanes.choose():
            lane, device_share = choice
            batch = fill_batch(lane.jobs, time.monotonic(), device_share)
            if batch.pairs:
                self._lanes.charge(lane, await self._run(batch))
                # Requests that are writing replies ask for their next steps now, in time to share a batch.
                await asyncio.sleep(0)

    async def _run(self, batch: Batch) -> float:
        started = time.monotonic()
        prompts = [pair.prompt for pair in batch.pairs]
        logits = [[math.nan]] * len(prompts)
        if not self._is_closed:
            loop = asyncio.get_running_loop()
            logits = await loop.run_in_executor(self.device_thread, _run_apart, batch.runner.engine, prompts)
        seconds = time.monotonic() - started
        batch.runner.speed.observe(batch.tokens, seconds)
        for pair, own in zip(batch.pairs, logits, strict=True):
            pair.logits = own
        for job in {job for pair in batch.pairs for job in pair.jobs}:
            job.settle()
        return seconds


def _run_apart(engine: Engine, prompts: Sequence[Prompt]) -> list[list[float]]:
    """Run a batch, halving it on failure, so that a prompt that cannot run gets NaN and harms no other."""
    try:
        return engine.run(prompts)
    except Exception as error:
        if len(prompts) == 1:
            log.error("the model failed on a pair", error=without_message(error))
            return [[math.nan]]
    # Outside the handler, whose traceback would keep the failed pass's memory alive.
    half = len(prompts) // 2
    return _run_apart(engine, prompts[:half]) + _run_apart(engine, prompts[half:])
