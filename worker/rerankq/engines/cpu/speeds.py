"""Times the ways to multiply on this CPU, once in a process.

A CPU's flags do not tell: AVX-512's bf16 instruction doubles the speed of fp32 on some, and not on others.
"""

import functools
import math
import time

import numpy as np
import torch

from rerankq.engines.cpu.kernels import write_rows
from rerankq.engines.cpu.llvm import HAS_AVX512, HAS_AVX512_BF16
from rerankq.engines.cpu.products import (
    empty_linears,
    multiply,
    new_operand,
    new_product,
    onednn_address,
    pack,
)
from rerankq.engines.cpu.team import Team

# The gaps that matter are twofold or more, so noise does not change a choice.
CLEAR_GAIN = 1.3
TRIES = 20


def is_bf16_faster() -> bool:
    return HAS_AVX512_BF16 and _is_faster(("bf16", microkernel("bf16")), ("fp32", 0))


def is_bf16_attention_faster() -> bool:
    return HAS_AVX512_BF16 and _is_faster(("bf16", 0), ("fp32", 0))


def microkernel(precision: str) -> int:
    """The `Linears.onednn` that is fastest. Only AMX, which has no fp32, makes oneDNN's the faster one."""
    address = onednn_address() if HAS_AVX512 and precision != "fp32" else 0
    return address if address and _is_faster((precision, address), (precision, 0)) else 0


@functools.cache
def _is_faster(one: tuple[str, int], other: tuple[str, int]) -> bool:
    trials = ProductTrial(*one), ProductTrial(*other)
    best, others_best = np.min([[trial.seconds() for trial in trials] for _ in range(TRIES)], axis=0)
    return bool(CLEAR_GAIN * best < others_best)


class ProductTrial:
    """A small product whose result is known."""

    def __init__(self, precision: str, onednn: int, rows: int = 128, width: int = 256) -> None:
        self.flops = 2 * rows * width * width
        self._rows, self._width = rows, width
        self._linears = empty_linears(1, (width, width), precision, onednn)
        self._operand, self._product = new_operand(rows, width, precision), new_product(rows, width)
        pack(self._linears, 0, torch.ones(width, width))
        write_rows(np.ones((rows, width), np.float32), (0, rows), self._operand)

    def seconds(self) -> float:
        """Infinite for a wrong result, which is what oneDNN leaves where it lacks a path."""
        team, started = Team(0, 1, np.zeros(0, np.int64)), time.thread_time()
        multiply(self._operand, self._rows, self._linears, 0, self._product, team)
        seconds = time.thread_time() - started
        return seconds if np.allclose(self._product[self._rows - 1, : self._width], self._width) else math.inf
