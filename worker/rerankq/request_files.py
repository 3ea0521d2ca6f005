"""Reads requests from a file or standard input: JSON Lines, a JSON array, or pretty-printed objects."""

import contextlib
import gzip
import json
import re
import sys
import zlib
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from rerankq.codecs import decode
from rerankq_client.errors import RerankqError
from rerankq_client.messages import DOCUMENTS_SPELLINGS, Request, Result
from rerankq_client.settings import Limits

# Each syntax error in an array or a pretty-printed file takes time in proportion to the file.
MAX_SYNTAX_ERRORS = 100

_OPENS_ARRAY = re.compile(rb"\s*\[\s*(\{|$|\]\s*$)")
_OPENS_REQUEST = re.compile(rb'\{.*"query"')
_ENDS_MID_VALUE = re.compile(rb"[{\[,:]\s*$")
_VALUE_START = re.compile(r"[^\s,]")
_OBJECT_START = re.compile(r'\{\s*"')
_PARSER = json.JSONDecoder(strict=False)

NumberedBytes = tuple[int, bytes]
"""A line, or a request's JSON, after the number of the line on which it starts."""


def open_input(file: str) -> IO[bytes] | gzip.GzipFile:
    """Opens a plain file, a `.gz` file, or standard input for "-"."""
    if file == "-":
        # Not Python's own stdin, whose lock a blocked reader would hold at exit.
        return open(sys.stdin.fileno(), "rb", closefd=False)
    try:
        return gzip.open(file) if file.lower().endswith(".gz") else Path(file).open("rb")
    except OSError as error:
        raise RerankqError(f"cannot read {file}: {error.strerror}") from error


def read_requests(stream: IO[bytes] | gzip.GzipFile, limits: Limits) -> Iterator[Request | Result]:
    """Yields each request, or the error result in its place. JSON Lines are streamed. Blocks."""
    default_id = 0
    try:
        with contextlib.closing(stream):
            for line_number, raw in _split(stream):
                # Requests that share a line get consecutive ids.
                default_id = max(line_number, default_id + 1)
                decoded = decode(raw, default_id, limits)
                if isinstance(decoded, Result) and decoded.error:
                    decoded.error.message = f"line {line_number}: {decoded.error.message}"
                yield decoded
    except (OSError, EOFError, zlib.error) as error:
        raise RerankqError(f"cannot read the requests: {error}") from error


def _split(stream: Iterable[bytes]) -> Iterator[NumberedBytes]:
    """Tells the layout from the first lines, and yields each request's JSON."""
    lines = ((number, line.removeprefix(BOM_UTF8)) for number, line in enumerate(stream, start=1))
    filled_lines = ((number, line) for number, line in lines if line.strip())
    head = list(islice(filled_lines, 1))
    if not head:
        return
    first_number, first = head[0]
    if first.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise RerankqError("the requests are in UTF-16; save them as UTF-8")
    is_array = bool(_OPENS_ARRAY.match(first))
    if not is_array and _ENDS_MID_VALUE.search(first):
        # Either a value that continues, or a broken line that is followed by another request.
        head += islice(filled_lines, 1)
    last_number, last = head[-1]
    if is_array or (len(head) > 1 and not _OPENS_REQUEST.match(last)):
        start = first + b"\n" * (last_number - first_number - 1) + last if len(head) > 1 else first
        data = b"\n" * (first_number - 1) + start + b"".join(line for _, line in lines)
        yield from _split_values(data.decode(errors="surrogateescape").rstrip(), is_array=is_array)
    else:
        yield from chain(head, filled_lines)


def _split_values(text: str, *, is_array: bool) -> Iterator[NumberedBytes]:
    """Finds where each request starts and ends, so that each is validated alone."""
    end, line_number, counted_to, syntax_errors = 0, 1, 0, 0
    is_in_array = False
    while found := _VALUE_START.search(text, end):
        start = found.start()
        if is_array and found[0] == ("]" if is_in_array else "["):
            is_in_array, end = not is_in_array, found.end()
            continue
        line_number, counted_to = line_number + text.count("\n", counted_to, start), start
        try:
            _, end = _PARSER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            syntax_errors += 1
            if syntax_errors > MAX_SYNTAX_ERRORS:
                message = f"line {line_number}: the file has over {MAX_SYNTAX_ERRORS} syntax errors"
                raise RerankqError(message) from None
            end = _next_request(text, start, error_at=getattr(error, "pos", start))
            if end == len(text):
                is_in_array = False  # The closing bracket may be in what was skipped.
        yield line_number, text[start:end].encode(errors="surrogateescape")
    if is_in_array:
        raise RerankqError("the array of requests has no closing bracket: is the file cut short?")


def _next_request(text: str, start: int, error_at: int) -> int:
    """Where the next request begins, after one at `start` that has a syntax error."""
    line_start = text[max(text.rfind("\n", 0, start), 0) : start]
    position = start + 1
    while found := _OBJECT_START.search(text, position):
        if line_start.isspace() and text.endswith(line_start, 0, found.start()):
            return found.start()  # It is indented as the broken one is.
        try:
            fields, position = _PARSER.raw_decode(text, found.start())
        except (ValueError, RecursionError):
            if found.start() >= error_at:
                return found.start()  # It has a syntax error of its own.
            position = found.start() + 1
        else:
            if "query" in fields and not fields.keys().isdisjoint(DOCUMENTS_SPELLINGS):
                return found.start()
    return len(text)
