"""The interface of a back end, and what every back end needs to identify its model."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import orjson

from rerankq.config import BaseModelConfig, BaseStageConfig, PointwiseConfig
from rerankq.prompt_formats import PromptFormat
from rerankq.ranking.types import Judge, ModelError, ModelUnavailableError, Scorer
from rerankq_client.errors import on_one_line


class Backend(Protocol):
    """An open model, which stages share. A method raises `ModelError` if it cannot serve the stage."""

    @property
    def config(self) -> BaseModelConfig: ...

    async def connect(self) -> "Backend":
        """The back end to use, once any server has been probed. May raise `ModelUnavailableError`."""

    def variants(self) -> Sequence["Backend"]:
        """Each back end that `connect` could return, for checking settings while a server is down."""

    def scorer(self, stage: PointwiseConfig) -> Scorer: ...

    def judge(self, stage: BaseStageConfig) -> Judge: ...


def model_fingerprint(form: PromptFormat, *identity: object) -> str:
    """Identifies a model as it is prompted, for cached scores and calibrations.

    Calibration files hold a digest of this, so it may change between releases only if scores do.
    """
    parts = [form.model_dump(mode="json", exclude_defaults=True), *identity]
    return orjson.dumps(parts, default=str, option=orjson.OPT_SORT_KEYS).decode()


@contextlib.contextmanager
def naming_model(model: str, where: str = "") -> Iterator[None]:
    """Turns any failure to open or use a model into a one-line `ModelError` that names it."""
    try:
        yield
    except (ModelError, OSError, ValueError, RuntimeError) as error:
        kind = ModelUnavailableError if isinstance(error, ModelUnavailableError) else ModelError
        raise kind(f"cannot use the model {model}{where}: {on_one_line(error)}") from error
