"""Clients that send requests to rerankq's workers through Kafka."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rerankq_client.blocking import BlockingRerankClient
    from rerankq_client.client import RerankClient
    from rerankq_client.errors import RerankqError, RerankTimeoutError
    from rerankq_client.messages import Request, Result
    from rerankq_client.settings import ClientConfig

__all__ = [
    "BlockingRerankClient",
    "ClientConfig",
    "Request",
    "RerankClient",
    "RerankTimeoutError",
    "RerankqError",
    "Result",
]

_MODULES = {
    "BlockingRerankClient": "blocking",
    "ClientConfig": "settings",
    "Request": "messages",
    "RerankClient": "client",
    "RerankTimeoutError": "errors",
    "RerankqError": "errors",
    "Result": "messages",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that a program that needs only the messages does not load aiokafka.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
