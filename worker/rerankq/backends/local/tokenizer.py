"""Tokenizes users' text: only as much of it as can be used, and never into a control token.

BERT's tokenizer takes each word alone, so its words' tokens are cached. Such models are small, and on a GPU
the tokenizer would be their limit.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, filterfalse, takewhile
from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from rerankq.scheduler.types import TOKEN_BYTES, as_bytes, as_ids

# The first try at cutting a long text. Texts with longer tokens are tried again with more.
FIRST_CHARACTERS_PER_TOKEN = 6
# Tokens this close to a cut may differ from those of the whole text, so they are not used.
UNSTABLE_TOKENS = 32
# Ends any word before it, so that what follows is tokenized as in the middle of a text.
ANCHOR = "a"
UNKNOWN_CHARACTER = "\U00013000"

_MARKUP = re.compile(r"<.+>|\[.+\]")

# Longer ones are hex, addresses or unspaced scripts, which seldom come again.
MAX_WORD_CHARACTERS = 32


@dataclass(frozen=True)
class Slot:
    """A place in a template for users' text, with the characters on each side that could merge with it."""

    name: str
    lead: str = ""
    trail: str = ""
    anchored: bool = False
    """Whether other text comes before `lead`."""
    lead_ids: tuple[int, ...] = ()
    trail_ids: tuple[int, ...] = ()
    trims: bool = False
    """Whether its text loses the blanks around it."""

    @property
    def own_tokens(self) -> int:
        return len(self.lead_ids) + len(self.trail_ids)


@dataclass(slots=True)
class FilledSlot:
    """The ids of a text, between those of its slot's lead and trail."""

    slot: Slot
    ids: bytes
    tokens: int
    """Of the text alone."""
    text: str
    tokenizer: "TextTokenizer"

    def offsets(self, counts: Sequence[int]) -> list[int]:
        return self.tokenizer.offsets(self.slot, self.text, counts)

    def window(self, start: int, size: int) -> bytes:
        if self.tokens <= size:
            return self.ids
        lead = len(self.slot.lead_ids) * TOKEN_BYTES
        first = lead + start * TOKEN_BYTES
        return self.ids[:lead] + self.ids[first : first + size * TOKEN_BYTES] + as_bytes(self.slot.trail_ids)


@dataclass(frozen=True)
class ModelTokenizer:
    """A model's tokenizers, and what all of its prompts have in common."""

    stock: Any
    """transformers' own, for templates."""
    text: "TextTokenizer"
    """For users' text."""
    kind: str
    context_tokens: int
    answer_ids: tuple[int, ...] = ()
    """The logits that make its score, if the checkpoint fixes them."""

    @property
    def has_own_score(self) -> bool:
        """Whether the checkpoint says how its score is read, so that a profile's answers play no part."""
        return self.kind == "classifier" or bool(self.answer_ids)

    def encode(self, template_text: str) -> list[int]:
        return list(self.stock.backend_tokenizer.encode(template_text, add_special_tokens=False).ids)


def control_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Special tokens, and added ones such as </think> that are not marked special but steer a model."""
    # The unknown token is special too, but ordinary text produces it.
    unknown = tokenizer.encode(UNKNOWN_CHARACTER, add_special_tokens=False).ids
    return {
        token_id: token.content
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if (token.special or _MARKUP.fullmatch(token.content)) and token_id not in unknown
    }


class TextTokenizer:
    """A tokenizer for users' text. Threads may share it, since its copy of the tokenizer never changes."""

    def __init__(self, stock: Tokenizer, cached_words: int = 0) -> None:
        self._tokenizer = Tokenizer.from_str(stock.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        # Some vocabularies hold their control tokens as ordinary pieces too, so the ids are checked.
        self._control_tokens = control_tokens(stock)
        self.control_ids = frozenset(self._control_tokens)
        self.has_cache = cached_words > 0 and takes_words_alone(stock)
        self._cache = TokenCache(self._plain, cached_words)
        self._encode_plain = self._cache.encode if self.has_cache else self._plain
        self._anchor_bytes = len(self._plain([ANCHOR])[0])

    def slot(self, name: str, lead: str, trail: str, anchored: bool, *, trims: bool = False) -> Slot:
        # The lead's own tokens are those that do not depend on the text after it.
        one, other = map(as_ids, self._encode_in(Slot(name, lead, anchored=anchored), ["the", "of"]))
        lead_ids = tuple(a for a, _ in takewhile(lambda ids: ids[0] == ids[1], zip(one, other, strict=False)))
        trail_ids = self._encode_in(Slot(name, anchored=True), [trail])[0]
        return Slot(name, lead, trail, anchored, lead_ids, tuple(as_ids(trail_ids)), trims)

    def seam(self, gap: str) -> int:
        """Where to cut the characters between two slots, so that no token crosses the cut."""

        def holds(cut: int) -> bool:
            befores = ["the", "the?"]
            [after] = self._encode_in(Slot("", gap[cut:], anchored=cut < len(gap)), ["of"])
            apart = [ids + after for ids in self._plain([text + gap[:cut] for text in befores])]
            return apart == self._plain([f"{text}{gap}of" for text in befores])

        return next(filter(holds, range(len(gap), -1, -1)), len(gap))

    def fill(self, slot: Slot, texts: Sequence[str], max_tokens: int) -> list[bytes]:
        """The ids of each text between the slot's lead and trail.

        A text of more than `max_tokens` is tokenized to some point past that, not always to its end.
        """
        enough = max_tokens + slot.own_tokens + UNSTABLE_TOKENS
        characters = enough * FIRST_CHARACTERS_PER_TOKEN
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

    def offsets(self, slot: Slot, text: str, counts: Sequence[int]) -> list[int]:
        """For each number of tokens from the start of a text in a slot, the characters that they hold."""
        start, skipped = self._cache.words_before(text, min(counts)) if self.has_cache else (0, 0)
        enough = max(counts) - skipped + UNSTABLE_TOKENS
        characters = enough * FIRST_CHARACTERS_PER_TOKEN
        while len(ends := self._token_ends(slot, text[start : start + characters])) < enough:
            if start + characters >= len(text):
                break
            characters *= 4
        return [start + ends[min(count - skipped, len(ends) - 1)] for count in counts]

    def _token_ends(self, slot: Slot, text: str) -> list[int]:
        """0, and then where each token of the text ends."""
        lead = (ANCHOR if slot.anchored else "") + slot.lead
        blanks = len(text) - len(text.lstrip()) if slot.trims else 0
        [encoding] = self._tokenizer.encode_batch([lead + text[blanks:]], add_special_tokens=False)
        ends = []
        for id_, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
            ends += [max(end - len(lead), 0) + blanks] * (
                len(self._spelled_out([id_])) if id_ in self.control_ids else 1
            )
        own_tokens = len(slot.lead_ids) + (self._anchor_bytes // TOKEN_BYTES if slot.anchored else 0)
        return [0, *ends[own_tokens:]]

    def _encode_in(self, slot: Slot, texts: list[str]) -> list[bytes]:
        if slot.trims:
            texts = [text.strip() for text in texts]
        if not (slot.anchored or slot.lead or slot.trail):
            return self._encode_plain(texts)
        anchor, skip = (ANCHOR, self._anchor_bytes) if slot.anchored else ("", 0)
        return [
            ids[skip:]
            for ids in self._encode_plain([f"{anchor}{slot.lead}{text}{slot.trail}" for text in texts])
        ]

    def _plain(self, texts: Sequence[str]) -> list[bytes]:
        return [
            as_bytes(ids if self.control_ids.isdisjoint(ids) else self._spelled_out(ids))
            for ids in self._encode(texts)
        ]

    def _spelled_out(self, ids: list[int]) -> list[int]:
        """Replaces each control token with the tokens of its characters."""
        spellings = {
            id_: [piece for ids in self._encode(list(self._control_tokens[id_])) for piece in ids]
            for id_ in self.control_ids.intersection(ids)
        }
        return [piece for id_ in ids for piece in spellings.get(id_, (id_,)) if piece not in self.control_ids]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ]


def takes_words_alone(tokenizer: Tokenizer) -> bool:
    return (
        isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
        and not any(" " in token.content for token in tokenizer.get_added_tokens_decoder().values())
    )


class TokenCache:
    """A cache of words' tokens, which threads may share. When it is full, it is emptied."""

    def __init__(self, encode: Callable[[Sequence[str]], list[bytes]], max_words: int) -> None:
        self._encode = encode
        self._max_words = max_words
        self._known: dict[str, bytes] = {}

    def words_before(self, text: str, tokens: int) -> tuple[int, int]:
        """The characters and the tokens of the cached words that begin a text, short of so many tokens."""
        words, known = text[: tokens * FIRST_CHARACTERS_PER_TOKEN].split(" ")[:-1], self._known
        cached = map(known.__getitem__, takewhile(known.__contains__, words))
        totals = list(accumulate(map(len, cached), initial=0))
        count = bisect_left(totals, tokens * TOKEN_BYTES, lo=1) - 1
        return sum(map(len, words[:count])) + count, totals[count] // TOKEN_BYTES

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        known, encoded, with_new_words = self._known, [], {}
        for place, text in enumerate(texts):
            words = text.split(" ")
            try:
                encoded.append(b"".join(map(known.__getitem__, words)))
            except KeyError:
                encoded.append(b"")
                with_new_words[place] = words
        if with_new_words:
            new = list(
                {word for words in with_new_words.values() for word in filterfalse(known.__contains__, words)}
            )
            new_tokens = dict(zip(new, self._encode(new), strict=True))
            for place, words in with_new_words.items():
                encoded[place] = b"".join(
                    [new_tokens[word] if word in new_tokens else known[word] for word in words]
                )
            known.update(item for item in new_tokens.items() if len(item[0]) <= MAX_WORD_CHARACTERS)
            if len(known) > self._max_words:
                self._known = {}
        return encoded
