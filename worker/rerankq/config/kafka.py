"""The settings for the cluster and its topics."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, SecretStr, model_validator

from rerankq.config.section import Section

TOPIC_NAME = "[A-Za-z0-9._-]{1,249}"

TLS_KEYS = {"ssl_ca_file", "ssl_cert_file", "ssl_key_file", "ssl_key_password"}
SASL_KEYS = {"sasl_mechanism", "sasl_username", "sasl_password", "sasl_password_file"}

TopicName = Annotated[str, Field(pattern=f"^{TOPIC_NAME}$")]


class KafkaConfig(Section):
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
    def _keep_results_from_looping(self) -> Self:
        outputs = {self.results_topic, self.bulk_results_topic}
        if len({self.requests_topic, self.bulk_requests_topic, self.dlq_topic} - outputs) < 3:
            raise ValueError("the request topics and the dead-letter topic each need a name of their own")
        return self

    @model_validator(mode="after")
    def _fit_the_protocol(self) -> Self:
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
