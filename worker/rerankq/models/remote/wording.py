"""Writes the text of a prompt for a server, which will tokenize it, control tokens and all."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from rerankq.errors import ModelError
from rerankq.models.user_text import (
    MIN_PASSAGE_TOKENS,
    PLACEHOLDER,
    chunk_starts,
    max_characters,
    neutralised,
    query_limit,
    shared_limit,
)
from rerankq.prompt_formats import PromptFormat
from rerankq.ranking.protocol import Question

CHAT_TEMPLATE_TOKENS = 64

# How control tokens begin in the common vocabularies: <|im_end|>, </s>, <start_of_turn>, [INST] and the like.
_CONTROL_START = re.compile(r"<(?=[|｜]|/?[\w:|]{1,40}>)|\[(?=/?[A-Za-z_]{0,20}[A-Z_]{3,20}\])")
# With no tokenizer: a few letters make a token, and so may any other character.
_ESTIMATED_TOKEN = re.compile(r"\s?[A-Za-z]{1,6}|\s?\S|\s{1,8}")


class Worded(NamedTuple):
    text: str
    truncated: list[bool]
    """For each passage."""
    query_truncated: bool


class Frame(NamedTuple):
    """All of a prompt but its passages."""

    question: Question
    template: str
    values: dict[str, str]
    room: int
    query_truncated: bool

    @property
    def max_tokens(self) -> int:
        return min(self.question.max_document_tokens, self.room)

    def filled(self, passages: list[str], truncated: list[bool]) -> Worded:
        """In one pass, so that braces in users' text are never taken for placeholders."""
        documents = iter(passages)
        text = PLACEHOLDER.sub(
            lambda match: next(documents) if match[1] == "document" else self.values[match[1]], self.template
        )
        return Worded(text, truncated, self.query_truncated)


def open_tokenizer(name: str) -> Tokenizer:
    """From a tokenizer.json, a folder with one, or the hub."""
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    try:
        tokenizer = Tokenizer.from_file(str(path)) if path.is_file() else Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"cannot read the tokenizer {name}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Wording:
    """Its methods block. Text is cut where a token ends, and is never decoded from tokens."""

    def __init__(
        self, form: PromptFormat, tokenizer: Tokenizer | None, room: int, most_passages: int
    ) -> None:
        self._form = form
        self._tokenizer = tokenizer
        own_text = (form.system or "") + form.parts_for(most_passages, with_instruction=True)[0]
        self._room = room - CHAT_TEMPLATE_TOKENS - len(self._token_ends(own_text, room))
        if self._room < 2 * MIN_PASSAGE_TOKENS * most_passages:
            raise ModelError(f"its context_tokens is too short for a prompt with {most_passages} passages")

    def together(self, question: Question, passages: Sequence[str]) -> Worded:
        """One prompt that holds all the passages, shrunk until it fits."""
        frame = self.frame(question, len(passages))
        size = frame.max_tokens
        texts = [self._safe(passage, size) for passage in passages]
        ends = [self._token_ends(text, size) for text in texts]
        limit = min(size, shared_limit([len(own) for own in ends], frame.room))
        cut = [_span(text, own, 0, limit) for text, own in zip(texts, ends, strict=True)]
        truncated = [len(kept) < len(text) for kept, text in zip(cut, texts, strict=True)]
        return frame.filled(cut, truncated)

    def chunks(self, frame: Frame, passage: str) -> list[Worded]:
        """A prompt for each chunk of one passage."""
        size, most = frame.max_tokens, frame.question.max_chunks
        ends = self._token_ends(text := self._safe(passage, size * most), size * most)
        starts = chunk_starts(len(ends), size)
        truncated = len(starts) > most or len(passage) > max_characters(size * most)
        return [frame.filled([_span(text, ends, start, size)], [truncated]) for start in starts[:most]]

    def frame(self, question: Question, count: int) -> Frame:
        values = {
            "query": question.query,
            "instruction": question.instruction or self._form.default_instruction,
        }
        template = self._form.parts_for(count, with_instruction=bool(values["instruction"]))[0]
        names = [name for name in PLACEHOLDER.findall(template) if name != "document"]
        limit = query_limit(question.max_query_tokens, self._room, len(names))
        room, truncated = self._room, False
        for name in set(names):
            ends = self._token_ends(text := self._safe(values[name], limit), limit)
            values[name] = _span(text, ends, 0, limit)
            room -= names.count(name) * min(len(ends), limit)
            truncated |= len(ends) > limit
        return Frame(question, template, values, room, truncated)

    def _safe(self, text: str, max_tokens: int) -> str:
        usable = text[: max_characters(max_tokens)]
        return _CONTROL_START.sub(r"\g<0> ", neutralised(usable, self._form))

    def _token_ends(self, text: str, max_tokens: int) -> list[int]:
        """Where each token ends, for one more than `max_tokens` at most."""
        if self._tokenizer:
            # Most texts have enough tokens in a short stretch. `encode_batch` lets other threads run.
            for usable in (text[: 8 * (max_tokens + 16)], text):
                offsets = self._tokenizer.encode_batch([usable], add_special_tokens=False)[0].offsets
                if len(offsets) > max_tokens + 1 or usable == text:
                    break
            return [end for _, end in offsets[: max_tokens + 1]]
        return [match.end() for match in islice(_ESTIMATED_TOKEN.finditer(text), max_tokens + 1)]


def _span(text: str, ends: list[int], start: int, size: int) -> str:
    return text[
        ends[start - 1] if start else 0 : ends[start + size - 1] if start + size < len(ends) else None
    ]
