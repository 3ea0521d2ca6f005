"""Parses a model's text reply as a ranking, a choice or a score, and repairs it. Nothing here raises."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

_BRACKETED = re.compile(r"\[ ?(\d{1,3}|[A-Z]) ?\]")
_CHAIN = re.compile(rf"{_BRACKETED.pattern}(?:\s*+[>,=]?\s*+{_BRACKETED.pattern})+")
_BARE_LIST = re.compile(r"(?<![\w.])(?:\d{1,3}|[A-Z])(?: ?[>,] ?(?:\d{1,3}|[A-Z])(?!\w))+")
_LABEL = re.compile(r"\d+|[A-Z]")
_LONE_LABEL = re.compile(r"\W*(?:[Pp]assage )?(\d{1,3}|[A-Z])\W*")
_LEADING_LABEL = re.compile(r"\W*(?:[Pp]assage )?(\d{1,3}|[A-Z])[]*]*(?:[.)]| *\n)")
_NAMED_LABEL = re.compile(r"(?:[Pp]assage|\bis:?|[Aa]nswer:) \W{0,2}(\d{1,3}|[A-Z])(?!\w)")
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,9}(?:[.,]\d{1,20})?|\.\d{1,20})(?:e-?\d{1,3})?%?(?!\w)")
_SCALE = re.compile(
    r"\(?(?:from |between )?0(?:\.0)? ?(?:to|and|-) ?1(?:\.0)?\)?(?![.]?\d)"
    r"|(?:/ ?|out of )1(?:\.0)?(?![.]?\d)"
)

# A ranking in text counts as certain: logits this far apart give probabilities of 0 and 1.
CERTAIN = 50.0


class Permutation(NamedTuple):
    """The order in which a reply puts the passages of one prompt."""

    order: list[int]
    """Every place in the window once, best first."""
    named: int
    """How many of them the reply named. With none, it was unusable."""
    repaired: bool

    @classmethod
    def starting_with(cls, named: list[int], count: int, *, repaired: bool) -> Self:
        """The places that are missing follow in their old order."""
        return cls(named + sorted(set(range(count)) - set(named)), len(named), repaired)

    def scores(self) -> list[float]:
        return [-CERTAIN * self.order.index(place) for place in range(len(self.order))]


def answer_in(reply: str) -> str:
    """The reply without its thinking, and with full-width characters made plain."""
    after_thinking = reply.rpartition("</think>")[2].partition("<think>")[0]
    return unicodedata.normalize("NFKC", after_thinking).strip()


def parse_permutation(reply: str, labels: Sequence[str]) -> Permutation:
    """Drops repeats and invented labels, and appends missing ones in their old order."""
    text = answer_in(reply)
    if chain := _longest_chain(text):
        return _completed(chain, labels, wanted=len(labels))
    if scattered := _BRACKETED.findall(text):
        return _completed(scattered, labels, wanted=len(labels))._replace(repaired=True)
    # Numbers in prose are not a ranking, so without brackets they must form a list.
    bare = _LABEL.findall(max(_BARE_LIST.findall(text), key=len, default=""))
    return _completed(bare, labels, wanted=len(labels))


def has_complete_ranking(reply: str, labels: Sequence[str]) -> bool:
    return set(labels) <= set(_longest_chain(answer_in(reply)))


def _longest_chain(text: str) -> list[str]:
    """The labels of the longest "[2] > [1]", or the last among equals. Prose around it names labels too."""
    chains = [_BRACKETED.findall(match[0]) for match in _CHAIN.finditer(text)]
    return max(reversed(chains), key=len, default=[])


def parse_choice(reply: str, labels: Sequence[str], *, is_cut_off: bool = False) -> Permutation:
    """The one passage that a reply picks, followed by the others in their old order."""
    text = answer_in(reply)
    if lone := _LONE_LABEL.fullmatch(text):
        return _completed([lone[1]], labels, wanted=1)
    mentioned = set(_BRACKETED.findall(text) or _NAMED_LABEL.findall(text))
    # Prose that mentions several, or might have gone on to, could be praising either.
    written = list(mentioned) if len(mentioned) == 1 and not is_cut_off else []
    leading = _LEADING_LABEL.match(text)
    return _completed([leading[1]] if leading else written, labels, wanted=1)._replace(repaired=True)


def _completed(written: list[str], labels: Sequence[str], wanted: int) -> Permutation:
    places = {label: place for place, label in enumerate(labels)}
    named = list(dict.fromkeys(places[label] for label in written if label in places))
    return Permutation.starting_with(
        named, len(labels), repaired=len(written) != wanted or len(named) != wanted
    )


def parse_decimal(reply: str, *, is_cut_off: bool = False) -> tuple[float | None, bool]:
    """The one number in [0, 1] that a reply gives, or None, and whether it was not simply that number."""
    text = answer_in(reply)
    numbers = _NUMBER.findall(_SCALE.sub(" ", text))
    if len(set(numbers)) != 1 or (is_cut_off and text.rstrip(".,").endswith(numbers[0])):
        return None, True
    number = numbers[0]
    value = float(number.removesuffix("%").replace(",", ".")) / (100 if number.endswith("%") else 1)
    return (abs(value), text != number) if 0 <= value <= 1 else (None, True)
