"""The score cache, consulted before any text is tokenized or queued."""

import hashlib
from typing import Protocol

import orjson
from cachetools import TTLCache

from rerankq.ranking.protocol import Passage, Question, Score, Scorer, Scoresheet

# Raise this when a change to tokenizing or to an engine changes scores, so that old ones are not found.
KEY_VERSION = 1
KEY_BYTES = 16


class SharedStore(Protocol):
    """Scores that other workers can see. Its failures cost hits, and nothing else."""

    async def get(self, keys: list[bytes], deadline: float | None) -> list[Score | None]: ...

    def put(self, scores: dict[bytes, Score]) -> None:
        """Must not block."""


class ScoreCache:
    """Bounded and expiring, in memory, in front of an optional shared store."""

    def __init__(self, max_entries: int, ttl_seconds: float, shared: SharedStore | None = None) -> None:
        self._memory: TTLCache[bytes, Score] = TTLCache(max_entries, ttl_seconds)
        self._shared = shared

    async def fill(self, sheet: Scoresheet, keys: list[bytes]) -> None:
        with self._memory.timer:  # One reading of the clock serves all the look-ups.
            sheet.scores = {at: self._memory[key] for at, key in enumerate(keys) if key in self._memory}
        sheet.cached = len(sheet.scores)
        if self._shared and (missing := sheet.unscored()):
            found = await self._shared.get([keys[at] for at in missing], sheet.urgency.deadline)
            for at, score in zip(missing, found, strict=True):
                if score:
                    sheet.scores[at] = self._memory[keys[at]] = score
            sheet.cached = len(sheet.scores)

    def store(self, scores: dict[bytes, Score]) -> None:
        with self._memory.timer:
            self._memory.update(scores)
        if self._shared and scores:
            self._shared.put(scores)


class CachedScorer:
    """A scorer that asks the model only for what the cache lacks."""

    def __init__(self, scorer: Scorer, fingerprint: str, cache: ScoreCache) -> None:
        self.name = scorer.name
        self.fingerprint = fingerprint
        self.takes_instruction = scorer.takes_instruction
        self.gives_probabilities = scorer.gives_probabilities
        self.calibration_fingerprints = scorer.calibration_fingerprints
        self.can_read = scorer.can_read
        self.expected_seconds = scorer.expected_seconds
        self._scorer = scorer
        self._fingerprint = hashlib.sha256(fingerprint.encode()).hexdigest()
        self._cache = cache

    async def score(self, sheet: Scoresheet) -> None:
        keys = self._keys(sheet.question, sheet.passages)
        await self._cache.fill(sheet, keys)
        if missing := sheet.unscored():
            try:
                await self._scorer.score(sheet)
            finally:
                self._cache.store({keys[at]: sheet.scores[at] for at in missing if at in sheet.scores})

    def _keys(self, question: Question, passages: list[Passage]) -> list[bytes]:
        # JSON marks where each part ends, so that no two different inputs run together the same way.
        asked = hashlib.sha256(orjson.dumps([KEY_VERSION, self._fingerprint, *question]))
        keys = []
        for text, version in passages:
            digest = asked.copy()
            digest.update(orjson.dumps([text, repr(version)]))
            keys.append(digest.digest()[:KEY_BYTES])
        return keys
