"""The report's charts, each as the address of an SVG image."""

import base64
import contextlib
import io
from collections.abc import Iterator

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rerankq.offline.evaluation.metrics import NDCG, Ranking, Yardstick
from rerankq.offline.evaluation.results import Evaluation, StageResult
from rerankq.ranking.calibration import log_odds

DEPTH_STEPS = 10
GREY, GREEN = "#8a929e", "#1a7f4b"


def quality_against_latency(evaluation: Evaluation) -> str:
    """A bar that crosses the first stage's line cannot be told from it."""
    with _chart("median latency (ms)", NDCG) as axes:
        _draw_first_stage(axes, evaluation.yardstick)
        for name, pipeline in evaluation.pipelines.items():
            change, measured = pipeline.change[NDCG], pipeline.measured
            reach = 0 if change.high is None else change.high - change.mean
            axes.errorbar(measured.latency_ms(), measured.means[NDCG], reach, fmt="o", capsize=4, label=name)
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        return _image(axes)


def quality_against_depth(evaluation: Evaluation) -> str:
    yardstick = evaluation.yardstick
    with _chart("depth: candidates that the last stage reorders", NDCG) as axes:
        _draw_first_stage(axes, yardstick)
        for name, pipeline in evaluation.pipelines.items():
            curve = depth_curve(yardstick, pipeline.stages)
            axes.plot(list(curve), list(curve.values()), marker="o", markersize=4, label=name)
        axes.set_xlim(left=0)
        return _image(axes)


def depth_curve(yardstick: Yardstick, stages: list[StageResult]) -> dict[int, float]:
    """nDCG@10 if the last stage had taken only so many, from the order in which it put them."""
    *earlier, last = stages
    given: list[Ranking] = [range(len(request.documents)) for request in yardstick.collection.requests]
    if earlier:
        given = [trace.order for trace in earlier[-1].traces]
    places = [{index: place for place, index in enumerate(trace.order)} for trace in last.traces]
    deepest = min(last.config.depth or yardstick.pool, yardstick.pool)
    curve = {}
    for depth in sorted({max(deepest * step // DEPTH_STEPS, 1) for step in range(DEPTH_STEPS + 1)}):
        rankings = [
            [*sorted(order[:depth], key=place.__getitem__), *order[depth:]]
            for order, place in zip(given, places, strict=True)
        ]
        curve[depth] = yardstick.measure(rankings).means[NDCG]
    return curve


def score_distribution(yardstick: Yardstick, stage: StageResult) -> str:
    collection, is_pointwise = yardstick.collection, stage.config.mode == "pointwise"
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


def _draw_first_stage(axes: Axes, yardstick: Yardstick) -> None:
    axes.axhline(yardstick.first_stage.means[NDCG], color=GREY, linestyle="--", label="first stage")


def _image(axes: Axes) -> str:
    figure, image = axes.get_figure(root=True), io.BytesIO()
    assert figure
    if axes.has_data():
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(image, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
