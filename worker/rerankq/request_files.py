"""Reads requests from JSON Lines (plain or .gz), a JSON object or array, or standard input."""

import contextlib
import gzip
import re
import sys
import zlib
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from rerankq.decoding import Limits, decode
from rerankq.errors import RerankqError
from rerankq.messages import Request, Result

Line = tuple[int, bytes]

_STRING_OR_MARK = re.compile(rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|[][{},]|[^][{},"\s]+')
_OPENS_ARRAY = re.compile(rb"\s*\[\s*(\{|$|\]\s*$)")
_OPENS_REQUEST = re.compile(rb'\{.*"query"')
_ENDS_MID_VALUE = re.compile(rb"[{\[,:]\s*$")


def open_requests(file: str) -> IO[bytes] | gzip.GzipFile:
    if file == "-":
        # Unbuffered by Python's own stdin, whose lock a blocked reader would hold at exit.
        return open(sys.stdin.fileno(), "rb", closefd=False)
    try:
        return gzip.open(file) if file.lower().endswith(".gz") else Path(file).open("rb")
    except OSError as error:
        raise RerankqError(f"cannot read {file}: {error.strerror}") from error


def read_requests(stream: IO[bytes] | gzip.GzipFile, limits: Limits) -> Iterator[Request | Result]:
    """Yield each request as soon as it is read, or the error result that stands in for it. Blocks."""
    default_id = 0
    try:
        with contextlib.closing(stream):
            for number, raw in _records(stream):
                # The line number, counted on where several requests share a line.
                default_id = max(number, default_id + 1)
                decoded = decode(raw, default_id, limits)
                if isinstance(decoded, Result) and decoded.error:
                    decoded.error.message = f"line {number}: {decoded.error.message}"
                yield decoded
    except (OSError, EOFError, zlib.error) as error:
        raise RerankqError(f"cannot read the requests: {error}") from error


def _records(stream: Iterable[bytes]) -> Iterator[Line]:
    numbered = ((number, line.removeprefix(BOM_UTF8)) for number, line in enumerate(stream, start=1))
    lines = ((number, line) for number, line in numbered if line.strip())
    if not (head := list(islice(lines, 1))):
        return
    first = head[0][1]
    if first.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise RerankqError("the requests are in UTF-16; save them as UTF-8")
    is_array = bool(_OPENS_ARRAY.match(first))
    if not is_array and _ENDS_MID_VALUE.search(first):
        # Either a value that goes on, or a broken line followed by a request of its own.
        head += islice(lines, 1)
    if is_array or (len(head) > 1 and not _OPENS_REQUEST.match(head[1][1])):
        yield from _spread_values(chain(head, lines), in_array=is_array)
    else:
        yield from chain(head, lines)


def _spread_values(lines: Iterable[Line], *, in_array: bool) -> Iterator[Line]:
    """Find where each request of a pretty-printed file or an array starts and ends.

    Only brackets are counted, so that each request is parsed on its own and a bad one spoils no other.
    """
    depth = -1 if in_array else 0
    parts: list[bytes] = []
    starts_on = column = 0
    for number, line in lines:
        start = 0
        if (
            depth == 1
            and line[: column + 1].lstrip().startswith(b"{")
            and not parts[-1].rstrip().endswith(b":")
        ):
            # Only a key could stand here, so a bracket was left open and this is the next request.
            yield starts_on, b"".join(parts)
            depth, parts = 0, []
        for token in _STRING_OR_MARK.finditer(line):
            mark, was_outside = token[0], depth <= 0
            depth += (mark in (b"{", b"[")) - (mark in (b"}", b"]"))
            if was_outside and (mark in (b",", b"]") or (mark == b"[" and depth <= 0)):
                continue
            if was_outside:
                starts_on = number
                start = column = token.start()
            if depth <= 0:
                yield starts_on, b"".join([*parts, line[start : token.end()]])
                depth, parts = 0, []
        if depth > 0:
            parts.append(line[start:])
    if parts:
        yield starts_on, b"".join(parts)
    elif in_array and depth == 0:
        raise RerankqError("the array of requests has no closing bracket: is the file cut short?")
