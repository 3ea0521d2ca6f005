"""The settings for pipelines and their stages."""

from pathlib import Path
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rerankq.config.section import Section
from rerankq.messages import Fraction
from rerankq.prompt_formats import Mode, Readout

MAX_ALL_PAIRS_DEPTH = 100
MODE_KEYS = {
    "pointwise": {"max_chunks_per_doc", "fallback_score", "calibration"},
    "listwise": {"window_size", "stride", "sweeps"},
    "pairwise": {"all_pairs", "top_k"},
    "setwise": {"set_size", "top_k"},
}


class StageConfig(Section):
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
    calibration: Path | None = None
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
        if self.calibration:
            self._refuse({"other_languages"}, "a stage with a calibration, which fits one model")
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
    def hints(self) -> list[str]:
        return [self.hint] if isinstance(self.hint, str) else self.hint

    @property
    def models(self) -> list[str]:
        """The models that may serve this stage, in order of preference."""
        return [self.use, self.other_languages] if self.other_languages else [self.use]


class PipelineConfig(Section):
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
