"""Waiting jobs by kind of traffic. The most pressing lane is served, but none starves."""

from bisect import insort
from dataclasses import dataclass, field
from itertools import accumulate

from rerankq.scheduling.jobs import Job, Traffic

GUARANTEED_SHARE = 0.1


@dataclass
class Lane:
    jobs: list[Job] = field(default_factory=list)
    """By deadline, then age."""
    owed_s: float = 0

    def is_owed_a_batch(self) -> bool:
        job = self.jobs[0]
        return self.owed_s >= job.runner.speed.seconds(job.batch_tokens)

    def fills_half_a_batch(self) -> bool:
        first = self.jobs[0]
        waiting = accumulate(
            job.tokens - job.tokens_served for job in self.jobs if job.runner is first.runner
        )
        return any(2 * tokens >= first.batch_tokens for tokens in waiting)


class Lanes:
    def __init__(self) -> None:
        # Within a kind of traffic, jobs with a deadline come before those without.
        self._lanes = {(traffic, patient): Lane() for traffic in Traffic for patient in (False, True)}

    def add(self, job: Job) -> None:
        insort(self._lanes[job.lane].jobs, job, key=lambda job: job.rank)

    def choose(self) -> tuple[Lane, float] | None:
        """The lane to serve now, and the share of the device that its jobs can count on."""
        for lane in self._lanes.values():
            # From the front alone, so that a batch costs no more for a long queue behind it.
            while lane.jobs and not lane.jobs[0].next_pair():
                del lane.jobs[0]
        if not (waiting := self._waiting()):
            return None
        for lane in waiting[1:]:
            if lane.is_owed_a_batch():
                return lane, 1
        return waiting[0], 1 - GUARANTEED_SHARE * len(waiting[1:])

    def charge(self, served: Lane, seconds: float) -> None:
        """Credit each lane that had to wait with its share of a batch's time."""
        for lane in self._waiting():
            lane.owed_s += GUARANTEED_SHARE * seconds
        served.owed_s = max(served.owed_s - seconds, 0)

    def _waiting(self) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.jobs]
