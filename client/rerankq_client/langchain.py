"""A LangChain document compressor that ranks through Kafka."""

from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict

from rerankq_client.blocking import BlockingRerankClient
from rerankq_client.errors import RerankqError, needing_extra
from rerankq_client.messages import Ranked, Status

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
        """Returns copies, with the score, the status and any span in their metadata. Raises if refused."""
        if not documents:
            return []
        candidates = [{"id": document.id, "text": document.page_content} for document in documents]
        options = self.model_dump(include=RerankqCompressor.model_fields.keys() - {"client"})
        result = self.client.rerank(query, candidates, **options)
        if result.error:
            raise RerankqError(f"{result.error.code}: {result.error.message}")
        return [_with_result(documents[each.index], each, result.status) for each in result.results]


def _with_result(document: Document, ranked: Ranked, status: Status) -> Document:
    added: dict[str, Any] = {"relevance_score": ranked.relevance_score, "rerank_status": status}
    if ranked.span:
        added["rerank_span"] = ranked.span
    return document.model_copy(update={"metadata": document.metadata | added})
