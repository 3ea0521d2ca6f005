"""The fused engine's matrix products, on weights that were packed into panels, in fp32, bf16 or int8."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rerankq.engines.cpu.arrays import Array, pad_to_lanes, round_up, row_width, zeros
from rerankq.engines.cpu.jit import kernel
from rerankq.engines.cpu.kernels import INT8_MAX, Operand
from rerankq.engines.cpu.llvm import HAS_VNNI, LANES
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
from rerankq.engines.cpu.team import Team, share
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
    for number in range(*share(team, linears.panels.shape[1])):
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
