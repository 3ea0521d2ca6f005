"""All that an evaluation finds, and its form as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from rerankq.config import StageConfig
from rerankq.offline.evaluation.metrics import NDCG, Measured, Yardstick
from rerankq.offline.evaluation.probes import Probe
from rerankq.offline.evaluation.significance import Difference, differences
from rerankq.offline.running.bench import Outcome
from rerankq.offline.running.tracing import Cost, StageTrace
from rerankq.ranking.stage import Stage


def measure_served(yardstick: Yardstick, outcomes: Sequence[Outcome]) -> Measured:
    costs = [sum((trace.cost for trace in outcome.stages), Cost()) for outcome in outcomes]
    return yardstick.measure([list(outcome.served) for outcome in outcomes], costs)


@dataclass(frozen=True)
class StageResult:
    config: StageConfig
    model: str
    traces: list[StageTrace]
    measured: Measured
    """The ranking after this stage, with no floor, and this stage's own cost."""
    change: dict[str, Difference]
    """From the ranking that it was given."""

    def as_json(self) -> dict[str, Any]:
        described = {"name": self.config.name, "model": self.model, "mode": self.config.mode}
        return described | self.measured.as_json() | {"versus_previous": _changes(self.change)}


@dataclass(frozen=True)
class PipelineResult:
    outcomes: list[Outcome]
    stages: list[StageResult]
    measured: Measured
    """As served, so with its floor."""
    change: dict[str, Difference]
    """From the first stage."""
    probes: dict[str, Probe]

    @classmethod
    def of(
        cls,
        yardstick: Yardstick,
        stages: Sequence[Stage],
        outcomes: list[Outcome],
        probes: dict[str, Probe],
    ) -> Self:
        results, before = [], yardstick.first_stage
        for number, stage in enumerate(stages):
            traces = [outcome.stages[number] for outcome in outcomes]
            after = yardstick.measure([trace.order for trace in traces], [trace.cost for trace in traces])
            change = differences(before.quality, after.quality)
            results.append(StageResult(stage.config, stage.methods[0].model.name, traces, after, change))
            before = after
        served = measure_served(yardstick, outcomes)
        change = differences(yardstick.first_stage.quality, served.quality)
        return cls(outcomes, results, served, change, probes)

    @property
    def not_ok(self) -> int:
        return sum(outcome.fault is not None for outcome in self.outcomes)

    def as_json(self) -> dict[str, Any]:
        return self.measured.as_json() | {
            "not_ok": self.not_ok,
            "versus_first_stage": _changes(self.change),
            "stages": [stage.as_json() for stage in self.stages],
            "probes": {name: asdict(probe) for name, probe in self.probes.items()},
        }


@dataclass(frozen=True)
class Evaluation:
    yardstick: Yardstick
    pipelines: dict[str, PipelineResult]

    @property
    def reference(self) -> str:
        """The pipeline that the others are compared with."""
        return "default" if "default" in self.pipelines else next(iter(self.pipelines))

    @property
    def versus_reference(self) -> dict[str, dict[str, Difference]]:
        values = {
            name: each.measured.quality | each.measured.spending for name, each in self.pipelines.items()
        }
        reference = values.pop(self.reference)
        return {name: differences(reference, own) for name, own in values.items()}

    def as_json(self) -> dict[str, Any]:
        pipelines = {name: pipeline.as_json() for name, pipeline in self.pipelines.items()}
        for name, change in self.versus_reference.items():
            pipelines[name]["versus_reference"] = _changes(change)
        return {
            "queries": len(self.yardstick.collection.requests),
            "first_stage": self.yardstick.first_stage.as_json(),
            "reference": self.reference,
            "pipelines": pipelines,
        }


def _changes(change: Mapping[str, Difference]) -> dict[str, Any]:
    intervals = {
        name: {"mean": each.mean, "low": each.low, "high": each.high} for name, each in change.items()
    }
    return {"verdict": change[NDCG].verdict, **intervals}
