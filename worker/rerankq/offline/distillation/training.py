"""Trains a student on soft labels or on margins."""

import math
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from datasets import Dataset
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder import CrossEncoderTrainer, CrossEncoderTrainingArguments, losses
from torch.utils.data import BatchSampler
from transformers import PrinterCallback, TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from rerankq.offline.console import progress
from rerankq.offline.distillation.labels import Pair, Single
from rerankq.offline.distillation.recipe import Recipe
from rerankq.ranking.pool import probability

# Both sides' logits are divided by this, or all good passages would have the same label: nearly 1.
TEMPERATURE = 4
WARM_UP_SHARE = 0.1


class _Cooled(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits / TEMPERATURE


class _Trainer(CrossEncoderTrainer):
    def get_batch_sampler(self, dataset: Dataset, batch_size: int, *_: Any, **__: Any) -> BatchSampler:
        """Batches of like length, so that little padding is computed."""
        lengths = [max(len(text) for text in row.values() if isinstance(text, str)) for row in dataset]
        return BatchSampler(LengthGroupedSampler(batch_size, lengths=lengths), batch_size, drop_last=False)

    def add_model_card_callback(self, default_args_dict: dict[str, Any]) -> None:
        """No card is written."""


class _Steps(TrainerCallback):
    def __init__(self, advance: Callable[[], None]) -> None:
        self._advance = advance

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._advance()


def train(model: CrossEncoder, examples: Sequence[Single | Pair], recipe: Recipe) -> None:
    loss: torch.nn.Module
    if isinstance(examples[0], Single):
        examples = [each._replace(label=probability(each.label / TEMPERATURE)) for each in examples]
        loss = losses.BinaryCrossEntropyLoss(model, activation_fn=_Cooled())
    else:
        loss = losses.MarginMSELoss(model)
    steps = recipe.epochs * math.ceil(len(examples) / recipe.batch_size)
    with tempfile.TemporaryDirectory() as scratch, progress("training", steps) as advance:
        arguments = CrossEncoderTrainingArguments(
            output_dir=scratch,
            num_train_epochs=recipe.epochs,
            per_device_train_batch_size=recipe.batch_size,
            learning_rate=recipe.learning_rate,
            warmup_steps=math.ceil(WARM_UP_SHARE * steps),
            seed=recipe.seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        dataset = Dataset.from_list([each._asdict() for each in examples])
        trainer = _Trainer(model, arguments, dataset, loss=loss, callbacks=[_Steps(advance)])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
