"""Sticky assignment of partitions to workers, which moves no partition while it has slow work in flight.

A busy partition that should move stays where it is, and its owner is told to drain it. The owner then asks
for another rebalance, in which the partition is no longer busy, and moves.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rerankq_client.aiokafka_compat.clients import MemberAssignment, MemberMetadata


class Claim(BaseModel):
    """What a member tells the group's leader when it joins."""

    epoch: int = 0
    """Of the `Grant` that it last got. Of two members that claim a partition, the later one owns it."""
    owned: list[int] = []
    """Those that it would most like to keep come first."""
    busy: set[int] = set()
    is_leaving: bool = False


class Grant(BaseModel):
    """What the leader tells a member."""

    epoch: int = 0
    owned: list[int] = []
    to_drain: set[int] = set()


def assign_partitions(partitions: Collection[int], claims: Mapping[str, Claim]) -> dict[str, Grant]:
    """Divides one topic's partitions evenly among the members that stay, and moves as few as possible."""
    epoch = 1 + max(claim.epoch for claim in claims.values())
    grants = {member: Grant(epoch=epoch) for member in claims}
    unowned = set(partitions)
    for member in sorted(claims, key=lambda member: -claims[member].epoch):
        grants[member].owned = [number for number in claims[member].owned if number in unowned]
        unowned.difference_update(grants[member].owned)

    staying = [member for member, claim in claims.items() if not claim.is_leaving] or list(claims)
    staying.sort(key=lambda member: (-len(grants[member].owned), member))
    share, remainder = divmod(len(partitions), len(staying))
    quotas = {member: share + 1 if place < remainder else share for place, member in enumerate(staying)}

    for member, grant in grants.items():
        surplus = set(grant.owned[quotas.get(member, 0) :])
        grant.to_drain = surplus & claims[member].busy
        moving = surplus - grant.to_drain
        grant.owned = [number for number in grant.owned if number not in moving]
        unowned |= moving
    for number in sorted(unowned):
        neediest = max(staying, key=lambda member: quotas[member] - len(grants[member].owned))
        grants[neediest].owned.append(number)
    return grants


class StickyAssignor:
    """aiokafka's assignor for a member that reads one topic. `make_claim` gets the last grant."""

    # The members of a group must share this name, and it is the one that release 0.1.0 offers. Such a member
    # claims nothing, and as the leader it ignores claims.
    name = "roundrobin"

    def __init__(self, make_claim: Callable[[Grant], Claim]) -> None:
        self.claim, self.grant = Claim(), Grant()
        self._make_claim = make_claim

    def metadata(self, topics: Collection[str]) -> MemberMetadata:
        self.claim = self._make_claim(self.grant)
        return MemberMetadata(0, list(topics), self.claim.model_dump_json().encode())

    def assign(self, cluster: Any, members: Mapping[str, MemberMetadata]) -> dict[str, MemberAssignment]:
        claims_by_topic: dict[str, dict[str, Claim]] = defaultdict(dict)
        for member, metadata in members.items():
            claims_by_topic[metadata.subscription[0]][member] = _read(Claim, metadata.user_data)
        return {
            member: MemberAssignment(0, [(topic, sorted(grant.owned))], grant.model_dump_json().encode())
            for topic, claims in claims_by_topic.items()
            for member, grant in assign_partitions(cluster.partitions_for_topic(topic) or (), claims).items()
        }

    def on_assignment(self, assignment: MemberAssignment) -> None:
        self.grant = _read(Grant, assignment.user_data)
        self.grant.owned = [number for _, number in assignment.partitions()]


Message = TypeVar("Message", Claim, Grant)


def _read(kind: type[Message], user_data: bytes | None) -> Message:
    try:
        return kind.model_validate_json(user_data or b"")
    except ValidationError:
        return kind()
