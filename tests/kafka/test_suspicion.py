"""The search for a record that kills its worker: as pure logic, and on a real broker."""

import asyncio

import pytest
from aiokafka import TopicPartition
from hypothesis import given
from hypothesis import strategies as st

from rerankq.errors import DeviceError
from rerankq.kafka.committing.ledger import NEVER_COMMITTED, Ledger
from rerankq.kafka.committing.notes import Note
from rerankq.kafka.connection import cluster
from rerankq.kafka.worker import Worker
from tests.support.kafka import (
    GatedRanker,
    await_commit,
    await_results,
    body,
    produce,
    records_in,
    running_worker,
)

END = 12


def own(committed, *, dies_with=None):
    """One owner, which starts all that it may. Returns its last commit."""
    ledger = Ledger(committed)
    suspicion = ledger.suspicion
    suspicion.see_end(END)
    last = ledger.checkpoint()
    due = [offset for offset in range(committed.offset, END) if ledger.start(offset)]
    if any(map(suspicion.is_wary_of, due)):
        last = ledger.checkpoint()
    for offset in due:
        if suspicion.is_suspect(offset):
            suspicion.running_alone = offset
            last = ledger.checkpoint()
        if offset == dies_with:
            return last
        ledger.finish(offset)
    return ledger.checkpoint(is_final=True)


@given(st.integers(0, END - 1), st.lists(st.booleans(), min_size=5, max_size=5))
def test_only_the_killer_gets_strikes_and_clean_hand_overs_change_nothing(killer, hand_overs):
    committed, strikes = NEVER_COMMITTED, []
    for hands_over in hand_overs:
        committed = own(committed, dies_with=killer)
        if hands_over:
            committed = Ledger(committed).checkpoint(is_final=True)
        strikes.append([Ledger(committed).suspicion.strikes(offset) for offset in range(END)])
    assert strikes == [[count * (offset == killer) for offset in range(END)] for count in (0, 0, 1, 2, 3)]
    assert Note.read(own(committed)) == Note.of(END, [])


@given(st.lists(st.integers(0, END - 1), unique=True))
def test_deaths_on_different_records_never_add_up(victims):
    committed = NEVER_COMMITTED
    for victim in sorted(victims):
        committed = own(committed, dies_with=victim)
        assert Note.read(committed).strikes <= 1


def test_a_death_long_after_the_last_one_makes_no_suspects():
    ledger = Ledger(own(NEVER_COMMITTED, dies_with=3))
    ledger.suspicion.see_end(END)
    for offset in range(END + 5):
        ledger.start(offset)
        if offset < END:
            ledger.finish(offset)
    assert not Ledger(ledger.checkpoint()).suspicion.is_suspect(END)


class Fragile(GatedRanker):
    """A request whose id is "killer" takes the device down, with all that is in flight."""

    def __init__(self):
        super().__init__()
        self.in_flight, self.company = set(), []

    async def submit(self, request, **options):
        self.in_flight.add(request.id)
        try:
            await asyncio.sleep(0.1)
            if request.id == "killer":
                self.company.append(len(self.in_flight) - 1)
                raise DeviceError
            return await super().submit(request)
        finally:
            self.in_flight.remove(request.id)


async def test_a_killer_is_run_alone_and_then_dead_lettered_and_its_batch_mates_are_ranked(config):
    ranker = Fragile()
    await produce(config, body("a"), body("killer", metadata=7), body("b"), partition=0)
    await produce(config, body("c"), body("d"), partition=1)
    await produce(config, body("bulk"), topic=config.kafka.bulk_requests_topic)
    for _ in range(2 + config.worker.max_crashes_alone):
        with pytest.RaisesGroup(DeviceError, flatten_subgroups=True):
            await Worker(config).run(ranker, asyncio.Event())
    async with running_worker(config, ranker):
        await await_commit(config, 3)
        await await_commit(config, 2, partition=1)
    results = {result.id: result for result in await await_results(config, 5)}
    killer = results.pop("killer")
    assert (killer.error.code, killer.metadata) == ("internal", 7)
    assert {id: result.status for id, result in results.items()} == dict.fromkeys("abcd", "ok")
    assert [letter.value for letter in await records_in(config, config.kafka.dlq_topic)] == [
        body("killer", metadata=7)
    ]
    assert [count > 0 for count in ranker.company] == [True, True, False, False]


async def test_a_record_that_kills_even_the_decoder_is_dead_lettered_unread(config):
    await produce(config, body("killer"), partition=0)
    note = Note(rerankq=1, offset=0, held=True, suspects_below=1, strikes=config.worker.max_crashes_alone + 1)
    async with cluster.consumer(config, group_id=config.kafka.group_id) as consumer:
        consumer.assign([partition := TopicPartition(config.kafka.requests_topic, 0)])
        await consumer.commit({partition: note.checkpoint()})
    async with running_worker(config, Fragile()):
        [result] = await await_results(config, 1)
    assert (result.id, result.error.code) == (f"{partition.topic}:0:0", "internal")
