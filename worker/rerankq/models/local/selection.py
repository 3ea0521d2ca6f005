"""Selects the fastest engine and precision whose logits agree with the stock model's on this machine."""

from typing import Any, NamedTuple

import torch

from rerankq.engines import registry
from rerankq.engines.base import EngineSpec, LocalEngine
from rerankq.engines.padded import PaddedEngine
from rerankq.engines.parity import disagreement, in_two_steps, rounding_error
from rerankq.errors import ModelError, on_one_line
from rerankq.logs import log
from rerankq.models.local import checks
from rerankq.models.local.checkpoints import Checkpoint
from rerankq.models.local.text.prompts import Prompter

EIGHT_BITS = ("int8", "fp8")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES |= {"int8": torch.float32, "fp8": torch.bfloat16}  # For all that is not quantized.


class Selection(NamedTuple):
    engine: LocalEngine
    name: str
    precision: str


def select_engine(checkpoint: Checkpoint, specs: list[EngineSpec], prompter: Prompter | None) -> Selection:
    """Tries each spec in turn on the table of engines. With no `prompter`, nothing is compared.

    Where no engine will do, the stock model itself is run, unless 8 bits were asked for.
    """
    last = specs[-1]
    dtype = _loading_dtype(checkpoint, last)
    model = checkpoint.load_model(last.kind, last.device, dtype)
    reference = _Reference(model, last, dtype, prompter) if prompter else None
    for spec in specs:
        for factory in registry.ENGINES:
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
        raise ModelError(f"no engine runs this architecture in {last.precision} here")
    if dtype != DTYPES[last.precision]:
        model = checkpoint.load_model(last.kind, last.device, DTYPES[last.precision])
    return Selection(PaddedEngine(model, last), "stock", last.precision)


class _Reference:
    """The stock model's logits for the probes."""

    def __init__(self, model: Any, spec: EngineSpec, dtype: torch.dtype, prompter: Prompter) -> None:
        self._dtype = dtype
        self._probes = checks.probes(prompter)
        if spec.precision in EIGHT_BITS:
            self._probes += checks.varied_probes(prompter)
        stock = PaddedEngine(model, spec)
        self._expected = [stock.run([prompt])[0] for prompt in self._probes]

    def fault_of(self, engine: LocalEngine, spec: EngineSpec) -> str | None:
        found, expected = engine.run(self._probes), self._expected
        if spec.kind == "causal":
            found, expected = [*found, in_two_steps(engine, self._probes[0])], [*expected, expected[0]]
        is_rounded = spec.precision in EIGHT_BITS or DTYPES[spec.precision] != self._dtype
        error = rounding_error(found, expected, spec.precision) if is_rounded else None
        return error or disagreement(found, expected, spec.precision)


def _build(
    factory: registry.EngineFactory, model: Any, spec: EngineSpec, reference: _Reference | None
) -> tuple[LocalEngine | None, str | None]:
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
