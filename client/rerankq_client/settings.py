"""The settings that clients and workers share, and how settings are read from a file and the environment."""

import re
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from rerankq_client.errors import ConfigError, describe_problem
from rerankq_client.variables import PREFIX, check_variables

TOPIC_NAME = "[A-Za-z0-9._-]{1,249}"

TLS_KEYS = {"ssl_ca_file", "ssl_cert_file", "ssl_key_file", "ssl_key_password"}
SASL_KEYS = {"sasl_mechanism", "sasl_username", "sasl_password", "sasl_password_file"}
# A client may be given a worker's file, and ignores these tables in it.
WORKER_TABLES = {"worker", "monitoring", "cache", "profiles", "models", "pipelines"}

SecurityProtocol = Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]
# The security protocol that an address's scheme stands for, if any.
SCHEMES = {name: name for name in get_args(SecurityProtocol)} | {
    "KAFKA+SSL": "SSL",
    "KAFKA": None,
    "TCP": None,
}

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

    security_protocol: SecurityProtocol = "PLAINTEXT"
    ssl_ca_file: Path | None = None
    ssl_cert_file: Path | None = None
    ssl_key_file: Path | None = None
    ssl_key_password: SecretStr | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    sasl_username: str | None = None
    sasl_password: SecretStr | None = None
    sasl_password_file: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_schemes(cls, table: Any) -> Any:
        """Takes the scheme off an address such as SSL://host:9093, as the default `security_protocol`."""
        servers = table.get("bootstrap_servers") if isinstance(table, dict) else None
        if isinstance(servers, list | tuple):
            servers = ",".join(map(str, servers))
        if not isinstance(servers, str):
            return table
        addresses, protocols = [], set()
        for server in re.findall(r"[^,\s]+", servers):
            scheme, _, address = server.rpartition("://")
            if "@" in server or (scheme and scheme.upper() not in SCHEMES):
                schemes = ", ".join(f"{name}://" for name in get_args(SecurityProtocol))
                raise ValueError(f"each of 'bootstrap_servers' is host:port, alone or after one of {schemes}")
            addresses.append(address.rstrip("/"))
            if protocol := SCHEMES.get(scheme.upper()):
                protocols.add(protocol)
        if len(protocols) > 1:
            raise ValueError(f"'bootstrap_servers' mixes {' and '.join(sorted(protocols))}; keep one of them")
        table = table | {"bootstrap_servers": ",".join(addresses)}
        for protocol in protocols:
            if (configured := table.setdefault("security_protocol", protocol)) != protocol:
                raise ValueError(
                    f"'bootstrap_servers' says {protocol}, but 'security_protocol' is {configured}"
                )
        return table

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
        env_prefix=PREFIX, env_nested_delimiter="__", extra="forbid", hide_input_in_errors=True
    )

    kafka: KafkaConfig = KafkaConfig()
    limits: Limits = Limits()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_variables(cls, settings: Any) -> Any:
        tables: dict[str, set[str]] = {}
        named_tables: dict[str, set[str]] = {}
        for name, field in cls.model_fields.items():
            kind = named_tables if get_origin(field.annotation) is dict else tables
            kind[name.upper()] = {key.upper() for key in _keys_in(field.annotation)}
        check_variables(
            tables, named_tables, [name.upper() for name in WORKER_TABLES - set(cls.model_fields)]
        )
        return settings

    @classmethod
    def load(cls, source: Self | Path | str | None = None, *, bootstrap_servers: str | None = None) -> Self:
        """Copies a configuration, or reads a TOML file, whose settings RERANKQ_* variables override."""
        kafka = {"bootstrap_servers": bootstrap_servers} if bootstrap_servers else {}
        try:
            if not isinstance(source, ClientConfig):
                return cls._read(source, {"kafka": kafka} if kafka else {})
            config = source.model_copy(deep=True)
            if kafka:
                config.kafka = KafkaConfig.model_validate(config.kafka.model_dump(exclude_unset=True) | kafka)
            return config
        except ValidationError as error:
            # Not chained, since pydantic's own message quotes values, and some are secrets.
            problems = "; ".join(map(describe_problem, error.errors()))
            raise ConfigError(f"invalid configuration: {problems}") from None
        except SettingsError as error:
            raise ConfigError(f"invalid RERANKQ_* variable: {error}") from None
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {source}: {error}") from error

    @classmethod
    def _read(cls, path: Path | str | None, flags: dict[str, Any]) -> Self:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig")) if path else {}
        # Checked here, since pydantic-settings would take a key such as _env_file as an option.
        if unknown := sorted(tables.keys() - cls.model_fields.keys() - WORKER_TABLES):
            raise ConfigError(f"invalid configuration: {unknown[0]}: unknown key")
        own_tables = {name: table for name, table in tables.items() if name in cls.model_fields}
        config = cls.__new__(cls)
        # Not the class's own constructor, which would merge the variables again, and reorder the tables.
        BaseModel.__init__(config, **_overridden(_overridden(own_tables, EnvSettingsSource(cls)()), flags))
        return config


def _keys_in(annotation: Any) -> Iterator[str]:
    """The keys of every kind of table that a type allows."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield from annotation.model_fields
    for argument in get_args(annotation):
        yield from _keys_in(argument)


def _overridden(settings: Any, overrides: Any) -> Any:
    if not (isinstance(settings, dict) and isinstance(overrides, dict)):
        return overrides
    return settings | {key: _overridden(settings.get(key), value) for key, value in overrides.items()}
