"""A worker's settings, with their defaults and the rules between them.

The `[kafka]` and `[limits]` tables, and the reading of files and variables, are in `rerankq_client.settings`.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from rerankq.prompt_formats import Mode, Profile, Readout
from rerankq_client.errors import ConfigError
from rerankq_client.messages import Fraction
from rerankq_client.settings import ClientConfig, Section

DEFAULT_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
MAX_ALL_PAIRS_DEPTH = 100
WINNER_WINDOW_QUERIES = 5000

Precision = Literal["auto", "fp32", "bf16", "fp16", "int8", "fp8"]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], BeforeValidator(lambda name: str(name).lower())
]


class WorkerConfig(Section):
    """The `[worker]` table."""

    max_in_flight: PositiveInt = 512
    max_bulk_in_flight: PositiveInt = 64
    max_in_flight_bytes: PositiveInt = 128 * 2**20
    max_crashes_alone: PositiveInt = 2
    drain_ms: NonNegativeFloat = 25_000
    publish_margin_ms: NonNegativeFloat = 40
    http_host: str = "127.0.0.1"
    http_port: Annotated[int, Field(ge=1, le=65535)] | None = None


class MonitoringConfig(Section):
    """The `[monitoring]` table."""

    log_level: LogLevel = "info"
    result_logs_per_second: NonNegativeInt = 50
    suspicious_wins: int = Field(default=50, ge=2, le=WINNER_WINDOW_QUERIES)
    tracing: bool = False


class CacheConfig(Section):
    """The `[cache]` table."""

    enabled: bool = True
    max_entries: PositiveInt = 200_000
    ttl_seconds: PositiveFloat = 3600
    redis_url: SecretStr | None = None
    redis_timeout_ms: PositiveFloat = 50


# Models: one class for each back end


class BaseModelConfig(Section):
    """The keys that every `[models.NAME]` table may have."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    profile: str | None = None
    context_tokens: PositiveInt | None = None
    max_concurrency: PositiveInt = 16
    timeout_seconds: PositiveFloat = 30
    scripts: list[str] | None = None
    languages: list[str] | None = None
    self_check: bool = True


class LocalModelConfig(BaseModelConfig):
    """A model that runs in the worker's process."""

    device: str = "auto"
    precision: Precision = "auto"
    batch_tokens: PositiveInt | None = None
    compile: bool = True
    cached_words: NonNegativeInt = 300_000


class RemoteModelConfig(BaseModelConfig):
    """The keys of every model behind a server."""

    base_url: Annotated[str, Field(pattern="^https?://")]
    api_key: SecretStr | None = None
    max_qps: PositiveFloat | None = None
    max_retries: NonNegativeInt = 2

    @model_validator(mode="after")
    def _require_model(self) -> Self:
        if "model" not in self.model_fields_set:
            raise ValueError("'base_url' needs 'model', the name that the server knows")
        return self


class ChatModelConfig(RemoteModelConfig):
    """A model behind an OpenAI-compatible chat server."""

    tokenizer: str | None = None
    params: dict[str, Any] = {}


def _choose_backend(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    if table.get("base_url"):
        return _validate_as(ChatModelConfig, table, [LocalModelConfig], "a model with a base_url")
    return _validate_as(LocalModelConfig, table, [ChatModelConfig], "a model with no base_url")


ModelConfig = Annotated[LocalModelConfig | ChatModelConfig, BeforeValidator(_choose_backend)]


# Stages: one class for each mode


class BaseStageConfig(Section):
    """The keys that every stage of a pipeline may have."""

    use: str
    name: str = ""
    mode: Mode
    readout: Readout | None = None
    depth: PositiveInt | None = None
    hint: str | list[str] = []
    max_query_tokens: PositiveInt = 256
    max_document_tokens: PositiveInt = 512
    truncation: Literal["best_window", "start"] = "best_window"
    other_languages: str | None = None

    @model_validator(mode="after")
    def _default_name(self) -> Self:
        self.name = self.name or self.use
        return self

    @property
    def group_size(self) -> int:
        """The most passages in one prompt."""
        return 1

    @property
    def hints(self) -> list[str]:
        return [self.hint] if isinstance(self.hint, str) else self.hint

    @property
    def models(self) -> list[str]:
        """The names of the models that may serve this stage, in order of preference."""
        return [self.use, self.other_languages] if self.other_languages else [self.use]


class PointwiseConfig(BaseStageConfig):
    """A stage that scores each candidate alone."""

    mode: Literal["pointwise"] = "pointwise"
    max_chunks_per_doc: PositiveInt = 1
    fallback_score: Fraction | None = None
    calibration: Path | None = None

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        if self.calibration:
            self._refuse({"other_languages"}, "a stage with a calibration, which fits one model")
        return self


class ListwiseConfig(BaseStageConfig):
    """A stage that slides a window over the candidates."""

    mode: Literal["listwise"] = "listwise"
    window_size: int = Field(default=20, ge=2, le=100)
    stride: PositiveInt = 10
    sweeps: PositiveInt = 1

    @model_validator(mode="after")
    def _check_stride(self) -> Self:
        if "stride" not in self.model_fields_set:
            self.stride = min(self.stride, self.window_size // 2)
        if self.stride > self.window_size:
            raise ValueError("'stride' may not exceed 'window_size', or candidates would be skipped")
        return self

    @property
    def group_size(self) -> int:
        return self.window_size


class PairwiseConfig(BaseStageConfig):
    """A stage that compares two candidates at a time."""

    mode: Literal["pairwise"] = "pairwise"
    all_pairs: bool = False
    top_k: PositiveInt = 10

    @model_validator(mode="after")
    def _check_all_pairs(self) -> Self:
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
        return 2


class SetwiseConfig(BaseStageConfig):
    """A stage that picks the best of a few candidates at a time."""

    mode: Literal["setwise"] = "setwise"
    set_size: int = Field(default=4, ge=2, le=100)
    top_k: PositiveInt = 10

    @property
    def group_size(self) -> int:
        return self.set_size


AnyStageConfig = PointwiseConfig | ListwiseConfig | PairwiseConfig | SetwiseConfig
STAGE_CONFIGS = {kind.model_fields["mode"].default: kind for kind in get_args(AnyStageConfig)}


def _choose_mode(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    mode = str(table.get("mode", "pointwise"))
    if mode not in STAGE_CONFIGS:
        raise ValueError(f"'mode' should be one of {list(STAGE_CONFIGS)}")
    return _validate_as(STAGE_CONFIGS[mode], table, STAGE_CONFIGS.values(), f"a {mode} stage")


StageConfig = Annotated[AnyStageConfig, BeforeValidator(_choose_mode)]


def _validate_as(
    kind: type[Section], table: dict[str, Any], others: Iterable[type[Section]], where: str
) -> Section:
    """Validates a table as one member of a union. Another member's key is allowed only at its default."""
    foreign = {
        key: field
        for other in others
        for key, field in other.model_fields.items()
        if key not in kind.model_fields
    }
    for key in sorted(table.keys() & foreign.keys()):
        if not _is_default(table[key], foreign[key]):
            raise ValueError(f"'{key}' does not apply to {where}")
    return kind.model_validate({key: value for key, value in table.items() if key not in foreign})


def _is_default(value: Any, field: FieldInfo) -> bool:
    try:
        # Validated before it is compared, since a variable's value is text.
        return value is None or bool(
            TypeAdapter[Any](field.annotation or Any).validate_python(value) == field.default
        )
    except ValidationError:
        return False


class PipelineConfig(Section):
    """A `[pipelines.NAME]` table."""

    stages: list[StageConfig] = Field(min_length=1)
    deadline_ms: PositiveFloat | None = None
    min_score: Fraction | None = None
    min_score_ratio: Fraction | None = None

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if len({stage.name for stage in self.stages}) < len(self.stages):
            raise ValueError("two stages have the same name; give one a 'name' of its own")
        if self.threshold_stage is None:
            self._refuse({"min_score", "min_score_ratio"}, "a pipeline with no pointwise stage")
        return self

    @property
    def threshold_stage(self) -> str | None:
        """The name of the last pointwise stage, to whose scores the score threshold applies."""
        return next((stage.name for stage in reversed(self.stages) if stage.mode == "pointwise"), None)


class Config(ClientConfig):
    """All settings, as keyword arguments named after the file's tables. They override RERANKQ_* variables."""

    worker: WorkerConfig = WorkerConfig()
    monitoring: MonitoringConfig = MonitoringConfig()
    cache: CacheConfig = CacheConfig()
    profiles: dict[str, Profile] = {}
    models: dict[str, ModelConfig] = {}
    pipelines: dict[str, PipelineConfig] = {}

    @model_validator(mode="after")
    def _complete_pipelines(self) -> Self:
        self.models = self.models or {"default": LocalModelConfig()}
        if not self.pipelines:
            if len(self.models) > 1:
                raise ValueError("with several models, [pipelines.default] must say which to use")
            [only_model] = self.models
            self.pipelines = {"default": PipelineConfig(stages=[PointwiseConfig(use=only_model)])}
        if unknown := [name for name in self.models_in_use if name not in self.models]:
            raise ValueError(f"a stage uses the model {unknown[0]!r}, but the models are {list(self.models)}")
        return self

    @property
    def models_in_use(self) -> list[str]:
        stages = [stage for pipeline in self.pipelines.values() for stage in pipeline.stages]
        return list(dict.fromkeys(name for stage in stages for name in stage.models))


def load_config(
    source: Config | Path | str | None = None,
    *,
    model: str | None = None,
    bootstrap_servers: str | None = None,
    http_port: int | None = None,
) -> Config:
    """Copies a `Config`, or reads a TOML file and the environment, and then applies the flags."""
    config = Config.load(source, bootstrap_servers=bootstrap_servers)
    if http_port:
        config.worker.http_port = http_port
    if model:
        _replace_default_model(config, model)
    return config


def _replace_default_model(config: Config, model: str) -> None:
    """Swaps the model in the default pipeline's only stage, keeping what is not tied to a checkpoint."""
    pipeline = config.pipelines.get("default")
    if pipeline is None or len(pipeline.stages) > 1:
        raise ConfigError("--model needs a default pipeline of one stage; name the model in the file instead")
    name = pipeline.stages[0].use
    if (old := config.models[name]).model != model:
        tied_keys = ("revision", "profile", "scripts", "languages")
        tied = dict.fromkeys(tied_keys) if "model" in old.model_fields_set else {}
        config.models[name] = old.model_copy(update={"model": model, **tied})
