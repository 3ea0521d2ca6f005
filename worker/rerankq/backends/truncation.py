"""Fits users' text into a prompt, for local and remote models alike. The template is never cut.

The query and the instruction get their tokens first. What is left is the passages' budget: one passage is
cut or split into chunks, and several passages shrink until they fit together. Text is escaped on the way,
so that it cannot pose as part of the template.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from rerankq.prompt_formats import PromptFormat
from rerankq.ranking.types import ModelError, Query

PLACEHOLDER = re.compile(r"\{(query|document|instruction)\}")
CHUNK_OVERLAP = 0.2
MIN_PASSAGE_TOKENS = 8
# Text past this is not even tokenized. Megabytes of blanks or hex make few tokens, but take seconds.
MAX_CHARACTERS_PER_TOKEN = 64

_FULL_WIDTH = {"[": r"[\[［【]", "]": r"[\]］】]", ":": "[:：]"}

Piece = TypeVar("Piece", covariant=True)
"""A part of a prompt: token ids for a local model, and text for a server."""


class Tokenized(Protocol[Piece]):
    """A text that a back end has tokenized."""

    @property
    def tokens(self) -> int: ...

    def window(self, start: int, size: int) -> Piece:
        """Up to `size` of its tokens, from `start`."""


Tokenize = Callable[[list[str], int], Sequence[Tokenized[Piece]]]
"""Tokenizes texts for one place in a template. It may stop anywhere past the given number of tokens."""


class PassageBudget(NamedTuple):
    """The tokens that are left for a prompt's passages, once its query is in place."""

    total: int
    each: int
    query_truncated: bool


def check_room(room: int, passage_count: int, context_tokens: int) -> None:
    """Raises if a template leaves too few tokens for its query and passages."""
    if room < 2 * MIN_PASSAGE_TOKENS * passage_count:
        raise ModelError(
            f"its context of {context_tokens} tokens is too short for a prompt with {passage_count} passages"
        )


def fit_query(
    form: PromptFormat, query: Query, slots: Sequence[tuple[str, Tokenize[Piece]]], room: int
) -> tuple[list[Piece], PassageBudget]:
    """Fills the slots named "query" and "instruction", and leaves the passages at least half of `room`."""
    texts = {"query": query.text, "instruction": query.instruction or form.default_instruction}
    limit = min(query.max_query_tokens, room // (2 * len(slots)))
    pieces, is_truncated = [], False
    for name, tokenize in slots:
        [(tokenized, is_clipped)] = _tokenize(form, tokenize, [texts[name]], limit)
        pieces.append(tokenized.window(0, limit))
        room -= min(tokenized.tokens, limit)
        is_truncated |= is_clipped or tokenized.tokens > limit
    return pieces, PassageBudget(room, min(query.max_document_tokens, room), is_truncated)


def split_into_chunks(
    form: PromptFormat,
    tokenize: Tokenize[Piece],
    passages: Sequence[str],
    budget: PassageBudget,
    max_chunks: int,
) -> list[tuple[list[Piece], bool]]:
    """For each passage: its overlapping chunks, and whether any of its text is left out."""
    size, found = budget.each, []
    for tokenized, is_clipped in _tokenize(form, tokenize, passages, size * max_chunks):
        if tokenized.tokens <= size:
            found.append(([tokenized.window(0, size)], is_clipped))
            continue
        # The last chunk ends with the text, so it is full too.
        last = tokenized.tokens - size
        starts = [*range(0, last, math.ceil(size * (1 - CHUNK_OVERLAP))), last]
        chunks = [tokenized.window(start, size) for start in starts[:max_chunks]]
        found.append((chunks, is_clipped or len(starts) > max_chunks))
    return found


def shrink_to_fit(
    form: PromptFormat, slots: Sequence[Tokenize[Piece]], passages: Sequence[str], budget: PassageBudget
) -> tuple[list[Piece], list[bool]]:
    """The passages of one prompt, with the longest cut until all fit, and which of them were cut."""
    measured = [
        _tokenize(form, tokenize, [text], budget.each)[0]
        for tokenize, text in zip(slots, passages, strict=True)
    ]
    limit = min(budget.each, equal_share([tokenized.tokens for tokenized, _ in measured], budget.total))
    pieces = [tokenized.window(0, limit) for tokenized, _ in measured]
    return pieces, [is_clipped or tokenized.tokens > limit for tokenized, is_clipped in measured]


def equal_share(sizes: Sequence[int], room: int) -> int:
    """The largest limit on each size under which all of them fit in `room`."""
    for done, size in enumerate(sorted(sizes)):
        share = room // (len(sizes) - done)
        if size > share:
            return share
        room -= size
    return max(sizes, default=0)


def _tokenize(
    form: PromptFormat, tokenize: Tokenize[Piece], texts: Sequence[str], max_tokens: int
) -> list[tuple[Tokenized[Piece], bool]]:
    """Each text, escaped and tokenized, and whether characters were dropped before that."""
    max_characters = MAX_CHARACTERS_PER_TOKEN * (max_tokens + 1)
    usable = [text[:max_characters] for text in texts]
    if form.delimiter or form.passage:
        usable = [escape_markup(text, form) for text in usable]
    are_clipped = [len(text) > max_characters for text in texts]
    return list(zip(tokenize(usable, max_tokens), are_clipped, strict=True))


def escape_markup(text: str, form: PromptFormat) -> str:
    """Changes whatever in `text` would close a passage's delimiter, or look like a passage's label."""
    if form.delimiter:
        text = re.sub(rf"<(?=\s*+/?\s*+{re.escape(form.delimiter)}\b)", "&lt;", text, flags=re.IGNORECASE)
    if form.passage and (label := _label_pattern(form.passage)):
        text = label.sub(lambda match: f"{match['word']}({match['label']})", text)
    return text


@functools.cache
def _label_pattern(passage_format: str) -> re.Pattern[str] | None:
    """Matches "[12]" or "Passage B:", as the format writes its labels."""
    parts = re.search(r"(\w* ?)(\W?)\{label\}(\W?)", passage_format)
    if not parts or not any(parts.groups()):
        return None
    word = parts[1].strip()
    opening, closing = (_FULL_WIDTH.get(mark, re.escape(mark)) for mark in (parts[2], parts[3]))
    # Any run of blanks, since some tokenizers collapse them.
    gap = r"\s*+" if parts[1] or opening else ""
    return re.compile(
        rf"(?P<word>{word}{gap if word else ''}){opening}{gap}(?P<label>\d{{1,3}}|[A-Z])\s*+{closing}"
    )
