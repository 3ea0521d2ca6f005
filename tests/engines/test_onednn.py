"""The linear layers that replace a stock model's."""

import re

import pytest
import torch

from rerankq.engines.cpu.onednn import FloatLinear, Int8Linear, has_precision
from rerankq.engines.quantization import Fp8Linear
from rerankq.scheduler.types import Prompt, as_bytes
from tests.support.helpers import local_scorer

LAYERS = {
    "fp32": (lambda stock: FloatLinear(stock, torch.float32), 1e-4),
    "bf16": (lambda stock: FloatLinear(stock, torch.bfloat16), 0.01),
    "int8": (Int8Linear, 0.02),
    "fp8": (Fp8Linear, 0.06),
}


@pytest.mark.parametrize("precision", LAYERS)
@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_keeps_small_tokens_beside_large_ones(precision, bias):
    if not has_precision(precision):
        pytest.skip(f"oneDNN has no {precision} on this CPU")
    torch.manual_seed(0)
    stock = torch.nn.Linear(80, 48, bias=bias).requires_grad_(False)
    replace, tolerance = LAYERS[precision]
    for repeats in [1] if precision == "fp8" else [1, 75, 260]:  # One block of rows, two and three.
        tokens = torch.randn(repeats, 4, 80) * torch.tensor([0, 1e-2, 1, 1e3])[:, None]
        error = (replace(stock)(tokens) - stock(tokens)).norm(dim=-1)
        assert (error <= tolerance * (tokens @ stock.weight.T).norm(dim=-1) + 1e-20).all()


def test_an_outlier_channel_costs_int8_little():
    torch.manual_seed(0)
    stock = torch.nn.Linear(256, 64, bias=False).requires_grad_(False)
    stock.weight[:, 3] = 0
    tokens = torch.randn(8, 256)
    tokens[:, 3] = 30
    # Without the rotation, each of the other channels would be off by 7% of its size.
    assert (Int8Linear(stock)(tokens) - stock(tokens)).norm() < 0.05 * stock(tokens).norm()


@pytest.mark.parametrize("name", ["deberta", "modernbert"])
def test_onednn_sees_no_new_shape_after_the_first_batches(tiny, name, capfd):
    """It keeps memory for each."""
    _, engine = local_scorer(**tiny.settings(name))

    def shapes(lengths):
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            for length in lengths:
                engine.run([Prompt(b"", as_bytes([1000] * length))])
        return set(re.findall(r",exec,.*,([^,]+),[^,]+$", capfd.readouterr().out, re.MULTILINE))

    first = shapes(range(32, 257, 32))
    assert first
    assert shapes(range(33, 256, 7)) <= first
