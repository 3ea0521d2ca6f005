"""The batching policy: which queue is served, what goes into a batch, and what is cut under overload.

1. `PriorityQueues` serves the most urgent queue, but guarantees every waiting one a share of the device.
2. `fill_batch` takes that queue's jobs by earliest deadline, up to the token budget.
3. If not all deadlines can be met, `FairShare` gives each job the same device time, and the rest is cut.
"""

import math
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from rerankq.scheduler.types import Job, PriorityClass, ScheduledModel, WorkItem

GUARANTEED_SHARE = 0.1
# A batch may take this much longer than predicted and still end before its deadlines.
SAFETY_FACTOR = 1.15
# A batch below this share of its budget accepts a prompt of any length, to run beside generation steps.
NEARLY_EMPTY = 0.125
BISECTIONS = 12


@dataclass
class JobQueue:
    """The waiting jobs of one priority, by deadline and then by age."""

    jobs: list[Job] = field(default_factory=list)
    owed_s: float = 0
    """The device time that it has earned by waiting."""

    def is_owed_a_batch(self) -> bool:
        job = self.jobs[0]
        return self.owed_s >= job.model.latency.seconds(job.batch_tokens)

    def fills_half_a_batch(self) -> bool:
        first = self.jobs[0]
        waiting = accumulate(job.tokens - job.tokens_served for job in self.jobs if job.model is first.model)
        return any(2 * tokens >= first.batch_tokens for tokens in waiting)


class PriorityQueues:
    """A queue for each priority class, with jobs that have a deadline ahead of those that do not."""

    def __init__(self) -> None:
        self._queues = {
            (priority_class, has_deadline): JobQueue()
            for priority_class in PriorityClass
            for has_deadline in (True, False)
        }

    def add(self, job: Job) -> None:
        queue = self._queues[job.priority_class, job.has_deadline]
        insort(queue.jobs, job, key=lambda job: (job.deadline, job.sent_at))

    def choose(self) -> tuple[JobQueue, float] | None:
        """The queue to serve now, and the share of the device that its jobs can count on."""
        for queue in self._queues.values():
            # Only from the front, so that a long queue does not make each batch slower to form.
            while queue.jobs and not queue.jobs[0].next_item():
                del queue.jobs[0]
        waiting = self._waiting()
        if not waiting:
            return None
        most_urgent, *others = waiting
        for queue in others:
            if queue.is_owed_a_batch():
                return queue, 1
        return most_urgent, 1 - GUARANTEED_SHARE * len(others)

    def charge(self, served: JobQueue, seconds: float) -> None:
        """Credits each queue that had to wait with its share of a batch's time."""
        for queue in self._waiting():
            queue.owed_s += GUARANTEED_SHARE * seconds
        served.owed_s = max(served.owed_s - seconds, 0)

    def clear(self) -> list[Job]:
        """Empties the queues, and returns the jobs that they held."""
        jobs = [job for queue in self._queues.values() for job in queue.jobs]
        for queue in self._queues.values():
            queue.jobs.clear()
        return jobs

    def _waiting(self) -> list[JobQueue]:
        return [queue for queue in self._queues.values() if queue.jobs]


@dataclass
class Batch:
    """The items of one forward pass."""

    model: ScheduledModel
    starts_at: float
    items: list[WorkItem] = field(default_factory=list)
    tokens: int = 0
    deadline: float = math.inf

    @property
    def seconds(self) -> float:
        return self.model.latency.seconds(self.tokens) if self.items else 0

    @property
    def jobs(self) -> set[Job]:
        return {job for item in self.items for job in item.jobs}

    def take_from(self, job: Job, fair_tokens: float) -> bool:
        """Takes the job's next items, up to its share and its deadline. Returns whether room is left."""
        prefix_tokens, budget = job.prefix_tokens, job.batch_tokens
        batch_limit, job_limit = self._tokens_by(self.deadline), self._tokens_by(job.deadline)
        while item := job.next_item():
            tokens = self.tokens + prefix_tokens + item.tokens
            is_full = tokens > budget and self.tokens > NEARLY_EMPTY * budget
            if is_full or tokens > batch_limit:
                return False
            # One item runs if the estimate is stale, or an overestimate would never be corrected.
            needs_measurement = (
                not self.items and self.model.latency.is_stale and self.starts_at < job.deadline
            )
            has_had_its_share = job.tokens_served > 0 and job.tokens_served + item.tokens / 2 > fair_tokens
            if has_had_its_share or (tokens > job_limit and not needs_measurement):
                job.cut_short()
                break
            job.take(item)
            self.items.append(item)
            self.tokens, prefix_tokens = tokens, 0
            if job.deadline < self.deadline:
                self.deadline, batch_limit = job.deadline, job_limit
        return True

    def _tokens_by(self, deadline: float) -> float:
        """The most tokens with which this batch ends before `deadline`."""
        return self.model.latency.tokens_within((deadline - self.starts_at) / SAFETY_FACTOR)


def fill_batch(jobs: Sequence[Job], now: float, device_share: float) -> Batch:
    """A batch for the first job's model. It is empty if all of that model's jobs had to be cut short."""
    batch, fair_share = Batch(jobs[0].model, now), None
    if jobs[0].has_deadline:
        jobs = [job for job in jobs if job.next_item()]
        fair_share = FairShare(jobs, now, device_share)
    for position, job in enumerate(jobs):
        if job.model is batch.model:
            fair_tokens = fair_share.tokens_for(position, batch.seconds) if fair_share else math.inf
            if not batch.take_from(job, fair_tokens):
                break
        elif fair_share:
            # Filling up with later jobs must not make another model's job late.
            batch.deadline = min(batch.deadline, job.deadline - job.model.latency.seconds(job.tokens))
    return batch


class FairShare:
    """Divides device time evenly among jobs with deadlines, given in the order in which they are served."""

    def __init__(self, jobs: Sequence[Job], now: float, device_share: float) -> None:
        models = {job.model for job in jobs}
        rates = {model: model.latency.seconds(model.limit.tokens) / model.limit.tokens for model in models}
        self._seconds_per_token = np.array([rates[job.model] for job in jobs])
        self._wanted_s = self._seconds_per_token * [job.tokens for job in jobs]
        self._spent_s = self._seconds_per_token * [job.tokens_served for job in jobs]
        self._available_s = device_share * (np.array([job.deadline for job in jobs]) - now)

    def tokens_for(self, position: int, batch_seconds: float) -> float:
        """How many tokens the job at `position` may have in all, if those behind it are to get as much.

        `batch_seconds` is the work that is already promised to the jobs ahead of it.
        """
        wanted, spent = self._wanted_s[position:], self._spent_s[position:]
        available = np.maximum(self._available_s[position:] - batch_seconds, 0)

        def meets_all_deadlines(seconds_each: float) -> bool:
            to_do = np.maximum(np.minimum(wanted, seconds_each) - spent, 0)
            return bool((to_do.cumsum() <= available).all())

        low, high = 0.0, float(wanted[0])
        if meets_all_deadlines(high):
            return math.inf
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            if meets_all_deadlines(middle):
                low = middle
            else:
                high = middle
        return low / float(self._seconds_per_token[position])
