"""Lays a batch of prompts end to end, with no padding and with each shared head once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch

from rerankq.scheduling.jobs import TOKEN_BYTES, Memory, Prompt

Integers = npt.NDArray[np.int64]


@dataclass
class Plan:
    """Which tokens attend to which. The batch is a row of segments: whole prompts, or heads and tails."""

    query_bounds: list[int]
    """Where each segment starts, and where the last one ends."""
    key_bounds: list[int]
    """The same for each segment's keys, after they are gathered by `key_rows`."""
    key_rows: torch.Tensor | None
    """For each segment, the rows of its head and then its own. None where no head is shared."""
    read_rows: torch.Tensor
    """For each prompt, the row that its score is read from."""
    query_bounds_on_device: torch.Tensor
    key_bounds_on_device: torch.Tensor
    longest_query: int
    longest_key: int
    memories: list[Memory] = field(default_factory=list)
    """Where each segment continues a reply: the keys and values that come before it."""
    masks: dict[tuple[int, int, int, int], torch.Tensor] = field(default_factory=dict)
    """Kept here so that all layers use the same ones."""


@dataclass
class Packed:
    """Each tensor has the shape [1, tokens]."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    in_tail: torch.Tensor
    plan: Plan


def pack_whole(prompts: Sequence[Prompt], device: torch.device) -> Packed:
    head_lengths = np.array([prompt.head_tokens for prompt in prompts])
    lengths = head_lengths + [prompt.tail_tokens for prompt in prompts]
    positions = _count_within(lengths)
    in_tail = positions >= np.repeat(head_lengths, lengths)
    plan = _plan(lengths, lengths, None, lengths.cumsum() - lengths, device)
    return _packed(
        [part for prompt in prompts for part in (prompt.head, prompt.tail)], positions, in_tail, plan, device
    )


def pack_with_shared_heads(prompts: Sequence[Prompt], device: torch.device) -> Packed:
    segments: list[bytes] = []
    heads: dict[bytes, int] = {}
    head_of: list[int] = []  # A head's own number, for a head.
    for prompt in prompts:
        if prompt.head and prompt.head not in heads:
            heads[prompt.head] = len(segments)
            head_of.append(len(segments))
            segments.append(prompt.head)
        head_of.append(heads.get(prompt.head, len(segments)))
        segments.append(prompt.tail)

    lengths = np.array([len(segment) // TOKEN_BYTES for segment in segments])
    starts = lengths.cumsum() - lengths
    is_tail = np.ones(len(segments), dtype=bool)
    is_tail[list(heads.values())] = False
    seen_before = np.where(np.array(head_of) == np.arange(len(segments)), 0, lengths[head_of])

    # Each segment's keys are two runs of rows: its head's, then its own.
    run_starts = np.column_stack([starts[head_of], starts]).ravel()
    run_lengths = np.column_stack([seen_before, lengths]).ravel()
    key_rows = np.repeat(run_starts, run_lengths) + _count_within(run_lengths)
    plan = _plan(lengths, seen_before + lengths, key_rows, (starts + lengths - 1)[is_tail], device)
    positions = _count_within(lengths) + np.repeat(seen_before, lengths)
    return _packed(segments, positions, np.repeat(is_tail, lengths), plan, device)


def pack_continuations(steps: Sequence[Prompt], device: torch.device) -> Packed:
    memories = [step.memory for step in steps if step.memory]
    lengths = np.array([step.tokens for step in steps])
    seen_before = np.array([memory.tokens for memory in memories])
    plan = _plan(lengths, seen_before + lengths, None, lengths.cumsum() - 1, device)
    plan.memories = memories
    positions = _count_within(lengths) + np.repeat(seen_before, lengths)
    return _packed([step.head + step.tail for step in steps], positions, positions >= 0, plan, device)


def _count_within(lengths: Integers) -> Integers:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    starts: Integers = np.repeat(lengths.cumsum() - lengths, lengths)
    return np.arange(len(starts)) - starts


def _plan(
    lengths: Integers,
    key_lengths: Integers,
    key_rows: Integers | None,
    read_rows: Integers,
    device: torch.device,
) -> Plan:
    query_bounds, key_bounds = [0, *lengths.cumsum().tolist()], [0, *key_lengths.cumsum().tolist()]
    bounds = torch.tensor([query_bounds, key_bounds], dtype=torch.int32, device=device)
    return Plan(
        query_bounds=query_bounds,
        key_bounds=key_bounds,
        key_rows=None if key_rows is None else torch.from_numpy(key_rows).to(device),
        read_rows=torch.from_numpy(read_rows).to(device),
        query_bounds_on_device=bounds[0].clone(),
        key_bounds_on_device=bounds[1].clone(),
        longest_query=int(lengths.max()),
        longest_key=int(key_lengths.max()),
    )


def _packed(
    parts: list[bytes], positions: Integers, in_tail: npt.NDArray[np.bool_], plan: Plan, device: torch.device
) -> Packed:
    input_ids = np.frombuffer(b"".join(parts), dtype=np.int32)
    rows = torch.from_numpy(np.stack([input_ids, positions, in_tail], dtype=np.int64)).to(device)
    return Packed(rows[0:1], rows[1:2], rows[2:3], plan)
