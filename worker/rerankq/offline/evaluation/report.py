"""One self-contained page about an evaluation."""

from dataclasses import dataclass
from typing import NamedTuple

import jinja2

from rerankq.messages import Request, document_text
from rerankq.offline.evaluation import charts
from rerankq.offline.evaluation.metrics import NDCG, TOP, Yardstick
from rerankq.offline.evaluation.results import Evaluation, PipelineResult
from rerankq.offline.evaluation.summary import findings, tables

HARMED_QUERIES = 5
RESULTS_SHOWN = 3


class Move(NamedTuple):
    """Places count from 1."""

    text: str
    grade: int | None
    is_relevant: bool
    before: int
    after: int | None
    """None where the floor dropped it."""


@dataclass(frozen=True)
class Harm:
    request: Request
    before: float
    after: float
    leaders: list[Move]
    fallen: list[Move]
    """The best-judged candidates that lost places which they held in the first stage's top."""


def render(evaluation: Evaluation, drift: list[str]) -> str:
    yardstick, pipelines = evaluation.yardstick, evaluation.pipelines
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html").render(
        yardstick=yardstick,
        drift=drift,
        findings=findings(evaluation),
        tables=tables(evaluation),
        latency_chart=charts.quality_against_latency(evaluation),
        depth_chart=charts.quality_against_depth(evaluation),
        distributions=[
            (name, stage, charts.score_distribution(yardstick, stage))
            for name, pipeline in pipelines.items()
            for stage in pipeline.stages
        ],
        harms={name: most_harmed(yardstick, pipeline) for name, pipeline in pipelines.items()},
    )


def most_harmed(yardstick: Yardstick, pipeline: PipelineResult) -> list[Harm]:
    collection = yardstick.collection
    before, after = yardstick.first_stage.quality[NDCG], pipeline.measured.quality[NDCG]

    def harm(number: int) -> Harm:
        request = collection.requests[number]
        places = {index: place for place, index in enumerate(pipeline.outcomes[number].served, start=1)}
        candidates = zip(
            request.documents, collection.grades(request), collection.relevance(request), strict=True
        )
        moves = [
            Move(document_text(document), grade, is_relevant, index + 1, places.get(index))
            for index, (document, grade, is_relevant) in enumerate(candidates)
        ]
        leaders = [moves[index] for index in list(places)[:RESULTS_SHOWN]]
        fallen = [each for each in moves[:TOP] if each.grade and (not each.after or each.after > each.before)]
        fallen.sort(key=lambda each: -(each.grade or 0))
        return Harm(request, before[number], after[number], leaders, fallen[:RESULTS_SHOWN])

    losses = sorted((after[number] - value, number) for number, value in enumerate(before))
    return [harm(number) for change, number in losses[:HARMED_QUERIES] if change < 0]
