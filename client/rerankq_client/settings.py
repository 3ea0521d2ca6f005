"""The settings that clients and workers share, and how settings are read from a file and the environment."""

import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from rerankq_client.errors import ConfigError, describe_problem

TOPIC_NAME = "[A-Za-z0-9._-]{1,249}"

TLS_KEYS = {"ssl_ca_file", "ssl_cert_file", "ssl_key_file", "ssl_key_password"}
SASL_KEYS = {"sasl_mechanism", "sasl_username", "sasl_password", "sasl_password_file"}
# A client may be given a worker's file, and ignores these tables in it.
WORKER_TABLES = {"worker", "monitoring", "cache", "profiles", "models", "pipelines"}

TopicName = Annotated[str, Field(pattern=f"^{TOPIC_NAME}$")]


class Section(BaseModel):
    """A table in the configuration file."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def _refuse(self, keys: set[str], where: str) -> None:
        """Raises if one of `keys` was changed from its default, since it would have no effect."""
        for key in sorted(keys):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{key}' does not apply to {where}")


class KafkaConfig(Section):
    """The `[kafka]` table: the cluster, its topics and its security."""

    bootstrap_servers: str = "localhost:9092"
    group_id: str = "rerankq"
    requests_topic: TopicName = "rerank.requests"
    results_topic: TopicName = "rerank.results"
    bulk_requests_topic: TopicName = "rerank.requests.bulk"
    bulk_results_topic: TopicName = "rerank.results.bulk"
    dlq_topic: TopicName = "rerank.dlq"
    reply_topics: list[str] | None = None
    partitions: PositiveInt = 24
    session_timeout_ms: int = Field(default=10_000, ge=1000)

    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    ssl_ca_file: Path | None = None
    ssl_cert_file: Path | None = None
    ssl_key_file: Path | None = None
    ssl_key_password: SecretStr | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    sasl_username: str | None = None
    sasl_password: SecretStr | None = None
    sasl_password_file: Path | None = None

    @model_validator(mode="after")
    def _check_topic_names(self) -> Self:
        # Otherwise a worker would consume its own output.
        outputs = {self.results_topic, self.bulk_results_topic}
        if len({self.requests_topic, self.bulk_requests_topic, self.dlq_topic} - outputs) < 3:
            raise ValueError("the request topics and the dead-letter topic each need a name of their own")
        return self

    @model_validator(mode="after")
    def _check_security_keys(self) -> Self:
        # Credentials that were silently ignored would leave a connection less safe than it looks.
        unused = (set() if self.uses_tls else TLS_KEYS) | (set() if self.uses_sasl else SASL_KEYS)
        self._refuse(unused, f"the security_protocol {self.security_protocol}")
        if not self.ssl_cert_file:
            self._refuse({"ssl_key_file", "ssl_key_password"}, "a client with no ssl_cert_file")
        if self.uses_sasl and not (
            self.sasl_username and bool(self.sasl_password) != bool(self.sasl_password_file)
        ):
            raise ValueError("SASL needs 'sasl_username', and either 'sasl_password' or 'sasl_password_file'")
        return self

    @property
    def uses_tls(self) -> bool:
        return self.security_protocol.endswith("SSL")

    @property
    def uses_sasl(self) -> bool:
        return self.security_protocol.startswith("SASL")

    def topics(self, *, bulk: bool) -> tuple[str, str]:
        """The requests topic and the results topic of one kind of traffic."""
        if bulk:
            return self.bulk_requests_topic, self.bulk_results_topic
        return self.requests_topic, self.results_topic

    def allows_reply_to(self, topic: str) -> bool:
        if topic in (self.requests_topic, self.bulk_requests_topic, self.dlq_topic):
            return False
        default = [self.results_topic, f"{self.results_topic}.*"]
        patterns = default if self.reply_topics is None else self.reply_topics
        return any(fnmatchcase(topic, pattern) for pattern in patterns)


class Limits(Section):
    """The `[limits]` table: what a request may not exceed."""

    max_message_bytes: PositiveInt = 16 * 2**20
    max_documents: PositiveInt = 10_000
    max_json_depth: int = Field(default=64, ge=3, le=128)
    max_json_containers: PositiveInt = 200_000


class ClientConfig(BaseSettings):
    """The settings that a client needs. Arguments override RERANKQ_* variables."""

    model_config = SettingsConfigDict(
        env_prefix="RERANKQ_", env_nested_delimiter="__", extra="forbid", hide_input_in_errors=True
    )

    kafka: KafkaConfig = KafkaConfig()
    limits: Limits = Limits()

    @classmethod
    def load(cls, source: Self | Path | str | None = None, *, bootstrap_servers: str | None = None) -> Self:
        """Copies a configuration, or reads a TOML file, whose settings RERANKQ_* variables override."""
        config = source.model_copy(deep=True) if isinstance(source, ClientConfig) else cls._read(source)
        if bootstrap_servers:
            config.kafka.bootstrap_servers = bootstrap_servers
        return config

    @classmethod
    def _read(cls, path: Path | str | None) -> Self:
        try:
            tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig")) if path else {}
            # Checked here, since pydantic-settings would take a key such as _env_file as an option.
            if unknown := sorted(tables.keys() - cls.model_fields.keys() - WORKER_TABLES):
                raise ConfigError(f"invalid configuration: {unknown[0]}: unknown key")
            own_tables = {name: table for name, table in tables.items() if name in cls.model_fields}
            config = cls.__new__(cls)
            # Not the class's own constructor, which would merge the variables again, and reorder the tables.
            BaseModel.__init__(config, **_overridden(own_tables, EnvSettingsSource(cls)()))
            return config
        except ValidationError as error:
            # Not chained, since pydantic's own message quotes values, and some are secrets.
            problems = "; ".join(map(describe_problem, error.errors()))
            raise ConfigError(f"invalid configuration: {problems}") from None
        except SettingsError as error:
            raise ConfigError(f"invalid RERANKQ_* variable: {error}") from None
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {path}: {error}") from error


def _overridden(settings: Any, overrides: Any) -> Any:
    if not (isinstance(settings, dict) and isinstance(overrides, dict)):
        return overrides
    return settings | {key: _overridden(settings.get(key), value) for key, value in overrides.items()}
