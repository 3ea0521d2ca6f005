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


def timed(peer: Any, calls: Sequence[Pairs], setting: Any) -> tuple[list[float], float]:
    """A runtime that compiles for each shape has a go untimed first, as if it had been serving for long."""
    for _ in range(2 if getattr(peer, "compiles_shapes", False) else 1):
        started = time.perf_counter()
        logits = [logit for pairs in calls for logit in peer.logits(pairs, setting)]
    return logits, time.perf_counter() - started


def best_setting(peer: Any, pairs: Pairs) -> Any:
    """Tries each setting, and then the best three twice more. Also warms the peer up."""

    def seconds(setting: Any) -> float:
        return timed(peer, [pairs], setting)[1]

    if len(peer.settings) == 1:
        peer.logits(pairs[:4], peer.settings[0])
        return peer.settings[0]
    seconds(peer.settings[0])
    times = {setting: [seconds(setting)] for setting in peer.settings}
    finalists = sorted(times, key=times.get)[:3]
    for setting in finalists * 2:
        times[setting].append(seconds(setting))
    return min(finalists, key=lambda setting: min(times[setting]))
