"""Loads a local model onto its device's scheduler, and offers it to stages."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from rerankq.config import Config, ModelConfig, StageConfig
from rerankq.errors import ModelError
from rerankq.models.local.devices import choose_device
from rerankq.models.local.host import Host
from rerankq.models.local.judge import LocalJudge
from rerankq.models.local.loading import load_model
from rerankq.models.local.scorer import LocalScorer
from rerankq.scheduling.scheduler import Schedulers


@dataclass(frozen=True)
class LocalBackend:
    host: Host

    def scorer(self, stage: StageConfig) -> LocalScorer:
        return LocalScorer(self.host, _read_from_logits(stage))

    def judge(self, stage: StageConfig) -> LocalJudge:
        return LocalJudge(self.host, stage if stage.mode == "listwise" else _read_from_logits(stage))


async def open_local(
    model: ModelConfig, config: Config, schedulers: Schedulers, resources: AsyncExitStack
) -> LocalBackend:
    device = choose_device(model.device)
    scheduler = schedulers.of(str(device), queue_depth=2 if device.type == "cuda" else 1)
    threads = scheduler.device.threads
    loaded = await asyncio.get_running_loop().run_in_executor(threads, load_model, model, config.profiles)
    host = Host(model, loaded, scheduler, share_pairs=config.cache.enabled)
    resources.callback(host.close)
    # Runs first, so that no batch is sent to a closed engine.
    resources.push_async_callback(scheduler.device.close)
    return LocalBackend(host)


def _read_from_logits(stage: StageConfig) -> StageConfig:
    if stage.readout == "text":
        raise ModelError(f"a local model's {stage.mode} answers are read from logits, not from text")
    return stage
