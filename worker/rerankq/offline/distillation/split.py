"""Divides requests between training and testing, by query."""

import math
from collections.abc import Container
from typing import NamedTuple

from rerankq.errors import RerankqError
from rerankq.messages import Request
from rerankq.offline.inputs.provenance import query_hash


class Split(NamedTuple):
    training: list[Request]
    held_out: dict[str, Request]
    """One request for each query, by its hash."""


def split(requests: list[Request], share: float, judged_ids: Container[str], seen: set[str]) -> Split:
    """Judged queries are held out first, as the better test. Those `seen` in earlier training never are."""

    def is_unjudged(request: Request) -> bool:
        return str(request.id) not in judged_ids

    by_query: dict[str, Request] = {}
    for request in sorted(requests, key=is_unjudged):
        by_query.setdefault(query_hash(request.query), request)
    unseen = sorted(by_query.keys() - seen, key=lambda digest: (is_unjudged(by_query[digest]), digest))
    held_out = {digest: by_query[digest] for digest in unseen[: math.ceil(share * len(by_query))]}
    training = [request for request in requests if query_hash(request.query) not in held_out]
    if not held_out or not training:
        raise RerankqError(
            f"cannot both train and hold out {share:.0%} of {len(by_query)} distinct queries, "
            f"of which {len(unseen)} are new to these models"
        )
    return Split(training, held_out)
