"""The HTML report of an evaluation: one self-contained page with charts, and no script."""

import base64
import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jinja2
import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rerankq.offline.metrics import NDCG, TOP, Evaluator, Ranking
from rerankq.offline.results import Evaluation, PipelineResult, StageResult, findings, tables
from rerankq.ranking.types import log_odds
from rerankq_client.messages import Request

HARMED_QUERIES = 5
RESULTS_SHOWN = 3

DEPTH_STEPS = 10
GREY, GREEN = "#8a929e", "#1a7f4b"


class RankChange(NamedTuple):
    """A candidate's place before and after reranking, counted from 1."""

    text: str
    grade: int | None
    is_relevant: bool
    before: int
    after: int | None
    """None where the threshold dropped it."""


@dataclass(frozen=True)
class HarmedQuery:
    """A query whose nDCG was lowered by reranking."""

    request: Request
    before: float
    after: float
    leaders: list[RankChange]
    fallen: list[RankChange]
    """The best-judged candidates that lost places which they held in the first stage's top."""


def render_report(evaluation: Evaluation, drift: list[str]) -> str:
    evaluator, pipelines = evaluation.evaluator, evaluation.pipelines
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html").render(
        evaluator=evaluator,
        drift=drift,
        findings=findings(evaluation),
        tables=tables(evaluation),
        latency_chart=quality_against_latency(evaluation),
        depth_chart=quality_against_depth(evaluation),
        distributions=[
            (name, stage, score_distribution(evaluator, stage))
            for name, pipeline in pipelines.items()
            for stage in pipeline.stages
        ],
        harms={name: most_harmed(evaluator, pipeline) for name, pipeline in pipelines.items()},
    )


def most_harmed(evaluator: Evaluator, pipeline: PipelineResult) -> list[HarmedQuery]:
    collection = evaluator.collection
    before, after = evaluator.first_stage.quality[NDCG], pipeline.measured.quality[NDCG]

    def harm(number: int) -> HarmedQuery:
        request = collection.requests[number]
        places = {index: place for place, index in enumerate(pipeline.outcomes[number].served, start=1)}
        candidates = zip(
            request.documents, collection.grades(request), collection.relevance(request), strict=True
        )
        moves = [
            RankChange(request.text_of(document), grade, is_relevant, index + 1, places.get(index))
            for index, (document, grade, is_relevant) in enumerate(candidates)
        ]
        leaders = [moves[index] for index in list(places)[:RESULTS_SHOWN]]
        fallen = [each for each in moves[:TOP] if each.grade and (not each.after or each.after > each.before)]
        fallen.sort(key=lambda each: -(each.grade or 0))
        return HarmedQuery(request, before[number], after[number], leaders, fallen[:RESULTS_SHOWN])

    losses = sorted((after[number] - value, number) for number, value in enumerate(before))
    return [harm(number) for change, number in losses[:HARMED_QUERIES] if change < 0]


# Charts, each as the address of an SVG image


def quality_against_latency(evaluation: Evaluation) -> str:
    """Plots nDCG against median latency, with 95% intervals of the change from the first stage."""
    with _chart("median latency (ms)", NDCG) as axes:
        _draw_first_stage(axes, evaluation.evaluator)
        for name, pipeline in evaluation.pipelines.items():
            change, measured = pipeline.change[NDCG], pipeline.measured
            margin = 0 if change.high is None else change.high - change.mean
            axes.errorbar(measured.latency_ms(), measured.means[NDCG], margin, fmt="o", capsize=4, label=name)
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        return _image(axes)


def quality_against_depth(evaluation: Evaluation) -> str:
    evaluator = evaluation.evaluator
    with _chart("depth: candidates that the last stage reorders", NDCG) as axes:
        _draw_first_stage(axes, evaluator)
        for name, pipeline in evaluation.pipelines.items():
            curve = depth_curve(evaluator, pipeline.stages)
            axes.plot(list(curve), list(curve.values()), marker="o", markersize=4, label=name)
        axes.set_xlim(left=0)
        return _image(axes)


def depth_curve(evaluator: Evaluator, stages: list[StageResult]) -> dict[int, float]:
    """nDCG@10 if the last stage had taken only so many, from the order in which it put them."""
    *earlier, last = stages
    given: list[Ranking] = [range(len(request.documents)) for request in evaluator.collection.requests]
    if earlier:
        given = [trace.order for trace in earlier[-1].traces]
    places = [{index: place for place, index in enumerate(trace.order)} for trace in last.traces]
    deepest = min(last.config.depth or evaluator.pool, evaluator.pool)
    curve = {}
    for depth in sorted({max(deepest * step // DEPTH_STEPS, 1) for step in range(DEPTH_STEPS + 1)}):
        rankings = [
            [*sorted(order[:depth], key=place.__getitem__), *order[depth:]]
            for order, place in zip(given, places, strict=True)
        ]
        curve[depth] = evaluator.measure(rankings).means[NDCG]
    return curve


def score_distribution(evaluator: Evaluator, stage: StageResult) -> str:
    collection, is_pointwise = evaluator.collection, stage.config.mode == "pointwise"
    groups: dict[bool, list[float]] = {True: [], False: []}
    for request, trace in zip(collection.requests, stage.traces, strict=True):
        relevant = collection.relevance(request)
        for index, score in trace.scores.items():
            groups[relevant[index]].append(log_odds(score) if is_pointwise else score)
    bins = np.histogram_bin_edges(groups[True] + groups[False], 30).tolist()
    with _chart("log-odds of the score" if is_pointwise else "score", "share of its group") as axes:
        for is_relevant, label, colour in (False, "others", GREY), (True, "relevant", GREEN):
            if scores := groups[is_relevant]:
                shares, label = [1 / len(scores)] * len(scores), f"{label} ({len(scores):,})"
                axes.hist(scores, bins, weights=shares, alpha=0.6, color=colour, label=label)
        return _image(axes)


@contextlib.contextmanager
def _chart(x_label: str, y_label: str) -> Iterator[Axes]:
    # Names are users' text: the browser draws them in its own fonts, and a dollar sign starts no formula.
    with mpl.rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 10}):
        axes = Figure(figsize=(5.2, 3.4), layout="constrained").subplots()
        axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        yield axes


def _draw_first_stage(axes: Axes, evaluator: Evaluator) -> None:
    axes.axhline(evaluator.first_stage.means[NDCG], color=GREY, linestyle="--", label="first stage")


def _image(axes: Axes) -> str:
    figure, image = axes.get_figure(root=True), io.BytesIO()
    assert figure
    if axes.has_data():
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(image, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
