"""oneDNN's linear layers in place of a stock model's, for the architectures that the fused engine lacks.

torch itself sends fp32 products to MKL, which has under half of oneDNN's speed on recent AMD CPUs.
"""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn
from torch.nn.functional import pad
from transformers.activations import GELUActivation

from rerankq.engines.cpu.jit import pad_to_lanes, round_up, zeros
from rerankq.engines.cpu.kernels import INT8_MAX, Operand, write_rows
from rerankq.engines.cpu.matmul import quantize_to_int8
from rerankq.engines.cpu.simd import INT8_ZERO_POINT
from rerankq.engines.quantization import replace_linears

# oneDNN compiles and keeps about a megabyte for each shape that it sees, so it is shown few row counts:
# powers of two up to ROW_STEP, multiples of that up to half of MAX_ROWS, and MAX_ROWS.
ROW_STEP, MAX_ROWS = 32, 512


def has_precision(precision: str) -> bool:
    """Whether a model that was loaded for this precision can run in it here."""
    if precision == "bf16":
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return precision != "int8" or torch.backends.mkldnn.is_available()


def use_onednn(model: nn.Module, precision: str) -> None:
    """Changes the model's layers in place. All else, such as norms and the head, stays as it was loaded."""
    if precision == "fp16" or not torch.backends.mkldnn.is_available():
        return

    def replace(stock: nn.Linear, is_last: bool) -> nn.Module:
        if precision == "int8" and not is_last:
            return Int8Linear(stock)
        return FloatLinear(stock, torch.bfloat16 if precision == "bf16" else torch.float32)

    replace_linears(model, replace)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, GELUActivation):
                setattr(module, name, Gelu())


class BlockedLinear(nn.Module):
    """A linear layer that multiplies in blocks of rows, each padded to one of a few sizes."""

    def __init__(self, stock: nn.Linear) -> None:
        super().__init__()
        self.weight = stock.weight.new_empty(0)  # Some models convert their input to its type.
        self._bias = torch.zeros(stock.out_features) if stock.bias is None else stock.bias.float()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        rows = hidden.reshape(-1, hidden.shape[-1])
        output = hidden.new_empty(len(rows), len(self._bias))
        for block, padded_rows in _blocks(len(rows)):
            self.multiply(rows[block], padded_rows, output[block])
        return output.view(*hidden.shape[:-1], -1)

    def multiply(self, rows: torch.Tensor, padded_rows: int, output: torch.Tensor) -> None:
        raise NotImplementedError


class FloatLinear(BlockedLinear):
    """A oneDNN linear layer in fp32 or bf16."""

    def __init__(self, stock: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(stock)
        self._packed = torch.ops.mkldnn._reorder_linear_weight(stock.weight.to(dtype), MAX_ROWS)

    def multiply(self, rows: torch.Tensor, padded_rows: int, output: torch.Tensor) -> None:
        operand = rows.to(self._packed.dtype)
        if padded_rows > len(rows):
            operand = pad(operand, (0, 0, 0, padded_rows - len(rows)))
        product = torch.ops.mkldnn._linear_pointwise.default(operand, self._packed, None, "none", [], "")
        torch.add(product[: len(rows)], self._bias, out=output)


class Int8Linear(BlockedLinear):
    """A oneDNN linear layer in int8, quantized as the fused engine's are."""

    def __init__(self, stock: nn.Linear) -> None:
        super().__init__(stock)
        weight, self._scales = quantize_to_int8(pad_to_lanes(stock.weight), saturates=_int8_saturates())
        self._packed = torch.ops.onednn.qlinear_prepack(weight, None)

    def multiply(self, rows: torch.Tensor, padded_rows: int, output: torch.Tensor) -> None:
        source = pad_to_lanes(rows).numpy()
        width = source.shape[1]
        scales, offsets = zeros((2, len(rows)))
        operand = Operand(zeros((padded_rows, width), np.uint8), scales, offsets, False, zeros((width,)))
        write_rows(source, (0, len(rows)), operand)
        product = _multiply_int8(torch.from_numpy(operand.values), self._packed, self._scales)
        torch.addcmul(self._bias, product[: len(rows)], torch.from_numpy(operand.scales)[:, None], out=output)


class Gelu(nn.Module):
    """A GELU that avoids oneDNN, to which torch would send a contiguous tensor in a new shape every batch."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if not hidden.is_contiguous():
            return nn.functional.gelu(hidden)
        for half in hidden.chunk(2, dim=-1):
            torch.ops.aten.gelu_(half)
        return hidden


def _blocks(count: int) -> Iterator[tuple[slice, int]]:
    """Each block of rows, and the number that it is padded to."""
    start = 0
    while left := count - start:
        rows = min(left, MAX_ROWS if left > MAX_ROWS - ROW_STEP else MAX_ROWS // 2)
        yield (
            slice(start, start + rows),
            round_up(rows, ROW_STEP) if rows > ROW_STEP else 1 << (rows - 1).bit_length(),
        )
        start += rows


def _multiply_int8(rows: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    zero_points = torch.zeros(1, dtype=torch.int64)
    product: torch.Tensor = torch.ops.onednn.qlinear_pointwise.default(
        rows, 1.0, INT8_ZERO_POINT, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return product


@functools.cache
def _int8_saturates() -> bool:
    """Tried out, since it depends on which instructions oneDNN uses."""
    size = ROW_STEP
    packed = torch.ops.onednn.qlinear_prepack(torch.full((size, size), INT8_MAX, dtype=torch.int8), None)
    rows = torch.full((size, size), INT8_ZERO_POINT + INT8_MAX, dtype=torch.uint8)
    return bool((_multiply_int8(rows, packed, torch.ones(size)) != size * INT8_MAX**2).any())
