"""Optional parts of rerankq, whose libraries are installed on request."""

import contextlib
from collections.abc import Iterator

from rerankq.errors import MissingExtraError


@contextlib.contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """Wraps imports, so that a missing library gives the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{feature} needs {error.name}: pip install 'rerankq[{extra}]'") from error
