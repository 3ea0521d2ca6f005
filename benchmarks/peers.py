"""The usual ways to rerank without rerankq. Each gives the logits of one request's documents."""

import torch
from sentence_transformers import CrossEncoder
from transformers import AutoModelForCausalLM, AutoTokenizer

from rerankq import Request
from rerankq.messages import document_text
from rerankq.models.profiles import PROFILES


class SentenceTransformers:
    """`CrossEncoder.predict` with its defaults."""

    name = "sentence-transformers predict"

    def __init__(self, model: str) -> None:
        self._model = CrossEncoder(model, activation_fn=torch.nn.Identity(), device="cpu")

    def logits(self, request: Request) -> list[float]:
        return self._model.predict([(request.query, document_text(d)) for d in request.documents]).tolist()


class TextbookLoop:
    """One left-padded batch a query, the stock forward pass, and logits at every position."""

    name = "textbook loop"

    def __init__(self, model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self._yes, self._no = self._tokenizer.convert_tokens_to_ids(["Yes", "No"])

    @torch.inference_mode()
    def logits(self, request: Request) -> list[float]:
        prompts = [self._prompt(request.query, document_text(document)) for document in request.documents]
        batch = self._tokenizer(prompts, padding=True, add_special_tokens=False, return_tensors="pt")
        last = self._model(**batch).logits[:, -1]
        return (last[:, self._yes] - last[:, self._no]).tolist()

    def _prompt(self, query: str, document: str) -> str:
        turn = PROFILES["chat"].pointwise.prompt[0].format(query=query, document=document, instruction="")
        messages = [{"role": "user", "content": turn}]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
