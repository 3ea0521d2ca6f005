"""`serve` and `broker`: the commands that run until they are stopped."""

import asyncio
import socket
from pathlib import Path

from platformdirs import user_data_path

from rerankq.concurrency import first_of
from rerankq.config import Config
from rerankq.errors import ConfigError
from rerankq.kafka.local.broker import LocalBroker, free_port
from rerankq.serving.child import Orders, stop_when_orphaned
from rerankq.serving.gpus import choose_gpus
from rerankq.serving.service import Service
from rerankq.serving.supervisor import Supervisor


async def run_workers(config: Config, gpus: str | None, processes: int | None, stop: asyncio.Event) -> None:
    if gpus is not None and processes:
        raise ConfigError("--gpus runs one process for each GPU, so it does not go with --processes")
    if gpus is not None:
        await Supervisor(config, choose_gpus(gpus)).run(stop)
    elif processes:
        await Supervisor(config, dict.fromkeys(range(processes))).run(stop)
    else:
        await Service(config).run(stop)


async def run_supervised(orders: Orders, stop: asyncio.Event) -> None:
    stop_when_orphaned(stop)
    await Service(orders.config).run(stop, socket.socket(fileno=orders.listener_fd))


async def run_broker(port: int, folder: Path | None, stop: asyncio.Event) -> None:
    port = free_port(port)
    folder = folder or user_data_path("rerankq") / f"broker-{port}"
    async with LocalBroker(folder, port) as broker:
        print(f"Kafka is ready at {broker.bootstrap_servers}, with its data in {folder}", flush=True)
        await first_of(stop.wait(), broker.watch())
