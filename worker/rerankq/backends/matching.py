"""Finds where a long text best matches a query's words, by BM25 over a sliding range of characters.

A word's rarity is measured in that text alone, so a document's score never depends on the other candidates.
"""

import math
import re
import unicodedata
from collections.abc import Iterator
from itertools import accumulate, islice, pairwise

import numpy as np

MAX_QUERY_CHARACTERS = 2000
MAX_TERMS = 200
# In a huge text the commonest terms are dropped, until so many matches are left.
MAX_MATCHES = 50_000
# A word also matches by prefixes of these lengths, which stand in for a stemmer in any language.
SHORT_PREFIX, LONG_PREFIX = 4, 6
MIN_PREFIX = 3
BM25_K1 = 0.5
# Text is folded in blocks, within which a match's place is interpolated, since folding changes lengths.
BLOCK_CHARACTERS = 256
# A search holds the GIL, so it is done in slices.
SLICE_CHARACTERS = 2**18

# The words of a question, which may be rare in a page and still say nothing about its answer.
_STOP_WORDS = (
    "a about an and are as at be been by can could did do does for from had has have how i if in is it its "
    "many me much my of on or our s should so than that the their there these they this to was we were what "
    "when where which who whom why will with would you your"
)
STOP_WORDS = frozenset(_STOP_WORDS.split())

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and ideographs: scripts with no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
# Unicode does not decompose these into a letter and a mark.
_PLAIN_LETTERS = str.maketrans("ıøłđ", "iold")


class _FoldingTable(dict[int, str]):
    """A table for `str.translate` that drops case and accents, and leaves only spaces between words.

    Each character of a script with no spaces becomes a word.
    """

    def __missing__(self, code: int) -> str:
        plain = unicodedata.normalize("NFKD", chr(code)).casefold().translate(_PLAIN_LETTERS)
        folded = "".join(map(self._fold, plain))
        if code <= 0xFFFF:
            self[code] = folded
        return folded

    @staticmethod
    def _fold(character: str) -> str:
        category = unicodedata.category(character)
        if unicodedata.combining(character) or category == "Cf":
            return ""
        if category[0] not in "LMN":
            return " "
        return f" {character} " if _UNSPACED.match(character) else character


_FOLDING = _FoldingTable()


def query_terms(query: str) -> list[str]:
    """The strings to look for in folded text. A space at an end of one marks the edge of a word."""
    words = query[:MAX_QUERY_CHARACTERS].translate(_FOLDING).split()
    terms = []
    for word in [word for word in words if word not in STOP_WORDS] or words:
        terms.append(f" {word} ")
        if len(word) >= MIN_PREFIX and not word.isdecimal():
            terms.append(f" {word[: max(MIN_PREFIX, min(SHORT_PREFIX, len(word) - 1))]}")
            # A long prefix may also lie inside a compound.
            terms.append(word[:LONG_PREFIX] if len(word) >= LONG_PREFIX else f" {word}")
    pairs = [f" {a}  {b} " for a, b in pairwise(words) if _UNSPACED.match(a) and _UNSPACED.match(b)]
    return list(dict.fromkeys(pairs[: MAX_TERMS // 2] + terms))[:MAX_TERMS]


class QueryMatches:
    """The places in a text where a query's terms occur."""

    def __init__(self, query: str, text: str) -> None:
        self._length = len(text)
        starts = range(0, len(text), BLOCK_CHARACTERS)
        blocks = [text[start : start + BLOCK_CHARACTERS].translate(_FOLDING) for start in starts]
        folded = "".join([" ", *blocks, " "])
        edges = list(accumulate(map(len, blocks), initial=0)), [*starts, len(text)]
        found = (np.fromiter(islice(_find(term, folded), MAX_MATCHES), int) for term in query_terms(query))
        self._by_term: list[np.ndarray] = []
        room = MAX_MATCHES
        for places in sorted(filter(len, found), key=len):
            if (room := room - len(places)) >= 0:
                self._by_term.append(np.interp(places, *edges).astype(int))

    def best_places(self, near: int, far: int) -> Iterator[int]:
        """Where matches begin, best first, judged by the `near` and the `far` characters that follow."""
        if not self._by_term:
            return
        places = np.concatenate(self._by_term)
        order = np.argsort(places, kind="stable")
        terms = np.repeat(range(len(self._by_term)), list(map(len, self._by_term)))[order].tolist()
        weights = [self._rarity(own, near) for own in self._by_term]
        in_order = places[order].tolist()
        scores = np.sum([_sliding_bm25(in_order, terms, weights, width) for width in (near, far)], axis=0)
        # Rounded, so that equal scores tie whatever the order of their sums, and the earliest wins.
        for number in np.argsort(-scores.round(6), kind="stable"):
            yield in_order[number]

    def _rarity(self, places: np.ndarray, width: int) -> float:
        """A term's inverse document frequency, with the text's stretches of `width` as the documents."""
        with_term = len(set((places // width).tolist()))
        return math.log((self._length // width + 2) / (with_term + 0.5))


def _find(term: str, folded: str) -> Iterator[int]:
    for start in range(0, len(folded), SLICE_CHARACTERS):
        end, place = start + SLICE_CHARACTERS + len(term) - 1, start - 1
        while (place := folded.find(term, place + 1, end)) >= 0:
            yield place


def _sliding_bm25(places: list[int], terms: list[int], weights: list[float], width: int) -> list[float]:
    """For each match, the score of the `width` characters that begin with it."""

    def gain(term: int) -> float:
        """What one more match adds: BM25's count / (count + k1), less its value before."""
        count = counts[term] + BM25_K1
        return weights[term] * BM25_K1 / (count * (count + 1))

    counts, scores, score, end = [0] * len(weights), [], 0.0, 0
    for place, term in zip(places, terms, strict=True):
        while end < len(places) and places[end] < place + width:
            score += gain(terms[end])
            counts[terms[end]] += 1
            end += 1
        scores.append(score)
        counts[term] -= 1
        score -= gain(term)
    return scores
