"""Explains JSON that is well formed, but holds a value that the standard does not allow."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

# The search runs Python code for each value, and must not hold up other requests.
MAX_VALUES = 250_000

_SURROGATE = re.compile("[\ud800-\udfff]")


def diagnose(raw: bytes) -> tuple[str | None, dict[str, Any]]:
    """The first flawed field and its flaw, and the top-level fields that have none."""
    if raw.count(b",") > MAX_VALUES:
        return None, {}
    try:
        # Python's own parser lets these flaws through, so it can show where they are.
        sent = json.loads(raw.decode(errors="surrogateescape"))
        if not isinstance(sent, dict):
            return None, {}
        flaws = {name: next(_flaws({name: value}), None) for name, value in sent.items()}
    except (ValueError, RecursionError):
        return None, {}
    first = next(filter(None, flaws.values()), None)
    return first and first.removeprefix("."), {name: sent[name] for name in sent if not flaws[name]}


def _flaws(value: object) -> Iterator[str]:
    """Each is a path from `value`, and a cause."""
    if isinstance(value, dict):
        for key, child in value.items():
            if _SURROGATE.search(key):
                yield f".{key[:80]!a}: is a key that is not valid Unicode"
            else:
                yield from (f".{key[:80]}{flaw}" for flaw in _flaws(child))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from (f"[{index}]{flaw}" for flaw in _flaws(child))
    elif isinstance(value, str) and (found := _SURROGATE.search(value)):
        yield f": has a lone surrogate, or bytes that are not UTF-8, at character {found.start()}"
    elif isinstance(value, float) and not math.isfinite(value):
        yield ": is NaN or infinite, which JSON does not allow"
