"""One worker process, as its supervisor sees it."""

import asyncio
import contextlib
import os
import pickle
import socket
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Self

import aiohttp

from rerankq.config import Config
from rerankq.serving.shares import Share

COMMAND = (sys.executable, "-P", "-m", "rerankq", "supervised")
HTTP_TIMEOUT_S = 3
# For handing partitions over, beyond worker.drain_ms.
STOP_TIMEOUT_S = 25


@dataclass(frozen=True)
class Orders:
    """What a child reads from its stdin, which keeps secrets out of its arguments and environment."""

    name: str
    config: Config
    listener_fd: int

    @classmethod
    def receive(cls) -> Self:
        orders: Self = pickle.load(sys.stdin.buffer)
        return orders


def stop_when_orphaned(stop: asyncio.Event) -> None:
    """Call in a child. Its stdin ends when its supervisor does, however that happens."""
    loop = asyncio.get_running_loop()

    def on_end() -> None:
        loop.remove_reader(sys.stdin)
        stop.set()

    loop.add_reader(sys.stdin, on_end)


class Child:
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
async def running_child(share: Share) -> AsyncIterator[Child]:
    """On leaving, the child gets SIGTERM, time to hand its work over, and then SIGKILL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        orders = Orders(share.name, share.config, listener.fileno())
        process = await asyncio.create_subprocess_exec(
            *COMMAND,
            stdin=asyncio.subprocess.PIPE,
            env=os.environ | share.environment,
            pass_fds=[listener.fileno()],
            # Signals from a terminal come through the supervisor, which then knows not to restart it.
            start_new_session=True,
        )
    assert process.stdin
    try:
        process.stdin.write(pickle.dumps(orders))
        async with aiohttp.ClientSession(address, timeout=aiohttp.ClientTimeout(HTTP_TIMEOUT_S)) as http:
            yield Child(process, http)
    finally:
        process.stdin.close()
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), share.config.worker.drain_ms / 1000 + STOP_TIMEOUT_S)
            except TimeoutError:
                process.kill()
        await process.wait()
