"""Runs forward passes off the event loop, and tells a bad prompt from a lost or stuck device."""

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rerankq.errors import DeviceError
from rerankq.logs import log, without_message
from rerankq.scheduling.engine import Prompt
from rerankq.scheduling.jobs import Runner

# A pass is stuck once it has taken this many times its prediction, and also its model's time-out.
STUCK_FACTOR = 20
TICK_S = 0.25


class Health:
    """Whether any of a process's devices has failed. None recovers."""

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


class Device:
    """With a `queue_depth` of 2, the next batch is made ready while one runs."""

    def __init__(self, name: str, health: Health, queue_depth: int = 1) -> None:
        self.name = name
        self.queue_depth = queue_depth
        self.threads = ThreadPoolExecutor(queue_depth, thread_name_prefix="device")
        self._health = health
        self._is_closed = False

    async def run(self, runner: Runner, prompts: Sequence[Prompt], expected_s: float) -> list[list[float]]:
        """A prompt that cannot run gets NaN. Raises `DeviceError`, from then on, if nothing can."""
        self._health.check()
        if self._is_closed:
            return [[math.nan]] * len(prompts)
        running = asyncio.get_running_loop().run_in_executor(self.threads, _run_apart, runner, prompts)
        patience_s = max(runner.timeout_s, STUCK_FACTOR * expected_s)
        try:
            # Counted in ticks, so that the time for which this process was paused counts as one.
            for _ in range(math.ceil(patience_s / TICK_S)):
                await asyncio.wait([running], timeout=TICK_S)
                if running.done():
                    return running.result()
            raise DeviceError(f"a forward pass of {runner.model} is still running after {patience_s:.0f} s")
        except DeviceError as error:
            self._health.fail(f"the device {self.name} has failed: {error}")
            raise

    async def close(self) -> None:
        """Wait for the passes under way, unless they may never end. Later prompts get NaN."""
        self._is_closed = True
        await asyncio.to_thread(self.threads.shutdown, wait=not self._health.failure)


def _run_apart(runner: Runner, prompts: Sequence[Prompt]) -> list[list[float]]:
    """Run a batch, halving it on failure, so that a prompt that cannot run harms no other."""
    try:
        return runner.engine.run(prompts)
    except Exception as error:
        if len(prompts) == 1:
            log.error("the model failed on a pair", error=without_message(error))
    # Outside the handler, whose traceback would keep the failed pass's memory alive.
    if half := len(prompts) // 2:
        return _run_apart(runner, prompts[:half]) + _run_apart(runner, prompts[half:])
    try:
        runner.engine.run([runner.probe])
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"{runner.model} no longer runs its start-up prompt: {cause}") from None
    return [[math.nan]]
