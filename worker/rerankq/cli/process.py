"""How a command lives as a process: its event loop, its logs and its signals."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from rerankq.logs import log_to_stderr

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

T = TypeVar("T")


def run(command: Coroutine[Any, Any, T]) -> T:
    """Run a command that ends by itself. A signal cancels it, so that it cleans up."""

    async def cancellable() -> T:
        task = asyncio.create_task(command)
        _on_signals(task.cancel)
        return await task

    configure(logging.WARNING)
    try:
        return uvloop.run(cancellable())
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGINT)


def run_service(service: Callable[[asyncio.Event], Awaitable[None]], **log_fields: str) -> None:
    """Run a command that ends when a signal sets its event."""

    async def stoppable() -> None:
        stop = asyncio.Event()
        _on_signals(stop.set)
        await service(stop)

    configure(logging.INFO, **log_fields)
    uvloop.run(stoppable())


def configure(level: int, **log_fields: str) -> None:
    """Set up what a command writes to stderr."""
    log_to_stderr(level, **log_fields)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _on_signals(action: Callable[[], object]) -> None:
    for number in STOP_SIGNALS:
        # One that is ignored, as under nohup, stays ignored.
        if signal.getsignal(number) is not signal.SIG_IGN or number is not signal.SIGHUP:
            asyncio.get_running_loop().add_signal_handler(number, action)
