"""Loads a local model, on the fastest engine and precision that agree with the stock model."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from rerankq.backends.languages import SupportedLanguages
from rerankq.backends.local.checkpoint import Checkpoint
from rerankq.backends.local.declared import profile_of
from rerankq.backends.local.diagnosis import diagnosing
from rerankq.backends.local.pair_template import DeclaredFormat
from rerankq.backends.local.prompts import PromptBuilder
from rerankq.backends.local.tokenizer import ModelTokenizer, TextTokenizer
from rerankq.backends.local.warmup import probe_prompts, varied_probe_prompts, warm_up
from rerankq.backends.model_files import ModelFiles, find_checkpoint
from rerankq.concurrency import usable_cores
from rerankq.config import LocalModelConfig, Precision
from rerankq.engines.padded import PaddedEngine
from rerankq.engines.parity import disagreement, in_two_steps, rounding_error
from rerankq.engines.registry import ENGINES, EngineFactory
from rerankq.engines.spec import EngineSpec, set_torch_threads
from rerankq.logs import log
from rerankq.prompt_formats import Profile
from rerankq.ranking.types import ModelError
from rerankq.scheduler.types import Engine, ScheduledModel
from rerankq_client.errors import on_one_line

# Python's own 5 ms is how long a GPU could stand idle, for each call to it, while the event loop is busy.
GPU_SWITCH_INTERVAL_S = 0.0002

EIGHT_BITS = ("int8", "fp8")
# In 8 bits, this is the type of everything that is not quantized.
DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.float32,
    "fp8": torch.bfloat16,
}
# How stored calibrations name each precision. One that was fitted in any of a group serves them all.
UNQUANTIZED = ("torch.float32", "torch.bfloat16", "torch.float16")
CALIBRATED_PRECISIONS = {"int8": ("torch.float32 int8",), "fp8": ("torch.bfloat16 fp8",)}


@dataclass(frozen=True)
class LoadedModel:
    """A checkpoint that is ready to be prompted and run."""

    name: str
    identity: str
    """Differs wherever the same tokens could give different logits, or take a different time."""
    calibration_identities: list[str]
    """The identities of all models whose scores differ from this one's only by rounding."""
    profile: Profile
    tokenizer: ModelTokenizer
    languages: SupportedLanguages
    scheduled: ScheduledModel


def load_model(
    config: LocalModelConfig,
    profiles: Mapping[str, Profile] | None = None,
    *,
    files: ModelFiles | None = None,
    engines: Sequence[EngineFactory] | None = None,
    tune_process: bool = False,
) -> LoadedModel:
    """Blocks, and should run on the thread that will run the model. Fetches `files` if none are given."""
    device = choose_device(config.device)
    _prepare_thread(device)
    files = files or find_checkpoint(config.model, config.revision)
    with diagnosing(files, "model"):
        return _load(Checkpoint.read(files), config, device, profiles, engines, tune_process)


def _load(
    checkpoint: Checkpoint,
    config: LocalModelConfig,
    device: torch.device,
    profiles: Mapping[str, Profile] | None,
    engines: Sequence[EngineFactory] | None,
    tune_process: bool,
) -> LoadedModel:
    profile = profile_of(checkpoint, config.model, config.profile, profiles)
    vocabulary = checkpoint.tokenizer.backend_tokenizer
    if config.scripts or config.languages:
        languages = SupportedLanguages.named(config.scripts, config.languages)
    else:
        languages = SupportedLanguages.of(vocabulary, checkpoint.declared_languages)
    tokenizer = _model_tokenizer(checkpoint, config, profile)

    precisions = choose_precisions(config.precision, device, overflows_fp16=profile.kind == "seq2seq")
    builder = PromptBuilder(profile.formats[0], tokenizer)
    suffix_type = builder.template(1, False).suffix_type
    specs = [EngineSpec(tokenizer.kind, device, each, suffix_type, config.compile) for each in precisions]
    table = ENGINES if engines is None else engines
    engine, engine_name, precision = _select_engine(
        checkpoint, table, specs, builder if config.self_check else None
    )
    if tune_process:
        engine.tune_process()
        if device.type == "cuda":
            sys.setswitchinterval(GPU_SWITCH_INTERVAL_S)

    name = f"{config.model}@{checkpoint.revision}"
    scheduled = warm_up(engine, device, config, probe_prompts(builder), name)
    log.info(
        "model loaded",
        model=name,
        device=str(device),
        engine=engine_name,
        precision=precision,
        batch_tokens=scheduled.batch_tokens,
        **({"cores": torch.get_num_threads()} if device.type == "cpu" else {}),
    )
    calibrated = CALIBRATED_PRECISIONS.get(precision, UNQUANTIZED)
    return LoadedModel(
        name=name,
        identity=f"{checkpoint.revision} {device.type} {engine_name} {precision}",
        calibration_identities=[f"{checkpoint.revision} {each}" for each in calibrated],
        profile=profile,
        tokenizer=tokenizer,
        languages=languages,
        scheduled=scheduled,
    )


def _model_tokenizer(checkpoint: Checkpoint, config: LocalModelConfig, profile: Profile) -> ModelTokenizer:
    form = profile.formats[0]
    tokenizer = ModelTokenizer(
        checkpoint.tokenizer,
        TextTokenizer(checkpoint.tokenizer.backend_tokenizer, config.cached_words),
        profile.kind,
        checkpoint.context_tokens(config.context_tokens or profile.context_tokens),
        tuple(form.answer_ids.values()) if isinstance(form, DeclaredFormat) else (),
    )
    if profile.kind == "classifier":
        builder = PromptBuilder(form, tokenizer)
        endings = {builder.template(1, each).last_token for each in (False, form.takes_instruction)}
        if len(endings) == 1 and (label_ids := checkpoint.label_ids(*endings)):
            return replace(tokenizer, kind="causal", answer_ids=label_ids)
    return tokenizer


# The device and the precision


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (index and not index.isdecimal()):
        raise ModelError(f"the device {name!r} is none of auto, cpu, cuda and cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise ModelError(
            f"there is no device {name} among {torch.cuda.device_count()} GPUs; set 'device' to auto"
        )
    return torch.device("cuda", int(index or 0))


def choose_precisions(
    precision: Precision, device: torch.device, *, overflows_fp16: bool = False
) -> list[str]:
    """The precisions to try, fastest first. `auto` goes by the hardware, not by the checkpoint."""
    if precision == "int8" and device.type != "cpu":
        raise ModelError("int8 is for a CPU; a recent GPU has fp8")
    if precision == "fp8" and (device.type == "cpu" or torch.cuda.get_device_capability(device) < (8, 9)):
        raise ModelError("fp8 needs a GPU of the Ada or Hopper generation, or later; set 'precision' to auto")
    if precision != "auto":
        return [precision]
    if device.type == "cpu":
        from rerankq.engines.cpu.matmul import is_bf16_faster  # Loads numba, which a GPU does without.

        return ["bf16", "fp32"] if is_bf16_faster() else ["fp32"]
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return ["bf16"]
    return ["fp32" if overflows_fp16 else "fp16"]


def _prepare_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif (cores := usable_cores()) < torch.get_num_threads():
        set_torch_threads(cores)  # torch counts physical cores, and knows nothing of a cgroup's quota.


# The engine


class Selection(NamedTuple):
    """The engine that a model runs on."""

    engine: Engine
    name: str
    precision: str


class StockReference:
    """The stock model's logits for the probe prompts, with which engines are compared."""

    def __init__(self, model: Any, spec: EngineSpec, dtype: torch.dtype, builder: PromptBuilder) -> None:
        self._dtype = dtype
        self._probes = probe_prompts(builder)
        if spec.precision in EIGHT_BITS:
            self._probes += varied_probe_prompts(builder)
        stock = PaddedEngine(model, spec)
        self._expected = [stock.run([prompt])[0] for prompt in self._probes]

    def fault_of(self, engine: Engine, spec: EngineSpec) -> str | None:
        found, expected = engine.run(self._probes), self._expected
        if spec.kind == "causal":
            found, expected = [*found, in_two_steps(engine, self._probes[0])], [*expected, expected[0]]
        is_rounded = spec.precision in EIGHT_BITS or DTYPES[spec.precision] != self._dtype
        error = rounding_error(found, expected, spec.precision) if is_rounded else None
        return error or disagreement(found, expected, spec.precision)


def _select_engine(
    checkpoint: Checkpoint,
    engines: Sequence[EngineFactory],
    specs: list[EngineSpec],
    builder: PromptBuilder | None,
) -> Selection:
    """Tries each spec in turn on each engine. With no `builder`, nothing is compared.

    If no engine will do, the stock model itself is run, unless 8 bits were asked for.
    """
    last = specs[-1]
    dtype = _loading_dtype(checkpoint, last)
    model = checkpoint.load_model(last.kind, last.device, dtype)
    reference = StockReference(model, last, dtype, builder) if builder else None
    for spec in specs:
        for factory in engines:
            if not factory.supports(model, spec.device, spec.precision):
                continue
            engine, cause = _build(factory, model, spec, reference)
            if engine:
                return Selection(engine, factory.name, spec.precision)
            if spec.precision in EIGHT_BITS:
                raise ModelError(
                    f"it cannot be trusted in {spec.precision}, so use another precision: {cause}"
                )
            log.error(
                "an engine disagrees with the stock model, so a slower one is used",
                engine=factory.name,
                precision=spec.precision,
                cause=cause,
            )
            # The engine changed the model, so it is read again, once its memory is free.
            model.to("meta")
            model = checkpoint.load_model(spec.kind, spec.device, dtype)
    if last.precision in EIGHT_BITS:
        raise ModelError(
            f"no engine runs this architecture in {last.precision} here; set 'precision' to auto"
        )
    if dtype != DTYPES[last.precision]:
        model = checkpoint.load_model(last.kind, last.device, DTYPES[last.precision])
    return Selection(PaddedEngine(model, last), "stock", last.precision)


def _build(
    factory: EngineFactory, model: Any, spec: EngineSpec, reference: StockReference | None
) -> tuple[Engine | None, str | None]:
    """The engine, or else what is wrong with it."""
    engine = None
    try:
        engine = factory.build(model, spec)
        cause = reference.fault_of(engine, spec) if reference else None
    except Exception as error:
        cause = f"{type(error).__name__}: {on_one_line(error)}"
    if cause and engine:
        engine.close()
    return (None, cause) if cause else (engine, None)


def _loading_dtype(checkpoint: Checkpoint, spec: EngineSpec) -> torch.dtype:
    """A CPU keeps all but the products in fp32. Only weights that are stored in bf16 are loaded so."""
    if spec.device.type == "cpu" and spec.precision == "bf16" and checkpoint.config.dtype != torch.bfloat16:
        return torch.float32
    return DTYPES[spec.precision]
