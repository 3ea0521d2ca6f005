"""The fused engine's matrix products, in fp32, bf16 or int8, and the timing that picks the fastest method."""

import ctypes
import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rerankq.engines.cpu.jit import Array, kernel, pad_to_lanes, round_up, row_width, zeros
from rerankq.engines.cpu.kernels import INT8_MAX, Operand, write_rows
from rerankq.engines.cpu.llvm import HAS_AVX512, HAS_AVX512_BF16, HAS_VNNI, LANES
from rerankq.engines.cpu.simd import (
    INT8_ZERO_POINT,
    address_of,
    from_int32_bits,
    is_float32,
    is_int8,
    load,
    prefetch,
    store,
)
from rerankq.engines.cpu.team import ALONE, Team, thread_range
from rerankq.engines.cpu.tiles import (
    TILE_ROWS,
    multiply_on_onednn,
    multiply_tile,
    multiply_tile_in_pairs,
    store_tile,
    zero_tile,
)

OPERAND_TYPES = {"fp32": np.float32, "bf16": np.uint16, "int8": np.uint8}
# oneDNN compiles and keeps a microkernel for each shape, so it is given rows in multiples of this.
ONEDNN_ROWS = 32
# A product reads and writes up to this many rows past its last.
SPARE_ROWS = ONEDNN_ROWS + TILE_ROWS
# A longer burst of prefetches stalls the core. With few rows, it is waiting for memory as it is.
MAX_PREFETCH_BYTES, MIN_PREFETCH_ROWS = 2048, 192

# The gains that these choices are about are well above these, so that noise does not change one.
BF16_GAIN, ONEDNN_GAIN, PAIRS_GAIN = 1.3, 1.3, 1.05
TRIES = 20


class Method(NamedTuple):
    """A way to multiply. With neither option, it is `multiply_tile`."""

    precision: str
    onednn: int = 0
    """The address of oneDNN's microkernel, to use that."""
    in_pairs: bool = False
    """To use `multiply_tile_in_pairs`, in fp32."""


class Linears(NamedTuple):
    """The same linear layer of each of a model's layers. Both widths are padded to multiples of LANES."""

    panels: Array
    """[layers, outputs / LANES, inputs * LANES]"""
    biases: Array
    scales: Array
    offsets: Array
    """In int8 and in pairs: what each output's weights were divided by, and what they add to its sum."""
    onednn: int
    in_pairs: bool


def empty_linears(layers: int, shape: Sequence[int], method: Method) -> Linears:
    """For weights of `shape`, which is [outputs, inputs]."""
    outputs, inputs = (round_up(size, LANES) for size in shape)
    panels = zeros((layers, outputs // LANES, inputs * LANES), OPERAND_TYPES[method.precision])
    biases, scales, offsets = zeros((3, layers, outputs))
    return Linears(panels, biases, scales, offsets, method.onednn, method.in_pairs)


def pack(linears: Linears, layer: int, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    weight = pad_to_lanes(pad_to_lanes(weight), dim=0)
    if bias is not None:
        linears.biases[layer] = pad_to_lanes(bias)
    if linears.panels.dtype == np.uint16:
        weight = weight.bfloat16()
    elif linears.panels.dtype == np.uint8:
        weight, linears.scales[layer] = quantize_to_int8(weight, saturates=not HAS_VNNI)
        linears.offsets[layer] = INT8_ZERO_POINT * weight.sum(dim=1)
    elif linears.in_pairs:
        linears.scales[layer] = scales = weight.square().mean(dim=1).sqrt().clamp(min=1e-30)
        weight = weight / scales[:, None]
        linears.offsets[layer] = (weight[:, 0::4] * weight[:, 1::4]).sum(dim=1)
    words = weight.view(torch.int32).unflatten(0, (-1, LANES)).mT
    torch.from_numpy(linears.panels[layer].view(np.int32)).view(words.shape).copy_(words)


def packed_linear(weight: torch.Tensor, bias: torch.Tensor | None, method: Method) -> Linears:
    """One that is not part of a model's layers. It is layer 0."""
    linears = empty_linears(1, weight.shape, method)
    pack(linears, 0, weight, bias)
    return linears


def quantize_to_int8(weight: torch.Tensor, *, saturates: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight in 8 bits, and its rows' scales.

    Without VNNI a sum of two products `saturates` at 16 bits, so each two weights must also fit together.
    """
    # The inverse of the rotation that `kernels.write_row` gives the operand.
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(LANES)] for i in range(LANES)])
    rotated = (weight.unflatten(1, (-1, LANES)) @ hadamard / LANES).flatten(1)
    largest = rotated.abs().amax(dim=1)
    if saturates:
        largest = largest.maximum((rotated[:, 0::2] + rotated[:, 1::2]).abs().amax(dim=1))
    scales = largest.clamp(min=1e-30) / INT8_MAX
    return (rotated / scales[:, None]).round().to(torch.int8), scales


def new_operand(rows: int, *users: Linears) -> Operand:
    """With room for the input of any of `users`, which have the same method."""
    width, dtype = max(each.panels.shape[2] // LANES for each in users), users[0].panels.dtype
    values = zeros((rows + SPARE_ROWS, row_width(width, dtype)), dtype)
    scales, offsets = zeros((2, rows + SPARE_ROWS))
    return Operand(values, scales, offsets, users[0].in_pairs, zeros((width,)))


def new_product(rows: int, *users: Linears) -> Array:
    """With room for the output of any of `users`."""
    return zeros((rows + SPARE_ROWS, row_width(max(each.biases.shape[1] for each in users), np.float32)))


@kernel
def multiply(operand: Operand, rows: int, linears: Linears, layer: int, product: Array, team: Team) -> None:
    """Applies a linear layer to the operand's first `rows`. The team's members share the panels."""
    values, depth = operand.values, linears.panels.shape[2] // LANES
    in_pairs = is_float32(values) and linears.in_pairs
    # Each tile fetches a part of the next panel, and the lines of the product that it is about to store.
    panel_size, tiles = linears.panels.strides[1], (rows + TILE_ROWS - 1) // TILE_ROWS
    prefetch_size = min(panel_size // tiles, MAX_PREFETCH_BYTES) if rows >= MIN_PREFETCH_ROWS else 0
    for number in range(*thread_range(team, linears.panels.shape[1])):
        column, panel = number * LANES, address_of(linears.panels, (layer, number, 0))
        if linears.onednn:
            padded_rows = (rows + ONEDNN_ROWS - 1) // ONEDNN_ROWS * ONEDNN_ROWS
            multiply_on_onednn(linears.onednn, values, padded_rows, depth, panel, product, (0, column))
        for first in range(0, rows, TILE_ROWS):
            prefetch(panel + panel_size + first // TILE_ROWS * prefetch_size, prefetch_size)
            for row in range(first, first + TILE_ROWS):
                prefetch(address_of(product, (row, column)), LANES * product.itemsize)
            if in_pairs:
                store_tile(product, (first, column), multiply_tile_in_pairs(values, (first, 0), panel, depth))
            elif not linears.onednn:
                tile = multiply_tile(zero_tile(), values, (first, 0), panel, depth)
                store_tile(product, (first, column), tile)
            for row in range(first, first + TILE_ROWS):
                x = load(product, (row, column))
                if is_int8(values) or in_pairs:
                    x = x - operand.offsets[row] if in_pairs else from_int32_bits(x)
                    x = x - load(linears.offsets, (layer, column))
                    x = x * load(linears.scales, (layer, column)) * operand.scales[row]
                store(product, (row, column), x + load(linears.biases, (layer, column)))


# Choosing a method. A CPU's flags do not tell: the bf16 instruction doubles the speed on some only.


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
