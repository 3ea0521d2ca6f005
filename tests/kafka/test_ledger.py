import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from rerankq.kafka.committing.ledger import NEVER_COMMITTED, Ledger
from rerankq.kafka.committing.notes import MAX_NOTE_BYTES, Checkpoint

OFFSETS = [offset for offset in range(3, 60) if offset % 7]


class Owners(RuleBasedStateMachine):
    """Owners of one partition, with gaps in its offsets, finish records in any order and hand over."""

    def __init__(self):
        super().__init__()
        self.answered, self.committed = [], NEVER_COMMITTED
        self.take_over()

    def take_over(self):
        self.ledger, self.in_flight = Ledger(self.committed), []
        self.unread = [offset for offset in OFFSETS if offset >= self.committed.offset]

    @precondition(lambda self: self.unread)
    @rule(count=st.integers(1, 6))
    def fetch(self, count):
        self.in_flight += [offset for offset in self.unread[:count] if self.ledger.start(offset)]
        del self.unread[:count]

    @precondition(lambda self: self.in_flight)
    @rule(data=st.data())
    def finish(self, data):
        offset = data.draw(st.sampled_from(self.in_flight))
        self.in_flight.remove(offset)
        self.answered.append(offset)
        self.ledger.finish(offset)

    @precondition(lambda self: not self.unread or self.unread[0] > self.ledger.next_offset)
    @rule()
    def skip_a_gap(self):
        self.ledger.skip_to(self.unread[0] if self.unread else OFFSETS[-1] + 2)

    @rule(is_final=st.booleans())
    def hand_over(self, is_final):
        self.committed = self.ledger.checkpoint(is_final=is_final)
        self.take_over()

    @invariant()
    def the_next_owner_would_do_exactly_what_is_left(self):
        checkpoint = self.ledger.checkpoint()
        heir = Ledger(checkpoint)
        to_do = [offset for offset in OFFSETS if offset >= heir.next_offset and heir.start(offset)]
        assert sorted(self.answered + to_do) == OFFSETS


TestOwners = Owners.TestCase


def test_the_stored_format():
    ledger = Ledger(Checkpoint(40, '{"rerankq":1,"offset":40,"runs":[1,3,2,10]}'))
    assert [offset for offset in range(40, 58) if ledger.start(offset)] == [40, 44, 45, 56, 57]
    assert ledger.checkpoint(is_final=True) == (40, '{"rerankq":1,"offset":40,"runs":[1,3,2,10]}')


def test_a_note_too_long_for_kafka_repeats_records_and_loses_none():
    ledger = Ledger()
    for offset in range(10_000):
        ledger.start(offset)
        if offset % 2:
            ledger.finish(offset)
    heir = Ledger(checkpoint := ledger.checkpoint())
    skipped = [offset for offset in range(10_000) if not heir.start(offset)]
    assert len(checkpoint.note) <= MAX_NOTE_BYTES
    assert len(skipped) > 800
    assert all(offset % 2 for offset in skipped)


@pytest.mark.parametrize(
    "note",
    [
        "",
        "someone else's",
        "[1]",
        '{"rerankq":1,"offset":39,"runs":[1,3]}',
        '{"rerankq":2,"offset":40,"runs":[1,3]}',
        '{"rerankq":1,"offset":40,"runs":[-1,"x"]}',
    ],
)
def test_a_foreign_note_skips_nothing(note):
    assert all(map(Ledger(Checkpoint(40, note)).start, range(40, 50)))


def test_a_log_that_starts_again_is_not_mistaken_for_finished_work():
    assert all(map(Ledger(Checkpoint(4, '{"rerankq":1,"offset":4,"runs":[1,3]}')).start, range(10)))
