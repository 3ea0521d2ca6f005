import pyarrow as pa
import pytest

from benchmarks.texts import PASSAGES, QUERY
from tests.support.helpers import reranker_with


@pytest.mark.parametrize("stage", [{}, {"mode": "listwise"}, {"mode": "pairwise"}, {"mode": "setwise"}])
async def test_scores_come_in_input_order_in_any_mode(tiny, stage):
    documents = [PASSAGES[0], None, *PASSAGES[2:]]
    queries = pa.chunked_array([[QUERY, None], ["Trains", QUERY]])
    candidates = pa.array([documents, documents, [], None])
    async with reranker_with(tiny.settings("llama"), stage) as reranker:
        scores = await reranker.score_columns(queries, candidates)
        result = await reranker.rerank(QUERY, documents)
    expected = [ranked.relevance_score for ranked in sorted(result.results, key=lambda ranked: ranked.index)]
    assert scores.type == pa.list_(pa.float64())
    assert scores.to_pylist() == [expected, None, [], None]
    assert [score is None for score in expected] == [document is None for document in documents]


async def test_structs_are_documents_and_a_bad_row_is_named(tiny):
    async with reranker_with(tiny.settings("bert")) as reranker:
        structs = await reranker.score_columns(pa.array(["q"]), pa.array([[{"title": "a", "text": "b"}]]))
        assert structs == await reranker.score_columns(pa.array(["q"]), pa.array([["a b"]]))
        with pytest.raises(ValueError, match="row 1"):
            await reranker.score_columns(pa.array(["q", " "]), pa.array([["a"], ["b"]]))
        with pytest.raises(ValueError, match="2 queries, but 1 lists"):
            await reranker.score_columns(pa.array(["q", "r"]), pa.array([["a"]]))
