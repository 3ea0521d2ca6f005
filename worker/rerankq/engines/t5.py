"""Makes T5 quicker at short replies, with the same arithmetic in another order."""

from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation


class _CrossAttention(nn.Module):
    """Projects the reply's few queries, rather than the prompt's many keys and values."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.q, self.o, self.heads = stock.q, stock.o, stock.n_heads
        self.to_key, self.to_value = (
            nn.Buffer(each.weight.unflatten(0, (self.heads, -1))) for each in (stock.k, stock.v)
        )

    def forward(
        self, hidden: torch.Tensor, *, mask: torch.Tensor | None, key_value_states: torch.Tensor, **_: object
    ) -> tuple[torch.Tensor, None, None]:
        queries = torch.einsum("bqhd,hdm->bhqm", self.q(hidden).unflatten(-1, (self.heads, -1)), self.to_key)
        scores = torch.einsum("bhqm,btm->bhqt", queries, key_value_states).float()
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        attended = torch.einsum("bhqt,btm->bhqm", scores.softmax(-1).to(hidden.dtype), key_value_states)
        return self.o(torch.einsum("bhqm,hdm->bqhd", attended, self.to_value).flatten(2)), None, None


def streamline(model: Any) -> None:
    """Changes the model in place."""
    for block in model.decoder.block:
        block.layer[1].EncDecAttention = _CrossAttention(block.layer[1].EncDecAttention)
    for block in (*model.encoder.block, *model.decoder.block):
        feed_forward = block.layer[-1].DenseReluDense
        if isinstance(feed_forward.act, NewGELUActivation):
            # One kernel in place of eight.
            feed_forward.act = nn.GELU(approximate="tanh")
