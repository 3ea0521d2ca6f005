import functools

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from rerankq.backends.local.tokenizer import Slot, TextTokenizer, TokenCache
from tests.support.tiny_models import MINILM, MULTILINGUAL, SMOLLM2

PIECES = [
    " ",
    "  ",
    "\n",
    "\t",
    "\u00a0",
    "\u200b",
    "\u0301",
    "\0",
    "É",
    "İ",
    "Σ",
    "中",
    "[SEP]",
    "key",
    "x" * 60,
]


@functools.cache
def text_tokenizer(model, cached_words):
    return TextTokenizer(AutoTokenizer.from_pretrained(model).backend_tokenizer, cached_words)


@given(st.lists(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join), max_size=3))
@example(["a [SEP] b", "", " "])
def test_cached_words_give_the_tokens_of_the_whole_text(texts):
    caching, slot = text_tokenizer(MINILM, 50), Slot("document")
    assert caching.has_cache
    expected = text_tokenizer(MINILM, 0).fill(slot, texts, 512)
    assert caching.fill(slot, texts, 512) == caching.fill(slot, texts, 512) == expected


@pytest.mark.parametrize("model", [MULTILINGUAL, SMOLLM2])
def test_a_tokenizer_that_keeps_spaces_is_given_whole_texts(model):
    assert not text_tokenizer(model, 50).has_cache


def test_only_new_words_are_tokenized_and_memory_is_bounded():
    asked, long = [], "x" * 33

    def encode(words):
        asked.append(sorted(words))
        return [word.encode() for word in words]

    words = TokenCache(encode, max_words=3)
    assert words.encode(["a b", "b a"]) == [b"ab", b"ba"]
    for text in ("b a", f"a {long}", long, "c d", "a"):
        assert words.encode([text]) == [text.replace(" ", "").encode()]
    assert asked == [["a", "b"], [long], [long], ["c", "d"], ["a"]]
