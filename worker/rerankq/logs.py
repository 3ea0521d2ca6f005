"""Structured logs over the standard library, so that a host program keeps control of the output."""

import logging
import sys
import traceback

import orjson
import structlog

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("rerankq"),
    processors=[structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs],
    wrapper_class=structlog.stdlib.BoundLogger,
)


def log_to_stderr(level: int) -> None:
    """Write readable lines to a terminal, and JSON lines to anything else."""
    renderer: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer()
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer(lambda event, **_: orjson.dumps(event, default=str).decode())
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processor=renderer,
            foreign_pre_chain=[
                structlog.stdlib.ExtraAdder(),
                structlog.stdlib.add_log_level,
                structlog.processors.TimeStamper(fmt="iso"),
                structlog.processors.format_exc_info,
            ],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("rerankq").setLevel(level)
    # aiokafka logs every retry while a broker is away. rerankq reports what fails, once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def without_message(error: BaseException) -> str:
    """An unexpected error's stack and type. Its message could quote a query or a passage."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
