"""Turns the security settings into aiokafka's options."""

import logging
import ssl
from typing import Any

from aiokafka.helpers import create_ssl_context
from aiokafka.protocol.admin import SaslAuthenticateRequest

from rerankq.config import KafkaConfig
from rerankq.errors import ConfigError


def security_options(kafka: KafkaConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"security_protocol": kafka.security_protocol}
    if kafka.uses_tls:
        options["ssl_context"] = _tls_context(kafka)
    if kafka.uses_sasl:
        logging.getLogger("aiokafka.conn").addFilter(_holds_no_password)
        options |= {
            "sasl_mechanism": kafka.sasl_mechanism,
            "sasl_plain_username": kafka.sasl_username,
            "sasl_plain_password": _sasl_password(kafka),
        }
    return options


def _tls_context(kafka: KafkaConfig) -> Any:
    files = {"cafile": kafka.ssl_ca_file, "certfile": kafka.ssl_cert_file, "keyfile": kafka.ssl_key_file}
    # With no password at all, OpenSSL would ask for one on the terminal.
    password = kafka.ssl_key_password.get_secret_value() if kafka.ssl_key_password else ""
    try:
        return create_ssl_context(**files, password=password)
    except OSError as error:
        named = ", ".join(str(path) for path in files.values() if path)
        is_unparsed = isinstance(error, ssl.SSLError)
        cause = (
            "they must be PEM, with the key's right kafka.ssl_key_password" if is_unparsed else error.strerror
        )
        raise ConfigError(f"cannot load the TLS files {named}: {cause}") from error


def _sasl_password(kafka: KafkaConfig) -> str:
    if path := kafka.sasl_password_file:
        try:
            return path.read_text(encoding="utf-8-sig").rstrip("\n")
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot read kafka.sasl_password_file, {path}: {type(error).__name__}"
            ) from None
    return kafka.sasl_password.get_secret_value() if kafka.sasl_password else ""


def _holds_no_password(line: logging.LogRecord) -> bool:
    """At the debug level, which is a host program's to choose, aiokafka logs every request whole."""
    return all(getattr(part, "API_KEY", None) != SaslAuthenticateRequest.API_KEY for part in line.args or ())
