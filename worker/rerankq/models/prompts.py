"""Builds a question's prompts. Users' text is cut to fit the context; the template never is."""

import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rerankq.errors import ModelError
from rerankq.models.plain_text import PlainText, Slot
from rerankq.models.profiles import Profile
from rerankq.models.templates import Template
from rerankq.ranking.protocol import Question
from rerankq.scheduling.jobs import Prompt

MIN_ROOM_TOKENS = 16
CHUNK_OVERLAP = 0.2


class Frame(NamedTuple):
    """All of a prompt but the passage."""

    head: bytes
    ending: bytes
    passage_tokens: int
    """How much of a passage fits."""
    query_truncated: bool


class Prompts(NamedTuple):
    """One passage's prompts: a single one, or one for each chunk."""

    chunks: list[Prompt]
    truncated: bool


@dataclass(frozen=True)
class Prompter:
    """Its methods block, and may run in several threads."""

    profile: Profile
    template: Template
    plain: PlainText
    context_tokens: int

    def __post_init__(self) -> None:
        if self._room() < MIN_ROOM_TOKENS:
            raise ModelError(f"its context of {self.context_tokens} tokens is too short for its prompt")

    @property
    def takes_instruction(self) -> bool:
        return any(slot.name == "instruction" for slot in self._slots())

    def frame(self, question: Question) -> Frame:
        """Tokenize what all of a question's prompts share."""
        texts = {
            "query": question.query,
            "instruction": question.instruction or self.profile.default_instruction,
        }
        # Half of the room stays the passage's, however long the query and the instruction are.
        limit = min(question.max_query_tokens, self._room() // (2 * (len(self._slots()) - 1)))
        head, ending = array("i"), array("i")
        filling, truncated = head, False
        for piece in self.template.pieces:
            if not isinstance(piece, Slot):
                filling.extend(piece)
            elif piece.name == "document":
                filling = ending
            else:
                [ids] = self.plain.fill(piece, [self._undelimited(texts[piece.name])], limit)
                [ids], cut = _windows(ids, piece, limit, 1)
                filling.extend(ids)
                truncated |= cut
        left = self.context_tokens - len(head) - len(ending) - self._document_slot().own_tokens
        return Frame(head.tobytes(), ending.tobytes(), min(question.max_document_tokens, left), truncated)

    def prompts(self, frame: Frame, passages: Sequence[str], max_chunks: int = 1) -> list[Prompts]:
        slot, size = self._document_slot(), frame.passage_tokens
        prompts = []
        for ids in self.plain.fill(slot, [self._undelimited(text) for text in passages], size * max_chunks):
            windows, truncated = _windows(ids, slot, size, max_chunks)
            tails = (array("i", window).tobytes() + frame.ending for window in windows)
            prompts.append(Prompts([Prompt(frame.head, tail) for tail in tails], truncated))
        return prompts

    def fixed_tokens(self) -> int:
        return self.context_tokens - self._room()

    def _undelimited(self, text: str) -> str:
        tag = self.profile.delimiter
        return re.sub(rf"<(?=\s?/?\s?{tag}\s?>)", "&lt;", text, flags=re.IGNORECASE) if tag else text

    def _slots(self) -> list[Slot]:
        return [piece for piece in self.template.pieces if isinstance(piece, Slot)]

    def _document_slot(self) -> Slot:
        return next(slot for slot in self._slots() if slot.name == "document")

    def _room(self) -> int:
        pieces = self.template.pieces
        return self.context_tokens - sum(p.own_tokens if isinstance(p, Slot) else len(p) for p in pieces)


def token_ids(prompt: Prompt) -> list[int]:
    return list(array("i", prompt.head + prompt.tail))


def _windows(ids: list[int], slot: Slot, size: int, most: int) -> tuple[list[list[int]], bool]:
    """Cut a filled slot into overlapping windows of its text, and say whether any text is left out."""
    length = len(ids) - slot.own_tokens
    if length <= size:
        return [ids], False
    stride = math.ceil(size * (1 - CHUNK_OVERLAP))
    # The last window ends with the text, so that it is as full as the others.
    starts = [*range(0, length - size, stride), length - size]
    lead, text = ids[: slot.lead_tokens], ids[slot.lead_tokens :]
    return [[*lead, *text[start : start + size], *slot.trail_ids] for start in starts[:most]], len(
        starts
    ) > most
