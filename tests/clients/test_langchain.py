import asyncio
import importlib
import sys

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore

from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT
from rerankq import BlockingRerankClient, Reranker, RerankqError
from rerankq.langchain import RerankqCompressor
from tests.support.kafka import running_worker

DOCUMENTS = [Document(IRRELEVANT), Document(RELEVANT, id="kb-4", metadata={"page": 7})]


async def test_it_reranks_what_a_retriever_found(config):
    store = InMemoryVectorStore.from_documents(DOCUMENTS, DeterministicFakeEmbedding(size=4))
    async with Reranker(config) as reranker, running_worker(config, reranker):
        with BlockingRerankClient(config=config) as client:
            compressor = RerankqCompressor(client=client, top_n=1)
            retrieve = {"documents": store.as_retriever(), "query": RunnablePassthrough()}
            chain = retrieve | RunnableLambda(lambda found: compressor.compress_documents(**found))
            (best,) = await asyncio.to_thread(chain.invoke, QUERY)
            passed = await RerankqCompressor(client=client, min_score=0.01).acompress_documents(
                DOCUMENTS, QUERY
            )
            page = Document(f"{IRRELEVANT} " * 200 + RELEVANT)
            (long,) = await compressor.acompress_documents([page], QUERY)
            with pytest.raises(RerankqError, match="unknown_pipeline"):
                await RerankqCompressor(client=client, pipeline="nope").acompress_documents(DOCUMENTS, QUERY)
    assert (best.id, best.page_content) == ("kb-4", RELEVANT)
    assert best.metadata == {"page": 7, "rerank_status": "ok", "relevance_score": pytest.approx(1, abs=0.5)}
    assert [document.id for document in passed] == ["kb-4"]
    assert RELEVANT in page.page_content[slice(*long.metadata["rerank_span"])]
    assert DOCUMENTS[1].metadata == {"page": 7}


def test_past_its_deadline_the_order_of_the_retriever_stands(config):
    with BlockingRerankClient(config=config) as client:
        kept = RerankqCompressor(client=client, deadline_ms=50).compress_documents(DOCUMENTS, QUERY)
        assert RerankqCompressor(client=client).compress_documents([], QUERY) == []
        with pytest.raises(ValueError, match="top_m"):
            RerankqCompressor(client=client, top_m=1)
    assert [document.page_content for document in kept] == [IRRELEVANT, RELEVANT]
    assert kept[0].metadata == {"relevance_score": None, "rerank_status": "fallback"}


def test_without_langchain_the_import_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "rerankq.langchain")
    monkeypatch.delitem(sys.modules, "rerankq_client.langchain")
    monkeypatch.setitem(sys.modules, "langchain_core.callbacks", None)
    with pytest.raises(ImportError, match=r"pip install .*'rerankq\[langchain\]'") as raised:
        importlib.import_module("rerankq.langchain")
    assert sys.executable in str(raised.value)
