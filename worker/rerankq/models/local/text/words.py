"""Remembers the tokens of words, for a tokenizer that takes each word alone, as BERT's does.

Such models are small, and on a GPU the tokenizer would be their limit. Most words have been seen before,
even in a new passage, and looking them up is many times quicker.
"""

from collections.abc import Callable, Sequence
from itertools import filterfalse

from tokenizers import Tokenizer, normalizers, pre_tokenizers

# Longer ones are hex, addresses or unspaced scripts, which seldom come again.
MAX_WORD_CHARACTERS = 32


def takes_words_alone(tokenizer: Tokenizer) -> bool:
    return (
        isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
        and not any(" " in token.content for token in tokenizer.get_added_tokens_decoder().values())
    )


class Words:
    """Threads may share it. When it is full it starts again, which the common words soon make up for."""

    def __init__(self, encode: Callable[[Sequence[str]], list[bytes]], max_words: int) -> None:
        self._encode = encode
        self._max_words = max_words
        self._known: dict[str, bytes] = {}

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        known, encoded, hard = self._known, [], {}
        for place, text in enumerate(texts):
            words = text.split(" ")
            try:
                encoded.append(b"".join(map(known.__getitem__, words)))
            except KeyError:
                encoded.append(b"")
                hard[place] = words
        if hard:
            new = list({word for words in hard.values() for word in filterfalse(known.__contains__, words)})
            learnt = dict(zip(new, self._encode(new), strict=True))
            for place, words in hard.items():
                encoded[place] = b"".join([learnt[word] if word in learnt else known[word] for word in words])
            known.update(item for item in learnt.items() if len(item[0]) <= MAX_WORD_CHARACTERS)
            if len(known) > self._max_words:
                self._known = {}
        return encoded
