"""The student: a cross-encoder that sentence-transformers trains."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder
from torch import nn
from transformers import set_seed

from rerankq.errors import ModelError, on_one_line
from rerankq.offline.console import progress
from rerankq.offline.distillation.labels import Pair
from rerankq.offline.inputs.provenance import CONFIG_KEY, Provenance

MAX_TOKENS = 512
PAIRS_TO_CHOOSE_LAYERS_BY = 96


class Student:
    def __init__(self, name: str, layers: int | None, seed: int) -> None:
        set_seed(seed)  # A plain encoder gets a random head.
        try:
            self.model = CrossEncoder(
                name,
                num_labels=1,
                model_kwargs={"use_safetensors": True},
                # As in serving, a "[SEP]" in a passage is text.
                processor_kwargs={"split_special_tokens": True},
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise ModelError(f"cannot start a student from {name}: {on_one_line(error)}") from error
        network = self.model.transformers_model
        if network is None or not type(network).__name__.endswith("ForSequenceClassification"):
            raise ModelError(f"a student is a sequence classifier or a plain encoder, and {name} is neither")
        self._network = network
        self._encoder: Any = getattr(network.base_model, "encoder", None)
        self._layers = layers
        if layers and layers > (count := len(getattr(self._encoder, "layer", ()))):
            raise ModelError(f"--layers is {layers}, but {name} has {count} BERT-style layers to choose from")
        self.model.max_seq_length = min(self.model.max_seq_length or MAX_TOKENS, MAX_TOKENS)
        # Few words occur in any one training set, and updating them all takes much of a small model's step.
        network.get_input_embeddings().requires_grad_(False)

    def drop_layers(self, pairs: Sequence[Pair]) -> None:
        """One at a time, the layer without which it agrees best with the teacher."""
        if not self._layers:
            return
        sample = random.Random(0).sample(pairs, min(len(pairs), PAIRS_TO_CHOOSE_LAYERS_BY))
        kept = list(self._encoder.layer)
        with progress("choosing layers", sum(range(self._layers + 1, len(kept) + 1))) as advance:

            def agreement_with(layers: list[nn.Module]) -> float:
                self._use(layers)
                agreement = self._agreement(sample)
                advance()
                return agreement

            while len(kept) > self._layers:
                kept = max((kept[:at] + kept[at + 1 :] for at in range(len(kept))), key=agreement_with)
        self._use(kept)

    def save(self, folder: Path, provenance: Provenance) -> None:
        # Not the library's own `save`, whose model card would quote the training text.
        setattr(self._network.config, CONFIG_KEY, provenance.model_dump())
        self._network.save_pretrained(folder)
        self.model.tokenizer.save_pretrained(folder)

    def _use(self, layers: list[nn.Module]) -> None:
        self._encoder.layer = nn.ModuleList(layers)
        self._network.config.num_hidden_layers = len(layers)

    def _agreement(self, pairs: list[Pair]) -> float:
        """The cosine between its margins and the teacher's."""
        inputs = [(pair.query, text) for pair in pairs for text in (pair.better, pair.worse)]
        logits = self.model.predict(
            inputs, batch_size=8, activation_fn=nn.Identity(), show_progress_bar=False
        )
        own, teachers = logits[::2] - logits[1::2], np.array([pair.label for pair in pairs])
        return float(own @ teachers / (np.linalg.norm(own) * np.linalg.norm(teachers) or 1))
