"""The figures of a comparison as a table, as targets and as a chart."""

from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.targets import Targets
from benchmarks.throughput.cases import OURS, PEERS, Case


@dataclass
class Figures:
    rate: float
    difference: float
    ndcg: float
    peak_mib: float
    setting: object


def report(case: Case, figures: dict[str, Figures], ceiling: float) -> None:
    headings = "", "pairs/s", "of ceiling", "logit difference", "nDCG@10", "peak MiB", "setting"
    table = Table(*headings, title=str(case), title_justify="left", box=box.MARKDOWN)
    for name, each in figures.items():
        cells = f"{each.rate:.4g}", f"{each.rate / ceiling:.0%}", f"{each.difference:.0e}", f"{each.ndcg:.4f}"
        table.add_row(name, *cells, f"{each.peak_mib:.0f}", str(each.setting or "").strip("[]"))
    Console(width=110).print(table)


def judge(case: Case, figures: dict[str, Figures], targets: Targets) -> None:
    rates = {name: each.rate for name, each in figures.items()}
    if case.model == "smollm2":
        wanted = [("rerankq", "textbook loop", 3.8), ("rerankq", "tuned loop", 2)]
    else:
        exact = [name for name in rates if name in PEERS["minilm"] and "int8" not in name]
        wanted = [
            ("rerankq", max(exact, key=rates.get, default=""), 1.3 if case.passages == "short" else 1.2)
        ]
        wanted += [("rerankq", "sentence-transformers", 1.8), ("rerankq int8", "sentence-transformers", 2.6)]
        wanted += [("rerankq int8", "ONNX Runtime int8", 2)]
    for name, peer, target in wanted:
        if peer in rates:
            targets.at_least(f"{name} over {peer}", rates[name] / rates[peer], target)
    targets.at_most("largest logit difference", figures["rerankq"].difference, 1e-3)


def plot(results: dict[Case, dict[str, Figures]], path: str) -> None:
    from matplotlib import pyplot

    firsts = list({case[:2]: case for case in reversed(results)}.values())[::-1]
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
        colours = ["tab:blue" if name in OURS[case.model] else "silver" for name in names]
        chart.bar_label(
            chart.barh(names, [results[case][name].rate for name in names], color=colours), fmt=" %.3g"
        )
        chart.set_title(f"{case} (pairs/s)", loc="left", fontsize=10)
        chart.set_xticks([])
        chart.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
