"""The engine for any architecture: the stock forward pass, on prompts of similar length."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from rerankq.models.local.engines.architectures import token_types
from rerankq.models.local.text.prompts import token_ids
from rerankq.scheduling.engine import Memory, Prompt, Reading

# A new pass is started rather than pad a prompt by more than this share.
MAX_PADDING = 0.12


class PaddedEngine:
    shares_heads = False

    def __init__(self, model: Any, kind: str, tail_type: int) -> None:
        self.model = model
        self._kind = kind
        self._tail_type = tail_type
        arguments = inspect.signature(model.forward).parameters
        self._keeps_some_logits = "logits_to_keep" in arguments
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"

    @torch.inference_mode()
    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        single = [prompt for prompt in prompts if prompt.memory is None]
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
            self._continue(prompt, prompt.memory) if prompt.memory else logits[prompt] for prompt in prompts
        ]

    def _forward(self, prompts: list[Prompt]) -> Any:
        model, reading = self.model, prompts[0].reading
        rows = [torch.tensor(token_ids(prompt), device=model.device) for prompt in prompts]
        input_ids = pad_sequence(rows, batch_first=True, padding_value=model.config.pad_token_id or 0)
        lengths = input_ids.new_tensor([len(row) for row in rows])
        columns = torch.arange(input_ids.shape[1], device=model.device)
        inputs = {"input_ids": input_ids, "attention_mask": (columns < lengths[:, None]).long()}
        if self._kind == "classifier":
            in_tail = columns >= input_ids.new_tensor([prompt.head_tokens for prompt in prompts])[:, None]
            return model(
                **inputs, **token_types(model.config, in_tail.long(), self._tail_type)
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

    def _continue(self, step: Prompt, memory: Memory) -> Any:
        """One reply at a time, in the model's own cache. That changes in place, so a step runs once."""
        if memory.state.get("step") is not step:
            tokens = torch.tensor([token_ids(step)], device=self.model.device)
            inputs: dict[str, Any] = {"logits_to_keep": 1} if self._keeps_some_logits else {}
            if self._kind != "seq2seq":
                inputs["input_ids"] = tokens
            elif memory.tokens:
                inputs |= {"encoder_outputs": memory.state["encoded"], "decoder_input_ids": tokens}
            else:
                memory.state["encoded"] = inputs["encoder_outputs"] = self.model.get_encoder()(
                    input_ids=tokens
                )
                inputs["decoder_input_ids"] = tokens.new_tensor([self._reply_so_far(step.reading)])
            # Taken out, so that after a failure no retry finds a half-written cache.
            inputs[self._cache_argument] = memory.state.pop("cache") if memory.tokens else None
            output = self.model(**inputs, use_cache=True)
            memory.state |= {
                "step": step,
                "cache": output[self._cache_argument],
                "logits": output.logits[0, -1],
            }
            memory.advance(step, int(memory.state["logits"].argmax()))
        return memory.state["logits"][list(step.reading.answer_ids)].tolist()

    def _reply_so_far(self, reading: Reading) -> list[int]:
        return [self.model.config.decoder_start_token_id, *reading.reply_ids]
