"""A LangChain document compressor that ranks through Kafka."""

from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict

from rerankq_client.blocking import BlockingRerankClient
from rerankq_client.errors import RerankqError, needing_extra

with needing_extra("langchain", "RerankqCompressor"):
    from langchain_core.callbacks import Callbacks
    from langchain_core.documents import BaseDocumentCompressor, Document


class RerankqCompressor(BaseDocumentCompressor):
    """A document compressor that puts the best first. Apart from `client`, its fields are a request's."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    client: BlockingRerankClient
    top_n: int | None = None
    pipeline: str | None = None
    deadline_ms: float | None = None
    min_score: float | None = None
    min_score_ratio: float | None = None
    instruction: str | None = None

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> Sequence[Document]:
        """Returns copies, with `relevance_score` and `rerank_status` in their metadata. Raises if refused."""
        if not documents:
            return []
        candidates = [{"id": document.id, "text": document.page_content} for document in documents]
        options = self.model_dump(include=RerankqCompressor.model_fields.keys() - {"client"})
        result = self.client.rerank(query, candidates, **options)
        if result.error:
            raise RerankqError(f"{result.error.code}: {result.error.message}")
        return [
            _with_metadata(
                documents[each.index], relevance_score=each.relevance_score, rerank_status=result.status
            )
            for each in result.results
        ]


def _with_metadata(document: Document, **added: Any) -> Document:
    return document.model_copy(update={"metadata": document.metadata | added})
