"""Rerank search results: `RerankClient` through Kafka, `Reranker` in process."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rerankq.blocking import BlockingRerankClient
    from rerankq.client import RerankClient
    from rerankq.config import Config
    from rerankq.errors import RerankqError, RerankTimeoutError
    from rerankq.messages import Request, Result
    from rerankq.reranker import Reranker

__all__ = [
    "BlockingRerankClient",
    "Config",
    "Request",
    "RerankClient",
    "RerankTimeoutError",
    "Reranker",
    "RerankqError",
    "Result",
]

_MODULES = {
    "BlockingRerankClient": "blocking",
    "Config": "config",
    "Request": "messages",
    "RerankClient": "client",
    "RerankTimeoutError": "errors",
    "Reranker": "reranker",
    "RerankqError": "errors",
    "Result": "messages",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that a program pays only for the half that it calls.
    if name not in _MODULES:
        raise AttributeError(f"module 'rerankq' has no attribute {name!r}")
    return getattr(import_module(f"rerankq.{_MODULES[name]}"), name)
