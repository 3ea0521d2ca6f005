"""Fits users' text into a prompt, for local and remote models alike. The template is never cut.

The query and the instruction get their tokens first. What is left is the passages' budget: one passage is
cut into windows, and several passages shrink until they fit together. Text is escaped on the way, so that
it cannot pose as part of the template.
"""

import functools
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from rerankq.backends.windows import (
    CHUNK_OVERLAP,
    LongDocument,
    Piece,
    Prefix,
    WindowSelector,
    max_characters,
)
from rerankq.prompt_formats import PromptFormat
from rerankq.ranking.types import Excerpt, ModelError, Passage, Query, Score

PLACEHOLDER = re.compile(r"\{(query|document|instruction)\}")
MIN_PASSAGE_TOKENS = 8

_FULL_WIDTH = {"[": r"[\[［【]", "]": r"[\]］】]", ":": "[:：]"}


class Tokenized(Protocol[Piece]):
    """A text that a back end has tokenized."""

    @property
    def tokens(self) -> int: ...

    def window(self, start: int, size: int) -> Piece:
        """Up to `size` of its tokens, from `start`."""

    def offsets(self, counts: Sequence[int]) -> list[int]:
        """For each number of tokens from its start, the characters that they hold."""


Tokenize = Callable[[list[str], int], Sequence[Tokenized[Piece]]]
"""Tokenizes texts for one place in a template. It may stop anywhere past the given number of tokens."""


class PassageBudget(NamedTuple):
    """The tokens that are left for a prompt's passages, once its query is in place."""

    total: int
    each: int
    query_truncated: bool
    query: Query


class Cut(NamedTuple):
    """How a passage that does not fit in one prompt is read."""

    excerpts: list[Excerpt]
    """One for each of its prompts."""
    truncated: bool
    """Whether any of its text is in none of them."""

    def score(self, value: float, window: int, query_truncated: bool) -> Score:
        """The passage's score, given the number of the window that got it."""
        return Score(value, self.truncated, query_truncated, self.excerpts[window])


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
    return pieces, PassageBudget(room, min(query.max_document_tokens, room), is_truncated, query)


def split_into_windows(
    form: PromptFormat,
    tokenize: Tokenize[Piece],
    passages: Sequence[Passage | str],
    budget: PassageBudget,
    max_chunks: int,
) -> list[tuple[list[Piece], Cut | None]]:
    """For each passage: the windows to score, and how it was cut, if it was."""
    size, query = budget.each, budget.query
    texts = [each if isinstance(each, str) else each.text for each in passages]
    measured = _tokenize(form, tokenize, texts, size if query.best_window else size * max_chunks)
    found: list[tuple[list[Piece], Cut | None]] = []
    for passage, (tokenized, is_clipped) in zip(passages, measured, strict=True):
        if tokenized.tokens <= size and not is_clipped:
            found.append(([tokenized.window(0, size)], None))
        elif query.best_window:
            document = LongDocument(_as_passage(passage), query.text)
            selector = _selector(form, tokenize, document, tokenized, size)
            windows, is_whole = selector.select(max_chunks)
            cut = Cut(list(map(selector.excerpt, windows)), not is_whole)
            found.append(([window.piece for window in windows], cut))
        else:
            found.append(_first_chunks(form, _as_passage(passage), tokenized, size, max_chunks))
    return found


def shrink_to_fit(
    form: PromptFormat,
    slots: Sequence[Tokenize[Piece]],
    passages: Sequence[Passage | str],
    budget: PassageBudget,
    documents: dict[Passage, LongDocument],
) -> tuple[list[Piece], list[Excerpt | None]]:
    """The passages of one prompt, with the longest cut until all fit, and the excerpts of those.

    `documents` keeps the searches of long passages, for the query's other prompts.
    """
    placed = list(zip(slots, map(_as_passage, passages), strict=True))
    measured = [_tokenize(form, tokenize, [passage.text], budget.each)[0] for tokenize, passage in placed]
    # A passage that starts with blanks or hex has few tokens there, but its best window may be full.
    sizes = [
        budget.each if is_clipped and budget.query.best_window else tokenized.tokens
        for tokenized, is_clipped in measured
    ]
    limit = min(budget.each, equal_share(sizes, budget.total))
    pieces: list[Piece] = []
    excerpts: list[Excerpt | None] = []
    for (tokenize, passage), (tokenized, is_clipped) in zip(placed, measured, strict=True):
        if tokenized.tokens <= limit and not is_clipped:
            piece, excerpt = tokenized.window(0, limit), None
        elif budget.query.best_window:
            if passage not in documents:
                documents[passage] = LongDocument(passage, budget.query.text)
            selector = _selector(form, tokenize, documents[passage], tokenized, limit)
            window = selector.best()
            piece, excerpt = window.piece, selector.excerpt(window)
        else:
            [piece], ([excerpt], _) = _first_chunks(form, passage, tokenized, limit, 1)
        pieces.append(piece)
        excerpts.append(excerpt)
    return pieces, excerpts


def equal_share(sizes: Sequence[int], room: int) -> int:
    """The largest limit on each size under which all of them fit in `room`."""
    for done, size in enumerate(sorted(sizes)):
        share = room // (len(sizes) - done)
        if size > share:
            return share
        room -= size
    return max(sizes, default=0)


def _as_passage(passage: Passage | str) -> Passage:
    return Passage(passage) if isinstance(passage, str) else passage


def _selector(
    form: PromptFormat, tokenize: Tokenize[Piece], document: LongDocument, start: Tokenized[Piece], size: int
) -> WindowSelector[Piece]:
    def prefix(text: str, tokenized: Tokenized[Piece], tokens: int) -> Prefix[Piece]:
        [characters] = _offsets(form, text[: max_characters(tokens)], tokenized, [tokens])
        return Prefix(tokenized.window(0, tokens), min(tokenized.tokens, tokens), characters)

    def fit(text: str, tokens: int) -> Prefix[Piece]:
        [(tokenized, _)] = _tokenize(form, tokenize, [text], tokens)
        return prefix(text, tokenized, tokens)

    return WindowSelector(document, fit, size, prefix(document.passage.text, start, size))


def _first_chunks(
    form: PromptFormat, passage: Passage, tokenized: Tokenized[Piece], size: int, max_chunks: int
) -> tuple[list[Piece], Cut]:
    """Overlapping chunks from the start of a passage, whatever the query."""
    text = passage.text[: max_characters(size * max_chunks)]
    # The last chunk ends with the text, so it is full too.
    last = max(tokenized.tokens - size, 0)
    starts = [*range(0, last, math.ceil(size * (1 - CHUNK_OVERLAP))), last][:max_chunks]
    edges = _offsets(form, text, tokenized, [edge for start in starts for edge in (start, start + size)])
    body, title = passage.body_start, len(passage.title)
    excerpts = [
        Excerpt(max(start - body, 0), max(end - body, 0), 0 if start else min(end, title))
        for start, end in zip(edges[::2], edges[1::2], strict=True)
    ]
    truncated = starts[-1] < last or len(text) < len(passage.text)
    return [tokenized.window(start, size) for start in starts], Cut(excerpts, truncated)


def _offsets(form: PromptFormat, text: str, tokenized: Tokenized[Piece], counts: Sequence[int]) -> list[int]:
    """For each number of tokens, the characters that they hold of `text` as it was before it was escaped."""
    inside = [count for count in counts if 0 < count < tokenized.tokens]
    escape = functools.partial(escape_markup, form=form)
    found = unescaped_offsets(text, escape, tokenized.offsets(inside)) if inside else []
    by_count = {0: 0} | dict(zip(inside, found, strict=True))
    return [by_count.get(count, len(text)) for count in counts]


def unescaped_offsets(text: str, escape: Callable[[str], str], offsets: list[int]) -> list[int]:
    """The places in `text` that correspond to these in its escaped form."""
    if escape(text) == text:
        return offsets
    return [bisect_left(range(len(text)), each, key=lambda end: len(escape(text[:end]))) for each in offsets]


def _tokenize(
    form: PromptFormat, tokenize: Tokenize[Piece], texts: Sequence[str], max_tokens: int
) -> list[tuple[Tokenized[Piece], bool]]:
    """Each text, escaped and tokenized, and whether characters were dropped before that."""
    limit = max_characters(max_tokens)
    usable = [text[:limit] for text in texts]
    if form.delimiter or form.passage:
        usable = [escape_markup(text, form) for text in usable]
    are_clipped = [len(text) > limit for text in texts]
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
