"""Rerank search results: `RerankClient` through Kafka, `Reranker` in process."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rerankq.config import Config
    from rerankq.reranker import Reranker
    from rerankq_client import (
        BlockingRerankClient,
        Request,
        RerankClient,
        RerankqError,
        RerankTimeoutError,
        Result,
    )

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

_OWN_MODULES = {"Config": "rerankq.config", "Reranker": "rerankq.reranker"}


def __getattr__(name: str) -> object:
    # Imported on first use, so that a program loads only the part that it calls.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_OWN_MODULES.get(name, "rerankq_client")), name)
