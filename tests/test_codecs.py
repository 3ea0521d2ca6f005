import json

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rerankq import Request, Result
from rerankq.codecs import MAX_TEXT_VALUES, decode
from rerankq_client.messages import build_request
from rerankq_client.settings import Limits

BASE = {"query": "q", "documents": ["a"]}


def decoded(limits=None, **fields):
    return decode(orjson.dumps(BASE | fields), "t:0:7", limits or Limits())


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_only_query_and_documents_are_required():
    assert decoded() == Request(id="t:0:7", **BASE)


def test_null_stands_for_any_optional_field():
    assert decoded(**dict.fromkeys(set(Request.model_fields) - set(BASE))) == decoded()


def test_other_spellings():
    sent = {
        "query": "q",
        "candidates": ["a"],
        "topK": 3,
        "hint": "h",
        "deadlineMs": 5,
        "returnDocuments": True,
    }
    expected = Request(id=1, **BASE, top_n=3, instruction="h", deadline_ms=5, return_documents=True)
    assert decode(orjson.dumps(sent), 1, Limits()) == expected


def test_two_spellings_may_agree():
    assert decoded(top_n=2, top_k=2, topN=None).top_n == 2


@pytest.mark.parametrize("id", ["17", 17, 0, ""])
def test_ids_keep_their_type(id):
    assert repr(decoded(id=id).id) == repr(id)


def test_huge_integers_come_back_exactly():
    big = b"123456789012345678901234567890"
    request = decode(b'{"id":%s,"query":"q","documents":[],"metadata":[%s]}' % (big, big), 1, Limits())
    assert Result.unranked(request, "timeout", 0).to_json().count(big) == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tenant": 5}, "unknown field 'tenant': check its spelling, or put your own data in 'metadata'"),
        ({"deadline": 5}, "unknown field 'deadline': did you mean 'deadline_ms'?"),
        ({"TopN": 5}, "did you mean 'top_n'?"),
        ({"documents": None, "docuemnts": ["a"]}, "did you mean 'documents'?"),
        ({"rank_field": ["a"]}, "did you mean 'rank_fields'?"),
        (dict.fromkeys(map(str, range(200))), "204 fields: put your own data in 'metadata'"),
        ({"deadline": None}, "unknown field 'deadline'"),
        ({"top_n": 2, "top_k": 3}, "'top_n' and 'top_k' mean the same field, but disagree"),
        ({"documents": [None, {"id": 1}, {"body": "b"}]}, "their keys are ['id', 'body']: name those"),
        ({"documents": [{"_id": 1, "_source": {"body": "b"}}]}, "their keys are ['body', '_id', '_source']"),
        ({"documents": [{"title": "t", "abstract": "b"}]}, "no document has a text field"),
        ({"documents": [{"text": "a"}], "rank_fields": ["body"]}, "rank_fields; their keys are ['text']"),
        ({"documents": [3]}, "no document is a string, or an object with a text field"),
        ({"top_n": 1.5}, "top_n: Input should be a valid integer"),
        ({"top_n": "two"}, "top_n: should be a whole number, 0 or more"),
        ({"min_score": "nan"}, "min_score: should be a number from 0 to 1"),
        ({"documents": "abc"}, "documents: Input should be a valid list"),
        ({"documents": None}, "documents: Field required"),
        ({"query": " \n"}, "query: is empty"),
        ({"top_n": -1}, "top_n: Input should be greater than or equal to 0"),
        ({"top_n": True}, "top_n: Input should be a valid integer"),
        ({"min_score": 2}, "min_score: Input should be less than or equal to 1"),
        ({"deadline_at": 600}, "deadline_at: should be an RFC 3339 time"),
        ({"deadline_at": "2030-01-01T10:00:00"}, "deadline_at: Input should have timezone info"),
    ],
)
def test_an_invalid_request_names_its_cause_and_keeps_its_identity(fields, message):
    result = decoded(id=9, metadata={"k": 1}, **fields)
    assert (result.status, result.error.code, result.id, result.metadata) == (
        "error",
        "invalid_request",
        9,
        {"k": 1},
    )
    assert message in result.error.message


@pytest.mark.parametrize("raw", [b"", b"{", b"\xff\xfe", b'{"id":"\\ud800', b"[NaN]"])
def test_invalid_json(raw):
    result = decode(raw, "t:0:7", Limits())
    assert (result.error.code, result.id) == ("invalid_json", "t:0:7")


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (b'"documents":["\\ud83d",{"text":"caf\xe9"}]', "documents[1].text: has bytes that are not UTF-8"),
        (b'"documents":[{"\xff":1}]', r"documents[0].'\udcff': is a key that is not valid Unicode"),
        (b'"min_score":NaN', "min_score: is NaN or infinite"),
        (b'"documents":[{"text":"a","bm25":-Infinity}]', "documents[0].bm25: is NaN or infinite"),
    ],
)
def test_a_value_that_json_forbids_is_located_and_the_identity_kept(field, message):
    result = decode(b'{%s,"id":9,"metadata":["\\ud83d\\ude00"]}' % field, 1, Limits())
    assert (result.error.code, result.id, result.metadata) == ("invalid_json", 9, ["😀"])
    assert result.error.message.startswith(message)


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"query": "q" * 2000}, "max_message_bytes"),
        ({"documents": ["a"] * 4}, "max_documents"),
        ({"documents": None, "texts": ["a"] * 4}, "max_documents"),
        ({"metadata": nested(64)}, "max_json_depth"),
        ({"metadata": nested(240)}, "max_json_depth"),
        ({"query": "\\", "metadata": [{}] * 300}, "max_json_containers"),
    ],
)
def test_limits(fields, limit):
    result = decoded(Limits(max_message_bytes=1000, max_documents=3, max_json_containers=300), **fields)
    assert (result.error.code, result.metadata) == ("too_large", None)
    assert limit in result.error.message


def test_a_request_at_the_limits_passes():
    assert isinstance(decoded(Limits(max_documents=3), documents=["a"] * 3, metadata=nested(63)), Request)


def test_brackets_in_text_are_not_containers():
    assert isinstance(decoded(Limits(max_json_containers=2), documents=['\\"[{' * 9, '"[[[']), Request)


def test_the_earlier_deadline_wins():
    assert decoded(deadline_ms=5000, deadline_at="1970-01-01T00:01:42Z").seconds_allowed(100) == 2
    assert decoded(deadline_ms=500, deadline_at="1970-01-01T00:01:42Z").seconds_allowed(100) == 0.5


def test_numbers_may_be_text_or_have_a_decimal_point():
    request = decoded(id=7.0, top_n=2.0, max_tokens_per_doc="64.0", deadline_ms="600", min_score="1e-05")
    expected = Request(id=7, **BASE, top_n=2, max_tokens_per_doc=64, deadline_ms=600, min_score=0.00001)
    assert request.to_json() == expected.to_json()


HALVES = st.lists(st.sampled_from(["\ud83d", "\ude00", "😀", "\\", "ud83d", "é", '"'])).map("".join)


@given(HALVES)
def test_half_an_emoji_in_any_string_becomes_one_replacement_character(text):
    def fields(text):
        documents = [text, {"id": text, "text": text, text: [text]}]
        return {"id": text, "query": f"q{text}", "documents": documents, "metadata": {text: text}}

    raw = json.dumps(fields(text)).encode()
    text = json.loads(raw)["id"]  # Two halves that meet are one emoji.
    expected = fields("".join("\ufffd" if "\ud800" <= each <= "\udfff" else each for each in text))
    for request in (decode(raw, 1, Limits()), build_request(**fields(text)), Request(**fields(text))):
        assert orjson.loads(request.to_json()) == expected


def test_text_in_too_many_values_is_refused_but_an_unread_embedding_is_not():
    numbers = [0] * (MAX_TEXT_VALUES + 1)
    assert decoded(documents=[{"text": numbers}]).error.code == "too_large"
    assert decoded(documents=[{"a": {"b": numbers}}], rank_fields=["a"]).error.code == "too_large"
    assert isinstance(decoded(documents=[{"text": ["a"], "embedding": numbers}]), Request)


def test_a_python_caller_cannot_pass_a_string_as_the_documents():
    with pytest.raises(ValueError, match="valid list"):
        build_request("q", "one passage")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "id", "x"]), inner),
    max_leaves=6,
)


@given(
    st.dictionaries(st.sampled_from([*Request.model_fields, "top_k", "candidates", "x"]), JSON, max_size=3)
)
def test_any_fields_give_a_request_that_survives_a_round_trip_or_an_error(fields):
    message = decoded(**fields)
    if isinstance(message, Request):
        assert decode(message.to_json(), None, Limits()) == message
    else:
        assert Result.model_validate_json(message.to_json()).error.message


WHOLE = orjson.dumps({"id": "i", "query": "é", "documents": [{"text": "a"}], "metadata": {"k": [1, "v"]}})
SPLICES = [
    rb"\ud800",
    rb"\udc00",
    rb"\u0000",
    b"\xff",
    b"NaN,",
    b"1e999,",
    b"9" * 5000,
    b"[" * 5000,
    b'"',
    b"}",
]


@settings(max_examples=500)
@given(
    st.lists(
        st.tuples(st.integers(0, len(WHOLE)), st.sampled_from(SPLICES) | st.binary(max_size=3)), max_size=3
    )
)
def test_any_bytes_give_an_answer_that_can_be_published(splices):
    raw = WHOLE
    for at, splice in splices:
        raw = raw[:at] + splice + raw[at:]
    message = decode(raw, 1, Limits())
    result = Result.unranked(message, "timeout", 0) if isinstance(message, Request) else message
    assert orjson.loads(result.to_json())["status"] == result.status


def test_a_number_too_large_to_come_back_is_refused():
    template = b'{"id": 7, "query": "q", "documents": [], "metadata": [%s]}'
    refusal = decode(template % b"1e999", 1, Limits())
    assert (refusal.id, refusal.error.message.partition(":")[0]) == (7, "metadata[0]")
    assert decode(template % b'"Infinity"', 1, Limits()).metadata == ["Infinity"]
