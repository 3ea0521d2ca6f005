"""Prints trials, for a person or a program."""

import orjson
from rich import box
from rich.console import Console
from rich.table import Table

from rerankq.load.trial import HOLDING_SHARE, Trial


def print_json(trials: list[Trial], deadline_ms: float | None) -> None:
    report = {"deadline_ms": deadline_ms, "highest_rate": _highest_rate(trials), "trials": trials}
    print(orjson.dumps(report).decode())


def print_table(trials: list[Trial], deadline_ms: float | None) -> None:
    columns = [_figures(trial) for trial in sorted(trials, key=lambda trial: trial.rate)]
    table = Table(box=box.SIMPLE, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True)
    for _ in columns:
        table.add_column(justify="right", overflow="fold")
    for heading in columns[0]:
        table.add_row(heading, *(column[heading] for column in columns))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    if deadline_ms is not None:
        console.print(_verdict(trials, deadline_ms), soft_wrap=True)


def _figures(trial: Trial) -> dict[str, str]:
    return {
        "sent/s": f"{trial.rate:.4g}",
        "results/s": f"{trial.results_per_second:.1f}",
        "scores/s": f"{trial.scores_per_second:.0f}",
        "cached": f"{trial.cached_share:.1%}",
        **{f"{name} ms": f"{ms:.0f}" for name, ms in trial.latency_ms.items()},
        **{status: f"{share:.1%}" for status, share in trial.statuses.items()},
        **({} if trial.holds is None else {"holds": "yes" if trial.holds else "no"}),
    }


def _verdict(trials: list[Trial], deadline_ms: float) -> str:
    goal = f"{HOLDING_SHARE:.0%} ok within {deadline_ms:g} ms"
    if (rate := _highest_rate(trials)) is None:
        return f"No rate that was tried holds {goal}."
    caveat = " No higher one was tried." if all(trial.holds for trial in trials) else ""
    return f"The highest rate that holds {goal} is {rate:.4g} requests/s.{caveat}"


def _highest_rate(trials: list[Trial]) -> float | None:
    return max((trial.rate for trial in trials if trial.holds), default=None)
