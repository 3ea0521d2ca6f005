"""Divides a machine and a configuration among workers, so that together they keep to the limits of one."""

from collections.abc import Mapping
from dataclasses import dataclass

from rerankq.config import Config, ModelConfig
from rerankq.cores import usable_cores
from rerankq.errors import ConfigError

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")


@dataclass(frozen=True)
class Share:
    name: str
    config: Config
    environment: dict[str, str]


def divide(config: Config, gpus: Mapping[int, str | None]) -> list[Share]:
    """A share for each worker's number. Its GPU is a name for CUDA_VISIBLE_DEVICES, or None for the CPU."""
    shares = []
    for place, (number, gpu) in enumerate(gpus.items()):
        own = config.model_copy(deep=True)
        for name in own.models_in_use:
            if (model := own.models[name]).base_url:
                _share_server(name, model, place, len(gpus))
            else:
                _assign_device(name, model, has_gpu=gpu is not None)
        threads = str(max(_part(usable_cores(), place, len(gpus)), 1))
        environment = dict.fromkeys(THREAD_VARIABLES, threads) | {"CUDA_VISIBLE_DEVICES": gpu or ""}
        shares.append(Share(str(number), own, environment))
    return shares


def _part(total: int, place: int, workers: int) -> int:
    """The parts add up to `total`."""
    return len(range(place, total, workers))


def _share_server(name: str, model: ModelConfig, place: int, workers: int) -> None:
    if model.max_concurrency < workers:
        raise ConfigError(f"models.{name}.max_concurrency is too low to be shared among {workers} workers")
    model.max_concurrency = _part(model.max_concurrency, place, workers)
    if model.max_qps:
        model.max_qps /= workers


def _assign_device(name: str, model: ModelConfig, *, has_gpu: bool) -> None:
    own = "cuda" if has_gpu else "cpu"
    if model.device not in ("auto", "cpu", own):
        reason = "--gpus gives each worker its GPU" if has_gpu else "--processes runs workers on the CPU"
        raise ConfigError(f"models.{name}.device is {model.device!r}, but {reason}")
    # Not left to choose, or a worker whose GPU is unusable would quietly run on the CPU.
    if model.device == "auto":
        model.device = own
