"""The engine for any architecture: the stock forward pass, on prompts of similar length."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from rerankq.engines.architectures import token_types
from rerankq.engines.base import EngineSpec, LocalEngine
from rerankq.scheduling.engine import KVCache, Prompt, Reading

# A new pass is started rather than pad a prompt by more than this share.
MAX_PADDING = 0.12


class PaddedEngine(LocalEngine):
    """Given an unchanged model, it is the reference that other engines are compared with."""

    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self.model = model
        self._kind = spec.kind
        self._suffix_type = spec.suffix_type
        arguments = inspect.signature(model.forward).parameters
        self._keeps_some_logits = "logits_to_keep" in arguments
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"

    @torch.inference_mode()
    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        single = [prompt for prompt in prompts if prompt.kv_cache is None]
        groups: list[list[Prompt]] = []
        for prompt in sorted(single, key=lambda prompt: (prompt.reading, -prompt.tokens)):
            longest = groups[-1][0] if groups else None
            if (
                not longest
                or longest.reading != prompt.reading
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
        model, reading = self.model, prompts[0].reading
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
            reply = input_ids.new_tensor([self._reply_so_far(reading)] * len(rows))
            logits = model(**inputs, decoder_input_ids=reply, use_cache=False).logits[:, -1]
        else:
            last = lengths - 1
            # Logits for every position would not fit in memory.
            if self._keeps_some_logits:
                inputs["logits_to_keep"], last = last.unique(return_inverse=True)
            logits = model(**inputs, use_cache=False).logits[
                torch.arange(len(rows), device=model.device), last
            ]
        return logits[:, reading.answer_ids].tolist()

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
                inputs["decoder_input_ids"] = tokens.new_tensor([self._reply_so_far(step.reading)])
            # Taken out, so that after a failure no retry finds a half-written cache.
            inputs[self._cache_argument] = kv_cache.state.pop("cache") if kv_cache.tokens else None
            output = self.model(**inputs, use_cache=True)
            kv_cache.state |= {
                "step": step,
                "cache": output[self._cache_argument],
                "logits": output.logits[0, -1],
            }
            kv_cache.advance(step, int(kv_cache.state["logits"].argmax()))
        return kv_cache.state["logits"][list(step.reading.answer_ids)].tolist()

    def _reply_so_far(self, reading: Reading) -> list[int]:
        return [self.model.config.decoder_start_token_id, *reading.reply_ids]
