"""`load`. It imports its machinery only when it runs."""

import math
import sys
from typing import Annotated

import typer

from rerankq.cli.options import ConfigFile, File, Servers

commands = typer.Typer()


def _positive(number: float | None) -> float | None:
    if number is not None and not 0 < number < math.inf:
        raise typer.BadParameter("should be a number above 0")
    return number


@commands.command()
def load(
    file: File,
    rate: Annotated[float, typer.Option(callback=_positive, help="Requests a second.")],
    deadline_ms: Annotated[
        float | None,
        typer.Option(callback=_positive, help="Search from --rate for the highest rate that holds this."),
    ] = None,
    seconds: Annotated[float, typer.Option(callback=_positive, help="How long each rate is kept up.")] = 10,
    trials: Annotated[int, typer.Option(min=1, help="The most rates that the search tries.")] = 8,
    allow_cache: Annotated[
        bool, typer.Option("--allow-cache", help="Repeat queries exactly, instead of making each one new.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    config: ConfigFile = None,
    bootstrap_servers: Servers = None,
) -> None:
    """Send requests to running workers at a fixed rate, and report what they carry."""
    from rerankq.cli.process import run
    from rerankq.client import RerankClient
    from rerankq.load.report import print_json, print_table
    from rerankq.load.traffic import Traffic, read_sample

    def announce(rate: float) -> None:
        print(f"Sending {rate:.4g} requests/s for {seconds:g} s", file=sys.stderr)

    client = RerankClient(bootstrap_servers, config=config)
    requests = read_sample(file, client.config.limits)
    traffic = Traffic(client, requests, seconds, deadline_ms, allow_cache, announce)
    (print_json if as_json else print_table)(run(traffic.trials(rate, trials)), deadline_ms)
