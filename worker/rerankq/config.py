"""Every setting, with its default and the rules between them."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from rerankq.decoding import Limits
from rerankq.messages import Fraction
from rerankq.prompt_formats import Mode, Profile, Readout

DEFAULT_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
TOPIC_NAME = "[A-Za-z0-9._-]{1,249}"

MAX_ALL_PAIRS_DEPTH = 100
LOCAL_ONLY = {"device", "precision", "batch_tokens"}
REMOTE_ONLY = {"api_key", "tokenizer", "max_qps", "max_retries", "timeout_seconds", "params"}
MODE_KEYS = {
    "pointwise": {"max_chunks_per_doc", "fallback_score"},
    "listwise": {"window_size", "stride", "sweeps"},
    "pairwise": {"all_pairs", "top_k"},
    "setwise": {"set_size", "top_k"},
}

Precision = Literal["auto", "fp32", "bf16", "fp16"]
TopicName = Annotated[str, Field(pattern=f"^{TOPIC_NAME}$")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def _refuse(self, keys: set[str], where: str) -> None:
        """A key that would have no effect is a mistake, like an unknown one."""
        for key in sorted(keys):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{key}' does not apply to {where}")


class KafkaConfig(_Section):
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


class WorkerConfig(_Section):
    max_in_flight: PositiveInt = 512
    max_bulk_in_flight: PositiveInt = 64
    max_in_flight_bytes: PositiveInt = 128 * 2**20
    drain_ms: NonNegativeFloat = 2000
    publish_margin_ms: NonNegativeFloat = 40
    http_host: str = "127.0.0.1"
    http_port: Annotated[int, Field(ge=1, le=65535)] | None = None


class CacheConfig(_Section):
    enabled: bool = True
    max_entries: PositiveInt = 200_000
    ttl_seconds: PositiveFloat = 3600
    redis_url: SecretStr | None = None
    redis_timeout_ms: PositiveFloat = 50


class ModelConfig(_Section):
    model: str = DEFAULT_MODEL
    revision: str | None = None
    profile: str | None = None
    context_tokens: PositiveInt | None = None
    max_concurrency: PositiveInt = 16
    scripts: list[str] | None = None
    self_check: bool = True

    device: str = "auto"
    precision: Precision = "auto"
    batch_tokens: PositiveInt | None = None

    base_url: Annotated[str, Field(pattern="^https?://")] | None = None
    api_key: SecretStr | None = None
    tokenizer: str | None = None
    max_qps: PositiveFloat | None = None
    max_retries: int = Field(default=2, ge=0)
    timeout_seconds: PositiveFloat = 30
    params: dict[str, Any] = {}

    @model_validator(mode="after")
    def _is_local_or_remote(self) -> Self:
        if self.base_url and "model" not in self.model_fields_set:
            raise ValueError("'base_url' needs 'model', the name that the server knows")
        if self.base_url:
            self._refuse(LOCAL_ONLY, "a model with a base_url")
        else:
            self._refuse(REMOTE_ONLY, "a model with no base_url")
        return self


class StageConfig(_Section):
    use: str
    name: str = ""
    mode: Mode = "pointwise"
    readout: Readout | None = None
    depth: PositiveInt | None = None
    hint: str | list[str] = []
    max_query_tokens: PositiveInt = 256
    max_document_tokens: PositiveInt = 512
    other_languages: str | None = None

    max_chunks_per_doc: PositiveInt = 1
    fallback_score: Fraction | None = None
    window_size: int = Field(default=20, ge=2, le=100)
    stride: PositiveInt = 10
    sweeps: PositiveInt = 1
    all_pairs: bool = False
    top_k: PositiveInt = 10
    set_size: int = Field(default=4, ge=2, le=100)

    @model_validator(mode="after")
    def _suits_its_mode(self) -> Self:
        self.name = self.name or self.use
        self._refuse(set().union(*MODE_KEYS.values()) - MODE_KEYS[self.mode], f"a {self.mode} stage")
        if "stride" not in self.model_fields_set and self.mode == "listwise":
            self.stride = min(self.stride, self.window_size // 2)
        if self.stride > self.window_size:
            raise ValueError("'stride' may not exceed 'window_size', or candidates would be skipped")
        if self.all_pairs:
            self._refuse({"top_k"}, "all_pairs")
            self.depth = self.depth or MAX_ALL_PAIRS_DEPTH
            if self.depth > MAX_ALL_PAIRS_DEPTH:
                raise ValueError(
                    f"all_pairs grows with the square of 'depth', so that is {MAX_ALL_PAIRS_DEPTH} at most"
                )
        return self

    @property
    def group_size(self) -> int:
        """The most passages in one prompt."""
        return {"pointwise": 1, "pairwise": 2, "setwise": self.set_size, "listwise": self.window_size}[
            self.mode
        ]

    @property
    def models(self) -> list[str]:
        """The models that may serve this stage, in order of preference."""
        return [self.use, self.other_languages] if self.other_languages else [self.use]


class PipelineConfig(_Section):
    stages: list[StageConfig] = Field(min_length=1)
    deadline_ms: PositiveFloat | None = None
    min_score: Fraction | None = None
    min_score_ratio: Fraction | None = None

    @model_validator(mode="after")
    def _has_coherent_stages(self) -> Self:
        if len({stage.name for stage in self.stages}) < len(self.stages):
            raise ValueError("two stages have the same name; give one a 'name' of its own")
        if self.floor_stage is None:
            self._refuse({"min_score", "min_score_ratio"}, "a pipeline with no pointwise stage")
        return self

    @property
    def floor_stage(self) -> str | None:
        """The name of the last pointwise stage, whose scores the floor goes by."""
        return next((stage.name for stage in reversed(self.stages) if stage.mode == "pointwise"), None)


class Config(BaseSettings):
    """All settings. Arguments are read like the file's contents, so RERANKQ_* variables override them."""

    model_config = SettingsConfigDict(env_prefix="RERANKQ_", env_nested_delimiter="__", extra="forbid")

    kafka: KafkaConfig = KafkaConfig()
    worker: WorkerConfig = WorkerConfig()
    limits: Limits = Limits()
    cache: CacheConfig = CacheConfig()
    profiles: dict[str, Profile] = {}
    models: dict[str, ModelConfig] = {}
    pipelines: dict[str, PipelineConfig] = {}

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings

    @model_validator(mode="after")
    def _complete_pipelines(self) -> Self:
        self.models = self.models or {"default": ModelConfig()}
        if not self.pipelines:
            if len(self.models) > 1:
                raise ValueError("with several models, [pipelines.default] must say which to use")
            self.pipelines = {"default": PipelineConfig(stages=[StageConfig(use=next(iter(self.models)))])}
        if unknown := [name for name in self.models_in_use if name not in self.models]:
            raise ValueError(f"a stage uses the model {unknown[0]!r}, but the models are {list(self.models)}")
        return self

    @property
    def models_in_use(self) -> list[str]:
        stages = [stage for pipeline in self.pipelines.values() for stage in pipeline.stages]
        return list(dict.fromkeys(name for stage in stages for name in stage.models))
