"""Sends a file's requests to a deployment, over and over."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rerankq.client import RerankClient
from rerankq.decoding import Limits
from rerankq.errors import RerankqError, RerankTimeoutError
from rerankq.load.open_loop import drive
from rerankq.load.search import search
from rerankq.load.trial import Reply, Trial
from rerankq.logs import log
from rerankq.messages import Request
from rerankq.request_files import open_requests, read_requests

MAX_REQUESTS_READ = 2000
MAX_REQUESTS_A_TRIAL = 1_000_000
NOTABLE_DRIVER_DELAY_MS = 50


def read_sample(file: str, limits: Limits) -> list[Request]:
    requests = []
    for item in itertools.islice(read_requests(open_requests(file), limits), MAX_REQUESTS_READ):
        if isinstance(item, Request):
            requests.append(item)
        elif item.error:
            raise RerankqError(item.error.message)
    if not requests:
        raise RerankqError(f"there are no requests in {file}")
    return requests


@dataclass(frozen=True)
class Traffic:
    client: RerankClient
    requests: list[Request]
    seconds: float
    deadline_ms: float | None
    may_hit_cache: bool
    on_trial: Callable[[float], object]

    async def trials(self, rate: float, at_most: int) -> list[Trial]:
        async with self.client:
            return await search(self._run, rate, at_most)

    async def _run(self, rate: float) -> Trial:
        if rate * self.seconds > MAX_REQUESTS_A_TRIAL:
            raise RerankqError(f"--rate times --seconds may be {MAX_REQUESTS_A_TRIAL:,} requests at most")
        self.on_trial(rate)
        await self._warm_up()
        requests = list(itertools.islice(itertools.cycle(self.requests), math.ceil(rate * self.seconds)))
        trial = Trial.of(await drive(self._send, requests, rate), rate, self.deadline_ms)
        if trial.driver_delay_ms > NOTABLE_DRIVER_DELAY_MS:
            log.warning(
                "requests left late, so this program may be the limit", ms=round(trial.driver_delay_ms)
            )
        return trial

    async def _warm_up(self) -> None:
        """Wait for one result with no hurry. Raises if there is no worker, or it refuses the request."""
        patient = self.requests[0].model_copy(update={"deadline_ms": None, "deadline_at": None})
        if error := (await self.client.submit(patient)).error:
            raise RerankqError(f"the first request was refused: {error.message}")

    async def _send(self, request: Request) -> Reply:
        changes: dict[str, Any] = {}
        if self.deadline_ms is not None:
            changes |= {"deadline_ms": self.deadline_ms, "deadline_at": None}
        if not self.may_hit_cache:
            changes["query"] = f"{request.query} {random.randrange(10**6)}"
        try:
            return Reply.of(await self.client.submit(request.model_copy(update=changes)))
        except RerankTimeoutError:
            return Reply("timeout")
