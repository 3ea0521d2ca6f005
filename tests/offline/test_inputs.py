import gzip
from pathlib import Path

import pytest

from rerankq import Request, RerankqError
from rerankq.offline.datasets import Collection, ErrorCollector, Source, read_qrels
from rerankq.offline.labels import query_hash
from rerankq_client.messages import document_text
from rerankq_client.settings import Limits

QRELS = {"q1": {"a": 2, "b": 0}, "q2": {"c": 1}}
RUN = ["q1 Q0 b 2 1.5 bm25", "q2 Q0 c 1 3 bm25", "q1 Q0 a 1 2.5 bm25"]
CORPUS = ['{"_id": "a", "title": "T", "text": "é"}', '{"id": "b", "contents": "bee"}', "c\tsea", "d\tunused"]
QUERIES = ["q1\tfirst", '{"_id": "q2", "text": "second"}']


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def clean(name, lines, header=None):
    Path(name).write_bytes("\n".join(lines).encode(errors="surrogateescape"))
    return name


def as_saved(name, lines, header):
    text = "\ufeff" + "\r\n\r\n".join([header, *lines]) + "\r\n  \r\n"
    Path(f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    return f"{name}.gz"


def pools(source, errors):
    return [(r.id, r.query, list(map(document_text, r.documents))) for r in source.read(Limits(), errors)]


@pytest.mark.parametrize("write", [clean, as_saved])
@pytest.mark.parametrize(
    ("header", "lines"),
    [
        ("qid iter docno rel", ["q1 0 a 2", "q1 0  b 0", "q2\tQ0\tc\t1.0"]),
        ("query-id\tcorpus-id\tscore", ["q1\ta\t2", "q1\tb\t0", "q2\tc\t1"]),
    ],
)
def test_qrels_of_trec_and_beir(write, header, lines):
    assert read_qrels(write("qrels", lines, header), errors := ErrorCollector()) == QRELS
    assert errors.exit_status == 0


@pytest.mark.parametrize(
    "bad", ["q1 a", "q1 0 z high", "q1 0 z nan", "q1 0 z 0.5", "q1 0 z 1e12", "\udcff 0 z 1"]
)
@pytest.mark.parametrize("place", [0, 2])
def test_a_bad_judgment_is_one_error_with_its_line(bad, place, capsys):
    lines = ["q1 0 a 2", "q1 0 b 0", "q2 0 c 1"]
    lines.insert(place, bad)
    assert read_qrels(clean("qrels", lines), errors := ErrorCollector()) == QRELS
    [error] = capsys.readouterr().err.splitlines()
    assert error.startswith(f"rerankq: qrels: line {place + 1}: ")
    assert errors.exit_status == 1


@pytest.mark.parametrize("write", [clean, as_saved])
def test_a_run_becomes_requests_in_order_of_score(write):
    files = (
        write("run", RUN, "qid Q0 docid rank score tag"),
        write("corpus", CORPUS, "id\ttext"),
        write("queries", QUERIES, "query_id\ttext"),
    )
    errors = ErrorCollector()
    assert pools(Source(*files), errors) == [("q1", "first", ["T é", "bee"]), ("q2", "second", ["sea"])]
    assert pools(Source(*files, pool=1, limit=1), errors) == [("q1", "first", ["T é"])]
    assert errors.exit_status == 0


def test_what_a_run_lacks_is_named_by_line_and_the_rest_go_on(capsys):
    run = clean("run", [*RUN, "q1 Q0 gone 3 1 bm25", "q3 Q0 a 1 1 bm25", "q1 a"])
    source = Source(run, clean("corpus", ['{"_id": "x"', *CORPUS, '{"_id": 1}']), clean("queries", QUERIES))
    assert [len(texts) for *_, texts in pools(source, ErrorCollector())] == [2, 1]
    places = [line.split(": ")[1:3] for line in capsys.readouterr().err.splitlines()]
    assert sorted(places) == [["corpus", "line 1"], ["corpus", "line 6"]] + [
        ["run", f"line {n}"] for n in (4, 5, 6)
    ]


def test_a_file_cut_short_is_an_error():
    Path("qrels.gz").write_bytes(gzip.compress(b"q1 0 a 1\n" * 100)[:-9])
    with pytest.raises(RerankqError, match=r"cannot read qrels\.gz"):
        read_qrels("qrels.gz", ErrorCollector())


@pytest.mark.parametrize(
    ("query_id", "document", "cause"),
    [
        ("other", {"id": "a", "text": "x"}, "none of the 1 requests"),
        ("q1", "no id", "no candidate has an id"),
    ],
)
def test_ids_that_match_nothing_are_an_error_and_not_a_score_of_zero(query_id, document, cause):
    with pytest.raises(RerankqError, match=cause):
        Collection.of([Request(id=query_id, query="q", documents=[document])], QRELS, 1, ErrorCollector())


def test_a_repeated_id_counts_once_and_plain_documents_go_by_index():
    requests = [Request(id=7, query=query, documents=["x", "y"]) for query in "ab"]
    collection = Collection.of(requests, {"7": {"1": 1}}, 1, errors := ErrorCollector())
    assert (collection.requests, errors.exit_status) == (requests[:1], 1)
    assert collection.relevance(requests[0]) == [False, True]


def test_the_hash_that_students_store_never_changes():
    # sha256(b"hello world")
    assert query_hash(" Ｈello,  WORLD?") == "b94d27b9934d3e08"
