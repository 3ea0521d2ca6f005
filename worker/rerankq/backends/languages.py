"""Which writing systems a model can read, going by its vocabulary.

An English model spells other scripts letter by letter, and its scores for them are noise that
ruins a good first-stage order.
"""

import functools
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Self

from tokenizers import Tokenizer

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


@functools.lru_cache(maxsize=20_000)
def script_of(character: str) -> str | None:
    """The first word of a letter's Unicode name, such as LATIN, CYRILLIC or CJK. None for a non-letter."""
    plain = unicodedata.normalize("NFKC", character)[0]
    if not plain.isalpha() or unicodedata.category(plain) == "Lm":
        return None
    return unicodedata.name(plain, "UNKNOWN").split()[0]


@dataclass(frozen=True)
class SupportedLanguages:
    """The scripts that a model can read."""

    scripts: frozenset[str] | None
    """None for a model that reads any script."""

    @classmethod
    def named(cls, names: list[str]) -> Self:
        if "any" in names:
            return cls(None)
        known = {script_of(chr(code)) for code in range(0x20000)}
        if unknown := [name for name in names if name.upper() not in known]:
            raise ModelError(f"{unknown[0]!r} is not a script; some are Latin, Cyrillic, CJK and any")
        return cls(frozenset(name.upper() for name in names))

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        size = tokenizer.get_vocab_size(with_added_tokens=False)
        step = size // SAMPLED_TOKENS + 1
        tokens = tokenizer.decode_batch([[id_] for id_ in range(0, size, step)])
        counts = Counter(script for token in tokens for script in set(map(script_of, token)) if script)
        enough = min(MIN_TOKENS_PER_SCRIPT, MIN_SHARE_PER_SCRIPT * size) / step
        scripts = frozenset(script for script, count in counts.items() if count >= enough)
        # A multilingual model also reads scripts that it has few tokens for, so it is trusted with all.
        is_multilingual = len(scripts - {"HIRAGANA", "KATAKANA"}) >= MULTILINGUAL_SCRIPTS
        return cls(None if is_multilingual else scripts)

    def can_read(self, query: str, passages: list[Passage]) -> bool:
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
        sample = text[:SAMPLED_CHARACTERS]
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
