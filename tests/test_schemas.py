from pathlib import Path

import jsonschema
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rerankq import Request, Result
from rerankq.codecs import decode
from rerankq.schemas import generated_files, request_schema, result_schema
from rerankq_client.documents import TEXT_FIELDS, WRAPPERS
from rerankq_client.messages import DOCUMENTS_SPELLINGS, SPELLINGS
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


REQUESTS, RESULTS = (jsonschema.Draft7Validator(each) for each in (request_schema(), result_schema()))
VALUES = [
    *(None, True, False, [], ["text"], [""], [1], ["text"] * 65, {}, {"mode": "enabled"}),
    *(0, 1, 2, -1, 0.5, 2.0, 1.5, -0.0, 1e15, 2e15, 2**60),
    *("", " ", "a", "left", "0", "1", "2", "-1", "2.0", "0.5", "1.5", ".5", "1e-05", "1e3", " 2", "nan", "٢"),
    *("2030-01-31T12:00:00Z", "2030-01-31 12:00+01:00", "2030-01-31T12:00:00", "2030-13-01T12:00:00Z"),
]
KEYS = st.sampled_from([*TEXT_FIELDS[:3], *WRAPPERS[:2], "title", "id", "_id", "version", "other"])
DOCUMENTS = st.recursive(
    st.sampled_from([None, True, 1, 1.5, "a"]),
    lambda inner: st.dictionaries(KEYS, inner, max_size=2) | st.lists(inner, max_size=2),
    max_leaves=4,
)


def assert_agreement(sent):
    decoded = decode(orjson.dumps(sent), 1, Limits())
    is_accepted = isinstance(decoded, Request)
    # The one rule that compares two fields, which a schema cannot.
    if is_accepted or "any of the rank_fields" not in decoded.error.message:
        assert REQUESTS.is_valid(sent) == is_accepted, sent
    return decoded


def test_the_request_schema_agrees_with_the_decoder_on_each_field():
    for name in [*Request.model_fields, *SPELLINGS, "deadline"]:
        others = {"query": "q"} if name in DOCUMENTS_SPELLINGS else {"query": "q", "documents": []}
        for value in VALUES:
            assert_agreement(others | {name: value})


@settings(max_examples=300)
@given(
    st.sampled_from(DOCUMENTS_SPELLINGS),
    st.lists(DOCUMENTS, max_size=2),
    st.sampled_from([None, [], ["other"], ["title", "other.text"]]),
    st.dictionaries(
        st.sampled_from(sorted(Request.model_fields.keys() - {"documents", "rank_fields"})),
        st.sampled_from(VALUES) | st.from_regex(r"-?[0-9]{1,2}(\.[0-9])?(e-?[0-9])?", fullmatch=True),
        max_size=1,
    ),
)
def test_the_schemas_agree_with_the_decoder(spelling, documents, rank_fields, options):
    sent = {"query": "q", "documents": None, "rank_fields": rank_fields} | {spelling: documents} | options
    decoded = assert_agreement(sent)
    result = Result.unranked(decoded, "timeout", 0) if isinstance(decoded, Request) else decoded
    RESULTS.validate(orjson.loads(result.to_json()))
