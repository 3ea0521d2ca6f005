"""Reads a text file a line at a time, so that a bad line spoils no other."""

import re
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from rerankq.errors import RerankqError
from rerankq.offline.console import Complaints
from rerankq.request_files import open_requests

T = TypeVar("T")

# The first column of a header row: "query-id", "qid", "_id", "docno", "topic" and the like.
_HEADER = re.compile(r"((q|query|topic|p|passage|doc|document|corpus)?[-_ ]?(id|no)|query|topic)\s", re.I)


def parse_lines(file: str, parse: Callable[[str], T], complaints: Complaints) -> Iterator[tuple[int, T]]:
    """Yield each line's number and content. `parse` raises `ValueError` to refuse a line."""
    is_first = True
    try:
        with open_requests(file) as stream:
            for number, raw in enumerate(stream, start=1):
                try:
                    if not (line := raw.decode("utf-8-sig").rstrip("\r\n")).strip():
                        continue
                    is_header, is_first = is_first and _HEADER.match(line), False
                    if not is_header:
                        yield number, parse(line)
                except ValueError as error:
                    complaints.add(f"{file}: line {number}: {error}")
    except (OSError, EOFError, zlib.error) as error:
        raise RerankqError(f"cannot read {file}: {error}") from error
