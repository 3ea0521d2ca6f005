"""Finds the pipeline that a request asks for, by its `pipeline` or its `model`. Nothing is ever loaded."""

from rerankq.config import Config, StageConfig
from rerankq_client.messages import Request


def find_pipeline(config: Config, request: Request) -> str | None:
    """The name of the pipeline that serves a request, or None if there is none."""
    if request.names_pipeline or not request.model:
        return request.pipeline if request.pipeline in config.pipelines else None
    if matches := pipelines_for_model(config, request.model):
        return matches[0]
    return next(iter(config.pipelines)) if len(config.pipelines) == 1 else None


def pipelines_for_model(config: Config, model: str) -> list[str]:
    """The pipelines that have this name, or a model of this name. The best match is first."""

    def uses_it(stage: StageConfig) -> bool:
        return any(model in (name, config.models[name].model) for name in stage.models)

    def preference(name: str) -> tuple[bool, bool, int, bool]:
        stages = config.pipelines[name].stages
        return name != model, not uses_it(stages[-1]), len(stages), name != "default"

    matches = [
        name for name, each in config.pipelines.items() if name == model or any(map(uses_it, each.stages))
    ]
    return sorted(matches, key=preference)


def unknown_pipeline_message(config: Config, request: Request) -> str:
    pipelines = f"the pipelines are {list(config.pipelines)}"
    if request.names_pipeline or not request.model:
        return f"there is no pipeline {request.pipeline[:80]!r}; {pipelines}"
    return f"no pipeline has the name or the model {request.model[:80]!r}; {pipelines}"
