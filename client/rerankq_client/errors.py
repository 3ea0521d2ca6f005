"""The errors that a user can act on, and helpers that word them. Commands print each as one line."""

import contextlib
import difflib
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any


class RerankqError(Exception):
    """The base of every error that rerankq raises on purpose."""


class ConfigError(RerankqError):
    """The configuration is unreadable or contradicts itself."""


class MissingExtraError(RerankqError, ImportError):
    """An optional library is not installed."""


class BrokerError(RerankqError):
    """Kafka cannot be started or reached, or refused an operation."""


class BrokerOutageError(BrokerError):
    """Kafka does not answer now, and nothing shows that a setting is wrong."""


class RerankTimeoutError(RerankqError, TimeoutError):
    """No result came in time. The request stays in Kafka, and a worker may still answer it."""


def on_one_line(error: BaseException) -> str:
    """A library's message, for quoting in one of ours."""
    return " ".join(str(error).split())


def describe_problem(problem: Mapping[str, Any]) -> str:
    """One of pydantic's validation errors as "field: cause", without the value, which could be a secret."""
    field = ".".join(map(str, problem["loc"]))
    cause: str = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    cause = cause.removeprefix("Value error, ")
    return f"{field}: {cause}" if field else cause


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str | None:
    """The question that offers the known name that is closest to a misspelt one, if any is close."""
    closest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.55)
    return f"did you mean {prefix + closest[0]!r}?" if closest else None


@contextlib.contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """Wraps imports, so that the error for a missing library gives the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{feature} needs {error.name}: {_install_command(extra)}") from error


def _install_command(extra: str) -> str:
    # It names this Python and the installed distribution. Any other would be looked up in a package index.
    python = shlex.quote(sys.executable)
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    distribution = "rerankq" if find_spec("rerankq") else "rerankq-client"
    return f"{installer} '{distribution}[{extra}]'"
