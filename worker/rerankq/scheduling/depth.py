"""How deep a ranking may go when not every deadline can be met in full."""

import math
from collections.abc import Sequence

import numpy as np

from rerankq.scheduling.jobs import Job

BISECTIONS = 12


class Backlog:
    """Jobs with deadlines, in the order in which they will be served, measured in device seconds."""

    def __init__(self, jobs: Sequence[Job], now: float, device_share: float) -> None:
        runners = {job.runner for job in jobs}
        rates = {each: each.speed.seconds(each.batch_tokens) / each.batch_tokens for each in runners}
        seconds_per_token = np.array([rates[job.runner] for job in jobs])
        self._seconds_per_token = seconds_per_token
        self._wanted = seconds_per_token * [job.tokens for job in jobs]
        self._spent = seconds_per_token * [job.tokens_served for job in jobs]
        self._available = device_share * (np.array([job.deadline for job in jobs]) - now)

    def fair_tokens(self, position: int, batch_seconds: float) -> float:
        """How many tokens the job at `position` may have in all, if those behind it are to get as much.

        `batch_seconds` is the work already promised to the jobs ahead of it.
        """
        wanted, spent = self._wanted[position:], self._spent[position:]
        available = np.maximum(self._available[position:] - batch_seconds, 0)

        def fits(seconds_each: float) -> bool:
            to_do = np.maximum(np.minimum(wanted, seconds_each) - spent, 0)
            return bool((to_do.cumsum() <= available).all())

        low, high = 0.0, float(wanted[0])
        if fits(high):
            return math.inf
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        return low / float(self._seconds_per_token[position])
