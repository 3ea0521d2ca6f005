"""The search for a poison message: through `Assignment` alone, and on a real broker."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition
from hypothesis import given
from hypothesis import strategies as st

from rerankq.kafka.assignment import Assignment, OffsetCommitter
from rerankq.kafka.backpressure import InFlightLimiter
from rerankq.kafka.offsets import NEVER_COMMITTED, CommitMetadata
from rerankq.kafka.partition import PartitionState
from rerankq.kafka.poison import PoisonMessageDetector, Quarantine
from rerankq.kafka.worker import Worker
from rerankq.scheduler.types import DeviceError
from tests.support.helpers import eventually
from tests.support.kafka import (
    GatedRanker,
    await_commit,
    await_results,
    body,
    commit,
    produce,
    records_in,
    running_worker,
)

END = 12


PARTITION = TopicPartition("requests", 0)


class CrashError(Exception):
    pass


class Partition:
    """A partition of END records, standing in for the consumer and the handler of each `Assignment` of it."""

    bulk = False

    def __init__(self):
        self.committed = NEVER_COMMITTED

    async def own(self, *, crashes_on=None, records=None):
        """Runs one owner, which starts all the records, until it crashes or has answered them."""
        self._crashes_on, self._has_crashed = crashes_on, False
        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as tasks:
                limiter, quarantine = InFlightLimiter(100, 100), Quarantine(max_crashes=2)
                assignment = Assignment(
                    OffsetCommitter(self.commit), self, limiter, quarantine, tasks.create_task
                )
                await assignment.resume({PARTITION: (state := PartitionState(self.committed))})
                state.observe_end_offset(END)
                offsets = range(self.committed.offset, END) if records is None else records
                assignment.start([self._record(offset) for offset in offsets])
                await asyncio.gather(*state.tasks)
                await assignment.suspend()
        assert self._has_crashed == (crashes_on is not None)
        return PoisonMessageDetector(CommitMetadata.read(self.committed))

    async def commit(self, commits):
        if not self._has_crashed:
            self.committed = commits[PARTITION]

    async def prepare(self, record, *_):
        if record.offset == self._crashes_on:
            self._has_crashed = True
            raise CrashError
        return "reply"

    async def deliver(self, record, reply):
        pass

    @staticmethod
    def _record(offset):
        return SimpleNamespace(
            **PARTITION._asdict(), offset=offset, key=None, value=b"", headers=(), timestamp=0
        )


@given(st.integers(0, END - 1), st.lists(st.booleans(), min_size=5, max_size=5))
async def test_only_the_poison_message_is_blamed_and_clean_stops_change_nothing(poison, clean_stops):
    partition, counts = Partition(), []
    for stops_cleanly in clean_stops:
        detector = await partition.own(crashes_on=poison)
        if stops_cleanly:
            detector = await partition.own(records=[])
        counts.append([detector.crash_count(offset) for offset in range(END)])
    assert counts == [[count * (offset == poison) for offset in range(END)] for count in (0, 0, 1, 2, 3)]
    await partition.own()
    assert CommitMetadata.read(partition.committed) == CommitMetadata.of(END, [])


@given(st.lists(st.integers(0, END - 1), unique=True))
async def test_crashes_on_different_records_never_add_up(offsets):
    partition = Partition()
    for offset in sorted(offsets):
        await partition.own(crashes_on=offset)
        assert CommitMetadata.read(partition.committed).strikes <= 1


async def test_a_record_that_arrived_after_the_last_crash_is_no_suspect():
    partition = Partition()
    await partition.own(crashes_on=3)
    detector = await partition.own(crashes_on=END, records=range(END + 5))
    assert (detector.is_suspect(END - 1), detector.is_suspect(END)) == (True, False)


class Fragile(GatedRanker):
    """A request whose id is "poison" takes the device down, with all that is in flight."""

    def __init__(self):
        super().__init__()
        self.in_flight, self.company = set(), []

    async def submit(self, request, **options):
        self.in_flight.add(request.id)
        try:
            await asyncio.sleep(0.1)
            if request.id == "poison":
                self.company.append(len(self.in_flight) - 1)
                raise DeviceError
            return await super().submit(request)
        finally:
            self.in_flight.remove(request.id)


async def test_a_poison_message_is_tried_and_then_dead_lettered_and_its_batch_mates_are_ranked(config):
    ranker = Fragile()
    await produce(config, body("a"), body("poison", metadata=7), body("b"), partition=0)
    await produce(config, body("c"), body("d"), partition=1)
    await produce(config, body("bulk"), topic=config.kafka.bulk_requests_topic)
    for _ in range(2 + config.worker.max_crashes_alone):
        with pytest.RaisesGroup(DeviceError, flatten_subgroups=True):
            await Worker(config).run(ranker, asyncio.Event())
    async with running_worker(config, ranker):
        await await_commit(config, 3)
        await await_commit(config, 2, partition=1)
    results = {result.id: result for result in await await_results(config, 5)}
    poison = results.pop("poison")
    assert (poison.error.code, poison.metadata) == ("internal", 7)
    assert {id: result.status for id, result in results.items()} == dict.fromkeys("abcd", "ok")
    assert [letter.value for letter in await records_in(config, config.kafka.dlq_topic)] == [
        body("poison", metadata=7)
    ]
    assert [count > 0 for count in ranker.company] == [True, True, False, False]


async def test_a_record_that_kills_even_the_decoder_is_dead_lettered_unread(config):
    await produce(config, body("poison"), partition=0)
    metadata = CommitMetadata(
        rerankq=1, offset=0, held=True, suspects_below=1, strikes=config.worker.max_crashes_alone + 1
    )
    await commit(config, config.kafka.requests_topic, metadata.to_commit())
    async with running_worker(config, Fragile()):
        [result] = await await_results(config, 1)
    assert (result.id, result.error.code) == (f"{config.kafka.requests_topic}:0:0", "internal")


async def suspect_bulk_requests(config, count, strikes=0):
    """A bulk backlog as two unclean exits leave it."""
    topic = config.kafka.bulk_requests_topic
    await produce(config, *(body(n, "slow") for n in range(count)), topic=topic, partition=0)
    metadata = CommitMetadata(rerankq=1, offset=0, held=True, suspects_below=count, strikes=strikes)
    await commit(config, topic, metadata.to_commit())
    config.worker.drain_ms = 0


async def test_live_requests_are_answered_while_a_suspect_is_on_trial(config):
    await suspect_bulk_requests(config, 3)
    await produce(config, body("from before the crash"), partition=0)
    await commit(
        config, config.kafka.requests_topic, CommitMetadata(rerankq=1, offset=0, held=True).to_commit()
    )
    async with running_worker(config, ranker := GatedRanker()):
        await eventually(lambda: 0 in ranker.seen)
        await produce(config, body("new"))
        await await_results(config, 2, seconds=20)
    assert set(ranker.seen) == {0, "from before the crash", "new"}


async def test_a_suspect_is_not_condemned_for_a_crash_of_another_request(config):
    await suspect_bulk_requests(config, 1, strikes=config.worker.max_crashes_alone - 1)
    async with running_worker(config, ranker := GatedRanker()) as worker:
        await eventually(lambda: ranker.seen)
        await produce(config, body("could crash"))
        await eventually(lambda: worker.in_flight == 2)
        assert ranker.seen == [0]
        ranker.gates[0].set()
        await await_results(config, 1)


async def test_suspicion_expires(config, monkeypatch):
    monkeypatch.setattr("rerankq.kafka.poison.SUSPICION_S", 1)
    await suspect_bulk_requests(config, 3)
    async with running_worker(config, ranker := GatedRanker()):
        await eventually(lambda: sorted(ranker.seen) == [0, 1, 2], 10)


def test_a_backlog_beyond_the_records_that_are_read_first_is_cleared(monkeypatch):
    detector = PoisonMessageDetector(CommitMetadata(rerankq=1, offset=0, held=True))
    detector.observe_end_offset(1000)
    an_hour_on = time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: an_hour_on)
    detector.observe_read(0)
    assert detector.is_recovering(999)
    an_hour_on += 3600
    detector.observe_read(64)
    assert (detector.is_recovering(63), detector.is_recovering(64)) == (True, False)
