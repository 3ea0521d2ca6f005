"""Failures that a user can act on. Each message names its cause, and the commands print it as one line."""


class RerankqError(Exception):
    """The base of every error that rerankq raises on purpose."""


def on_one_line(error: BaseException) -> str:
    """A library's message, for quoting in one of ours."""
    return " ".join(str(error).split())


class ConfigError(RerankqError):
    """The configuration is unreadable or contradicts itself."""


class ModelError(RerankqError):
    """A model cannot be loaded, or failed its start-up checks."""


class DeviceError(RerankqError):
    """A device was lost, or a forward pass on it never ended. Only a new process can use it again."""


class MissingExtraError(RerankqError, ImportError):
    """An optional library is not installed."""


class BrokerError(RerankqError):
    """Kafka cannot be started or reached, or refused an operation."""


class RerankTimeoutError(RerankqError, TimeoutError):
    """No result came in time. The request stays in Kafka, and a worker may still answer it."""
