"""From a model's settings to an engine that has proved itself on its device."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from rerankq.config import ModelConfig
from rerankq.engines.base import EngineSpec, LocalEngine
from rerankq.logs import log
from rerankq.models.local import checks
from rerankq.models.local.checkpoints import Checkpoint
from rerankq.models.local.devices import choose_device, choose_precisions, prepare
from rerankq.models.local.selection import select_engine
from rerankq.models.local.text.plain_text import PlainText
from rerankq.models.local.text.prompts import Prompter, Tokenizing
from rerankq.models.local.warmup import warm_up
from rerankq.models.profiles import choose_profile
from rerankq.models.scripts import Literacy
from rerankq.prompt_formats import Profile
from rerankq.scheduling.jobs import Runner

# How stored calibrations name each precision. One that was fitted in any of a group's serves them all.
UNQUANTIZED = ("torch.float32", "torch.bfloat16", "torch.float16")
CALIBRATED_PRECISIONS = {"int8": ("torch.float32 int8",), "fp8": ("torch.bfloat16 fp8",)}


@dataclass(frozen=True)
class LoadedModel:
    """A checkpoint, ready to be prompted and run."""

    name: str
    engine: LocalEngine
    identity: str
    """Differs wherever the same tokens could give different logits, or take a different time."""
    calibration_identities: list[str]
    """Those of all models whose scores differ from this one's only by rounding."""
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
    precisions = choose_precisions(config.precision, device, overflows_fp16=profile.kind == "seq2seq")
    context_tokens = checkpoint.context_tokens(config.context_tokens or profile.context_tokens)
    backend = checkpoint.tokenizer.backend_tokenizer
    literacy = Literacy.named(config.scripts) if config.scripts else Literacy.of(backend)
    tokenizing = Tokenizing(
        checkpoint.tokenizer, PlainText(backend, config.cached_words), profile.kind, context_tokens
    )
    prompter = Prompter(profile.formats[0], tokenizing)
    suffix_type = prompter.template(1, False).suffix_type
    specs = [EngineSpec(profile.kind, device, each, suffix_type, config.compile) for each in precisions]

    engine, engine_name, precision = select_engine(checkpoint, specs, prompter if config.self_check else None)
    name = f"{config.model}@{checkpoint.revision}"
    runner = warm_up(engine, device, config, checks.probes(prompter), name)
    log.info(
        "model loaded",
        model=name,
        device=str(device),
        engine=engine_name,
        precision=precision,
        batch_tokens=runner.batch_tokens,
        **({"cores": torch.get_num_threads()} if device.type == "cpu" else {}),
    )
    calibrated = CALIBRATED_PRECISIONS.get(precision, UNQUANTIZED)
    return LoadedModel(
        name=name,
        engine=engine,
        identity=f"{checkpoint.revision} {device.type} {engine_name} {precision}",
        calibration_identities=[f"{checkpoint.revision} {each}" for each in calibrated],
        profile=profile,
        tokenizing=tokenizing,
        literacy=literacy,
        runner=runner,
    )
