"""The table of engines, fastest first. A model gets the first that supports it and passes its check."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rerankq.engines.architectures import PACKABLE, architecture_of
from rerankq.engines.packed import PackedEngine
from rerankq.engines.padded import PaddedEngine, speed_up_t5
from rerankq.engines.quantization import quantize_to_fp8
from rerankq.engines.spec import EngineSpec
from rerankq.scheduler.types import Engine


class EngineFactory(NamedTuple):
    """How to tell whether an engine can run a stock model, and how to build it."""

    name: str
    supports: Callable[[Any, torch.device, str], bool]
    """Given the stock model, the device and the precision."""
    build: Callable[[Any, EngineSpec], Engine]
    """May change the stock model in place."""


# The CPU's modules are imported only where they are used, so that a GPU does without numba.


def _supports_fused(model: Any, device: torch.device, precision: str) -> bool:
    if device.type != "cpu":
        return False
    from rerankq.engines.cpu.models import can_fuse

    return can_fuse(model, precision)


def _build_fused(model: Any, spec: EngineSpec) -> Engine:
    from rerankq.engines.cpu.engine import FusedEngine

    return FusedEngine(model, spec)


def _supports_packed(model: Any, device: torch.device, precision: str) -> bool:
    return architecture_of(model) in PACKABLE and (device.type != "cpu" or _has_on_cpu(precision))


def _build_packed(model: Any, spec: EngineSpec) -> Engine:
    if spec.precision == "fp8":
        quantize_to_fp8(model)
    return _for_device(PackedEngine(model, spec), model, spec)


def _supports_padded(model: Any, device: torch.device, precision: str) -> bool:
    return _has_on_cpu(precision) if device.type == "cpu" else precision != "fp8"


def _build_padded(model: Any, spec: EngineSpec) -> Engine:
    if architecture_of(model) == "T5ForConditionalGeneration":
        speed_up_t5(model)
    return _for_device(PaddedEngine(model, spec), model, spec)


def _has_on_cpu(precision: str) -> bool:
    from rerankq.engines.cpu.onednn import has_precision

    return has_precision(precision)


def _for_device(engine: Engine, model: Any, spec: EngineSpec) -> Engine:
    """On a CPU, an engine that runs the stock model's layers gets faster products, and streams."""
    if spec.device.type != "cpu":
        return engine
    from rerankq.engines.cpu.onednn import use_onednn
    from rerankq.engines.cpu.streams import StreamedEngine

    use_onednn(model, spec.precision)
    return StreamedEngine(engine)


ENGINES = [
    EngineFactory("fused", _supports_fused, _build_fused),
    EngineFactory("packed", _supports_packed, _build_packed),
    EngineFactory("padded", _supports_padded, _build_padded),
]
