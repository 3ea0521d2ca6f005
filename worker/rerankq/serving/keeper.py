"""Keeps one worker running: restarts it when it dies or stops answering."""

import asyncio
import contextlib
import signal
import time

from rerankq.concurrency import first_of
from rerankq.errors import RerankqError
from rerankq.logs import log
from rerankq.serving.child import Child, running_child
from rerankq.serving.shares import Share

PROBE_INTERVAL_S = 0.5
# Long, since importing torch from a slow disk holds up a worker's HTTP port.
MAX_SILENCE_S = 120
FIRST_DELAY_S = 0.5
MAX_DELAY_S = 30
STEADY_AFTER_S = 60
# The exit status for an error such as a wrong setting, which another try would not mend.
COULD_NOT_RUN = 2


class Keeper:
    def __init__(self, share: Share) -> None:
        self.name = share.name
        self.child: Child | None = None
        self.is_ready = False
        self.restarts = 0
        self._share = share
        self._was_ever_ready = False

    async def run(self, stop: asyncio.Event) -> bool:
        """Return after `stop`, with whether the worker stopped cleanly. Raises if it could never start."""
        delay_s = FIRST_DELAY_S
        while not stop.is_set():
            started = time.monotonic()
            status = await self._run_once(stop)
            if stop.is_set():
                # One that was too young to handle the signal held no work.
                return status in (0, -signal.SIGTERM)
            if status == COULD_NOT_RUN and not self._was_ever_ready:
                raise RerankqError(f"worker {self.name} could not start, so all are stopped")
            if time.monotonic() - started > STEADY_AFTER_S:
                delay_s = FIRST_DELAY_S
            log.error("a worker exited, and will restart", worker=self.name, status=status, delay_s=delay_s)
            self.restarts += 1
            await first_of(stop.wait(), asyncio.sleep(delay_s))
            delay_s = min(2 * delay_s, MAX_DELAY_S)
        return True

    async def _run_once(self, stop: asyncio.Event) -> int:
        try:
            async with running_child(self._share) as child:
                self.child = child
                log.info("worker started", worker=self.name, pid=child.process.pid)
                await first_of(stop.wait(), child.process.wait(), self._probe(child))
                self.is_ready = False
        finally:
            self.child = None
        return await child.process.wait()

    async def _probe(self, child: Child) -> None:
        while time.monotonic() - child.heard_at < MAX_SILENCE_S:
            self.is_ready = await child.get("/readyz") is not None
            self._was_ever_ready |= self.is_ready
            await asyncio.sleep(PROBE_INTERVAL_S)
        log.error("a worker does not answer, and is killed", worker=self.name)
        with contextlib.suppress(ProcessLookupError):
            child.process.kill()
