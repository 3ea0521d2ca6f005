"""The padded engine, for any architecture: the stock forward pass, on prompts of similar length."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers.activations import NewGELUActivation

from rerankq.engines.architectures import token_types
from rerankq.engines.spec import EngineSpec
from rerankq.scheduler.types import Engine, KVCache, OutputSpec, Prompt

# A new pass is started rather than pad a prompt by more than this share.
MAX_PADDING = 0.12


class PaddedEngine(Engine):
    """The padded engine. Given an unchanged model, it is the reference for other engines."""

    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self.model = model
        self._kind = spec.kind
        self._suffix_type = spec.suffix_type
        arguments = inspect.signature(model.forward).parameters
        self._keeps_some_logits = "logits_to_keep" in arguments
        # With no padding token, a causal classifier cannot tell where a padded prompt ends.
        self._runs_alone = spec.kind == "classifier" and model.config.pad_token_id is None
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"

    @torch.inference_mode()
    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        single = [prompt for prompt in prompts if prompt.kv_cache is None]
        groups: list[list[Prompt]] = []
        for prompt in sorted(single, key=lambda prompt: (prompt.output, -prompt.tokens)):
            longest = groups[-1][0] if groups else None
            if (
                not longest
                or self._runs_alone
                or longest.output != prompt.output
                or prompt.tokens < (1 - MAX_PADDING) * longest.tokens
            ):
                groups.append([])
            groups[-1].append(prompt)
        logits = {
            prompt: row for group in groups for prompt, row in zip(group, self._forward(group), strict=True)
        }
        return [
            self._continue(prompt, prompt.kv_cache) if prompt.kv_cache else logits[prompt]
            for prompt in prompts
        ]

    def _forward(self, prompts: list[Prompt]) -> Any:
        model, output_spec = self.model, prompts[0].output
        rows = [torch.tensor(prompt.token_ids, device=model.device) for prompt in prompts]
        input_ids = pad_sequence(rows, batch_first=True, padding_value=model.config.pad_token_id or 0)
        lengths = input_ids.new_tensor([len(row) for row in rows])
        columns = torch.arange(input_ids.shape[1], device=model.device)
        inputs = {"input_ids": input_ids, "attention_mask": (columns < lengths[:, None]).long()}
        if self._kind == "classifier":
            in_suffix = columns >= input_ids.new_tensor([prompt.prefix_tokens for prompt in prompts])[:, None]
            return model(
                **inputs, **token_types(model.config, in_suffix.long(), self._suffix_type)
            ).logits.tolist()
        if self._kind == "seq2seq":
            reply = input_ids.new_tensor([self._reply_so_far(output_spec)] * len(rows))
            logits = model(**inputs, decoder_input_ids=reply, use_cache=False).logits[:, -1]
        else:
            last = lengths - 1
            # Logits for every position would not fit in memory.
            if self._keeps_some_logits:
                inputs["logits_to_keep"], last = last.unique(return_inverse=True)
            logits = model(**inputs, use_cache=False).logits[
                torch.arange(len(rows), device=model.device), last
            ]
        return logits[:, output_spec.answer_ids].tolist()

    def _continue(self, step: Prompt, kv_cache: KVCache) -> Any:
        """One reply at a time, in the model's own cache. That changes in place, so a step runs once."""
        if kv_cache.state.get("step") is not step:
            tokens = torch.tensor([step.token_ids], device=self.model.device)
            inputs: dict[str, Any] = {"logits_to_keep": 1} if self._keeps_some_logits else {}
            if self._kind != "seq2seq":
                inputs["input_ids"] = tokens
            elif kv_cache.tokens:
                inputs |= {"encoder_outputs": kv_cache.state["encoded"], "decoder_input_ids": tokens}
            else:
                kv_cache.state["encoded"] = inputs["encoder_outputs"] = self.model.get_encoder()(
                    input_ids=tokens
                )
                inputs["decoder_input_ids"] = tokens.new_tensor([self._reply_so_far(step.output)])
            # Taken out, so that after a failure no retry finds a half-written cache.
            inputs[self._cache_argument] = kv_cache.state.pop("cache") if kv_cache.tokens else None
            output = self.model(**inputs, use_cache=True)
            kv_cache.state |= {
                "step": step,
                "cache": output[self._cache_argument],
                "logits": output.logits[0, -1],
            }
            kv_cache.advance(step, int(kv_cache.state["logits"].argmax()))
        return kv_cache.state["logits"][list(step.output.answer_ids)].tolist()

    def _reply_so_far(self, output_spec: OutputSpec) -> list[int]:
        return [self.model.config.decoder_start_token_id, *output_spec.reply_ids]


# T5 is made quicker at short replies, by the same arithmetic in another order


class _CrossAttention(nn.Module):
    """A cross-attention that projects the reply's few queries, not the prompt's many keys and values."""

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


def speed_up_t5(model: Any) -> None:
    """Changes the model in place."""
    for block in model.decoder.block:
        block.layer[1].EncDecAttention = _CrossAttention(block.layer[1].EncDecAttention)
    for block in (*model.encoder.block, *model.decoder.block):
        feed_forward = block.layer[-1].DenseReluDense
        if isinstance(feed_forward.act, NewGELUActivation):
            # One kernel in place of eight.
            feed_forward.act = nn.GELU(approximate="tanh")
