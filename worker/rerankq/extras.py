"""Optional parts of rerankq, whose libraries are installed on request."""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from rerankq.errors import MissingExtraError


@contextlib.contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """Wraps imports, so that a missing library gives the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{feature} needs {error.name}: {_install_command(extra)}") from error


def _install_command(extra: str) -> str:
    """Names this Python, since any other would look for a package called rerankq in its index."""
    python = shlex.quote(sys.executable)
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f"{installer} 'rerankq[{extra}]'"
