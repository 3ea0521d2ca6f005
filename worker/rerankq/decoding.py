"""Turns untrusted bytes into a request, or into the error result that answers them."""

import gc
from codecs import BOM_UTF8
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError
from pydantic_core import ErrorDetails, from_json, to_json

from rerankq.json_flaws import diagnose
from rerankq.messages import ErrorCode, Failure, Id, Request, Result

MAX_PROBLEMS_NAMED = 3
# Far more than a request has, in all its spellings. pydantic would explain each unknown one.
MAX_FIELDS = 100
MAX_MESSAGE_CHARACTERS = 1000


class Limits(BaseModel):
    """What a request may not exceed."""

    model_config = ConfigDict(extra="forbid")

    max_message_bytes: PositiveInt = 16 * 2**20
    max_documents: PositiveInt = 10_000
    max_json_depth: int = Field(default=64, ge=3, le=128)
    max_json_containers: PositiveInt = 200_000

    def too_many_bytes(self, size: int) -> str | None:
        if size <= self.max_message_bytes:
            return None
        return f"the message has {size:,} bytes; limits.max_message_bytes is {self.max_message_bytes:,}"

    def too_many_documents(self, count: int) -> str | None:
        if count <= self.max_documents:
            return None
        return f"the request has {count:,} documents; limits.max_documents is {self.max_documents:,}"


def decode(raw: bytes, default_id: Id, limits: Limits) -> Request | Result:
    """Never raises. An error result keeps the `id` and `metadata` that could be read."""

    def refuse(code: ErrorCode, message: str, sent: dict[str, Any]) -> Result:
        return Result.of(
            "error",
            id=sent["id"] if type(sent.get("id")) in (str, int) else default_id,
            metadata=None
            if _is_deeper([sent.get("metadata")], limits.max_json_depth)
            else sent.get("metadata"),
            error=Failure(code=code, message=message[:MAX_MESSAGE_CHARACTERS]),
        )

    too_deep = f"the JSON is nested deeper than limits.max_json_depth, {limits.max_json_depth}"
    if problem := limits.too_many_bytes(len(raw)):
        return refuse("too_large", problem, {})
    if not (raw := raw.removeprefix(BOM_UTF8)):
        return refuse("invalid_json", "the message is empty", {})
    if _has_more_containers(raw, limits.max_json_containers):
        limit = f"limits.max_json_containers, {limits.max_json_containers:,}"
        return refuse("too_large", f"the JSON has more arrays and objects than {limit}", {})
    try:
        # Not orjson, which would round integers past 64 bits in ids and metadata.
        sent = from_json(raw, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            return refuse("too_large", too_deep, {})
        flaw, readable = diagnose(raw)
        return refuse("invalid_json", flaw or f"not valid UTF-8 JSON: {error}", readable)
    if not isinstance(sent, dict):
        return refuse("invalid_request", "a request is a JSON object with 'query' and 'documents'", {})
    if len(sent) > MAX_FIELDS:
        return refuse("invalid_request", f"{len(sent):,} fields: put your own data in 'metadata'", sent)
    for documents in (sent.get("documents"), sent.get("candidates")):
        if isinstance(documents, list) and (problem := limits.too_many_documents(len(documents))):
            return refuse("too_large", problem, sent)
    if _is_deeper(sent, limits.max_json_depth):
        return refuse("too_large", too_deep, sent)
    if sent.get("id") is None:
        sent["id"] = default_id
    try:
        request = Request.model_validate(sent)
    except ValidationError as error:
        problems = error.errors(include_url=False)[:MAX_PROBLEMS_NAMED]
        return refuse("invalid_request", "; ".join(map(_explain, problems)), sent)
    # A number such as 1e999 is read as infinity, and would come back as null.
    if b"Infinity" in to_json([request.metadata, request.return_documents and request.documents]):
        flaw, readable = diagnose(raw)
        return refuse("invalid_json", flaw, readable) if flaw else request
    return request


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


def _is_deeper(container: dict[str, Any] | list[Any], depth: int) -> bool:
    level: list[Any] = [container]
    while level and depth:
        # Every child of a level's lists and dicts, with no Python code run for each.
        level = gc.get_referents(*level)
        depth -= 1
    return any(isinstance(node, dict | list) for node in level)


def _explain(problem: ErrorDetails) -> str:
    """Name the field and the cause. Values are left out, since error messages travel in headers."""
    match problem["type"], problem["loc"]:
        case "extra_forbidden", (name,):
            return f"unknown field {str(name)[:80]!r}: check its spelling, or put your own data in 'metadata'"
        case "missing", ("documents", index, _, "text"):
            return f"documents[{index}] has no 'text' key; its keys are {list(problem['input'])[:20]}"
        case _, ("documents", index, *inside):
            field = ".".join([f"documents[{index}]", *map(str, inside[1:])])
        case _, location:
            field = ".".join(map(str, location))
    cause = problem["msg"].removeprefix("Value error, ")
    return f"{field}: {cause}" if field else cause
