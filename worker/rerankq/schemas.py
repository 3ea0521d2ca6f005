"""Generates JSON Schema and AsyncAPI from the contract: `python -m rerankq.schemas FOLDER`."""

import copy
import sys
from pathlib import Path
from typing import Any

import orjson

from rerankq_client import headers
from rerankq_client.documents import TEXT_FIELDS, WRAPPERS
from rerankq_client.messages import DOCUMENTS_SPELLINGS, SPELLINGS, Request, Result
from rerankq_client.settings import KafkaConfig

DIALECT = "http://json-schema.org/draft-07/schema#"
CONTRACT_VERSION = "1"
# Many validators do not check formats.
TIME_PATTERN = (
    r"^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])[Tt _]([01][0-9]|2[0-3]):[0-5][0-9]"
    r"(:[0-5][0-9]([.,][0-9]+)?)?([Zz]|[+-]([01][0-9]|2[0-3]):?[0-5][0-9])$"
)

Json = dict[str, Any]

REQUEST_EXAMPLE = {
    "id": "q-17",
    "query": "how do I rotate an API key",
    "documents": [
        "Log files rotate nightly.",
        {"id": "kb-4", "title": "Keys", "text": "Create a new key first."},
    ],
    "top_n": 1,
    "deadline_ms": 600,
    "metadata": {"tenant": "shop"},
}
RESULT_EXAMPLE = Result.answering(
    Request.model_validate(REQUEST_EXAMPLE),
    "ok",
    scored_by="fast",
    results=[{"index": 1, "id": "kb-4", "relevance_score": 0.9, "scores": {"fast": 0.9}, "truncated": False}],
    stages=[
        {"name": "fast", "model": "org/name@revision", "mode": "pointwise", "ms": 12.0}
        | {"candidates": 2, "scored": 2, "cached": 0, "calls": 2, "repaired": 0}
    ],
    latency_ms={"queue": 2.0, "rerank": 12.0, "total": 14.0},
).model_dump(exclude_unset=True)


def request_schema() -> Json:
    """With what the model's validators add: other spellings, null for a field left out, and a text field."""
    schema = Request.model_json_schema()
    fields = schema["properties"]
    fields["query"]["pattern"] = r"\S"
    fields["deadline_at"]["pattern"] = TIME_PATTERN
    for name, field in fields.items():
        if name != "query" and "type" in field:
            field["type"] = [field["type"], "null"]
            if "enum" in field:
                field["enum"].append(None)
    for spelling, name in SPELLINGS.items():
        fields[spelling] = copy.deepcopy(fields[name]) | {"description": f"Another name for {name}."}
    schema["required"].remove("documents")
    schema["anyOf"] = [_having(spelling, {"type": "array"}) for spelling in DOCUMENTS_SPELLINGS]
    # A schema cannot say that documents have the fields that the request itself names.
    schema["if"] = {
        "anyOf": [_having(each, {"type": "array", "minItems": 1}) for each in ("rank_fields", "rankFields")]
    }
    schema["then"] = _documents_including({"type": ["string", "array", "object"]})
    schema["else"] = _documents_including(_definition("DocumentWithText"))
    with_text = _definition("ObjectWithText")
    schema["$defs"] = {
        "DocumentWithText": {
            "description": "A request needs one such document, unless it has rank_fields.",
            "anyOf": [
                {"type": ["string", "array"]},
                with_text,
                *({"type": "object"} | _having(wrapper, with_text) for wrapper in WRAPPERS),
            ],
        },
        "ObjectWithText": {"type": "object", "anyOf": [{"required": [field]} for field in TEXT_FIELDS]},
    }
    return _finished(schema, REQUEST_EXAMPLE)


def _having(key: str, value: Json) -> Json:
    return {"required": [key], "properties": {key: value}}


def _definition(name: str) -> Json:
    return {"$ref": f"#/definitions/{name}"}


def _documents_including(document: Json) -> Json:
    documents = {"anyOf": [{"contains": document}, {"items": {"type": "null"}}]}
    return {"properties": dict.fromkeys(DOCUMENTS_SPELLINGS, documents)}


def result_schema() -> Json:
    return _finished(Result.model_json_schema(ref_template="#/definitions/{model}"), RESULT_EXAMPLE)


def _finished(schema: Json, example: Json) -> Json:
    definitions = schema.pop("$defs")
    return {"$schema": DIALECT, **schema, "examples": [example], "definitions": definitions}


def asyncapi() -> Json:
    kafka = KafkaConfig()
    channels = {
        "requests": (kafka.requests_topic, "Request"),
        "results": (kafka.results_topic, "Result"),
        "bulkRequests": (kafka.bulk_requests_topic, "Request"),
        "bulkResults": (kafka.bulk_results_topic, "Result"),
        "deadLetters": (kafka.dlq_topic, "DeadLetter"),
    }
    echoed = dict.fromkeys(sorted(headers.ECHOED), "Copied from the request to its result, byte for byte.")
    routing = dict.fromkeys(headers.REPLY_TOPICS, "The topic for the result, if the worker allows it.")
    routing[headers.REPLY_PARTITION] = "The partition for the result: decimal text, or 4 bytes, big-endian."
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "rerankq", "version": CONTRACT_VERSION},
        "defaultContentType": "application/json",
        "channels": {
            name: {"address": topic, "messages": {message: {"$ref": f"#/components/messages/{message}"}}}
            for name, (topic, message) in channels.items()
        },
        "operations": {
            "rank": _operation("receive", "requests") | {"reply": {"channel": _channel("results")}},
            "rankBulk": _operation("receive", "bulkRequests")
            | {"reply": {"channel": _channel("bulkResults")}},
            "deadLetter": _operation("send", "deadLetters"),
        },
        "components": {
            "messages": {
                "Request": {
                    "headers": _headers(echoed | routing),
                    "payload": {"$ref": "request.schema.json"},
                },
                "Result": {"headers": _headers(echoed), "payload": {"$ref": "result.schema.json"}},
                "DeadLetter": {
                    "summary": "An unusable record, byte for byte.",
                    "contentType": "application/octet-stream",
                    "headers": _headers(headers.DEAD_LETTER),
                },
            }
        },
    }


def _channel(name: str) -> Json:
    return {"$ref": f"#/channels/{name}"}


def _operation(action: str, channel: str) -> Json:
    return {"action": action, "channel": _channel(channel)}


def _headers(described: dict[str, str]) -> Json:
    return {"type": "object", "properties": {name: {"description": text} for name, text in described.items()}}


def generated_files() -> dict[str, bytes]:
    documents = {
        "request.schema.json": request_schema(),
        "result.schema.json": result_schema(),
        "asyncapi.json": asyncapi(),
    }
    option = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    return {name: orjson.dumps(document, option=option) for name, document in documents.items()}


if __name__ == "__main__":
    for filename, content in generated_files().items():
        Path(sys.argv[1], filename).write_bytes(content)
