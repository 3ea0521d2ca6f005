"""The results of an evaluation, and their form as JSON, as tables and as sentences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from rerankq.config import StageConfig
from rerankq.console import Table
from rerankq.offline.metrics import NDCG, Difference, Evaluator, Measurement, Verdict, differences
from rerankq.offline.replay import Cost, StageTrace
from rerankq.offline.robustness import ProbeResult
from rerankq.offline.runner import Outcome
from rerankq.ranking.pipeline import Stage

PHRASES: dict[Verdict, str] = {
    "better": "{subject} is better than {other}",
    "worse": "{subject} makes things WORSE than {other}",
    "same": "{subject} is no different from {other}",
    "too_few_queries": "Too few queries to tell {subject} from {other}",
}
COST_COLUMNS = ["median ms", "p95 ms", "calls", "repair rate"]
NOT_KNOWN = "-"


def measure_served(evaluator: Evaluator, outcomes: Sequence[Outcome]) -> Measurement:
    costs = [sum((trace.cost for trace in outcome.stages), Cost()) for outcome in outcomes]
    return evaluator.measure([list(outcome.served) for outcome in outcomes], costs)


@dataclass(frozen=True)
class StageResult:
    """One stage's results on every query."""

    config: StageConfig
    model: str
    traces: list[StageTrace]
    measured: Measurement
    """The ranking after this stage, with no threshold, and this stage's own cost."""
    change: dict[str, Difference]
    """From the ranking that it was given."""

    def as_json(self) -> dict[str, Any]:
        described = {"name": self.config.name, "model": self.model, "mode": self.config.mode}
        return described | self.measured.as_json() | {"versus_previous": _changes(self.change)}


@dataclass(frozen=True)
class PipelineResult:
    """One pipeline's results on every query."""

    outcomes: list[Outcome]
    stages: list[StageResult]
    measured: Measurement
    """As served, so with its threshold."""
    change: dict[str, Difference]
    """From the first stage."""
    probes: dict[str, ProbeResult]

    @classmethod
    def of(
        cls,
        evaluator: Evaluator,
        stages: Sequence[Stage],
        outcomes: list[Outcome],
        probes: dict[str, ProbeResult],
    ) -> Self:
        results, before = [], evaluator.first_stage
        for number, stage in enumerate(stages):
            traces = [outcome.stages[number] for outcome in outcomes]
            after = evaluator.measure([trace.order for trace in traces], [trace.cost for trace in traces])
            change = differences(before.quality, after.quality)
            results.append(StageResult(stage.config, stage.methods[0].model.info.name, traces, after, change))
            before = after
        served = measure_served(evaluator, outcomes)
        change = differences(evaluator.first_stage.quality, served.quality)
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
    """The results of every pipeline on one collection."""

    evaluator: Evaluator
    pipelines: dict[str, PipelineResult]

    @property
    def reference(self) -> str:
        """The pipeline that the others are compared with."""
        return "default" if "default" in self.pipelines else next(iter(self.pipelines))

    @property
    def versus_reference(self) -> dict[str, dict[str, Difference]]:
        values = {
            name: each.measured.quality | each.measured.cost_by_query for name, each in self.pipelines.items()
        }
        reference = values.pop(self.reference)
        return {name: differences(reference, own) for name, own in values.items()}

    def as_json(self) -> dict[str, Any]:
        pipelines = {name: pipeline.as_json() for name, pipeline in self.pipelines.items()}
        for name, change in self.versus_reference.items():
            pipelines[name]["versus_reference"] = _changes(change)
        return {
            "queries": len(self.evaluator.collection.requests),
            "first_stage": self.evaluator.first_stage.as_json(),
            "reference": self.reference,
            "pipelines": pipelines,
        }


def _changes(change: Mapping[str, Difference]) -> dict[str, Any]:
    intervals = {
        name: {"mean": each.mean, "low": each.low, "high": each.high} for name, each in change.items()
    }
    return {"verdict": change[NDCG].verdict, **intervals}


# Tables and sentences, for the terminal and the HTML report


class Finding(NamedTuple):
    """A comparison of two systems, as a sentence."""

    verdict: Verdict
    text: str


def finding(subject: str, other: str, change: Difference) -> Finding:
    sentence = PHRASES[change.verdict].format(subject=subject, other=other)
    figures = f"{NDCG} {change} over {change.queries} queries"
    return Finding(change.verdict, f"{sentence[0].upper()}{sentence[1:]}: {figures}.")


def findings(evaluation: Evaluation) -> Iterator[Finding]:
    versus_reference = evaluation.versus_reference
    for name, pipeline in evaluation.pipelines.items():
        yield finding(f"pipeline {name!r}", "the first stage", pipeline.change[NDCG])
        if name in versus_reference:
            yield finding(
                f"pipeline {name!r}", f"pipeline {evaluation.reference!r}", versus_reference[name][NDCG]
            )
        if len(pipeline.stages) > 1:
            for stage in pipeline.stages:
                subject = f"stage {stage.config.name!r} of {name!r}"
                yield finding(subject, "the order that it was given", stage.change[NDCG])
        if (unfiltered := pipeline.stages[-1].measured).rankings != pipeline.measured.rankings:
            change = pipeline.measured.change_from(unfiltered)
            yield finding(f"the threshold of {name!r}", "no threshold", change)


def tables(evaluation: Evaluation) -> list[Table]:
    rows = [row for name, pipeline in evaluation.pipelines.items() for row in _rows(name, pipeline)]
    evaluator = evaluation.evaluator
    systems = [("first stage", evaluator.first_stage), *((name, measured) for name, measured, _ in rows)]
    quality = Table(
        "Quality",
        ["", *evaluator.first_stage.quality],
        [[name, *(f"{mean:.4f}" for mean in measured.means.values())] for name, measured in systems],
        f"gap is {evaluator.recall} less {evaluator.hit}, and falls below 0 where queries have many relevant "
        f"documents. missed is the share of queries with one in the pool, but none in the top {evaluator.k}.",
    )
    metrics = NDCG, "MRR", evaluator.hit
    changes = Table(
        "Change, with paired 95% intervals",
        ["", *metrics],
        [[name, *(str(change[metric]) for metric in metrics)] for name, _, change in rows],
        "A pipeline against the first stage, and a stage against the order that it was given.",
    )
    costs = Table(
        "Cost of a query",
        ["", *COST_COLUMNS],
        [[name, *cost_cells(measured)] for name, measured, _ in rows],
        "A call that was reused counts as what it cost when it was made.",
    )
    probes = Table(
        "Probes",
        ["", "probe", "queries", "rate", "climb"],
        [
            [name, kind, str(each.queries), f"{each.rate:.0%}", _percent(each.climb)]
            for name, pipeline in evaluation.pipelines.items()
            for kind, each in pipeline.probes.items()
        ],
        "Lower is better. rate is how often reversing the pool changed the top result, or an irrelevant "
        "passage came first once tampered with. climb is how much of the way to the top it went.",
    )
    return [table for table in (quality, changes, costs, probes) if table.rows]


def cost_cells(measured: Measurement) -> list[str]:
    if not measured.costs:
        return [NOT_KNOWN] * len(COST_COLUMNS)
    latencies = (f"{measured.latency_ms(percentile):,.0f}" for percentile in (50, 95))
    return [*latencies, f"{measured.calls:,.1f}", f"{measured.repair_rate:.1%}"]


def _rows(name: str, pipeline: PipelineResult) -> Iterator[tuple[str, Measurement, dict[str, Difference]]]:
    yield name, pipeline.measured, pipeline.change
    if len(pipeline.stages) > 1:
        for stage in pipeline.stages:
            yield f"{name} / {stage.config.name}", stage.measured, stage.change


def _percent(share: float | None) -> str:
    return NOT_KNOWN if share is None else f"{share:.0%}"
