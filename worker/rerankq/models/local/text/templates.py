"""Compiles a prompt into fixed token ids and slots for users' text.

Filling the slots gives the ids that tokenizing the whole prompt would. That holds because each slot
reaches out to a seam that no token crosses: the end of a word, or the edge of a control token.
"""

import re
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from rerankq.errors import ModelError
from rerankq.models.local.text.plain_text import PlainText, Slot
from rerankq.models.user_text import PLACEHOLDER
from rerankq.prompt_formats import PromptFormat

_WORD_END = re.compile(r"(?<=[^\W_])(?=[\W_])")

Piece = tuple[int, ...] | Slot


@dataclass(frozen=True)
class Template:
    pieces: tuple[Piece, ...]
    texts: tuple[str, ...] = ()
    """The parts that the pieces were made from. A classifier has none."""
    suffix_type: int = 0
    """The token type of the passage and what follows it."""

    @property
    def slots(self) -> list[Slot]:
        return [piece for piece in self.pieces if isinstance(piece, Slot)]

    @property
    def ends_in_users_text(self) -> bool:
        last = next(piece for piece in reversed(self.pieces) if piece)
        return isinstance(last, Slot) and not last.trail_ids

    @property
    def own_tokens(self) -> int:
        return sum(piece.own_tokens if isinstance(piece, Slot) else len(piece) for piece in self.pieces)


def pair_layout(tokenizer: Tokenizer) -> Template:
    probe = tokenizer.encode("a", "b")
    query, document = ([i for i, owner in enumerate(probe.sequence_ids) if owner == side] for side in (0, 1))
    ids = tuple(probe.ids)
    before, between, after = ids[: query[0]], ids[query[-1] + 1 : document[0]], ids[document[-1] + 1 :]
    pieces = before, Slot("query"), between, Slot("document"), after
    return Template(pieces, suffix_type=probe.type_ids[document[0]])


def compile_template(
    form: PromptFormat, parts: list[str], tokenizer: Any, plain: PlainText, *, for_encoder: bool
) -> Template:
    if form.chat:
        parts = [_in_chat(parts[0], form.system, tokenizer)]
    texts = (*parts, tokenizer.eos_token) if for_encoder else (*parts[:-1], parts[-1] + form.reply_start)
    pieces = [piece for text in texts for piece in _split(text, tokenizer.backend_tokenizer, plain)]
    return Template(tuple(pieces), texts)


def _in_chat(turn: str, system: str | None, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise ModelError("it has no chat template: use an instruction-tuned model, or name a profile")
    messages = [{"role": "system", "content": system}] if system else []
    text = tokenizer.apply_chat_template(
        [*messages, {"role": "user", "content": turn}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    if not isinstance(text, str) or text.count(turn) != 1:
        raise ModelError("its chat template drops or alters the user's message")
    if text.rfind("<think>") > text.rfind("</think>"):
        raise ModelError("its chat template opens a think block, so the next token is not the answer")
    return text


def _split(text: str, tokenizer: Tokenizer, plain: PlainText) -> list[Piece]:
    encoding = tokenizer.encode(text, add_special_tokens=False)
    tokens = list(zip(encoding.ids, encoding.offsets, strict=True))
    seams = {0, len(text), *(match.start() for match in _WORD_END.finditer(text))}
    seams.update(edge for id_, span in tokens if id_ in plain.control_ids for edge in span)

    def fixed(start: int, end: int) -> tuple[int, ...]:
        # By where a token ends, since some tokenizers trim leading spaces from its span.
        return tuple(id_ for id_, (_, token_end) in tokens if start < token_end <= end)

    pieces: list[Piece] = []
    done = 0
    for match in PLACEHOLDER.finditer(text):
        start = max(seam for seam in seams if seam <= match.start())
        end = min(seam for seam in seams if seam >= match.end())
        # With no word between two placeholders, the first one's slot ends where the second begins.
        if following := PLACEHOLDER.search(text, match.end()):
            end = min(end, following.start())
        start = max(start, done)
        lead, trail = text[start : match.start()], text[match.end() : end]
        pieces += [fixed(done, start), plain.slot(match[1], lead, trail, anchored=bool(start and lead))]
        done = end
    return [*pieces, fixed(done, len(text))]
