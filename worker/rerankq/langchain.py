"""The LangChain document compressor, which is part of the client package."""

from rerankq_client.langchain import RerankqCompressor

__all__ = ["RerankqCompressor"]
