"""Times the ways to multiply on this CPU, once in a process.

A CPU's flags do not tell: AVX-512's bf16 instruction doubles the speed of fp32 on some, and not on others.
"""

import ctypes
import functools
import math
import time
from pathlib import Path

import numpy as np
import torch

from rerankq.engines.cpu.kernels import write_rows
from rerankq.engines.cpu.llvm import HAS_AVX512, HAS_AVX512_BF16
from rerankq.engines.cpu.products import Method, multiply, new_operand, new_product, packed_linear
from rerankq.engines.cpu.team import ALONE

# The gains that these choices are about are well above these, so that noise does not change one.
BF16_GAIN, ONEDNN_GAIN, PAIRS_GAIN = 1.3, 1.3, 1.05
TRIES = 20


def fastest_method(precision: str) -> Method:
    """AVX2 has too few registers for pairs, and oneDNN is faster only with AMX, which comes with AVX-512."""
    plain = Method(precision)
    if precision == "fp32":
        other, gain = Method(precision, in_pairs=True), PAIRS_GAIN
    else:
        other, gain = Method(precision, onednn=onednn_address()), ONEDNN_GAIN
    return other if HAS_AVX512 and _speed_up(other, plain) > gain else plain


def is_bf16_faster() -> bool:
    return HAS_AVX512_BF16 and _speed_up(fastest_method("bf16"), Method("fp32")) > BF16_GAIN


def is_bf16_attention_faster() -> bool:
    return HAS_AVX512_BF16 and _speed_up(Method("bf16"), Method("fp32")) > BF16_GAIN


def onednn_address() -> int:
    """Of the batch-reduce GEMM in torch's stable C interface, which has had it since torch 2.16. Else 0."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.torch_cpublas_brgemm, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


@functools.cache
def _speed_up(method: Method, baseline: Method) -> float:
    trials = ProductTrial(method), ProductTrial(baseline)
    best, baselines_best = np.min([[trial.seconds() for trial in trials] for _ in range(TRIES)], axis=0)
    return float(baselines_best / best)


class ProductTrial:
    """A product that fits one core's cache, and whose result is known."""

    def __init__(self, method: Method, rows: int = 128, width: int = 384) -> None:
        self.flops = 2 * rows * width * width
        self._rows, self._width = rows, width
        self._linear = packed_linear(torch.ones(width, width), None, method)
        self._operand, self._product = new_operand(rows, self._linear), new_product(rows, self._linear)
        write_rows(np.ones((rows, width), np.float32), (0, rows), self._operand)

    def seconds(self) -> float:
        """Infinite for a wrong result, which is what oneDNN leaves where it lacks a path."""
        started = time.thread_time()
        multiply(self._operand, self._rows, self._linear, 0, self._product, ALONE)
        seconds = time.thread_time() - started
        return seconds if np.allclose(self._product[self._rows - 1, : self._width], self._width) else math.inf
