"""Tokenizes users' text: only as much as can be used, and never into a control token."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tokenizers import Tokenizer

from rerankq.models.local.text.words import Words, takes_words_alone
from rerankq.scheduling.engine import TOKEN_BYTES, as_bytes, as_ids

# The first try at cutting a long text. Texts with longer tokens are tried again with more.
CHARACTERS_PER_TOKEN = 6
# Tokens this close to a cut may differ from those of the whole text, so they are not used.
UNSTABLE_TOKENS = 32
# Ends any word before it, so that what follows is tokenized as in the middle of a text.
ANCHOR = "a"
HIEROGLYPH = "\U00013000"

_MARKUP = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True)
class Slot:
    """A place for text, with the template's characters on each side that could merge with it."""

    name: str
    lead: str = ""
    trail: str = ""
    anchored: bool = False
    """Whether other text comes before `lead`."""
    lead_ids: tuple[int, ...] = ()
    trail_ids: tuple[int, ...] = ()

    @property
    def own_tokens(self) -> int:
        return len(self.lead_ids) + len(self.trail_ids)


def control_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Special tokens, and added ones such as </think> that are not marked special but steer a model."""
    # The unknown token is special too, but honest text produces it.
    unknown = tokenizer.encode(HIEROGLYPH, add_special_tokens=False).ids
    return {
        token_id: token.content
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if (token.special or _MARKUP.fullmatch(token.content)) and token_id not in unknown
    }


class PlainText:
    """Safe to call from several threads: its own copy of the tokenizer is never changed."""

    def __init__(self, stock: Tokenizer, cached_words: int = 0) -> None:
        self._tokenizer = Tokenizer.from_str(stock.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        # Some vocabularies hold their control tokens as ordinary pieces too, so the ids are checked.
        self._control_tokens = control_tokens(stock)
        self.control_ids = frozenset(self._control_tokens)
        self.remembers_words = cached_words > 0 and takes_words_alone(stock)
        self._encode_plain = Words(self._plain, cached_words).encode if self.remembers_words else self._plain
        self._anchor_bytes = len(self._plain([ANCHOR])[0])

    def slot(self, name: str, lead: str, trail: str, anchored: bool) -> Slot:
        # The lead's own tokens are those that do not depend on the text after it.
        one, other = map(as_ids, self._encode_in(Slot(name, lead, anchored=anchored), ["the", "of"]))
        lead_ids = tuple(a for a, _ in takewhile(lambda ids: ids[0] == ids[1], zip(one, other, strict=False)))
        trail_ids = self._encode_in(Slot(name, anchored=True), [trail])[0]
        return Slot(name, lead, trail, anchored, lead_ids, tuple(as_ids(trail_ids)))

    def fill(self, slot: Slot, texts: Sequence[str], max_tokens: int) -> list[bytes]:
        """The ids of each text between the slot's lead and trail.

        A text of more than `max_tokens` is tokenized to some point past that, not always to its end.
        """
        enough = max_tokens + slot.own_tokens + UNSTABLE_TOKENS
        characters = enough * CHARACTERS_PER_TOKEN
        filled = self._encode_in(slot, [text[:characters] for text in texts])
        pending: Sequence[int] = range(len(texts))
        while pending := [
            i for i in pending if len(texts[i]) > characters and len(filled[i]) < enough * TOKEN_BYTES
        ]:
            characters *= 4
            encoded = self._encode_in(slot, [texts[index][:characters] for index in pending])
            for index, ids in zip(pending, encoded, strict=True):
                filled[index] = ids
        return filled

    def _encode_in(self, slot: Slot, texts: list[str]) -> list[bytes]:
        if not (slot.anchored or slot.lead or slot.trail):
            return self._encode_plain(texts)
        anchor, skip = (ANCHOR, self._anchor_bytes) if slot.anchored else ("", 0)
        return [
            ids[skip:]
            for ids in self._encode_plain([f"{anchor}{slot.lead}{text}{slot.trail}" for text in texts])
        ]

    def _plain(self, texts: Sequence[str]) -> list[bytes]:
        return [
            as_bytes(ids if self.control_ids.isdisjoint(ids) else self._spelt(ids))
            for ids in self._encode(texts)
        ]

    def _spelt(self, ids: list[int]) -> list[int]:
        """Replace each control token with the tokens of its characters."""
        spellings = {
            id_: [piece for ids in self._encode(list(self._control_tokens[id_])) for piece in ids]
            for id_ in self.control_ids.intersection(ids)
        }
        return [piece for id_ in ids for piece in spellings.get(id_, (id_,)) if piece not in self.control_ids]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ]
