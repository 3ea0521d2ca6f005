"""Peers on torch: sentence-transformers, and the loops that people write for a language model."""

from itertools import groupby

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.tuning import Pairs, in_sorted_batches

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class SentenceTransformers:
    """`CrossEncoder.predict`. A request's limit of 512 tokens applies here too."""

    settings = (32,)

    def __init__(self, model: str, device: str = "cpu", precision: str = "fp32") -> None:
        from sentence_transformers import CrossEncoder

        self._model = CrossEncoder(
            model,
            activation_fn=torch.nn.Identity(),
            device=device,
            max_length=512,
            model_kwargs={"dtype": DTYPES[precision]},
        )

    def logits(self, pairs: Pairs, batch_size: int) -> list[float]:
        return self._model.predict(pairs, batch_size=batch_size).tolist()


class TunedSentenceTransformers(SentenceTransformers):
    settings = (2, 4, 8, 16)


class TextbookLoop:
    """One left-padded batch a query, the stock forward pass, and logits at every position."""

    settings = (None,)

    def __init__(
        self,
        model: str,
        prompt: str,
        answers: list[str],
        device: str = "cpu",
        precision: str = "fp32",
    ) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPES[precision]).to(device).eval()
        self._prompt = prompt
        self._yes, self._no = self._tokenizer.convert_tokens_to_ids(answers)

    def logits(self, pairs: Pairs, _setting: None) -> list[float]:
        return [
            logit
            for _, own in groupby(pairs, key=lambda pair: pair[0])
            for logit in self._run(self._encode(own))
        ]

    def _encode(self, pairs: Pairs) -> list[dict]:
        prompts = [self._prompt.format(query=query, document=document) for query, document in pairs]
        return [{"input_ids": ids} for ids in self._tokenizer(prompts, add_special_tokens=False).input_ids]

    @torch.inference_mode()
    def _run(self, encoded: list[dict], **options: object) -> list[float]:
        batch = self._tokenizer.pad(encoded, return_tensors="pt").to(self._model.device)
        last = self._model(**batch, **options).logits[:, -1].float()
        return (last[:, self._yes] - last[:, self._no]).tolist()


class TunedLoop(TextbookLoop):
    """Batches of similar length, no cache, and the last position's logits alone."""

    settings = (2, 4, 8)

    def logits(self, pairs: Pairs, batch_size: int) -> list[float]:
        def run(batches: list[list[dict]]) -> list[list[float]]:
            return [self._run(batch, logits_to_keep=1, use_cache=False) for batch in batches]

        return in_sorted_batches(self._encode(pairs), batch_size, run)
