"""From a model's settings to an engine that has proved itself on its device."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rerankq.config import ModelConfig
from rerankq.engines import t5
from rerankq.engines.architectures import PACKABLE, architecture_of
from rerankq.engines.packed import PackedEngine
from rerankq.engines.padded import PaddedEngine
from rerankq.engines.quantization import QUANTIZED, quantize
from rerankq.errors import ModelError
from rerankq.logs import log
from rerankq.models.local import checks
from rerankq.models.local.checkpoints import Checkpoint
from rerankq.models.local.devices import choose_device, choose_dtype, prepare
from rerankq.models.local.text.plain_text import PlainText
from rerankq.models.local.text.prompts import Prompter, Tokenizing
from rerankq.models.local.tuning import tuned
from rerankq.models.profiles import choose_profile
from rerankq.models.scripts import Literacy
from rerankq.prompt_formats import Profile
from rerankq.scheduling.engine import Engine, Prompt
from rerankq.scheduling.jobs import Runner


@dataclass(frozen=True)
class LoadedModel:
    name: str
    weights: str
    """Differs wherever the same tokens could give different logits."""
    profile: Profile
    tokenizing: Tokenizing
    literacy: Literacy
    runner: Runner


def load_model(config: ModelConfig, profiles: Mapping[str, Profile] | None = None) -> LoadedModel:
    """Blocks, and should run on the thread that will run the model."""
    device = choose_device(config.device)
    prepare(device)
    checkpoint = Checkpoint.open(config.model, config.revision)
    profile = choose_profile(config.model, checkpoint.architecture, config.profile, profiles)
    dtype = choose_dtype(config.precision, device, overflows_fp16=profile.kind == "seq2seq")
    context_tokens = checkpoint.context_tokens(config.context_tokens or profile.context_tokens)
    backend = checkpoint.tokenizer.backend_tokenizer
    tokenizing = Tokenizing(
        checkpoint.tokenizer, PlainText(backend, config.cached_words), profile.kind, context_tokens
    )
    prompter = Prompter(profile.formats[0], tokenizing)
    probes = checks.probes(prompter)
    suffix_type = prompter.template(1, False).suffix_type

    load = functools.partial(checkpoint.load_model, profile.kind, device, dtype)
    engine = _fastest_engine(load, profile.kind, suffix_type, probes if config.self_check else [], dtype)
    weights = f"{checkpoint.revision} {dtype}"
    if config.precision in QUANTIZED:
        if not isinstance(engine, PackedEngine):
            raise ModelError(f"{config.precision} needs the packed engine, which this model cannot use here")
        quantize(engine.layers, config.precision)
        weights += f" {config.precision}"
    name = f"{config.model}@{checkpoint.revision}"
    runner = tuned(engine, device, config, probes, name)
    log.info(
        "model loaded",
        model=name,
        device=str(device),
        dtype=str(dtype),
        engine=type(engine).__name__,
        batch_tokens=runner.batch_tokens,
    )
    return LoadedModel(
        name=name,
        weights=weights,
        profile=profile,
        tokenizing=tokenizing,
        literacy=Literacy.named(config.scripts) if config.scripts else Literacy.of(backend),
        runner=runner,
    )


def _fastest_engine(
    load: Callable[[], Any], kind: str, suffix_type: int, probes: list[Prompt], dtype: torch.dtype
) -> Engine:
    """The architecture's fast path, where it has one that agrees with the stock model on the probes."""
    model = load()
    stock = PaddedEngine(model, kind, suffix_type)
    is_t5 = architecture_of(model) == "T5ForConditionalGeneration"
    if not is_t5 and architecture_of(model) not in PACKABLE:
        return stock
    expected = [stock.run([prompt])[0] for prompt in probes]
    fast = (
        PaddedEngine(t5.streamline(model), kind, suffix_type)
        if is_t5
        else PackedEngine(model, kind, suffix_type)
    )
    writes = bool(probes) and kind == "causal"

    def found() -> list[list[float]]:
        return fast.run(probes) + ([checks.in_two_steps(fast, probes[0])] if writes else [])

    if not (cause := probes and checks.disagreement(found, expected + expected[:writes], dtype)):
        return fast
    log.error("the fast path disagrees with the stock model, so the slower stock one is used", cause=cause)
    # The fast path changed the model, so it is read again, once its memory is free.
    model.to("meta")
    return PaddedEngine(load(), kind, suffix_type)
