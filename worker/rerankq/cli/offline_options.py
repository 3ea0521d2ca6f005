"""The options that `eval`, `calibrate` and `distill` share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def in_panel(panel: str) -> Any:
    return lambda help_, *names, **rules: typer.Option(*names, help=help_, rich_help_panel=panel, **rules)


data, calls = in_panel("Data"), in_panel("Model calls")

FILE_HELP = "Requests, as for `rank`; or a TREC run, with --corpus and --queries."
QRELS_HELP = "Relevance judgments, in TREC's or BEIR's format."

Requests = Annotated[str, typer.Argument(help=FILE_HELP)]
Qrels = Annotated[str, data(QRELS_HELP)]
Corpus = Annotated[str | None, data("A run's documents: JSON Lines, or id, tab, text.")]
Queries = Annotated[str | None, data("A run's queries, in the same formats.")]
Pool = Annotated[int | None, data("Use only so many candidates of each request.", min=1)]
Limit = Annotated[int | None, data("Use only the first so many requests.", min=1)]
MinGrade = Annotated[int, data("The lowest grade that counts as relevant.", min=1)]

Store = Annotated[
    Path | None, calls("Where answers are kept; else in your cache folder.", envvar="RERANKQ_STORE")
]
Fresh = Annotated[bool, calls("Reuse no answer from a finished run.", "--fresh")]
Deadlines = Annotated[bool, calls("Honour the requests' and the pipelines' deadlines.", "--deadlines")]
Concurrency = Annotated[int, calls("Requests at once. More is quicker, but adds to latency.", min=1)]

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
