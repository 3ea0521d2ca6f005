"""The settings for a worker process."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from rerankq.config.section import Section


class WorkerConfig(Section):
    max_in_flight: PositiveInt = 512
    max_bulk_in_flight: PositiveInt = 64
    max_in_flight_bytes: PositiveInt = 128 * 2**20
    max_crashes_alone: PositiveInt = 2
    drain_ms: NonNegativeFloat = 2000
    publish_margin_ms: NonNegativeFloat = 40
    http_host: str = "127.0.0.1"
    http_port: Annotated[int, Field(ge=1, le=65535)] | None = None
