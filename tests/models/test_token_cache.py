from rerankq.models.local.token_cache import TokenCache
from tests.support.helpers import local_scorer, question
from tests.support.texts import LONG, PASSAGES, QUERY, TOO_LONG


def test_only_new_texts_are_tokenized_and_memory_is_bounded():
    asked = []

    def tokenize(texts):
        asked.append(list(texts))
        return [text.encode() for text in texts]

    cache, huge = TokenCache(1000), "x" * 1000
    assert cache.tokens("way", ["a", "b", "a"], tokenize) == [b"a", b"b", b"a"]
    assert cache.tokens("way", [huge, "b"], tokenize) == [huge.encode(), b"b"]
    cache.tokens("other way", ["b"], tokenize)
    cache.tokens("way", ["a", huge], tokenize)
    assert asked == [["a", "b"], [huge], ["b"], ["a", huge]]


def test_cached_tokens_give_the_prompts_that_fresh_ones_do(tiny):
    def all_prompts(token_cache_bytes):
        scorer, _ = local_scorer(**tiny.settings("bert", token_cache_bytes=token_cache_bytes))
        questions = question(QUERY, max_document_tokens=20), question(LONG), question(QUERY)
        frames = map(scorer.prompter.frame, questions)
        return [scorer.prompter.prompts(frame, [*PASSAGES, TOO_LONG], scorer.reading) for frame in frames]

    assert all_prompts(2**20) == all_prompts(0)
