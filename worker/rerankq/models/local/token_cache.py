"""Remembers passages' tokens, since the same passages come up for many queries."""

import sys
import threading
from collections.abc import Callable, Sequence

from cachetools import LRUCache

ENTRY_BYTES = 300


class TokenCache:
    """Threads may share it."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[tuple[object, str], tuple[bytes, int]] = LRUCache(
            max_bytes, getsizeof=lambda entry: entry[1]
        )
        self._lock = threading.Lock()

    def tokens(
        self, way: object, texts: Sequence[str], tokenize: Callable[[Sequence[str]], list[bytes]]
    ) -> list[bytes]:
        """Calls `tokenize` for the texts that were not lately tokenized in this `way`."""
        if not self._entries.maxsize:
            return tokenize(texts)
        with self._lock:
            found = {text: entry[0] for text in texts if (entry := self._entries.get((way, text)))}
        if missing := [text for text in dict.fromkeys(texts) if text not in found]:
            found.update(zip(missing, tokenize(missing), strict=True))
            with self._lock:
                for text in missing:
                    size = ENTRY_BYTES + sys.getsizeof(text) + len(found[text])
                    if size <= self._entries.maxsize:
                        self._entries[way, text] = found[text], size
        return [found[text] for text in texts]
