"""Lays a batch of prompts end to end, with no padding and with each shared head once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from rerankq.scheduling.engine import TOKEN_BYTES, Memory, Prompt

Integers = npt.NDArray[np.int64]


class Segment(NamedTuple):
    """A run of tokens that attends to itself, and to one earlier run: its head, or its reply so far."""

    start: int
    length: int
    earlier_start: int
    earlier_length: int
    key_start: int
    """Where its own keys are. That is `start`, unless remembered keys lie in between."""


@dataclass
class Layout:
    input_ids: npt.NDArray[np.int32]
    positions: Integers
    in_tail: npt.NDArray[np.bool_]
    segments: Integers
    """A row for each `Segment`."""
    read_rows: Integers
    """For each prompt, the token that its score is read from."""
    memories: list[Memory] = field(default_factory=list)
    """For each segment, where the segments continue replies."""

    @property
    def tokens(self) -> int:
        return len(self.input_ids)


def pack_whole(prompts: Sequence[Prompt]) -> Layout:
    parts = [part for prompt in prompts for part in (prompt.head, prompt.tail)]
    head_lengths, tail_lengths = _lengths(parts).reshape(-1, 2).T
    lengths = head_lengths + tail_lengths
    starts, positions = _starts(lengths), count_within(lengths)
    segments = np.column_stack([starts, lengths, starts, 0 * lengths, starts])
    return Layout(_ids(parts), positions, positions >= np.repeat(head_lengths, lengths), segments, starts)


def pack_with_shared_heads(prompts: Sequence[Prompt]) -> Layout:
    parts: list[bytes] = []
    heads: dict[bytes, int] = {}
    head_of: list[int] = []  # A head's own number, for a head.
    for prompt in prompts:
        if prompt.head and prompt.head not in heads:
            heads[prompt.head] = len(parts)
            head_of.append(len(parts))
            parts.append(prompt.head)
        head_of.append(heads.get(prompt.head, len(parts)))
        parts.append(prompt.tail)

    lengths = _lengths(parts)
    starts = _starts(lengths)
    is_tail = np.ones(len(parts), dtype=bool)
    is_tail[list(heads.values())] = False
    earlier = np.where(np.array(head_of) == np.arange(len(parts)), 0, lengths[head_of])
    return Layout(
        input_ids=_ids(parts),
        positions=count_within(lengths) + np.repeat(earlier, lengths),
        in_tail=np.repeat(is_tail, lengths),
        segments=np.column_stack([starts, lengths, starts[head_of], earlier, starts]),
        read_rows=(starts + lengths - 1)[is_tail],
    )


def pack_continuations(steps: Sequence[Prompt]) -> Layout:
    """The keys are then those of each memory in turn, the new ones included."""
    parts = [step.head + step.tail for step in steps]
    memories = [step.memory for step in steps if step.memory]
    lengths, earlier = _lengths(parts), np.array([memory.tokens for memory in memories])
    key_starts = _starts(earlier + lengths)
    positions = count_within(lengths) + np.repeat(earlier, lengths)
    segments = np.column_stack([_starts(lengths), lengths, key_starts, earlier, key_starts + earlier])
    return Layout(_ids(parts), positions, positions >= 0, segments, lengths.cumsum() - 1, memories)


def count_within(lengths: Integers) -> Integers:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    places: Integers = np.arange(lengths.sum()) - np.repeat(_starts(lengths), lengths)
    return places


def _starts(lengths: Integers) -> Integers:
    starts: Integers = lengths.cumsum() - lengths
    return starts


def _lengths(parts: list[bytes]) -> Integers:
    return np.array([len(part) // TOKEN_BYTES for part in parts])


def _ids(parts: list[bytes]) -> npt.NDArray[np.int32]:
    return np.frombuffer(b"".join(parts), dtype=np.int32)
