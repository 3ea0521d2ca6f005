"""How a command runs as a process: its event loop, logs, signals and exit status."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import uvloop

from rerankq.console import ExitStatus
from rerankq.logs import log_to_stderr
from rerankq.scheduler.types import DeviceError
from rerankq_client.errors import RerankqError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

T = TypeVar("T")


def run_command(command: Coroutine[Any, Any, T]) -> T:
    """Runs a command that ends by itself. A signal cancels it, so that it cleans up."""

    async def cancellable() -> T:
        task = asyncio.create_task(command)
        _on_signals(task.cancel)
        return await task

    configure_logs(logging.WARNING)
    try:
        return uvloop.run(cancellable())
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGINT)


def run_service(
    service: Callable[[asyncio.Event], Awaitable[None]], log_level: str = "info", **log_fields: str
) -> None:
    """Runs a command that ends when a signal sets its event."""

    async def stoppable() -> None:
        stop = asyncio.Event()
        _on_signals(stop.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, _interrupt, stop)
        await service(stop)

    configure_logs(logging.getLevelNamesMapping()[log_level.upper()], **log_fields)
    uvloop.run(stoppable())


def configure_logs(level: int, **log_fields: str) -> None:
    log_to_stderr(level, **log_fields)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def exit_with_error(errors: BaseExceptionGroup[RerankqError]) -> NoReturn:
    """Prints the first of a command's errors as one line, and exits. A device's failure comes first."""
    error: BaseException = errors.subgroup(DeviceError) or errors
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    print(f"rerankq: {error}", file=sys.stderr, flush=True)
    if isinstance(error, DeviceError):
        # An ordinary exit would wait for the thread of a stuck forward pass.
        os._exit(ExitStatus.DEVICE_FAILED)
    sys.exit(ExitStatus.COULD_NOT_RUN)


def _interrupt(stop: asyncio.Event) -> None:
    """A second Ctrl-C does not wait for the work in flight."""
    if stop.is_set():
        os._exit(128 + signal.SIGINT)
    stop.set()


def _on_signals(action: Callable[[], object]) -> None:
    for number in STOP_SIGNALS:
        is_under_nohup = number is signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not is_under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, action)
