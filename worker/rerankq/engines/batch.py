"""Lays a batch of prompts end to end, with no padding and with each shared prefix once."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from rerankq.scheduler.types import TOKEN_BYTES, Engine, KVCache, Prompt

Integers = npt.NDArray[np.int64]


class Segment(NamedTuple):
    """A run of tokens that attends to itself, and to one earlier run: its prefix, or its reply so far."""

    start: int
    length: int
    earlier_start: int
    earlier_length: int
    key_start: int
    """Where its own keys are. That is `start`, unless cached keys lie in between."""


@dataclass
class Layout:
    """A batch as one row of tokens."""

    input_ids: npt.NDArray[np.int32]
    positions: Integers
    in_suffix: npt.NDArray[np.bool_]
    segments: Integers
    """A row for each `Segment`."""
    read_rows: Integers
    """For each prompt, the token that its score is read from."""
    kv_caches: list[KVCache] = field(default_factory=list)
    """For each segment, where the segments continue replies."""

    @property
    def tokens(self) -> int:
        return len(self.input_ids)

    @property
    def wants_argmax(self) -> bool:
        return any(kv_cache.wants_argmax for kv_cache in self.kv_caches)


def pack_whole(prompts: Sequence[Prompt]) -> Layout:
    parts = [part for prompt in prompts for part in (prompt.prefix, prompt.suffix)]
    prefix_lengths, suffix_lengths = _lengths(parts).reshape(-1, 2).T
    lengths = prefix_lengths + suffix_lengths
    starts, positions = _starts(lengths), count_within(lengths)
    segments = np.column_stack([starts, lengths, starts, np.zeros_like(lengths), starts])
    return Layout(_ids(parts), positions, positions >= np.repeat(prefix_lengths, lengths), segments, starts)


def pack_with_shared_prefixes(prompts: Sequence[Prompt]) -> Layout:
    parts: list[bytes] = []
    prefixes: dict[bytes, int] = {}
    prefix_of: list[int] = []  # A prefix's own number, for a prefix.
    for prompt in prompts:
        if prompt.prefix and prompt.prefix not in prefixes:
            prefixes[prompt.prefix] = len(parts)
            prefix_of.append(len(parts))
            parts.append(prompt.prefix)
        prefix_of.append(prefixes.get(prompt.prefix, len(parts)))
        parts.append(prompt.suffix)

    lengths = _lengths(parts)
    starts = _starts(lengths)
    is_suffix = np.ones(len(parts), dtype=bool)
    is_suffix[list(prefixes.values())] = False
    earlier = np.where(np.array(prefix_of) == np.arange(len(parts)), 0, lengths[prefix_of])
    return Layout(
        input_ids=_ids(parts),
        positions=count_within(lengths) + np.repeat(earlier, lengths),
        in_suffix=np.repeat(is_suffix, lengths),
        segments=np.column_stack([starts, lengths, starts[prefix_of], earlier, starts]),
        read_rows=(starts + lengths - 1)[is_suffix],
    )


def pack_continuations(steps: Sequence[Prompt]) -> Layout:
    """Lays out steps of generation. Keys are ordered by KV cache, each with its new ones last."""
    parts = [step.prefix + step.suffix for step in steps]
    kv_caches = [step.kv_cache for step in steps if step.kv_cache]
    lengths, earlier = _lengths(parts), np.array([kv_cache.tokens for kv_cache in kv_caches])
    key_starts = _starts(earlier + lengths)
    positions = count_within(lengths) + np.repeat(earlier, lengths)
    segments = np.column_stack([_starts(lengths), lengths, key_starts, earlier, key_starts + earlier])
    return Layout(
        _ids(parts), positions, np.ones(len(positions), bool), segments, lengths.cumsum() - 1, kv_caches
    )


def batch_tokens(prompts: Sequence[Prompt], *, shares_prefixes: bool) -> int:
    with_prefix = {prompt.prefix: prompt for prompt in prompts}.values() if shares_prefixes else prompts
    return sum(each.prefix_tokens for each in with_prefix) + sum(each.suffix_tokens for each in prompts)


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


class PromptOutput(NamedTuple):
    """What is read for one prompt."""

    logits: list[float]
    argmax_token: int | None = None
    """Only for a step of a reply."""


class UnpaddedEngine(Engine):
    """An engine that runs a batch as one row of tokens."""

    @abstractmethod
    def run_layout(self, layout: Layout, token_ids: list[int] | None) -> list[PromptOutput]:
        """One forward pass, with an output for each of the layout's read rows."""

    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        if not self.shares_prefixes:
            return [output.logits for output in self.run_layout(pack_whole(prompts), None)]
        single = [prompt for prompt in prompts if prompt.kv_cache is None]
        steps = [prompt for prompt in prompts if prompt.kv_cache is not None]
        of_single = iter(self._answers(pack_with_shared_prefixes(single), single) if single else ())
        of_steps = iter(self._answers(pack_continuations(steps), steps) if steps else ())
        return [next(of_single if prompt.kv_cache is None else of_steps) for prompt in prompts]

    def _answers(self, layout: Layout, prompts: Sequence[Prompt]) -> list[list[float]]:
        wanted = sorted({id_ for prompt in prompts for id_ in prompt.output.answer_ids})
        outputs = self.run_layout(layout, wanted)
        answers = []
        for prompt, (logits, argmax_token) in zip(prompts, outputs, strict=True):
            # Only now, so that a pass that fails can be run again.
            if prompt.kv_cache:
                prompt.kv_cache.advance(prompt, argmax_token)
            by_id = dict(zip(wanted, logits, strict=True))
            answers.append([by_id[id_] for id_ in prompt.output.answer_ids])
        return answers
