from pathlib import Path

import jsonschema
import orjson
import pytest

from rerankq import Request
from rerankq.codecs import decode
from rerankq.schemas import generated_files, request_schema, result_schema
from rerankq_client.settings import Limits

SCHEMAS = Path(__file__).parent.parent / "schemas"


def test_the_schemas_are_not_stale():
    on_disk = {path.name: path.read_bytes() for path in SCHEMAS.glob("*.json")}
    assert on_disk == generated_files(), "run `make schemas`"


@pytest.mark.parametrize("schema", [request_schema(), result_schema()])
def test_a_schema_accepts_its_example_and_not_an_empty_object(schema):
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    assert (validator.is_valid(schema["examples"][0]), validator.is_valid({})) == (True, False)


@pytest.mark.parametrize(
    "fields",
    [
        {"documents": []},
        {
            "candidates": [None, "a", {"text": None, "url": "u"}],
            "topK": 1,
            "pipeline": None,
            "returnDocuments": None,
        },
        {},
        {"documents": [], "query": " "},
        {"documents": [], "deadline": 1},
        {"documents": [], "top_n": -1},
        {"documents": [], "id": True},
        {"documents": [{"content": "a"}]},
    ],
)
def test_the_request_schema_agrees_with_the_worker(fields):
    sent = {"query": "q"} | fields
    decoded = decode(orjson.dumps(sent), 1, Limits())
    assert jsonschema.Draft7Validator(request_schema()).is_valid(sent) == isinstance(decoded, Request)
    if not isinstance(decoded, Request):
        jsonschema.validate(orjson.loads(decoded.to_json()), result_schema())
