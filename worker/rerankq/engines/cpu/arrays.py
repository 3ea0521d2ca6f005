"""Arrays as the kernels need them: aligned, and padded to whole vectors."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.functional import pad

from rerankq.engines.cpu.llvm import CACHE_LINE, LANES

Array = npt.NDArray[Any]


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
