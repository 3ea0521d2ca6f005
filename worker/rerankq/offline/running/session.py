"""One run of a command. If it is cut short, running the command again takes up where it stopped."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path

from rerankq.offline.console import Complaints, note
from rerankq.offline.running.store import Store, open_store


@dataclass(frozen=True)
class Conditions:
    store: Path | None = None
    fresh: bool = False
    deadlines: bool = False
    concurrency: int = 1


@dataclass(frozen=True)
class Session:
    conditions: Conditions
    store: Store
    complaints: Complaints = field(default_factory=Complaints)


@contextlib.contextmanager
def open_session(conditions: Conditions) -> Iterator[Session]:
    path = conditions.store or user_cache_path("rerankq") / "calls.sqlite"
    with open_store(path, fresh=conditions.fresh or conditions.deadlines) as store:
        yield Session(conditions, store)
    note(f"{store.calls_made:,.0f} model calls were made, and {store.calls_reused:,.0f} reused from {path}")
