"""An evaluation in tables and plain sentences, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import NamedTuple

from rerankq.offline.console import Table
from rerankq.offline.evaluation.metrics import NDCG, Measured
from rerankq.offline.evaluation.results import Evaluation, PipelineResult
from rerankq.offline.evaluation.significance import Difference, Verdict

PHRASES: dict[Verdict, str] = {
    "better": "{subject} is better than {other}",
    "worse": "{subject} makes things WORSE than {other}",
    "same": "{subject} is no different from {other}",
    "too_few_queries": "Too few queries to tell {subject} from {other}",
}
COST_COLUMNS = ["median ms", "p95 ms", "calls", "repair rate"]
NOT_KNOWN = "-"


class Finding(NamedTuple):
    verdict: Verdict
    text: str


def finding(subject: str, other: str, change: Difference) -> Finding:
    sentence = PHRASES[change.verdict].format(subject=subject, other=other)
    figures = f"{NDCG} {change} over {change.queries} queries"
    return Finding(change.verdict, f"{sentence[0].upper()}{sentence[1:]}: {figures}.")


def findings(evaluation: Evaluation) -> Iterator[Finding]:
    rivals = evaluation.versus_reference
    for name, pipeline in evaluation.pipelines.items():
        yield finding(f"pipeline {name!r}", "the first stage", pipeline.change[NDCG])
        if name in rivals:
            yield finding(f"pipeline {name!r}", f"pipeline {evaluation.reference!r}", rivals[name][NDCG])
        if len(pipeline.stages) > 1:
            for stage in pipeline.stages:
                subject = f"stage {stage.config.name!r} of {name!r}"
                yield finding(subject, "the order that it was given", stage.change[NDCG])
        if (unfloored := pipeline.stages[-1].measured).rankings != pipeline.measured.rankings:
            change = pipeline.measured.change_from(unfloored)
            yield finding(f"the floor of {name!r}", "no floor", change)


def tables(evaluation: Evaluation) -> list[Table]:
    rows = [row for name, pipeline in evaluation.pipelines.items() for row in _rows(name, pipeline)]
    yardstick = evaluation.yardstick
    systems = [("first stage", yardstick.first_stage), *((name, measured) for name, measured, _ in rows)]
    quality = Table(
        "Quality",
        ["", *yardstick.first_stage.quality],
        [[name, *(f"{mean:.4f}" for mean in measured.means.values())] for name, measured in systems],
        f"gap is {yardstick.recall} less {yardstick.hit}, and falls below 0 where queries have many relevant "
        f"documents. missed is the share of queries with one in the pool, but none in the top {yardstick.k}.",
    )
    metrics = NDCG, "MRR", yardstick.hit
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


def cost_cells(measured: Measured) -> list[str]:
    if not measured.costs:
        return [NOT_KNOWN] * len(COST_COLUMNS)
    latencies = (f"{measured.latency_ms(percentile):,.0f}" for percentile in (50, 95))
    return [*latencies, f"{measured.calls:,.1f}", f"{measured.repair_rate:.1%}"]


def _rows(name: str, pipeline: PipelineResult) -> Iterator[tuple[str, Measured, dict[str, Difference]]]:
    yield name, pipeline.measured, pipeline.change
    if len(pipeline.stages) > 1:
        for stage in pipeline.stages:
            yield f"{name} / {stage.config.name}", stage.measured, stage.change


def _percent(share: float | None) -> str:
    return NOT_KNOWN if share is None else f"{share:.0%}"
