"""What commands tell their user: tables on stdout, notes and progress on stderr, and an exit status."""

import contextlib
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

import orjson
import rich.box
import rich.table
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 10


class ExitStatus(IntEnum):
    """The exit statuses of all commands."""

    OK = 0
    NOT_ALL_OK = 1
    COULD_NOT_RUN = 2
    DEVICE_FAILED = 3
    DRIFT = 4


def open_console(*, stderr: bool = False) -> Console:
    # Names and ids are users' text, so nothing in them is markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_lines(*lines: str) -> None:
    open_console().print(*lines, sep="\n", soft_wrap=True)


def print_json(value: object) -> None:
    print_lines(orjson.dumps(value, option=orjson.OPT_INDENT_2).decode())


def print_note(message: str) -> None:
    open_console(stderr=True).print(f"rerankq: {message}", soft_wrap=True)


class Table(NamedTuple):
    """A table of text, for the terminal or an HTML page."""

    title: str
    header: list[str]
    rows: list[list[str]]
    legend: str


def print_table(table: Table) -> None:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for number, name in enumerate(table.header):
        drawn.add_column(name, justify="right" if number else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*row)
    console = open_console()
    if not console.is_terminal:
        console.width = 1000  # So that no column is squeezed.
    console.print(table.title, style="bold")
    console.print(drawn)
    console.print(table.legend, style="dim", end="\n\n")


@contextlib.contextmanager
def progress(
    activity: str, total: int | None = None, *, hidden: bool = False
) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step.

    On a terminal it draws a bar. Elsewhere it writes a line now and then, if the total is known.
    """
    console = open_console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    has_bar = console.is_terminal and not hidden
    bar = Progress(
        *columns, console=console, redirect_stdout=False, transient=total is None, disable=not has_bar
    )
    task = bar.add_task(activity, total=total)
    last_line_at = time.monotonic()

    def advance() -> None:
        nonlocal last_line_at
        bar.advance(task)
        if (
            total
            and not has_bar
            and (bar.finished or time.monotonic() - last_line_at > SECONDS_BETWEEN_LINES)
        ):
            print_note(f"{activity}: {bar.tasks[0].completed:.0f} of {total}")
            last_line_at = time.monotonic()

    with bar if has_bar else contextlib.nullcontext():
        yield advance
