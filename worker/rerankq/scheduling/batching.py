"""Fills one batch from the jobs waiting in a lane."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from rerankq.scheduling.depth import Backlog
from rerankq.scheduling.jobs import Job, Pair, Runner

# A batch may take this much longer than predicted and still end before its deadlines.
SAFETY_FACTOR = 1.15
# A batch this empty takes one more prompt of any length, so that steps of replies ride along with it.
NEARLY_EMPTY = 0.125


@dataclass
class Batch:
    runner: Runner
    starts_at: float
    pairs: list[Pair] = field(default_factory=list)
    tokens: int = 0
    deadline: float = math.inf

    @property
    def seconds(self) -> float:
        return self.runner.speed.seconds(self.tokens) if self.pairs else 0

    @property
    def jobs(self) -> set[Job]:
        return {job for pair in self.pairs for job in pair.jobs}

    def take_from(self, job: Job, fair_tokens: float) -> bool:
        """Take the job's next pairs, and cut it where it may have no more. Return whether room is left."""
        prefix_tokens, speed = job.prefix_tokens, self.runner.speed
        # The most tokens with which the batch ends in time: for the jobs in it already, and for this one.
        theirs, own = (
            speed.tokens_within((due - self.starts_at) / SAFETY_FACTOR)
            for due in (self.deadline, job.deadline)
        )
        while pair := job.next_pair():
            tokens = self.tokens + prefix_tokens + pair.tokens
            is_full = tokens > job.batch_tokens and self.tokens > NEARLY_EMPTY * job.batch_tokens
            if is_full or tokens > theirs:
                return False
            # Without a fresh measurement, one slow spell could shut every later pair out for good.
            is_probe = not self.pairs and speed.is_stale and self.starts_at < job.deadline
            has_had_its_share = job.tokens_served > 0 and job.tokens_served + pair.tokens / 2 > fair_tokens
            if has_had_its_share or (tokens > own and not is_probe):
                job.cut()
                break
            job.take(pair)
            self.pairs.append(pair)
            self.tokens, prefix_tokens = tokens, 0
            if job.deadline < self.deadline:
                self.deadline, theirs = job.deadline, own
        return True


def fill_batch(jobs: Sequence[Job], now: float, device_share: float) -> Batch:
    """A batch for the first job's model. It is empty if all of that model's jobs had to be cut."""
    batch, backlog = Batch(jobs[0].runner, now), None
    if jobs[0].deadline < math.inf:
        jobs = [job for job in jobs if job.next_pair()]
        backlog = Backlog(jobs, now, device_share)
    for position, job in enumerate(jobs):
        if job.runner is batch.runner:
            fair_tokens = backlog.fair_tokens(position, batch.seconds) if backlog else math.inf
            if not batch.take_from(job, fair_tokens):
                break
        elif backlog:
            # Filling up with later jobs must not make another model's job late.
            batch.deadline = min(batch.deadline, job.deadline - job.runner.speed.seconds(job.tokens))
    return batch
