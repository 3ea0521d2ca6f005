"""Tells apart the languages that share a script, with py3langid.

A detector gives any text a language, even a list of names or a log. So it is shown only the ordinary words of
sentences, and is believed only by a wide margin.
"""

import functools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from rerankq.ranking.types import Passage

SAMPLED_PASSAGES, SAMPLED_CHARACTERS = 5, 240
SEARCHED_PASSAGES, SEARCHED_CHARACTERS = 32, 600
# A longer text is a page, whose start is often a banner, a menu, a script or an image.
MAX_PASSAGE_CHARACTERS = 2000
# Where a page is sampled, as shares of its length, in order of preference.
PAGE_PLACES = 0.5, 0.75, 0.25, 1
SAMPLED_VOCABULARY, MIN_VOCABULARY_LETTERS = 600, 7

# Names are capitalized, and code has digits and symbols. Even in German, the rest is this much of a sentence.
MIN_ORDINARY_SHARE = 0.22
# Fewer words could be the name of a dish or a song.
MIN_QUERY_WORDS, MIN_POOLED_WORDS = 4, 6
# A margin is log-odds over the square root of the text's bytes, which is how py3langid calibrates them.
PASSAGES_MARGIN, QUERY_MARGIN, WORD_MARGIN = 1.5, 3.0, 3.0
# BERT's, RoBERTa's and ModernBERT's vocabularies have under 2% of foreign words, and T5's has 18%.
MAX_FOREIGN_WORD_SHARE = 0.04
# Latin is species and placeholder text, Nigerian Pidgin is informal English, and zxx is no language at all.
IGNORED_LANGUAGES = frozenset({"la", "pcm", "zxx"})
ENGLISH = frozenset({"en"})

# Words that show English at a glance. "the" alone does not: it is common in Vietnamese typed without accents.
_ENGLISH_WORDS = re.compile(
    r" (?:(?:and|with|from|this|which|what|when|how|why|who|does|you|your|they|their|its|not|were|would|been"
    r"|can be|is an?|(?:of|in|to|is|on|for|at|by|as|are|was|that) the) |the (?:[a-z]{7}|[a-z]+[dfklrsw]\b))"
)
_SENTENCE_END = re.compile(r"\w\w\w ?[.?!](?:\s|$)")
_PUNCTUATION = '¿¡?!.,;:"“”„«»'


@functools.cache
def load_detector() -> Any:
    """Blocks for most of a second, the first time."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)


def is_english_vocabulary(tokens: Sequence[str]) -> bool:
    """Whether a tokenizer's long words are English and nothing else."""
    words = [token.strip().lower() for token in tokens]
    words = [word for word in words if len(word) >= MIN_VOCABULARY_LETTERS and word.isalpha()]
    sample = words[:: len(words) // SAMPLED_VOCABULARY + 1]
    foreign = sum(_other_language(f" {word} ", ENGLISH, WORD_MARGIN) is not None for word in sample)
    return len(words) >= SAMPLED_VOCABULARY and foreign <= MAX_FOREIGN_WORD_SHARE * len(sample)


def sample_of(text: str, characters: int) -> str:
    """The part of a text that shows its language: a passage's start, or words from a page's middle."""
    if len(text) > MAX_PASSAGE_CHARACTERS:
        for place in PAGE_PLACES:
            start = int(place * (len(text) - characters))
            sample = text[start : start + characters]
            is_payload = sample.isascii() and " " not in sample
            if not is_payload and not sample.isspace():
                return sample
    return text[:characters]


def is_in_other_language(query: str, passages: Sequence[Passage], readable: frozenset[str]) -> bool:
    """Whether most of the passages, or the query, are plainly in none of the `readable` languages."""
    sample = passages[:: len(passages) // (SAMPLED_PASSAGES + 1) + 1]
    texts, majority = [sample_of(each.text, SAMPLED_CHARACTERS) for each in sample], len(sample) // 2 + 1
    query = query[:SAMPLED_CHARACTERS]
    if "en" in readable:
        # The usual request ends here, with no call to the detector.
        texts = [text for text in texts if not _ENGLISH_WORDS.search(text)]
        query = "" if _ENGLISH_WORDS.search(f" {query.lower()}") else query
    if len(texts) >= majority and _are_other_passages(texts, majority, query, readable):
        return True
    return _is_other_query(query, passages, readable)


def _are_other_passages(texts: list[str], majority: int, query: str, readable: frozenset[str]) -> bool:
    """Whether `majority` of the texts are in one other language, as sentences or with the query."""
    phrases = [(text, words) for text in texts if len(words := _ordinary_words(text)) >= 2]
    pooled = [word for _, words in phrases for word in words]
    if len(phrases) < majority or len(pooled) < MIN_POOLED_WORDS:
        return False
    are_sentences = 2 * sum(_is_sentence(text, words) for text, words in phrases) >= majority
    if not are_sentences and len(query.split()) < MIN_QUERY_WORDS:
        return False
    if not (language := _other_language(" ".join(pooled), readable, PASSAGES_MARGIN)):
        return False
    if sum(_lead(language, " ".join(words), readable) > 0 for _, words in phrases) < majority:
        return False
    if not are_sentences:
        return _lead(language, query.lower(), readable) > QUERY_MARGIN
    # With no full stop they could still be long titles or lists of names, so the query must agree.
    are_punctuated = 2 * sum(_has_sentence_end(text) for text, _ in phrases) >= majority
    own_words = [word for word in query.lower().split() if word not in pooled] or [query.lower()]
    return are_punctuated or _lead(language, f" {' '.join(own_words)} ", readable) > PASSAGES_MARGIN


def _is_other_query(query: str, passages: Sequence[Passage], readable: frozenset[str]) -> bool:
    """Whether the query is a sentence in another language, and not one that it quotes from the passages."""
    if query.count(" ") + 1 < MIN_QUERY_WORDS or _is_quoted(query, passages):
        return False
    return (
        _is_sentence(query, words := _ordinary_words(query))
        and _other_language(" ".join(words), readable, PASSAGES_MARGIN) is not None
        and _other_language(query.lower(), readable, QUERY_MARGIN) is not None
    )


def _ordinary_words(text: str) -> list[str]:
    """The words that are neither names nor code, or none if they are too small a part of the text."""
    text = unicodedata.normalize("NFC", text.lower() if text.isupper() else text)
    bare = [word.strip(_PUNCTUATION) for word in text.split()]
    words = [word for word in bare if word.islower() and word.replace("'", "").replace("’", "").isalpha()]
    # The particles of names, such as "de la", are short.
    letters = sum(len(word) for word in words if len(word) > 2)
    return words if letters >= MIN_ORDINARY_SHARE * len(text) else []


def _has_sentence_end(text: str) -> bool:
    return len(text) == SAMPLED_CHARACTERS or _SENTENCE_END.search(text) is not None


def _is_sentence(text: str, ordinary_words: list[str]) -> bool:
    """The less a text is written like a sentence, the more words it takes to tell it from a title."""
    if text.rstrip().endswith((".", "?", "!")):
        return len(ordinary_words) >= 2
    return len(ordinary_words) >= (4 if text[:1].isupper() and not text.isupper() else 8)


def _is_quoted(query: str, passages: Sequence[Passage]) -> bool:
    """Whether the passages hold the words of half of the query."""
    missing = query.lower().strip(_PUNCTUATION).split()
    half = sum(map(len, missing)) / 2
    for passage in passages[:SEARCHED_PASSAGES]:
        text = passage.text[:SEARCHED_CHARACTERS].lower()
        missing = [word for word in missing if word not in text]
        if sum(map(len, missing)) <= half:
            return True
    return False


def _other_language(text: str, readable: frozenset[str], margin: float) -> str | None:
    """The text's language, if it beats every readable one by `margin`."""
    language: str = load_detector().classify(text)[0]
    if language in readable or language in IGNORED_LANGUAGES:
        return None
    return language if _lead(language, text, readable | IGNORED_LANGUAGES) > margin else None


def _lead(language: str, text: str, others: frozenset[str]) -> float:
    """The margin by which the text is likelier in `language` than in any of the others."""
    scores: dict[str, float] = dict(load_detector().rank(text))
    log_odds = scores[language] - max(scores[other] for other in others)
    return log_odds / math.sqrt(len(text.encode(errors="replace")) or 1)
