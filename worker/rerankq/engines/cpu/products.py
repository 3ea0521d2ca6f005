"""The fused engine's matrix products, on weights that were packed into panels, in fp32, bf16 or int8.

They run on `multiply_tile`, or on oneDNN's microkernel where that is faster, as with Intel's AMX.
"""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rerankq.engines.cpu import llvm
from rerankq.engines.cpu.buffers import Array, pad_to_lanes, round_up, row_width, zeros
from rerankq.engines.cpu.jit import kernel
from rerankq.engines.cpu.kernels import INT8_MAX, Operand
from rerankq.engines.cpu.llvm import HAS_VNNI, LANES, WORD, intrinsic
from rerankq.engines.cpu.simd import INT8_ZERO_POINT, address_of, from_int32_bits, is_int8, load, store
from rerankq.engines.cpu.team import Team, share
from rerankq.engines.cpu.tiles import TILE_ROWS, multiply_tile, store_tile, zero_tile

OPERAND_TYPES = {"fp32": np.float32, "bf16": np.uint16, "int8": np.uint8}
# oneDNN compiles and keeps a microkernel for each shape, so it is given rows in multiples of this.
ONEDNN_ROWS = 32
SPARE_ROWS = ONEDNN_ROWS + TILE_ROWS
"""A product reads and writes up to this many rows past its last."""


class Linears(NamedTuple):
    """The same linear layer of each of a model's layers. Both widths are padded to multiples of LANES."""

    panels: Array
    """[layers, outputs / LANES, inputs * LANES]"""
    biases: Array
    scales: Array
    """In int8, what each output's weights were divided by."""
    zero_products: Array
    """In int8, each output's product with a row of INT8_ZERO_POINT."""
    onednn: int
    """The address of oneDNN's microkernel, or 0 to do without."""


def empty_linears(layers: int, shape: Sequence[int], precision: str, onednn: int) -> Linears:
    """For weights of `shape`, which is [outputs, inputs]."""
    outputs, inputs = (round_up(size, LANES) for size in shape)
    panels = zeros((layers, outputs // LANES, inputs * LANES), OPERAND_TYPES[precision])
    return Linears(
        panels, zeros((layers, outputs)), zeros((layers, outputs)), zeros((layers, outputs)), onednn
    )


def pack(linears: Linears, layer: int, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    weight = pad_to_lanes(pad_to_lanes(weight), dim=0)
    if bias is not None:
        linears.biases[layer] = pad_to_lanes(bias)
    if linears.panels.dtype == np.uint16:
        weight = weight.bfloat16()
    elif linears.panels.dtype == np.uint8:
        weight, linears.scales[layer] = quantize_to_int8(weight, saturates=not HAS_VNNI)
        linears.zero_products[layer] = INT8_ZERO_POINT * weight.sum(dim=1)
    words = weight.view(torch.int32).unflatten(0, (-1, LANES)).mT
    torch.from_numpy(linears.panels[layer].view(np.int32)).view(words.shape).copy_(words)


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


def new_operand(rows: int, width: int, precision: str) -> Operand:
    dtype = OPERAND_TYPES[precision]
    values = zeros((rows + SPARE_ROWS, row_width(width, dtype)), dtype)
    return Operand(values, zeros((rows + SPARE_ROWS,)), zeros((width,)))


def new_product(rows: int, width: int) -> Array:
    return zeros((rows + SPARE_ROWS, row_width(width, np.float32)))


@kernel
def multiply(operand: Operand, rows: int, linears: Linears, layer: int, product: Array, team: Team) -> None:
    """Applies a linear layer to the operand's first `rows`. The team's members share the panels."""
    values, depth = operand.values, linears.panels.shape[2] // LANES
    for number in range(*share(team, linears.panels.shape[1])):
        column, panel = number * LANES, address_of(linears.panels, (layer, number, 0))
        bias = load(linears.biases, (layer, column))
        if linears.onednn:
            padded_rows = (rows + ONEDNN_ROWS - 1) // ONEDNN_ROWS * ONEDNN_ROWS
            _call_onednn(linears.onednn, values, padded_rows, depth, panel, product, (0, column))
        for first in range(0, rows, TILE_ROWS):
            if not linears.onednn:
                store_tile(
                    product, (first, column), multiply_tile(zero_tile(), values, (first, 0), panel, depth)
                )
            for row in range(first, first + TILE_ROWS):
                x = load(product, (row, column))
                if is_int8(values):
                    x = from_int32_bits(x) - load(linears.zero_products, (layer, column))
                    x = x * load(linears.scales, (layer, column)) * operand.scales[row]
                store(product, (row, column), x + bias)


def onednn_address() -> int:
    """Of the batch-reduce GEMM in torch's stable C interface, which has had it since torch 2.16. Else 0."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.torch_cpublas_brgemm, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


@intrinsic
def _call_onednn(
    _: Any, function: Any, left: Any, rows: Any, depth: Any, panel: Any, product: Any, index: Any
) -> Any:
    """Writes left[:rows, :depth] @ panel to `product`, from `index` on. In int8 it writes int32."""
    byte, char, int32, float32, bfloat16 = 0, 1, 3, 6, 15  # c10::ScalarType
    scalar_types = {32: [float32] * 3, 16: [bfloat16, bfloat16, float32], 8: [byte, char, int32]}

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function, matrix, rows, depth, panel, output, index = values
        lanes, flag = rows.type(LANES), ir.IntType(8)
        arguments = [
            *(rows, lanes, depth),
            llvm.row_stride(context, builder, left, matrix),
            lanes,
            llvm.row_stride(context, builder, product, output),
            *map(WORD, scalar_types[left.dtype.bitwidth]),
            flag(0),  # Does not add to the output.
            context.make_array(left)(context, builder, matrix).data,
            builder.inttoptr(panel, cgutils.voidptr_t),
            llvm.element(context, builder, product, output, index),
            flag(int(left.dtype != types.float32)),  # The panel's rows are interleaved.
        ]
        function_type = ir.FunctionType(WORD, [argument.type for argument in arguments])
        builder.call(builder.inttoptr(function, function_type.as_pointer()), arguments)

    number = types.intp
    return types.void(number, left, number, number, number, product, llvm.index_type(product)), build
