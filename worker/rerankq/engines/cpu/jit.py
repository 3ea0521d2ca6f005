"""Compiles the CPU kernels with numba, and caches the machine code on disk."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from platformdirs import user_cache_path

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so numba's reference counting is off: it costs an atomic operation for each slice.
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

settings: Any = numba.config


def _cache_folder() -> Path:
    """numba notices a change only in a kernel's own file, so the folder's name covers all of them."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = settings.CACHE_DIR or user_cache_path("rerankq") / "kernels"
    return Path(root) / hashlib.sha256(sources).hexdigest()[:16]


CACHE_FOLDER = _cache_folder()


def kernel(function: Function) -> Function:
    """A function that Python calls. It releases the GIL, and checks no bounds."""
    compiled: Any = numba.njit(**OPTIONS)(function)
    users_folder, settings.CACHE_DIR = settings.CACHE_DIR, str(CACHE_FOLDER)
    # With no writable folder, the kernel is compiled at every start.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    settings.CACHE_DIR = users_folder
    return cast(Function, compiled)


def subroutine(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, numba.njit(**OPTIONS, **NO_WRAPPERS)(function))


def inline(function: Function) -> Function:
    """A subroutine of an inner loop."""
    return cast(Function, numba.njit(forceinline=True, **OPTIONS, **NO_WRAPPERS)(function))
