"""The settings for models, and for the cache of their scores."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr, model_validator

from rerankq.config.section import Section

DEFAULT_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"

LOCAL_ONLY = {"device", "precision", "batch_tokens", "compile", "cached_words"}
REMOTE_ONLY = {"api_key", "tokenizer", "max_qps", "max_retries", "params"}

Precision = Literal["auto", "fp32", "bf16", "fp16", "int8", "fp8"]


class CacheConfig(Section):
    enabled: bool = True
    max_entries: PositiveInt = 200_000
    ttl_seconds: PositiveFloat = 3600
    redis_url: SecretStr | None = None
    redis_timeout_ms: PositiveFloat = 50


class ModelConfig(Section):
    model: str = DEFAULT_MODEL
    revision: str | None = None
    profile: str | None = None
    context_tokens: PositiveInt | None = None
    max_concurrency: PositiveInt = 16
    timeout_seconds: PositiveFloat = 30
    scripts: list[str] | None = None
    self_check: bool = True

    device: str = "auto"
    precision: Precision = "auto"
    batch_tokens: PositiveInt | None = None
    compile: bool = True
    cached_words: NonNegativeInt = 300_000

    base_url: Annotated[str, Field(pattern="^https?://")] | None = None
    api_key: SecretStr | None = None
    tokenizer: str | None = None
    max_qps: PositiveFloat | None = None
    max_retries: int = Field(default=2, ge=0)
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
