"""Which scripts and languages a model can read, going by its settings, its vocabulary and its model card.

An English model spells other languages in fragments, and its scores for them ruin a good first-stage order.
"""

import functools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tokenizers import Tokenizer

from rerankq.backends.language_detection import (
    ENGLISH,
    is_english_vocabulary,
    is_in_other_language,
    load_detector,
    sample_of,
)
from rerankq.ranking.types import ModelError, Passage

MIN_TOKENS_PER_SCRIPT = 1000
MIN_SHARE_PER_SCRIPT = 0.05
"""The lower of these two limits applies, so that a small vocabulary still has its script."""
MULTILINGUAL_SCRIPTS = 4
SAMPLED_TOKENS = 30_000
SAMPLED_PASSAGES = 16
SAMPLED_CHARACTERS = 300
# Text with fewer letters counts as partly readable: a lone π is a symbol, not Greek.
MIN_LETTERS = 4

# The detector's languages that are written in other scripts than Latin.
LANGUAGES_BY_SCRIPT = {
    "ARABIC": "ar ary arz fa ku ps sdh ug ur uzs",
    "ARMENIAN": "hy",
    "BENGALI": "as bn",
    "CJK": "ja ko wuu yue zh",
    "CYRILLIC": "ba be bg kk ky mk mn ru sr tg tt uk uz",
    "DEVANAGARI": "gom hi mr ne sa",
    "ETHIOPIC": "am",
    "GEORGIAN": "ka",
    "GREEK": "el grc",
    "GUJARATI": "gu",
    "GURMUKHI": "pa",
    "HANGUL": "ko",
    "HEBREW": "hbo he",
    "HIRAGANA": "ja",
    "KANNADA": "kn",
    "KATAKANA": "ja",
    "KHMER": "km",
    "LAO": "lo",
    "MALAYALAM": "ml",
    "MYANMAR": "my",
    "ORIYA": "or",
    "SINHALA": "si",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAI": "th",
    "TIBETAN": "dz",
}


@functools.lru_cache(maxsize=20_000)
def script_of(character: str) -> str | None:
    """The first word of a letter's Unicode name, such as LATIN, CYRILLIC or CJK. None for a non-letter."""
    plain = unicodedata.normalize("NFKC", character)[0]
    if not plain.isalpha() or unicodedata.category(plain) == "Lm":
        return None
    return unicodedata.name(plain, "UNKNOWN").split()[0]


@dataclass(frozen=True)
class SupportedLanguages:
    """The scripts and the languages that a model can read."""

    scripts: frozenset[str] | None
    """None for a model that reads any script."""
    languages: frozenset[str] | None = None
    """None for a model that reads any language in its scripts."""

    @classmethod
    def named(cls, scripts: list[str] | None, languages: list[str] | None = None) -> Self:
        """From a model's settings. Languages alone imply their scripts, and neither means everything."""
        codes = _language_codes(languages) if languages and "any" not in languages else None
        if scripts:
            return cls(None if "any" in scripts else _script_names(scripts), codes)
        if codes is None:
            return cls(None)
        others = [script for script, each in LANGUAGES_BY_SCRIPT.items() if codes.intersection(each.split())]
        return cls(frozenset(["LATIN", *others]), codes)

    @classmethod
    def of(cls, tokenizer: Tokenizer, declared: Sequence[str] = ()) -> Self:
        """From a model's vocabulary. The languages that its card has `declared` can only add to English."""
        size = tokenizer.get_vocab_size(with_added_tokens=False)
        step = size // SAMPLED_TOKENS + 1
        tokens = tokenizer.decode_batch([[id_] for id_ in range(0, size, step)])
        counts = Counter(script for token in tokens for script in set(map(script_of, token)) if script)
        enough = min(MIN_TOKENS_PER_SCRIPT, MIN_SHARE_PER_SCRIPT * size) / step
        scripts = frozenset(script for script, count in counts.items() if count >= enough)
        # A multilingual model also reads scripts that it has few tokens for, so it is trusted with all.
        is_multilingual = len(scripts - {"HIRAGANA", "KATAKANA"}) >= MULTILINGUAL_SCRIPTS
        if is_multilingual:
            return cls(None)
        if scripts != {"LATIN"} or not is_english_vocabulary(tokens):
            return cls(scripts)
        languages = ENGLISH.union(map(_without_region, declared))
        # A card may also say "multilingual", or name a language that cannot be detected.
        return cls(scripts, languages if languages <= set(load_detector().labels) else None)

    def can_read(self, query: str, passages: list[Passage]) -> bool:
        if not self._knows_scripts(query, passages):
            return False
        return self.languages is None or not is_in_other_language(query, passages, self.languages)

    def _knows_scripts(self, query: str, passages: list[Passage]) -> bool:
        """False where most of the passages, or the query and passages together, are in unknown scripts."""
        if self.scripts is None:
            return True
        sample = passages[:: len(passages) // SAMPLED_PASSAGES + 1]
        # The usual case, and a quick one: with half of the passages in ASCII, the others cannot matter.
        is_plain = query.isascii() and 2 * sum([each.text.isascii() for each in sample]) >= len(sample)
        if is_plain and "LATIN" in self.scripts:
            return True
        shares = [self._unreadable_share(passage.text, self.scripts) for passage in sample]
        of_passages = sum(shares) / max(len(shares), 1)
        return of_passages <= 0.5 and self._unreadable_share(query, self.scripts) + of_passages < 1

    @staticmethod
    def _unreadable_share(text: str, scripts: frozenset[str]) -> float:
        sample = sample_of(text, SAMPLED_CHARACTERS)
        if "LATIN" in scripts and sample.isascii():
            return 0
        letters = unreadable = 0
        for character, count in Counter(sample).items():
            if script := script_of(character):
                # An ideograph or a syllable says about as much as three letters.
                weight = count * (3 if unicodedata.east_asian_width(character) == "W" else 1)
                letters += weight
                if script not in scripts:
                    unreadable += weight
        return unreadable / max(letters, MIN_LETTERS)


def _script_names(names: list[str]) -> frozenset[str]:
    known = {script_of(chr(code)) for code in range(0x20000)}
    if unknown := [name for name in names if name.upper() not in known]:
        raise ModelError(f"{unknown[0]!r} is not a script; some are Latin, Cyrillic, CJK and any")
    return frozenset(name.upper() for name in names)


def _language_codes(names: list[str]) -> frozenset[str]:
    if unknown := [name for name in names if _without_region(name) not in load_detector().labels]:
        raise ModelError(f"{unknown[0]!r} is not a known language code; some are en, de, vi and any")
    return frozenset(map(_without_region, names))


def _without_region(code: str) -> str:
    return code.lower().replace("_", "-").partition("-")[0]
