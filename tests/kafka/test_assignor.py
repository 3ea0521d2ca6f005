from hypothesis import given
from hypothesis import strategies as st

from rerankq.kafka.assignor import Claim, assign_partitions

NUMBERS = st.integers(0, 14)
CLAIMS = st.dictionaries(
    st.sampled_from("abcde"),
    st.builds(
        Claim,
        epoch=st.integers(0, 2),
        owned=st.lists(NUMBERS, unique=True),
        busy=st.sets(NUMBERS),
        is_leaving=st.booleans(),
    ),
    min_size=1,
)


def owners(grants):
    return {number: member for member, grant in grants.items() for number in grant.owned}


def when_idle(grants, claims):
    """The members' claims once their drains are over."""
    return {
        member: Claim(
            epoch=grant.epoch,
            owned=sorted(grant.owned, key=lambda number: number in grant.to_drain),
            is_leaving=claims[member].is_leaving,
        )
        for member, grant in grants.items()
    }


@given(st.integers(0, 12), CLAIMS)
def test_each_partition_has_one_owner_and_the_second_rebalance_is_even_and_final(count, claims):
    first = assign_partitions(range(count), claims)
    assert sorted(number for grant in first.values() for number in grant.owned) == list(range(count))
    second = assign_partitions(range(count), when_idle(first, claims))
    staying = [member for member, claim in claims.items() if not claim.is_leaving] or claims
    sizes = [len(second[member].owned) for member in staying]
    assert (sum(sizes), max(sizes) - min(sizes) <= 1) == (count, True)
    assert owners(assign_partitions(range(count), when_idle(second, claims))) == owners(second)


def test_a_joiner_takes_only_its_share_and_no_busy_partition():
    claims = {
        "a": Claim(owned=[0, 1, 2], busy={0, 1, 2}),
        "b": Claim(owned=[3, 4, 5], busy={3}),
        "new": Claim(),
    }
    grants = assign_partitions(range(6), claims)
    assert [grants[member].owned for member in claims] == [[0, 1, 2], [3, 4], [5]]
    assert [grants[member].to_drain for member in claims] == [{2}, set(), set()]


def test_a_member_that_missed_a_rebalance_does_not_take_work_from_its_successor():
    claims = {"expelled": Claim(epoch=1, owned=[0], busy={0}), "successor": Claim(epoch=2, owned=[0, 1])}
    assert owners(assign_partitions(range(2), claims)) == {0: "successor", 1: "expelled"}
