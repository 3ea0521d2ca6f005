import gzip
import io
import json

import pytest

from rerankq import RerankqError, Result
from rerankq.request_files import open_input, read_requests
from rerankq_client.settings import Limits

REQUESTS = [{"query": f'q{n} ]}}, "[{{\\', "documents": ["a\u2028b", {"text": "é"}]} for n in range(3)]
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]


def read(text):
    return list(read_requests(io.BytesIO(text.encode() if isinstance(text, str) else text), Limits()))


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
        json.dumps(REQUESTS),
        "\ufeff\n" + json.dumps(REQUESTS, indent=2).replace("\n", "\r\n"),
        "[" + ",\n".join(LINES) + "]",
        "\n".join(json.dumps(request, indent=2) for request in REQUESTS),
        "\n".join(json.dumps(request, indent=0) for request in REQUESTS),
    ],
    ids=[
        "lines",
        "windows",
        "array",
        "pretty array",
        "array by lines",
        "pretty objects",
        "unindented objects",
    ],
)
def test_every_layout_reads_the_same(text):
    assert [request.model_dump(include={"query", "documents"}) for request in read(text)] == REQUESTS


def test_one_request_with_a_document_on_each_line():
    [request] = read('{"query": "q", "documents": [\n{"text": "a"},\n{"text": "b"}\n]}')
    assert len(request.documents) == 2


def test_gzip(tmp_path):
    (path := tmp_path / "requests.jsonl.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))
    assert [request.id for request in read_requests(open_input(str(path)), Limits())] == [1, 2, 3]


def test_the_default_id_is_the_line_on_which_a_request_starts():
    assert [request.id for request in read(f"\n{LINES[0]}\n\n{LINES[1]}")] == [2, 4]
    assert [request.id for request in read("[\n" + ",\n".join(LINES) + "\n]")] == [2, 3, 4]


def test_requests_that_share_a_line_get_different_ids():
    assert [request.id for request in read(json.dumps(REQUESTS))] == [1, 2, 3]


@pytest.mark.parametrize(
    "bad", ['{"query": "q", "documents": [', "{", "not json", "[1, 2]", '{"query": "unclosed']
)
@pytest.mark.parametrize("position", [0, 1, 3])
def test_a_bad_line_gives_one_error_and_spoils_no_other(bad, position):
    messages = read("\n".join([*LINES[:position], bad, *LINES[position:]]))
    assert [isinstance(message, Result) for message in messages] == [at == position for at in range(4)]
    assert messages[position].error.message.startswith(f"line {position + 1}: ")


def test_a_bad_element_spoils_no_other():
    messages = read(json.dumps([REQUESTS[0], 7, {"query": "q"}, REQUESTS[1]], indent=1))
    assert [isinstance(message, Result) for message in messages] == [False, True, True, False]


@pytest.mark.parametrize("in_array", [False, True])
@pytest.mark.parametrize("lost", ["\n  ]", "\n}"])
def test_a_bracket_left_open_in_a_pretty_file_spoils_no_other_request(in_array, lost):
    first, second, third = (json.dumps(request, indent=2) for request in REQUESTS)
    pieces = [first, second.replace(lost, ""), third]
    messages = read("[\n" + ",\n".join(pieces) + "]" if in_array else "\n".join(pieces))
    assert [isinstance(message, Result) for message in messages] == [False, True, False]
    assert messages[1].error.message.startswith(f"line {10 + in_array}: ")


@pytest.mark.parametrize("text", ["", " \n", "[]", "[\n]\n"])
def test_nothing(text):
    assert read(text) == []


@pytest.mark.parametrize(
    ("content", "message"), [(LINES[0].encode("utf-16"), "UTF-16"), (f"[{LINES[0]},", "cut short")]
)
def test_an_unreadable_file_names_the_cause(content, message):
    with pytest.raises(RerankqError, match=message):
        read(content)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_syntax_error_in_an_array_spoils_no_other_request(indent):
    messages = read(json.dumps(REQUESTS, indent=indent).replace('"q1', "q1"))
    assert [isinstance(message, Result) for message in messages] == [False, True, False]


def test_a_file_with_too_many_syntax_errors_is_refused():
    with pytest.raises(RerankqError, match="line 102: the file has over 100 syntax errors"):
        read("[\n" + '{"query": oops},\n' * 10_000 + "]")


@pytest.mark.parametrize(
    ("text", "are_errors"),
    [
        ('[{"query":"a","documents":["x",]},{"documents":[{"text":"t"}],"query":"b"}]', [True, False]),
        ('[{"query":"a","documents":["x",],"metadata":{"query":"raw"}}]', [True]),
        (
            '[{"query":"a","documents":[{"text":x}]},{"query":b},{"query":"c","documents":[]}]',
            [True, True, False],
        ),
        ('[{"query":"a","documents":[]}]\n[{"query":"b","documents":[]}]', [False, False]),
    ],
    ids=["sorted keys", "a query in metadata", "two errors", "two arrays"],
)
def test_each_request_of_an_array_gets_exactly_one_result(text, are_errors):
    assert [isinstance(message, Result) for message in read(text)] == are_errors
