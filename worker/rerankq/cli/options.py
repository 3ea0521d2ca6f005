"""The arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer


def option_in(panel: str) -> Callable[..., Any]:
    """A `typer.Option` that takes its help first, and is shown in the given panel of `--help`."""

    def option(help_text: str, *names: str, **rules: Any) -> Any:
        return typer.Option(*names, help=help_text, rich_help_panel=panel, **rules)

    return option


RequestFile = Annotated[
    str, typer.Argument(help="Requests: JSON Lines (plain or .gz), a JSON object or array, or - for stdin.")
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", envvar="RERANKQ_CONFIG", help="TOML configuration file.")
]
ModelName = Annotated[
    str | None,
    typer.Option(envvar="RERANKQ_MODEL", help="Model of the default pipeline: a hub name or a folder."),
]
Servers = Annotated[
    str | None,
    typer.Option(envvar="RERANKQ_BOOTSTRAP_SERVERS", help="Kafka's address. Default: localhost:9092."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# For eval, calibrate and distill

data_option, calls_option = option_in("Data"), option_in("Model calls")

DATASET_HELP = "Requests, as for `rank`, or a TREC run with --corpus and --queries."
QRELS_HELP = "Relevance judgments, in TREC's or BEIR's format."

DatasetFile = Annotated[str, typer.Argument(help=DATASET_HELP)]
QrelsFile = Annotated[str, data_option(QRELS_HELP)]
Corpus = Annotated[
    str | None, data_option("Documents of a TREC run: JSON Lines, or an id, a tab and the text.")
]
Queries = Annotated[str | None, data_option("Queries of a TREC run, in the same formats.")]
Pool = Annotated[int | None, data_option("Use only the first N candidates of each request.", min=1)]
Limit = Annotated[int | None, data_option("Use only the first N requests.", min=1)]
MinGrade = Annotated[int, data_option("Lowest grade that counts as relevant.", min=1)]

StoreFile = Annotated[
    Path | None,
    calls_option("File that stores model calls. Default: in your cache folder.", envvar="RERANKQ_STORE"),
]
Fresh = Annotated[bool, calls_option("Do not reuse calls from finished runs.", "--fresh")]
Deadlines = Annotated[bool, calls_option("Apply the deadlines of requests and pipelines.", "--deadlines")]
Concurrency = Annotated[int, calls_option("Requests in flight. More is quicker, but adds to latency.", min=1)]
