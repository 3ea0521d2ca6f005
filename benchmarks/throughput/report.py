"""The figures of a comparison as a table, as targets and as a chart."""

import statistics
from dataclasses import dataclass, field

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.targets import Targets
from benchmarks.throughput.cases import LLMS, Case, Entry

SPEED_UP, CEILING_SHARE = 1.4, 0.85
MINILM_ERRORS = {"fp32": 1e-4, "bf16": 0.012, "int8": 0.04}


@dataclass
class Figures:
    """One contender's rounds in one case."""

    entry: Entry
    precision: str
    setting: object
    logits: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    """How much of each round the necessary matrix products would take at the CPU's peak."""

    @property
    def rate(self) -> float:
        return len(self.logits) / sum(self.seconds)

    def error(self, reference: "Figures") -> float:
        return statistics.fmean(abs(a - b) for a, b in zip(self.logits, reference.logits, strict=True))

    def speed_up_over(self, other: "Figures") -> float:
        """The median of the rounds' ratios, since each round has other text."""
        return statistics.median(
            theirs / own for own, theirs in zip(self.seconds, other.seconds, strict=True)
        )


def report(case: Case, figures: dict[str, Figures]) -> None:
    headings = "", "precision", "pairs/s", "mean error", "correlation", "products", "setting"
    table, reference = (
        Table(*headings, title=str(case), title_justify="left", box=box.MARKDOWN),
        _reference(figures),
    )
    for name, each in figures.items():
        table.add_row(
            name,
            each.precision,
            f"{each.rate:.4g}",
            f"{each.error(reference):.2g}",
            f"{statistics.correlation(each.logits, reference.logits):.4f}",
            f"{statistics.median(each.shares):.0%}" if each.shares else "",
            str(each.setting or "").strip("[]"),
        )
    Console(width=120).print(table)


def judge(case: Case, figures: dict[str, Figures], targets: Targets) -> None:
    reference = _reference(figures)
    peers = {name: each for name, each in figures.items() if not each.entry.is_ours}
    ours = {name: each for name, each in figures.items() if each.entry.kind == "kafka"}

    def beat(name: str, rivals: list[str], target: float, *, or_the_ceiling: bool = False) -> None:
        if not rivals:
            return
        speed_up, rival = min((ours[name].speed_up_over(peers[rival]), rival) for rival in rivals)
        share = statistics.median(ours[name].shares)
        if or_the_ceiling and speed_up < target and share >= CEILING_SHARE:
            targets.at_least(f"{name} is {speed_up:.2f}x {rival}; products' share", share, CEILING_SHARE)
        else:
            targets.at_least(f"{name} over {rival}", speed_up, target)

    for name, own in ours.items():
        is_default = own.entry.is_default
        if case.model in LLMS and is_default:
            as_exact = [peer for peer, each in peers.items() if each.error(reference) <= own.error(reference)]
            beat(name, as_exact, 2)
            targets.at_least(
                "correlation with fp32", statistics.correlation(own.logits, reference.logits), 0.995
            )
        if case.model not in LLMS or case.documents < 30:
            rivals = [
                peer
                for peer, each in peers.items()
                if each.precision == own.precision or (is_default and each.entry.is_default)
            ]
            beat(name, rivals, SPEED_UP if case.documents >= 30 else 1, or_the_ceiling=case.documents >= 30)
        if own.precision == "int8" and case.documents >= 30 and "OpenVINO" in peers:
            beat(name, ["OpenVINO"], 2)
        if case.model == "minilm":
            targets.at_most(f"{name}'s mean logit error", own.error(reference), MINILM_ERRORS[own.precision])
    if case.documents >= 30 and {"rerankq", "rerankq, in process"} <= figures.keys():
        hosted = figures["rerankq"].speed_up_over(figures["rerankq, in process"])
        targets.at_least("through Kafka over in process", hosted, 0.93)


def _reference(figures: dict[str, Figures]) -> Figures:
    """The first peer in fp32."""
    return next(each for each in figures.values() if each.entry.is_reference)


def plot(results: dict[Case, dict[str, Figures]], path: str) -> None:
    from matplotlib import pyplot

    firsts = [
        case for case in results if case.model in ("minilm", "smollm2-135m") and case[1:3] == ("short", 30)
    ]
    heights = [len(results[case]) for case in firsts]
    figure, charts = pyplot.subplots(
        len(firsts),
        figsize=(8, 0.28 * sum(heights) + len(firsts) * 0.6),
        height_ratios=heights,
        squeeze=False,
        layout="constrained",
    )
    for case, [chart] in zip(firsts, charts, strict=True):
        names = sorted(results[case], key=lambda name: results[case][name].rate)
        colours = ["tab:blue" if results[case][name].entry.is_ours else "silver" for name in names]
        chart.bar_label(
            chart.barh(names, [results[case][name].rate for name in names], color=colours), fmt=" %.3g"
        )
        chart.set_title(f"{case} (pairs/s)", loc="left", fontsize=10)
        chart.set_xticks([])
        chart.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
