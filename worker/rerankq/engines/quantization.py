"""Replaces a stock model's linear layers, with oneDNN's on a CPU or with fp8 ones on a GPU."""

from collections.abc import Callable

import torch
from torch import nn


def replace_linears(model: nn.Module, replace: Callable[[nn.Linear, bool], nn.Module]) -> None:
    """Those in the model's stacks of layers, in place. `replace` is told whether one is in a last layer.

    8 bits are not for a last layer, since the score is read straight from it.
    """
    for child in model.children():
        if isinstance(child, nn.ModuleList):
            for layer in child:
                _replace_in(layer, replace, is_last=layer is child[-1])
        else:
            replace_linears(child, replace)


def _replace_in(module: nn.Module, replace: Callable[[nn.Linear, bool], nn.Module], *, is_last: bool) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, replace(child, is_last))
        else:
            _replace_in(child, replace, is_last=is_last)


def quantize_to_fp8(model: nn.Module) -> None:
    replace_linears(model, lambda stock, is_last: stock if is_last else Fp8Linear(stock))


class Fp8Linear(nn.Module):
    """An fp8 linear layer, for Ada and later GPUs. Each token has its own scale, so no other affects it.

    Compiling fuses the scaling into the operations on either side.
    """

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
        scales = rows.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / self.LARGEST
        return (rows / scales).clamp(-self.LARGEST, self.LARGEST).to(self.DTYPE), scales
