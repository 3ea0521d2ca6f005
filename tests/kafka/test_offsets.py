import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from rerankq.kafka.offsets import MAX_METADATA_BYTES, NEVER_COMMITTED, Commit, CommitMetadata, OffsetTracker
from rerankq.kafka.partition import PartitionState
from rerankq_client.aiokafka_compat.network import TopicId

OFFSETS = [offset for offset in range(3, 60) if offset % 7]


class Owners(RuleBasedStateMachine):
    """Owners of one partition, with gaps in its offsets, finish records in any order and hand over."""

    def __init__(self):
        super().__init__()
        self.answered, self.committed = [], NEVER_COMMITTED
        self.take_over()

    def take_over(self):
        self.tracker, self.in_flight = OffsetTracker(self.committed), []
        self.unread = [offset for offset in OFFSETS if offset >= self.committed.offset]

    @precondition(lambda self: self.unread)
    @rule(count=st.integers(1, 6))
    def fetch(self, count):
        self.in_flight += [offset for offset in self.unread[:count] if self.tracker.start(offset)]
        del self.unread[:count]

    @precondition(lambda self: self.in_flight)
    @rule(data=st.data())
    def finish(self, data):
        offset = data.draw(st.sampled_from(self.in_flight))
        self.in_flight.remove(offset)
        self.answered.append(offset)
        self.tracker.finish(offset)

    @precondition(lambda self: not self.unread or self.unread[0] > self.tracker.next_offset)
    @rule()
    def skip_a_gap(self):
        self.tracker.skip_to(self.unread[0] if self.unread else OFFSETS[-1] + 2)

    @rule()
    def hand_over(self):
        self.committed = self.tracker.committable().to_commit()
        self.take_over()

    @invariant()
    def the_next_owner_would_do_exactly_what_is_left(self):
        commit = self.tracker.committable().to_commit()
        successor = OffsetTracker(commit)
        to_do = [offset for offset in OFFSETS if offset >= successor.next_offset and successor.start(offset)]
        assert sorted(self.answered + to_do) == OFFSETS


TestOwners = Owners.TestCase


def test_the_stored_format():
    tracker = OffsetTracker(Commit(40, '{"rerankq":1,"offset":40,"runs":[1,3,2,10]}'))
    assert [offset for offset in range(40, 58) if tracker.start(offset)] == [40, 44, 45, 56, 57]
    assert tracker.committable().to_commit() == (40, '{"rerankq":1,"offset":40,"runs":[1,3,2,10]}')


def test_metadata_too_long_for_kafka_repeats_records_and_loses_none():
    tracker = OffsetTracker()
    for offset in range(10_000):
        tracker.start(offset)
        if offset % 2:
            tracker.finish(offset)
    successor = OffsetTracker(commit := tracker.committable().to_commit())
    skipped = [offset for offset in range(10_000) if not successor.start(offset)]
    assert len(commit.metadata) <= MAX_METADATA_BYTES
    assert len(skipped) > 800
    assert all(offset % 2 for offset in skipped)


@pytest.mark.parametrize(
    "metadata",
    [
        "",
        "someone else's",
        "[1]",
        '{"rerankq":1,"offset":39,"runs":[1,3]}',
        '{"rerankq":2,"offset":40,"runs":[1,3]}',
        '{"rerankq":1,"offset":40,"runs":[-1,"x"]}',
    ],
)
def test_foreign_metadata_skips_nothing(metadata):
    assert all(map(OffsetTracker(Commit(40, metadata)).start, range(40, 50)))


def test_a_record_that_is_read_again_needs_an_answer_only_if_it_has_none():
    tracker = OffsetTracker(Commit(4, '{"rerankq":1,"offset":4,"runs":[1,3]}'))
    assert [offset for offset in range(4, 10) if tracker.start(offset)] == [4, 8, 9]
    tracker.finish(8)
    assert [offset for offset in range(4, 11) if tracker.start(offset)] == [4, 9, 10]


def test_a_commit_is_void_only_on_a_later_topic_of_the_same_cluster():
    metadata = CommitMetadata(rerankq=1, offset=4, topic_id=TopicId("cluster", "first"))
    topics = [TopicId("cluster", "second"), TopicId("cluster", "first"), TopicId("mirror", "second"), None]
    assert [PartitionState(metadata.to_commit(), topic).read_from for topic in topics] == [0, 4, 4, 4]
