"""Scores labelled queries with a pipeline, and writes a calibration for one of its stages."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from rerankq.config import Config, PipelineConfig
from rerankq.errors import ConfigError, RerankqError
from rerankq.offline.calibration.fitting import FOLDS, Fit, Flags, Floats, HeldOut, Target, floor_for
from rerankq.offline.console import Table, say, say_json, show_table
from rerankq.offline.inputs.collection import Collection, JudgedSource
from rerankq.offline.inputs.provenance import query_hash
from rerankq.offline.running.bench import Outcome, open_bench, with_pipelines
from rerankq.offline.running.session import Session
from rerankq.ranking.calibration import Calibration, fingerprints_of, log_odds
from rerankq.ranking.pointwise import Pointwise


@dataclass(frozen=True)
class CalibrateCommand:
    source: JudgedSource
    pipeline: str
    stage: str | None
    target: Target | None
    out: Path
    as_json: bool

    def run(self, config: Config, session: Session) -> None:
        config = with_pipelines(config, [self.pipeline])
        self._end_at_the_stage(config.pipelines[self.pipeline])
        collection = self.source.read(config, session.complaints)
        with open_bench(config, session) as bench:
            stage = bench.stages(self.pipeline)[-1]
            [method] = stage.methods
            assert isinstance(method, Pointwise)
            model = method.model
            fingerprint = fingerprints_of(stage.config, model.calibration_fingerprints)[0]
            outcomes = bench.run(self.pipeline, collection.requests, self.pipeline)
        scores, relevant, queries = _labelled_scores(collection, outcomes)
        held_out = HeldOut.of(scores, relevant, queries, self.target)
        if (fit := Fit.of(scores, relevant)).slope <= 0:
            raise RerankqError(
                "relevant candidates score no higher than the rest; check the model and the qrels"
            )
        floor = floor_for(self.target, fit.apply(scores), relevant) if self.target else None
        if self.target and floor is None:
            raise RerankqError(f"no floor gives a precision of {self.target.value} on these queries")
        calibration = Calibration(model=model.name, fingerprint=fingerprint, min_score=floor, **fit._asdict())
        calibration.write(self.out)
        counts = {"queries": len(set(queries)), "candidates": len(scores), "relevant": int(relevant.sum())}
        if self.as_json:
            say_json(counts | {"calibration": calibration.model_dump(), "held_out": asdict(held_out)})
        else:
            self._print(counts, held_out, floor, stage.config.name)

    def _end_at_the_stage(self, pipeline: PipelineConfig) -> None:
        """Later stages have no say in its scores, and an old calibration may be missing or out of date."""
        pointwise = [stage.name for stage in pipeline.stages if stage.mode == "pointwise"]
        if (name := self.stage or pipeline.floor_stage) not in pointwise:
            raise ConfigError(
                f"only a pointwise stage can be calibrated, and {self.pipeline!r} has {pointwise}"
            )
        if self.target and name != pipeline.floor_stage:
            raise ConfigError(f"the floor belongs to the last pointwise stage, {pipeline.floor_stage!r}")
        del pipeline.stages[[stage.name for stage in pipeline.stages].index(name) + 1 :]
        if pipeline.stages[-1].other_languages:
            raise ConfigError("a calibration fits one model, so its stage cannot have 'other_languages'")
        for stage in pipeline.stages:
            stage.calibration = None

    def _print(self, counts: dict[str, int], held_out: HeldOut, floor: float | None, stage: str) -> None:
        rows = [
            ["before", f"{held_out.error_before:.4f}", f"{held_out.brier_before:.4f}"],
            ["after", f"{held_out.error_after:.4f}", f"{held_out.brier_after:.4f}"],
        ]
        legend = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        title = f"On held-out queries, in {FOLDS} folds"
        show_table(Table(title, ["", "calibration error", "Brier score"], rows, f"{legend}."))
        if held_out.error_after >= held_out.error_before:
            say("Calibration does NOT lower the error on these queries.")
        if floor is not None:
            say(
                f"The floor is {floor:.4f}. On held-out queries, floors fitted this way had a precision of "
                f"{held_out.precision:.3f} and a recall of {held_out.recall:.3f}."
            )
        say(f"To use it, give the stage {stage!r} this setting: calibration = {str(self.out)!r}")


def _labelled_scores(collection: Collection, outcomes: list[Outcome]) -> tuple[Floats, Flags, list[str]]:
    """The log-odds of each sound score, whether its candidate is relevant, and the hash of its query."""
    scores: list[float] = []
    relevant: list[bool] = []
    queries: list[str] = []
    for request, outcome in zip(collection.requests, outcomes, strict=True):
        sound, relevance = outcome.stages[-1].sound_scores, collection.relevance(request)
        scores += map(log_odds, sound.values())
        relevant += [relevance[index] for index in sound]
        queries += [query_hash(request.query)] * len(sound)
    return np.array(scores), np.array(relevant, dtype=bool), queries
