"""Chooses the windows that a model reads of a document that is too long for it.

A window is the title and a stretch of the text. Only windows are tokenized, never the whole text.
"""

import functools
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Generic, NamedTuple, TypeVar

from rerankq.backends.matching import QueryMatches
from rerankq.backends.payloads import PlainText
from rerankq.ranking.types import Excerpt, Passage

CHUNK_OVERLAP = 0.2
MAX_TITLE_SHARE = 1 / 3
# Text past this is not even tokenized. Megabytes of blanks or hex make few tokens, but take seconds.
MAX_CHARACTERS_PER_TOKEN = 64
# Nor does such text say how wide a window of words is.
MAX_CHARACTERS_PER_WORD_TOKEN = 8
# As shares of a window: the stretch in which an answer's words lie together, and the context before it.
ANSWER_SHARE, LEAD_SHARE = 0.25, 0.15
MAX_WORD_CHARACTERS = 32

_SENTENCE_END = re.compile(r"[.!?।؟]\s+|[。！？\n]\s*")

Piece = TypeVar("Piece", covariant=True)
"""A part of a prompt: token ids for a local model, and text for a server."""


class Prefix(NamedTuple, Generic[Piece]):
    """As much of the start of a text as fits in some number of tokens."""

    piece: Piece
    tokens: int
    characters: int


Fit = Callable[[str, int], Prefix[Piece]]


class Window(NamedTuple, Generic[Piece]):
    """A piece of a prompt, and the range of a document's plain text that it holds."""

    piece: Piece
    start: int
    end: int


def max_characters(tokens: int) -> int:
    return MAX_CHARACTERS_PER_TOKEN * (tokens + 1)


def max_windows(max_chunks: int, best_window: bool = True) -> int:
    """The most windows that are scored of one document."""
    return max(max_chunks, 2) if best_window else max_chunks


class LongDocument:
    """A passage that does not fit, with what is known of it whatever the size of its windows."""

    def __init__(self, passage: Passage, query: str) -> None:
        self.passage = passage
        self.title = PlainText(passage.title)
        self.body = PlainText(passage.text[passage.body_start :])
        self._query = query

    @functools.cached_property
    def matches(self) -> QueryMatches:
        return QueryMatches(self._query, self.body.text)

    @property
    def has_payloads(self) -> bool:
        return len(self.title.text) + len(self.body.text) + 1 < len(self.passage.text)


class WindowSelector(Generic[Piece]):
    """Cuts windows of `size` tokens from one document. `prefix` is what fits of the passage as it is."""

    def __init__(self, document: LongDocument, fit: Fit[Piece], size: int, prefix: Prefix[Piece]) -> None:
        self._document, self._fit, self._size = document, fit, size
        self._text = document.body.text
        self._title = self._shortened(document.title.text)
        self._head = f"{self._title} " if self._title else ""
        # Blanks at the start would fill the first window, unless they are a mere indent.
        blanks = len(self._text) - len(self._text.lstrip())
        start = blanks if blanks > MAX_WORD_CHARACTERS else 0
        if start or document.has_payloads or self._title != document.title.text:
            self._first = self._window_at(start)
        else:
            self._first = self._window_of(prefix, 0)
        self._width = max(min(self._first.end - start, MAX_CHARACTERS_PER_WORD_TOKEN * size), 1)
        self._answer_width = int(ANSWER_SHARE * self._width) + 1

    def best(self) -> Window[Piece]:
        """The window that best matches the query, or the first if no word does."""
        return next(self._matching(), self._first)

    def select(self, max_chunks: int) -> tuple[list[Window[Piece]], bool]:
        """The windows to score, and whether they hold all of the document."""
        chunks = list(islice(self._chunks(), max_chunks))
        if chunks[-1].end == len(self._text):
            return chunks, not self._document.has_payloads and self._title == self._document.title.text
        # A page often begins with its summary, in other words than the query's, so the start is read too.
        count = max_windows(max_chunks)
        matching = list(islice(self._matching(), count - 1))
        by_start = {window.start: window for window in chain(matching, chunks)}
        return list(by_start.values())[:count], False

    def excerpt(self, window: Window[Piece]) -> Excerpt:
        _, title_end = self._document.title.original_range(0, len(self._title))
        return Excerpt(*self._document.body.original_range(window.start, window.end), title_end)

    def _shortened(self, title: str) -> str:
        """The title, cut to its share of a window, or to what a short text leaves."""
        if not title:
            return title
        share = self._fit(title, int(MAX_TITLE_SHARE * self._size))
        if share.characters < len(title):
            spare = self._size - self._fit(self._text, self._size).tokens - 1
            if spare > share.tokens:
                share = self._fit(title, spare)
        return title[: share.characters]

    def _chunks(self) -> Iterator[Window[Piece]]:
        """Overlapping windows, from the start of the text to its end."""
        yield (window := self._first)
        while window.end < len(self._text):
            start = _word_start(self._text, window.end - int(CHUNK_OVERLAP * (window.end - window.start)))
            yield (window := self._window_at(start if start > window.start else max(window.end, start + 1)))

    def _matching(self) -> Iterator[Window[Piece]]:
        """Windows around the best matches, best first."""
        if self._first.end == len(self._text):
            return
        covered: list[range] = []
        far = int((1 - LEAD_SHARE) * self._width) + 1
        for place in self._document.matches.best_places(self._answer_width, far):
            if not any(place in each for each in covered):
                window = self._first if self._holds(self._first, place) else self._window_around(place)
                covered.append(range(window.start, max(window.end - self._answer_width, place) + 1))
                yield window

    def _holds(self, window: Window[Piece], place: int) -> bool:
        """Whether a window has room for an answer whose first matching word is at `place`."""
        return window.end == len(self._text) or window.end - place >= (window.end - window.start) / 3

    def _window_around(self, place: int) -> Window[Piece]:
        # The width is an estimate. Where the text is denser, less context is tried.
        lead = int(LEAD_SHARE * self._width)
        for start in min(place - lead, len(self._text) - self._width), place - lead // 4:
            if self._holds(window := self._window_at(_sentence_start(self._text, start, place)), place):
                return window
        return self._window_at(_word_start(self._text, place))

    def _window_at(self, start: int) -> Window[Piece]:
        text = self._text[start : start + max_characters(self._size)]
        return self._window_of(self._fit(self._head + text if text else self._title, self._size), start)

    def _window_of(self, prefix: Prefix[Piece], start: int) -> Window[Piece]:
        return Window(prefix.piece, start, start + max(prefix.characters - len(self._head), 0))


def _sentence_start(text: str, earliest: int, latest: int) -> int:
    """The first start of a sentence in the range, or else of the word at `earliest`."""
    if earliest <= 0:
        return 0
    found = _SENTENCE_END.search(text, earliest, latest + 1)
    return min(found.end(), latest) if found else _word_start(text, earliest)


def _word_start(text: str, place: int) -> int:
    """The start of the word at `place`. In a text with no spaces, that place itself."""
    starts = range(place, max(place - MAX_WORD_CHARACTERS, -1), -1)
    return next((start for start in starts if start == 0 or text[start - 1].isspace()), place)


def text_read(passage: Passage, excerpt: Excerpt) -> str:
    """The text of a window, given where it lies."""
    body = passage.text[passage.body_start + excerpt.start : passage.body_start + excerpt.end]
    return Passage.of(PlainText(passage.title[: excerpt.title_end]).text, PlainText(body).text).text
