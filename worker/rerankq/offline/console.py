"""What the offline commands tell their user. Progress and complaints go to stderr."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import orjson
import rich.box
import rich.table
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 10


def _console(*, stderr: bool = False) -> Console:
    # Names and ids are users' text, so nothing in them is markup. Off a terminal, no table is squeezed.
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def say(*lines: str) -> None:
    _console().print(*lines, sep="\n", soft_wrap=True)


def note(message: str) -> None:
    _console(stderr=True).print(f"rerankq: {message}", soft_wrap=True)


def say_json(value: object) -> None:
    say(orjson.dumps(value, option=orjson.OPT_INDENT_2).decode())


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    legend: str


def show_table(table: Table) -> None:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for number, name in enumerate(table.header):
        drawn.add_column(name, justify="right" if number else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*row)
    console = _console()
    console.print(table.title, style="bold")
    console.print(drawn)
    console.print(table.legend, style="dim", end="\n\n")


class Complaints:
    """Faults that a command reports as it goes on, and that then decide its exit status."""

    def __init__(self) -> None:
        self.exit_status = 0

    def add(self, message: str, exit_status: int = 1) -> None:
        self.exit_status = max(self.exit_status, exit_status)
        note(message)


@contextlib.contextmanager
def progress(activity: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. Draws a bar on a terminal, and writes lines elsewhere."""
    console = _console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    bar = Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal)
    task = bar.add_task(activity, total=total)
    last_line_at = time.monotonic()

    def advance() -> None:
        nonlocal last_line_at
        bar.advance(task)
        if bar.disable and (bar.finished or time.monotonic() - last_line_at > SECONDS_BETWEEN_LINES):
            note(f"{activity}: {bar.tasks[0].completed:.0f} of {total}")
            last_line_at = time.monotonic()

    with contextlib.nullcontext() if bar.disable else bar:
        yield advance
