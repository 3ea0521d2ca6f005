"""Parses a model's text reply as a ranking, a choice or a score, and repairs it. Nothing here raises.

A reply counts only if it states an answer. A refusal does not, nor does prose that merely holds a number
or a label.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Self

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


# Any reply

_CANNOT = r"(?:can ?not|can['’]t|could(?: not|n['’]t)|won['’]t|will not|(?:unable|not able|refuse) to)"
_REFUSAL = re.compile(
    rf"\b(?:{_CANNOT}|(?:impossible|not possible) to) (?:\w+ly |be )?"
    r"(?:rat(?:e|ed)|scored?|rank|order|assess|evaluate|judge|determine|compare|choose|pick|select|decide)"
    rf"|\bI(?:['’]m| am)? {_CANNOT} (?:\w+ly )?(?:help|assist|comply|answer|provide|give|assign|tell|do)\b",
    re.IGNORECASE,
)
_CONTRAST = re.compile(r"\b(?:but|however)\b", re.IGNORECASE)
_MARKUP = re.compile(r'```\w*|[*_`"“”{}$#\\]|</\w+>')


def answer_in(reply: str) -> str:
    """The reply without its thinking, and with full-width characters made plain."""
    after_thinking = reply.rpartition("</think>")[2].partition("<think>")[0]
    return unicodedata.normalize("NFKC", after_thinking).strip()


def _statement_in(reply: str) -> str:
    """The answer without its markup. Of a refusal, only what follows a "but" is left."""
    text = answer_in(reply)
    if refusals := list(_REFUSAL.finditer(text)):
        contrast = _CONTRAST.search(text, refusals[-1].end())
        text = text[contrast.start() :] if contrast else ""
    return re.sub(r"[^\S\n]+", " ", _MARKUP.sub(" ", text)).strip()


def _completed(written: list[str], labels: Sequence[str], wanted: int) -> Permutation:
    places = {label: place for place, label in enumerate(labels)}
    named = list(dict.fromkeys(places[label] for label in written if label in places))
    return Permutation.starting_with(
        named, len(labels), repaired=len(written) != wanted or len(named) != wanted
    )


# Rankings

_NAME = r"(?:\d{1,3}|[A-Z])"
_BRACKETED = re.compile(rf"\[ ?({_NAME}) ?\]")
_LABEL = re.compile(rf"\b{_NAME}\b")
_UNFINISHED_LABEL = re.compile(r"\[\w{0,3}\Z")
_SPELT_OUT_LABEL = re.compile(rf"\b[Pp]assage ({_NAME})\b")
_CHAIN = re.compile(rf"{_BRACKETED.pattern}(?:\s*+[>,=]?\s*+(?:Passage )?{_BRACKETED.pattern})+")
_FORMAT_EXAMPLE = re.compile(r"\b(?:form|format|like|example|such as|e\.g\.)[:,]? \[2\] > \[1\](?! ?>)")
_THEN = re.compile(r"(?<=\]),? (?:and )?(?:followed by|then|finally) (?:[Pp]assage )?(?=\[)")
_RANKING_WORD = re.compile(r"\b(?:rank|order|answer|best|most|first|relevan)", re.IGNORECASE)
# Labels with at most a reason after them on their line, and at most an introduction before.
_LIST_LINE = re.compile(
    rf"^(?:(?P<introduction>[^\n]{{0,200}}?)(?::| is))? ?"
    rf"(?P<labels>\[? ?{_NAME}\b(?:[][ >,=]++{_NAME}\b)*+)[][ >,.]*+(?:$|because\b|since\b)",
    re.MULTILINE,
)
_LIST_ITEM = re.compile(
    rf"^ ?(?:\d{{1,3}}[.)]|-(?= \[\w+\] ?$)) ?(?:[Pp]assage )?{_BRACKETED.pattern}", re.MULTILINE
)


def parse_permutation(reply: str, labels: Sequence[str]) -> Permutation:
    """Drops repeats and invented labels, and appends missing ones in their old order."""
    text = _SPELT_OUT_LABEL.sub(r"[\1]", _UNFINISHED_LABEL.sub("", _statement_in(reply)))
    if written := _longest([_longest_chain(text), *_listed_labels(text)]):
        return _completed(written, labels, wanted=len(labels))
    in_words = _longest_chain(_THEN.sub(" > ", text)) if _RANKING_WORD.search(text) else []
    written = _LIST_ITEM.findall(text) or in_words or _praised(text, _PRAISE)
    return _completed(written, labels, wanted=len(labels))._replace(repaired=True)


def has_complete_ranking(reply: str, labels: Sequence[str]) -> bool:
    return set(labels) <= set(_longest_chain(_statement_in(reply)))


def _longest(rankings: list[list[str]]) -> list[str]:
    """The last among equals, since a conclusion comes last."""
    return max(reversed(rankings), key=len, default=[])


def _longest_chain(text: str) -> list[str]:
    """The labels of the longest "[2] > [1]". Prose around it names labels too, and may list them."""
    chains = [match[0] for match in _CHAIN.finditer(_FORMAT_EXAMPLE.sub(" ", text))]
    return _longest([_BRACKETED.findall(chain) for chain in chains if ">" in chain])


def _listed_labels(text: str) -> list[list[str]]:
    """The labels of each list that stands alone, or is introduced as a ranking."""
    joined = re.sub(r"(?<=\]),? ?\n\s*+(?=\[\w+\],? ?$)", " ", text, flags=re.MULTILINE)
    lists = []
    for match in _LIST_LINE.finditer(_FORMAT_EXAMPLE.sub(" ", joined)):
        introduction, written = match["introduction"], _LABEL.findall(match["labels"])
        if introduction and (_DOUBT.search(introduction) or not _RANKING_WORD.search(introduction)):
            continue
        if len(written) > 1 or match["labels"].startswith("["):
            lists.append(written)
    return lists


# Choices

_LONE_LABEL = re.compile(rf"\W*+(?:[Pp]assage \[?)?({_NAME})\W*+")
_LEADING_LABEL = re.compile(
    rf"^[^\w\n]*+(?:[Pp]assage \[?)?({_NAME})\]? ?(?:[.):](?!\w)|[-–—] |,? (?:because|since)\b|<passage>)",
    re.MULTILINE,
)
_MENTION = re.compile(
    rf"{_BRACKETED.pattern}|\b(?:[Pp]assage|[Oo]ption) ({_NAME})\b|(?:^|think) ?({_NAME}) (?:is|answers)\b"
    rf"|(?:\b(?:is|it's|be|think|choose|pick|select|prefer)|:) \(?({_NAME})[ )]*+$"
)
_CLAUSE_END = re.compile(r"[.!;\n]|(?<=\?)|\b(?:but|while|whereas)\b")
_REASON = re.compile(r"\b(?:because|since|than|which)\b|, as\b|\bas it\b")
_DOUBT = re.compile(
    r"\b(?:not?|none|neither|nor|least|less|worst|worse|if|whether|both|either|equally"
    r"|please|need|(?:re)?send|missing|empty)\b|n['’]t\b|\?",
    re.IGNORECASE,
)
_VERDICT = re.compile(
    r"\b(?:best|better|(?:most|more) (?:relevant|direct\w*)|answer ?(?:is|:)|cho(?:ose|ice)|pick|select"
    r"|prefer|winner)",
    re.IGNORECASE,
)
_PRAISE = re.compile(
    rf"{_VERDICT.pattern}|\b(?:answer|addresses|relevant|good|correct)"
    r"|^ ?(?:I think|it is|it's)(?: it is| it's)?(?: passage)? \[?\w\]? ?$",
    re.IGNORECASE,
)


def parse_choice(reply: str, labels: Sequence[str], *, is_cut_off: bool = False) -> Permutation:
    """The one passage that a reply picks, followed by the others in their old order."""
    text = _statement_in(reply)
    if lone := _LONE_LABEL.fullmatch(text):
        return _completed([lone[1]], labels, wanted=1)
    lines = text.splitlines()
    if alone := {match[1] for line in lines if (match := _LONE_LABEL.fullmatch(line))}:
        written = list(alone) if len(alone) == 1 else []
    elif (leading := _LEADING_LABEL.match(text)) and not _LEADING_LABEL.search(text, leading.end()):
        written = [leading[1]]
    else:
        # A reply that was cut off might have gone on to praise another passage more.
        written = _praised(text, _VERDICT) or ([] if is_cut_off else _praised(text, _PRAISE))
    return _completed(written, labels, wanted=1)._replace(repaired=True)


def _praised(text: str, praise: re.Pattern[str]) -> list[str]:
    """The label that prose speaks for, or nothing unless there is exactly one."""
    claims = [_REASON.split(clause, maxsplit=1)[0] for clause in _CLAUSE_END.split(text)]
    praised = {
        "".join(groups)
        for claim in claims
        if praise.search(claim) and not _DOUBT.search(claim)
        for groups in _MENTION.findall(claim)
    }
    return list(praised) if len(praised) == 1 else []


# Scores

_SCALE = re.compile(
    r"\(?(?:on a scale (?:of )?)?(?:from |between )?(?<![\d.])0(?:\.0)? ?(?:to|and|-) ?1(?:\.0)?\)?(?![.]?\d)"
    r"|\(?(?:/ ?|out of )1(?:\.0)?\)?(?![.]?\d)|[][<>]"
)
_NUMBER = r"(-?(?>\d{1,9}(?:[.,]\d{1,20})?|\.\d{1,20})(?:e-?\d{1,3})?+%?+)"
# A number that counts or measures something is followed by that thing, and one of a list by the next.
_NUMBER_END = (
    r"(?= *+(?:$|[.,;!()–—-](?! *+\.?\d)|(?:because|since|as|for|given|based|due)\b"
    r"|(?-i:[A-Z][a-z]*+ [a-z])))"
)
_SCORE_WORD = (
    r"\b(?:scores?|rated?|rating|relevanc[ey]|answer|give|assign|deserves|say|estimate|probability|boxed"
    r"|(?:well|relevant)(?= ?[:,]))|^(?:it is|it's|about|around|approximately)"
)
_LINKING_WORD = (
    r"it|this|that|the|an?|passage|document|text|query|is|be|would|of|at|as|to|for|about|around|roughly"
    r"|approximately"
)
_STATED_SCORES = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        rf"(?:{_SCORE_WORD})(?:[ :=,]++(?:{_LINKING_WORD})\b){{0,8}}[\s:=,(~]++{_NUMBER}{_NUMBER_END}",
        # At the start, unless it numbers a list.
        rf"\A[ (]*+(?!1[.)] ++\S){_NUMBER}{_NUMBER_END}",
        # As the last sentence.
        rf"(?:^|[a-z][.!] ) *+{_NUMBER}[ .]*+\Z",
    )
]


def parse_decimal(reply: str, *, is_cut_off: bool = False) -> tuple[float | None, bool]:
    """The one score in [0, 1] that a reply states, or None, and whether it was not simply that number."""
    text = _SCALE.sub(" ", _statement_in(reply)).strip()
    numbers = {number for pattern in _STATED_SCORES for number in pattern.findall(text)}
    if len(numbers) != 1:
        return None, True
    [number] = numbers
    if is_cut_off and text.rstrip(".,").endswith(number):
        return None, True
    value = float(number.removesuffix("%").replace(",", ".")) / (100 if number.endswith("%") else 1)
    return (abs(value), answer_in(reply) != number) if 0 <= value <= 1 else (None, True)
