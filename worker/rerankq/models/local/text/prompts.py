"""Builds a question's prompts. Users' text is cut to fit the context; the template never is."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rerankq.errors import ModelError
from rerankq.models.local.text.plain_text import PlainText, Slot
from rerankq.models.local.text.templates import Template, compile_template, pair_layout
from rerankq.models.user_text import (
    MIN_PASSAGE_TOKENS,
    chunk_starts,
    max_characters,
    neutralised,
    query_limit,
    shared_limit,
)
from rerankq.prompt_formats import REPLY_TOKENS_PER_LABEL, PromptFormat
from rerankq.ranking.protocol import Question
from rerankq.scheduling.engine import TOKEN_BYTES, Prompt, Reading, as_bytes


@dataclass(frozen=True)
class Tokenizing:
    """What all of a model's prompts have in common."""

    tokenizer: Any
    plain: PlainText
    kind: str
    context_tokens: int


class Frame(NamedTuple):
    """All of a prompt but its passages."""

    around: list[bytes]
    """What comes before, between and after them."""
    slots: list[Slot]
    room: int
    """The tokens left for all of them."""
    max_tokens: int
    """The most for any one of them."""
    query_truncated: bool


Prompts = tuple[list[Prompt], bool]
"""One passage's prompt, or one for each of its chunks, and whether some of it is left out."""


class Prompter:
    """For one format. Its methods block, and may run in several threads."""

    def __init__(
        self, form: PromptFormat, tokenizing: Tokenizing, *, keeps_room_for_reply: bool = False
    ) -> None:
        self.form = form
        self.tokenizing = tokenizing
        self.template = functools.cache(self._compile)
        self._reply_tokens_per_label = REPLY_TOKENS_PER_LABEL if keeps_room_for_reply else 0

    def frame(self, question: Question, count: int = 1) -> Frame:
        """Tokenize what all of a question's prompts for `count` passages share."""
        texts = {
            "query": question.query,
            "instruction": question.instruction or self.form.default_instruction,
        }
        template = self.template(count, bool(texts["instruction"]))
        room = self._room(template, count)
        limit = query_limit(question.max_query_tokens, room, len(template.slots) - count)
        around, truncated = [b""], False
        for piece in template.pieces:
            if not isinstance(piece, Slot):
                around[-1] += as_bytes(piece)
            elif piece.name == "document":
                around.append(b"")
            else:
                [ids] = self._fill(piece, [texts[piece.name]], limit)
                truncated |= (length := _text_tokens(ids, piece)) > limit
                truncated |= len(texts[piece.name]) > max_characters(limit)
                around[-1] += _window(ids, piece, 0, limit)
                room -= min(length, limit)
        slots = [slot for slot in template.slots if slot.name == "document"]
        return Frame(around, slots, room, min(question.max_document_tokens, room), truncated)

    def prompts(
        self, frame: Frame, passages: Sequence[str], reading: Reading, max_chunks: int = 1
    ) -> list[Prompts]:
        """Prompts that each hold one passage."""
        [slot], (prefix, ending), size = frame.slots, frame.around, frame.max_tokens
        lead = as_bytes(slot.lead_ids)
        longer_prefix = prefix + lead
        most_characters, most_bytes = (
            max_characters(size * max_chunks),
            (size + slot.own_tokens) * TOKEN_BYTES,
        )

        def prompt(filled: bytes) -> Prompt:
            # The lead is shared too, unless the passage's first characters have merged with it.
            if lead and filled.startswith(lead):
                return Prompt(longer_prefix, filled[len(lead) :] + ending, reading)
            return Prompt(prefix, filled + ending, reading)

        def chunks(filled: bytes, is_cut: bool) -> Prompts:
            starts = chunk_starts(_text_tokens(filled, slot), size)
            windows = (_window(filled, slot, start, size) for start in starts[:max_chunks])
            return list(map(prompt, windows)), is_cut or len(starts) > max_chunks

        are_cut = [len(text) > most_characters for text in passages]
        return [
            ([prompt(filled)], is_cut) if len(filled) <= most_bytes else chunks(filled, is_cut)
            for filled, is_cut in zip(self._fill(slot, passages, size * max_chunks), are_cut, strict=True)
        ]

    def group_prompt(
        self, frame: Frame, passages: Sequence[str], reading: Reading
    ) -> tuple[Prompt, list[bool]]:
        """One prompt that holds all the passages, and which of them had to shrink."""
        slots = frame.slots
        filled = [
            self._fill(slot, [text], frame.max_tokens)[0] for slot, text in zip(slots, passages, strict=True)
        ]
        lengths = [_text_tokens(ids, slot) for ids, slot in zip(filled, slots, strict=True)]
        limit = min(frame.max_tokens, shared_limit(lengths, frame.room))
        most = max_characters(frame.max_tokens)
        parts = zip(filled, slots, frame.around[1:], strict=True)
        suffix = b"".join(_window(ids, slot, 0, limit) + after for ids, slot, after in parts)
        return Prompt(frame.around[0], suffix, reading), [
            length > limit or len(text) > most for length, text in zip(lengths, passages, strict=True)
        ]

    def _compile(self, count: int, with_instruction: bool) -> Template:
        tokenizer, plain, kind = self.tokenizing.tokenizer, self.tokenizing.plain, self.tokenizing.kind
        if kind == "classifier":
            template = pair_layout(tokenizer.backend_tokenizer)
        else:
            parts = self.form.parts_for(count, with_instruction=with_instruction)
            template = compile_template(self.form, parts, tokenizer, plain, for_encoder=kind == "seq2seq")
            if template.ends_in_users_text:
                raise ModelError("its prompt must end in words of its own, after which the answer is read")
        if self._room(template, count) < 2 * MIN_PASSAGE_TOKENS * count:
            context = self.tokenizing.context_tokens
            raise ModelError(
                f"its context of {context} tokens is too short for a prompt with {count} passages"
            )
        return template

    def _room(self, template: Template, count: int) -> int:
        return self.tokenizing.context_tokens - template.own_tokens - count * self._reply_tokens_per_label

    def _fill(self, slot: Slot, texts: Sequence[str], max_tokens: int) -> list[bytes]:
        most = max_characters(max_tokens)
        usable = [text[:most] for text in texts]
        if self.form.delimiter or self.form.passage:
            usable = [neutralised(text, self.form) for text in usable]
        return self.tokenizing.plain.fill(slot, usable, max_tokens)


def _text_tokens(filled: bytes, slot: Slot) -> int:
    return len(filled) // TOKEN_BYTES - slot.own_tokens


def _window(filled: bytes, slot: Slot, start: int, size: int) -> bytes:
    """A filled slot with only `size` tokens of its text, from `start`."""
    if _text_tokens(filled, slot) <= size:
        return filled
    lead = len(slot.lead_ids) * TOKEN_BYTES
    return (
        filled[:lead] + filled[lead + start * TOKEN_BYTES :][: size * TOKEN_BYTES] + as_bytes(slot.trail_ids)
    )
