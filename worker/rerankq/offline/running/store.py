"""The answers that models have given, on disk. It holds hashes and numbers, and no text."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

import orjson

from rerankq.errors import RerankqError

# Another release may tokenize or score differently, so it finds none of this one's answers.
RELEASE = version("rerankq")
LOCK_TIMEOUT_S = 60


def key_of(*parts: object) -> bytes:
    return hashlib.sha256(orjson.dumps([RELEASE, *parts])).digest()[:16]


class Store:
    """An answer is `lasting` if its key pins the model. Any other serves only until its run is complete.

    A `fresh` run trusts no lasting answer, yet still resumes from its own.
    """

    def __init__(self, database: sqlite3.Connection, *, fresh: bool) -> None:
        self.calls_made = self.calls_reused = 0.0
        self.has_gaps = False
        self._database = database
        self._fresh = fresh
        self._used_for_this_run: set[bytes] = set()

    def get(self, key: bytes, *, lasting: bool) -> bytes | None:
        query = "SELECT answer FROM answers WHERE key = ?"
        row = self._database.execute(query, [self._place(key, lasting)]).fetchone()
        return row[0] if row else None

    def put(self, answers: Mapping[bytes, bytes], *, lasting: bool) -> None:
        rows = {self._place(key, lasting): answer for key, answer in answers.items()}
        if lasting:
            rows |= answers
        with self._database:
            self._database.executemany("REPLACE INTO answers VALUES (?, ?)", rows.items())

    def end_run(self) -> None:
        """Where calls went unanswered, the same command may yet fill the gaps, so the run is not over."""
        if self._fresh or not self.has_gaps:
            with self._database:
                self._database.executemany("DELETE FROM answers WHERE key = ?", zip(self._used_for_this_run))

    def _place(self, key: bytes, lasting: bool) -> bytes:
        if lasting and not self._fresh:
            return key
        self._used_for_this_run.add(key := key + (b"fresh" if self._fresh else b"unpinned"))
        return key


@contextlib.contextmanager
def open_store(path: Path, *, fresh: bool) -> Iterator[Store]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_S)) as database:
            database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, answer BLOB) WITHOUT ROWID"
            )
            yield (store := Store(database, fresh=fresh))
            store.end_run()
    except sqlite3.Error as error:
        raise RerankqError(f"cannot keep model calls in {path}: {error}") from error
