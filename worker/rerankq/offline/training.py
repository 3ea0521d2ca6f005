"""The student, a cross-encoder, and its training with sentence-transformers."""

import math
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder import CrossEncoderTrainer, CrossEncoderTrainingArguments, losses
from torch import nn
from torch.utils.data import BatchSampler
from transformers import PrinterCallback, TrainerCallback, set_seed
from transformers.trainer_pt_utils import LengthGroupedSampler

from rerankq.backends.base import naming_model
from rerankq.backends.local.checkpoint import Checkpoint
from rerankq.backends.local.diagnosis import diagnosing
from rerankq.backends.model_files import PROVENANCE_KEY
from rerankq.console import progress
from rerankq.offline.labels import (
    Labels,
    MarginExample,
    PointwiseExample,
    Provenance,
    margin_examples,
    pointwise_examples,
)
from rerankq.ranking.types import ModelError, sigmoid
from rerankq_client.errors import RerankqError

Loss = Literal["bce", "margin"]

MAX_TOKENS = 512
PAIRS_TO_CHOOSE_LAYERS_BY = 96

# Both sides' logits are divided by this, or all good passages would have the same label: nearly 1.
TEMPERATURE = 4
WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class TrainingArgs:
    """How a student is made and trained."""

    start_from: str
    layers: int | None
    loss: Loss | None
    """None chooses by the type of the labels."""
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int

    def choose_loss(self, *, has_orderings: bool) -> Loss:
        if has_orderings and self.loss == "bce":
            raise RerankqError("--loss bce needs probabilities, and these labels are orderings")
        return self.loss or ("margin" if has_orderings else "bce")

    def examples(self, labelled: list[Labels]) -> list[PointwiseExample | MarginExample]:
        """The training examples, without repeats."""
        has_orderings = any(labels.kind == "ordering" for labels in labelled)
        examples = (
            margin_examples(labelled)
            if self.choose_loss(has_orderings=has_orderings) == "margin"
            else pointwise_examples(labelled)
        )
        if not (distinct := list[PointwiseExample | MarginExample](dict.fromkeys(examples))):
            raise RerankqError("the teacher gave no labels to train on: its scores were missing or repaired")
        return distinct


class Student:
    """A cross-encoder to be trained, optionally with fewer layers."""

    def __init__(self, name: str, layers: int | None, seed: int) -> None:
        set_seed(seed)  # A plain encoder gets a random head.
        with naming_model(name, " as a student"):
            files = Checkpoint.open(name, None).files
            with diagnosing(files, "weights"):
                self.model = CrossEncoder(
                    str(files.folder),
                    num_labels=1,
                    local_files_only=True,
                    model_kwargs={"weights_only": True},
                    # As in serving, a "[SEP]" in a passage is text.
                    processor_kwargs={"split_special_tokens": True},
                )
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

    def drop_layers(self, pairs: Sequence[MarginExample]) -> None:
        """Drops layers one at a time, each time the one without which it agrees best with the teacher."""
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
        setattr(self._network.config, PROVENANCE_KEY, provenance.model_dump())
        self._network.save_pretrained(folder)
        self.model.tokenizer.save_pretrained(folder)

    def _use(self, layers: list[nn.Module]) -> None:
        self._encoder.layer = nn.ModuleList(layers)
        self._network.config.num_hidden_layers = len(layers)

    def _agreement(self, pairs: list[MarginExample]) -> float:
        """The cosine between its margins and the teacher's."""
        inputs = [(pair.query, text) for pair in pairs for text in (pair.better, pair.worse)]
        logits = self.model.predict(
            inputs, batch_size=8, activation_fn=nn.Identity(), show_progress_bar=False
        )
        own, teachers = logits[::2] - logits[1::2], np.array([pair.label for pair in pairs])
        return float(own @ teachers / (np.linalg.norm(own) * np.linalg.norm(teachers) or 1))


class _Temperature(torch.nn.Module):
    """An activation that divides logits by TEMPERATURE."""

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits / TEMPERATURE


class _Trainer(CrossEncoderTrainer):
    """A trainer that batches by length, and writes no model card."""

    def get_batch_sampler(self, dataset: Dataset, batch_size: int, *_: Any, **__: Any) -> BatchSampler:
        """Batches of like length, so that little padding is computed."""
        lengths = [max(len(text) for text in row.values() if isinstance(text, str)) for row in dataset]
        return BatchSampler(LengthGroupedSampler(batch_size, lengths=lengths), batch_size, drop_last=False)

    def add_model_card_callback(self, default_args_dict: dict[str, Any]) -> None:
        """No card is written."""


class _ProgressCallback(TrainerCallback):
    """A callback that advances the progress bar."""

    def __init__(self, advance: Callable[[], None]) -> None:
        self._advance = advance

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._advance()


def train(
    model: CrossEncoder, examples: Sequence[PointwiseExample | MarginExample], args: TrainingArgs
) -> None:
    loss: torch.nn.Module
    if isinstance(examples[0], PointwiseExample):
        examples = [each._replace(label=sigmoid(each.label / TEMPERATURE)) for each in examples]
        loss = losses.BinaryCrossEntropyLoss(model, activation_fn=_Temperature())
    else:
        loss = losses.MarginMSELoss(model)
    steps = args.epochs * math.ceil(len(examples) / args.batch_size)
    with tempfile.TemporaryDirectory() as scratch, progress("training", steps) as advance:
        arguments = CrossEncoderTrainingArguments(
            output_dir=scratch,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            warmup_steps=math.ceil(WARM_UP_SHARE * steps),
            seed=args.seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        dataset = Dataset.from_list([each._asdict() for each in examples])
        trainer = _Trainer(model, arguments, dataset, loss=loss, callbacks=[_ProgressCallback(advance)])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
