"""What every back end does to users' text: keeps it from posing as the prompt, and fits it in."""

import functools
import math
import re
from collections.abc import Sequence

from rerankq.prompt_formats import PromptFormat

PLACEHOLDER = re.compile(r"\{(query|document|instruction)\}")
CHUNK_OVERLAP = 0.2
MIN_PASSAGE_TOKENS = 8

_WIDE = {"[": "[[［【]", "]": "[]］】]", ":": "[:：]"}


def neutralised(text: str, form: PromptFormat) -> str:
    """`text`, in which nothing closes a passage's delimiter or looks like a passage's label."""
    if form.delimiter:
        text = re.sub(rf"<(?=\s*+/?\s*+{re.escape(form.delimiter)}\b)", "&lt;", text, flags=re.IGNORECASE)
    if form.passage and (label := _label_pattern(form.passage)):
        text = label.sub(lambda match: f"{match['word']}({match['label']})", text)
    return text


@functools.cache
def _label_pattern(passage_format: str) -> re.Pattern[str] | None:
    """Matches "[12]" or "Passage B:", as the format writes its labels."""
    if not (parts := re.search(r"(\w* ?)(\W?)\{label\}(\W?)", passage_format)) or not any(parts.groups()):
        return None
    opening, closing = (_WIDE.get(mark, re.escape(mark)).replace("[[", r"[\[") for mark in parts.groups()[1:])
    # Any run of blanks, since some tokenizers collapse them.
    word, gap = parts[1].strip(), r"\s*+" if parts[1] or opening else ""
    return re.compile(
        rf"(?P<word>{word}{gap if word else ''}){opening}{gap}(?P<label>\d{{1,3}}|[A-Z])\s*+{closing}"
    )


def max_characters(tokens: int) -> int:
    """How much of a text is looked at. Megabytes of blanks or hex make few tokens, but take seconds."""
    return 64 * (tokens + 1)


def shared_limit(lengths: Sequence[int], room: int) -> int:
    """The most tokens that each passage may keep for all to fit: the longest ones give way."""
    for done, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - done)):
            return share
        room -= length
    return max(lengths, default=0)


def chunk_starts(length: int, size: int) -> list[int]:
    """Where overlapping chunks of `size` tokens begin. The last ends with the text, and so is full too."""
    last = max(length - size, 0)
    return [*range(0, last, math.ceil(size * (1 - CHUNK_OVERLAP))), last]


def query_limit(max_query_tokens: int, room: int, slots: int) -> int:
    """Half of the room stays the passages', however long the query and the instruction are."""
    return min(max_query_tokens, room // (2 * slots))
