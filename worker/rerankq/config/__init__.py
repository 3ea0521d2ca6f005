"""Every setting, with its default and the rules between them."""

from typing import Self

from pydantic import model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from rerankq.config.kafka import KafkaConfig
from rerankq.config.models import CacheConfig, ModelConfig
from rerankq.config.monitoring import MonitoringConfig
from rerankq.config.pipelines import PipelineConfig, StageConfig
from rerankq.config.worker import WorkerConfig
from rerankq.decoding import Limits
from rerankq.prompt_formats import Profile

__all__ = ["CacheConfig", "Config", "KafkaConfig", "ModelConfig", "PipelineConfig", "StageConfig"]


class Config(BaseSettings):
    """All settings. Arguments are read like the file's contents, so RERANKQ_* variables override them."""

    model_config = SettingsConfigDict(
        env_prefix="RERANKQ_", env_nested_delimiter="__", extra="forbid", hide_input_in_errors=True
    )

    kafka: KafkaConfig = KafkaConfig()
    worker: WorkerConfig = WorkerConfig()
    monitoring: MonitoringConfig = MonitoringConfig()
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
