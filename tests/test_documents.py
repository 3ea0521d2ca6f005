"""What is read of a document, in each shape that people send."""

import pytest
from langchain_core.documents import Document
from langchain_core.load import dumpd

from rerankq import Request, Result

LANGCHAIN = Document("x", id="a", metadata={"title": "unread"})


def read(document, **options):
    request = Request(query="q", documents=[document, "another"], return_documents=True, **options)
    ranked = next(each for each in Result.unranked(request, "timeout", 0).results if each.index == 0)
    assert repr(ranked.document) == repr(document)
    return *request.title_and_text(request.documents[0]), ranked.id


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"title": "T", "text": "x", "id": 1}, ("T", "x", 1)),
        ({"title": "T", "text": None}, ("T", "", None)),
        ({"text": "x", "content": "unread", "fields": {"title": "unread", "id": 1}}, ("", "x", None)),
        ({"_id": "a", "_score": None, "_source": {"id": 1, "title": "T", "content": "x"}}, ("T", "x", "a")),
        ({"_id": "a", "_source": {"title": "T"}, "fields": {"text": ["x", "y"]}}, ("T", "x\ny", "a")),
        (LANGCHAIN.model_dump(), ("", "x", "a")),
        (dumpd(LANGCHAIN), ("", "x", "a")),
        ({"pageContent": "x", "metadata": {}}, ("", "x", None)),
        ({"id": "a", "content": "x", "blob": None, "score": 0.1, "embedding": [0.5]}, ("", "x", "a")),
        ({"node": {"id_": "a", "text": "x"}, "score": 0.1}, ("", "x", "a")),
        ({"id_": "a", "text_resource": {"text": "x", "mimetype": "text/plain"}}, ("", "x", "a")),
        ({"content": [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]}, ("", "x\ny", None)),
        ({"title": 1984, "text": ["x", None, " ", [2.5], True], "id": 2.0}, ("1984", "x\n2.5", 2)),
        ({"text": {"en": "x"}, "id": {"$oid": "f"}}, ("", "x", None)),
        ({"text": float("nan"), "id": True}, ("", "", None)),
        ({"_source": "odd", "image": "i.png"}, ("", "", None)),
        (["x", "y"], ("", "x\ny", None)),
        (True, ("", "", None)),
    ],
)
def test_shapes(document, expected):
    assert read(document) == expected


@pytest.mark.parametrize(
    ("rank_fields", "document", "expected"),
    [
        (["b", "absent", "a", "b"], {"a": "x", "b": "y", "title": "unread", "text": "unread"}, ("", "y\nx")),
        (["title", "body"], {"title": "T", "body": "x"}, ("T", "x")),
        (["body", "title"], {"title": "T", "body": "x"}, ("", "x\nT")),
        (["title"], {"title": "T"}, ("", "T")),
        (["meta.title", "content"], {"meta": {"title": "T"}, "content": "x"}, ("T", "x")),
        (["posts.body"], {"posts": [{"body": "x"}, 1, {}, {"body": ["y"]}]}, ("", "x\ny")),
        (["a.b", "c.d.e"], {"_source": {"a": {"b": "x"}}, "fields": {"c.d": [{"e": [1]}]}}, ("", "x\n1")),
        (["_source.body"], {"_source": {"body": "x"}}, ("", "x")),
        (["body"], {"_source": {"body": "x"}, "fields": {"body": ["x"]}}, ("", "x")),
        (["body.inside"], {"body": "x"}, ("", "")),
        (["body"], "x", ("", "x")),
        ([], {"text": "x"}, ("", "x")),
    ],
)
def test_rank_fields(rank_fields, document, expected):
    assert read(document, rank_fields=rank_fields)[:2] == expected
