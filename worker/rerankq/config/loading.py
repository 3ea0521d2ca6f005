"""Reads the settings. Flags override RERANKQ_* variables, which override the TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import SettingsError

from rerankq.config import Config
from rerankq.errors import ConfigError


def load_config(
    source: Config | Path | str | None = None,
    *,
    model: str | None = None,
    bootstrap_servers: str | None = None,
    http_port: int | None = None,
) -> Config:
    """Read a TOML file and the environment, or copy a `Config`, and apply the flags."""
    config = source.model_copy(deep=True) if isinstance(source, Config) else _read(source)
    if bootstrap_servers:
        config.kafka.bootstrap_servers = bootstrap_servers
    if http_port:
        config.worker.http_port = http_port
    if model:
        _replace_default_model(config, model)
    return config


def _read(path: Path | str | None) -> Config:
    try:
        settings: dict[str, Any] = tomllib.loads(Path(path).read_text(encoding="utf-8-sig")) if path else {}
        # Checked here, since pydantic-settings would take a key such as _env_file as an order to itself.
        if unknown := sorted(settings.keys() - Config.model_fields.keys()):
            raise ConfigError(f"invalid configuration: {unknown[0]}: unknown key")
        return Config(**settings)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            cause = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
            parts = ".".join(map(str, problem["loc"])), cause.removeprefix("Value error, ")
            problems.append(": ".join(filter(None, parts)))
        # Not chained: pydantic's own message quotes values, and some are secrets.
        raise ConfigError(f"invalid configuration: {'; '.join(problems)}") from None
    except SettingsError as error:
        raise ConfigError(f"invalid RERANKQ_* variable: {error}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error


def _replace_default_model(config: Config, model: str) -> None:
    """Swap the model in the default pipeline's only stage, keeping what is not tied to a checkpoint."""
    pipeline = config.pipelines.get("default")
    if pipeline is None or len(pipeline.stages) > 1:
        raise ConfigError("--model needs a default pipeline of one stage; name the model in the file instead")
    name = pipeline.stages[0].use
    if (old := config.models[name]).model != model:
        tied = {"revision": None, "profile": None, "scripts": None} if "model" in old.model_fields_set else {}
        config.models[name] = old.model_copy(update={"model": model, **tied})
