"""Runs a saved student through the serving pipeline."""

from pathlib import Path

from rerankq.config import Config, ModelConfig, PipelineConfig, StageConfig
from rerankq.errors import ModelError
from rerankq.offline.console import note
from rerankq.offline.inputs.collection import Collection
from rerankq.offline.running.bench import Outcome, open_bench
from rerankq.offline.running.session import Session


def examine(folder: Path, activity: str, test: Collection, session: Session) -> list[Outcome]:
    """With no start-up checks, which an untrained student may well fail."""
    with open_bench(_serving(folder, self_check=False), session) as bench:
        return bench.run("default", test.requests, activity)


def check_as_a_worker_would(folder: Path, session: Session) -> None:
    try:
        with open_bench(_serving(folder, self_check=True), session):
            note(f"the student is ready: rerankq serve --model {folder}")
    except ModelError as error:
        session.complaints.add(f"the student is saved, but a worker would refuse it: {error}")


def _serving(folder: Path, *, self_check: bool) -> Config:
    """Not validated, since that would let RERANKQ_* variables, which describe the teacher, override it."""
    model = ModelConfig(model=str(folder), self_check=self_check)
    pipeline = PipelineConfig(stages=[StageConfig(use="student")])
    return Config.model_construct(models={"student": model}, pipelines={"default": pipeline})
