"""What a careful user does for a peer: sorts by length, and tries its settings."""

import time
from collections.abc import Callable, Sequence
from typing import Any

Pairs = Sequence[Sequence[str]]


def in_sorted_batches(
    encoded: list[dict], batch_size: int, run: Callable[[list[list[dict]]], list[list[float]]]
) -> list[float]:
    order = sorted(range(len(encoded)), key=lambda place: -len(encoded[place]["input_ids"]))
    starts = range(0, len(order), batch_size)
    batches = [[encoded[place] for place in order[start : start + batch_size]] for start in starts]
    logits = dict(zip(order, (logit for batch in run(batches) for logit in batch), strict=True))
    return [logits[place] for place in range(len(encoded))]


def best_setting(peer: Any, pairs: Pairs) -> Any:
    """Also warms the peer up."""

    def seconds(setting: Any) -> float:
        peer.logits(pairs[:2], setting)
        started = time.perf_counter()
        peer.logits(pairs if len(peer.settings) > 1 else pairs[:4], setting)
        return time.perf_counter() - started

    return min(peer.settings, key=seconds)
