"""Structured logs over the standard library, so that a host program keeps control of the output."""

import logging
import sys
import traceback
from contextvars import ContextVar
from functools import partial
from typing import cast

import orjson
from cachetools import TTLCache

MAX_ID_CHARACTERS = 200

request_id: ContextVar[str | int | None] = ContextVar("request_id", default=None)
"""The request that the current task works for. Each line that the task logs carries it."""


def loggable(id: str | int | None) -> str | int | None:
    """An id of a user's choosing, cut short. An integer past 64 bits, which JSON readers round, is text."""
    if id is None or (isinstance(id, int) and id.bit_length() < 64):
        return id
    return str(id)[:MAX_ID_CHARACTERS]


def _write(level: int, event: str, **fields: object) -> None:
    if (id := fields.get("request_id", request_id.get())) is not None:
        fields["request_id"] = loggable(cast(str | int, id))
    logging.getLogger("rerankq").log(level, event, extra=fields, stacklevel=2)


class _Log:
    """The logger. Each method takes an event, and its details as keyword arguments."""

    debug = staticmethod(partial(_write, logging.DEBUG))
    info = staticmethod(partial(_write, logging.INFO))
    warning = staticmethod(partial(_write, logging.WARNING))
    error = staticmethod(partial(_write, logging.ERROR))


log = _Log()

_logged_lately: TTLCache[str, bool] = TTLCache(maxsize=100, ttl=10)


def log_throttled(event: str, cause: str) -> None:
    """Logs a warning, unless the same event was logged in the last ten seconds."""
    if event not in _logged_lately:
        _logged_lately[event] = True
        log.warning(event, error=cause)


def log_to_stderr(level: int, **fields: str) -> None:
    """Writes readable lines to a terminal, and JSON lines to anything else. Each line has `fields`."""
    import structlog  # Only commands need it.

    renderer: structlog.typing.Processor = (
        # Quoted, so that an id cannot hold a control sequence for the terminal.
        structlog.dev.ConsoleRenderer(repr_native_str=True)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer(lambda event, **_: orjson.dumps(event, default=str).decode())
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processor=renderer,
            foreign_pre_chain=[
                structlog.stdlib.ExtraAdder(),
                lambda _logger, _method, event: {**event, **fields},
                structlog.stdlib.add_log_level,
                structlog.processors.TimeStamper(fmt="iso"),
                structlog.processors.format_exc_info,
            ],
        )
    )
    # Libraries never go below warnings: their debug lines quote prompts and records.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    logging.getLogger("rerankq").setLevel(level)
    # aiokafka logs every retry while a broker is down. rerankq reports what fails, once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def without_message(error: BaseException) -> str:
    """An unexpected error's stack and type. Its message could quote a query or a passage."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
