"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

File = Annotated[
    str, typer.Argument(help="JSON Lines (plain or .gz), a JSON object or array, or - for stdin.")
]
ConfigFile = Annotated[Path | None, typer.Option("--config", envvar="RERANKQ_CONFIG", help="A TOML file.")]
Model = Annotated[
    str | None, typer.Option(envvar="RERANKQ_MODEL", help="A hub name or a folder, for the default pipeline.")
]
Servers = Annotated[
    str | None, typer.Option(envvar="RERANKQ_BOOTSTRAP_SERVERS", help="Kafka's address; else localhost:9092.")
]
