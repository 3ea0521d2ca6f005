"""Linear layers in 8 bits. Each token has a scale of its own, so its batch mates cannot change it."""

from typing import Any

import torch
from torch import nn

TINY = 1e-12
# Adding this leaves a float's nearest integer in its lowest byte, several times quicker than a conversion.
ROUNDER = 2.0**23


class Int8Linear(nn.Module):
    """For a CPU, on oneDNN."""

    # Seven bits, since without VNNI a sum of two products saturates at 16.
    MAX_WEIGHT = 63
    ZERO_POINT = 128

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        scales = _scales(weight, self.MAX_WEIGHT)
        packed = torch.ops.onednn.qlinear_prepack((weight / scales).round().to(torch.int8), None)
        self._weight = packed, scales.flatten(), torch.zeros(len(weight), dtype=torch.int64)
        self._bias = torch.zeros(len(weight)) if linear.bias is None else linear.bias.detach()

    def forward(self, hidden: Any) -> torch.Tensor:
        # Kept on the tensor, since the query, key and value projections are all given the same one.
        if not hasattr(hidden, "in_8_bits"):
            scales = _scales(hidden, 127)
            shifted = (hidden * scales.reciprocal()).add_(ROUNDER + self.ZERO_POINT)
            hidden.in_8_bits = shifted.view(torch.int32).to(torch.uint8), scales
        rows, scales = hidden.in_8_bits
        products = torch.ops.onednn.qlinear_pointwise(
            rows, 1.0, self.ZERO_POINT, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self._bias, products, scales, out=products)


class Fp8Linear(nn.Module):
    """For Ada and later GPUs. Compiling fuses the scaling into the operations on either side."""

    DTYPE = torch.float8_e4m3fn
    LARGEST = torch.finfo(DTYPE).max

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, scales = self._quantized(linear.weight.detach())
        self.weight, self.scales = nn.Buffer(weight), nn.Buffer(scales.flatten())
        self.one = nn.Buffer(scales.new_ones(()))
        self.bias = linear.bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        rows, scales = self._quantized(hidden.flatten(0, -2))
        products = torch._scaled_mm(rows, self.weight.T, self.one, self.one, out_dtype=torch.bfloat16)
        output: torch.Tensor = products * scales * self.scales
        if self.bias is not None:
            output = output + self.bias
        return output.to(hidden.dtype).view(*hidden.shape[:-1], -1)

    def _quantized(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = _scales(rows.float(), self.LARGEST)
        return (rows / scales).clamp(-self.LARGEST, self.LARGEST).to(self.DTYPE), scales


QUANTIZED = {"int8": Int8Linear, "fp8": Fp8Linear}


def quantize(layers: nn.ModuleList, precision: str) -> None:
    """In place. The last layer is left: it is mostly pruned away, and the score is read straight from it."""
    for module in [module for layer in list(layers)[:-1] for module in layer.modules()]:
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, QUANTIZED[precision](child))


def _scales(rows: torch.Tensor, largest: float) -> torch.Tensor:
    # Two passes that only read are quicker than abs(), which writes a copy.
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp(min=TINY) / largest
