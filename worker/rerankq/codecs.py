"""Turns untrusted bytes into a request, or into the error result that answers them.

A codec turns a record's bytes into a dict, and a result back into bytes. `validate` then checks the dict,
whichever codec made it.
"""

import gc
import json
import math
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import islice
from typing import Any, Protocol

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from rerankq_client.documents import scalars, title_and_text_values
from rerankq_client.errors import describe_problem
from rerankq_client.messages import (
    DOCUMENTS_SPELLINGS,
    VALID_UNICODE,
    ErrorCode,
    Failure,
    Id,
    Request,
    Result,
    too_many_bytes,
    too_many_documents,
)
from rerankq_client.settings import Limits
from rerankq_client.values import SURROGATE, replace_surrogate_escapes

MAX_PROBLEMS_NAMED = 3
MAX_ERROR_CHARACTERS = 1000
# Far more than a request has, in all its spellings. pydantic would explain each unknown one.
MAX_FIELDS = 100
# The search for an invalid value runs Python code for each value, and must not hold up other requests.
MAX_VALUES_SEARCHED = 250_000
# So does joining lists into a document's text.
MAX_TEXT_VALUES = 250_000
# Half an emoji is looked for only once parsing has failed, unless a second parse would take long.
MAX_BYTES_PARSED_TWICE = 4 * 2**20

Fields = dict[str, Any]


class UnusableMessageError(Exception):
    """A message that is not a valid request, with the fields that could be read from it."""

    def __init__(self, code: ErrorCode, message: str, fields: Fields | None = None) -> None:
        self.failure = Failure(code=code, message=message[:MAX_ERROR_CHARACTERS])
        self.fields = fields or {}


class Codec(Protocol):
    """A format of records. A result is written in the format of its request."""

    def recognizes(self, raw: bytes) -> bool: ...

    def decode(self, raw: bytes, limits: Limits) -> Fields:
        """Gives strings with no lone surrogate. Raises `UnusableMessageError`."""

    def encode(self, result: Result) -> bytes: ...


class JsonCodec:
    """UTF-8 JSON."""

    def recognizes(self, raw: bytes) -> bool:
        return True  # It comes last, and reports what no codec can read.

    def decode(self, raw: bytes, limits: Limits) -> Fields:
        raw = raw.removeprefix(BOM_UTF8)
        if not raw:
            raise UnusableMessageError("invalid_json", "the message is empty")
        if _has_more_containers(raw, limits.max_json_containers):
            limit = f"limits.max_json_containers, {limits.max_json_containers:,}"
            raise UnusableMessageError("too_large", f"the JSON has more arrays and objects than {limit}")
        fields = _parse(replace_surrogate_escapes(raw) if len(raw) > MAX_BYTES_PARSED_TWICE else raw, limits)
        if not isinstance(fields, dict):
            raise UnusableMessageError(
                "invalid_request", "a request is a JSON object with 'query' and 'documents'"
            )
        return fields

    def encode(self, result: Result) -> bytes:
        return result.to_json()


def _parse(raw: bytes, limits: Limits) -> Any:
    try:
        # Not orjson, which would round integers past 64 bits in ids and metadata.
        return from_json(raw, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        cause = str(error)
    if cause.startswith("recursion limit"):
        raise _too_deep(limits, {})
    if (repaired := replace_surrogate_escapes(raw)) is not raw:
        return _parse(repaired, limits)
    _refuse_invalid_values(raw)
    raise UnusableMessageError("invalid_json", f"not valid UTF-8 JSON: {cause}")


CODECS: list[Codec] = [JsonCodec()]


def codec_for(raw: bytes) -> Codec:
    return next(codec for codec in CODECS if codec.recognizes(raw))


def decode(raw: bytes, default_id: Id, limits: Limits) -> Request | Result:
    """Never raises. An error result keeps the `id` and `metadata` that could be read."""
    try:
        if problem := too_many_bytes(len(raw), limits.max_message_bytes):
            raise UnusableMessageError("too_large", problem)
        fields = codec_for(raw).decode(raw, limits)
        request = validate(fields, default_id, limits)
        if len(raw) > 2 * MAX_TEXT_VALUES and _has_more_text_values(request, MAX_TEXT_VALUES):
            message = f"the documents' text is in over {MAX_TEXT_VALUES:,} values: join them into strings"
            raise UnusableMessageError("too_large", message, fields)
        return request
    except UnusableMessageError as error:
        id_, metadata = error.fields.get("id"), error.fields.get("metadata")
        return Result.of(
            "error",
            id=id_ if type(id_) in (str, int) else default_id,
            metadata=None if _is_deeper([metadata], limits.max_json_depth) else metadata,
            error=error.failure,
        )


def validate(fields: Fields, default_id: Id, limits: Limits) -> Request:
    """Checks a decoded message against the limits and the contract. Raises `UnusableMessageError`."""
    if len(fields) > MAX_FIELDS:
        message = f"{len(fields):,} fields: put your own data in 'metadata'"
        raise UnusableMessageError("invalid_request", message, fields)
    for documents in map(fields.get, DOCUMENTS_SPELLINGS):
        count = len(documents) if isinstance(documents, list) else 0
        if problem := too_many_documents(count, limits.max_documents):
            raise UnusableMessageError("too_large", problem, fields)
    if _is_deeper(fields, limits.max_json_depth):
        raise _too_deep(limits, fields)
    if fields.get("id") is None:
        fields["id"] = default_id
    try:
        request = Request.model_validate(fields, context=VALID_UNICODE)
    except ValidationError as error:
        problems = map(describe_problem, error.errors(include_url=False)[:MAX_PROBLEMS_NAMED])
        raise UnusableMessageError("invalid_request", "; ".join(problems), fields) from None
    # A number such as 1e999 is read as infinity, and would come back as null.
    echoed = [request.metadata, request.documents if request.return_documents else None]
    if b"Infinity" in to_json(echoed):
        _refuse_invalid_values(to_json(fields))
    return request


# Limits


def _too_deep(limits: Limits, fields: Fields) -> UnusableMessageError:
    message = f"the JSON is nested deeper than limits.max_json_depth, {limits.max_json_depth}"
    return UnusableMessageError("too_large", message, fields)


def _has_more_containers(raw: bytes, most: int) -> bool:
    """Counted before parsing, since millions of them would take seconds, and forty times their size."""

    def has_more_brackets(text: bytes | bytearray) -> bool:
        return len(text) > most and text.count(b"[") + text.count(b"{") > most

    if not has_more_brackets(raw):
        return False
    between_quotes = raw.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"')
    outside_strings = bytearray()
    for piece in between_quotes[::2]:
        outside_strings += piece
    return has_more_brackets(outside_strings)


def _has_more_text_values(request: Request, most: int) -> bool:
    """Counts only the values that are in lists and objects."""
    parts = (
        part
        for document in request.documents
        if not isinstance(document, str)
        for part in title_and_text_values(document, request.rank_fields)
        if isinstance(part, list | dict)
    )
    return any(True for _ in islice(scalars(list(parts)), most, None))


def _is_deeper(container: dict[str, Any] | list[Any], depth: int) -> bool:
    level: list[Any] = [container]
    while level and depth:
        # Every child of a level's lists and dicts, with no Python code run for each.
        level = gc.get_referents(*level)
        depth -= 1
    return bool(level) and any(isinstance(node, dict | list) for node in level)


# Values that JSON does not allow


def _refuse_invalid_values(raw: bytes) -> None:
    """Raises for well-formed JSON that holds NaN, infinity or stray bytes, naming the field."""
    if raw.count(b",") > MAX_VALUES_SEARCHED:
        return
    try:
        # Python's own parser accepts these values, so it can show where they are.
        fields = json.loads(raw.decode(errors="surrogateescape"))
        if not isinstance(fields, dict):
            return
        problems = {name: next(_invalid_values({name: value}), None) for name, value in fields.items()}
    except (ValueError, RecursionError):
        return
    if first := next(filter(None, problems.values()), None):
        valid_fields = {name: value for name, value in fields.items() if not problems[name]}
        raise UnusableMessageError("invalid_json", first.removeprefix("."), valid_fields)


def _invalid_values(value: object) -> Iterator[str]:
    """Yields the path from `value` to each, and what is wrong with it."""
    if isinstance(value, dict):
        for key, child in value.items():
            if SURROGATE.search(key):
                yield f".{key[:80]!a}: is a key that is not valid Unicode"
            else:
                yield from (f".{key[:80]}{problem}" for problem in _invalid_values(child))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from (f"[{index}]{problem}" for problem in _invalid_values(child))
    elif isinstance(value, str) and (found := SURROGATE.search(value)):
        yield f": has bytes that are not UTF-8 at character {found.start()}"
    elif isinstance(value, float) and not math.isfinite(value):
        yield ": is NaN or infinite, which JSON does not allow"
