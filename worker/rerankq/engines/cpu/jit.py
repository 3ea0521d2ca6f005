"""What every CPU kernel needs: compilation with numba, cached on disk, and aligned, padded arrays."""

import contextlib
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
import torch
from platformdirs import user_cache_path
from torch.nn.functional import pad

from rerankq.engines.cpu.llvm import CACHE_LINE, LANES

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so numba's reference counting is off: it costs an atomic operation for each slice.
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

settings: Any = numba.config

Array = npt.NDArray[Any]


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


# Arrays


def zeros(shape: tuple[int, ...], dtype: npt.DTypeLike = np.float32) -> Array:
    """Aligned to a cache line, which numpy's own arrays are not."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % CACHE_LINE)


def row_width(columns: int, dtype: npt.DTypeLike) -> int:
    """An odd number of cache lines, so that a tile's rows do not compete for the same sets of the cache."""
    per_line = CACHE_LINE // np.dtype(dtype).itemsize
    return (math.ceil(columns / per_line) | 1) * per_line


def round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step


def pad_to_lanes(tensor: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """In fp32, with zeros up to a multiple of LANES. Not a copy where nothing changes."""
    if missing := -tensor.shape[dim] % LANES:
        later_dims = tensor.dim() - 1 - dim % tensor.dim()
        tensor = pad(tensor, (0, 0) * later_dims + (0, missing))
    return tensor.float().contiguous()
