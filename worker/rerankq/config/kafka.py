"""The settings for the cluster and its topics."""

from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from rerankq.config.section import Section

TOPIC_NAME = "[A-Za-z0-9._-]{1,249}"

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

    @model_validator(mode="after")
    def _keep_results_from_looping(self) -> Self:
        outputs = {self.results_topic, self.bulk_results_topic}
        if len({self.requests_topic, self.bulk_requests_topic, self.dlq_topic} - outputs) < 3:
            raise ValueError("the request topics and the dead-letter topic each need a name of their own")
        return self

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
