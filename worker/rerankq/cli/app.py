"""The commands. Each imports its machinery only when it runs, so that `--help` is instant."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from rerankq.cli import load, offline
from rerankq.cli.options import ConfigFile, File, Model, Servers
from rerankq.errors import DeviceError, RerankqError

app = typer.Typer(
    help="Rerank search results from Kafka.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(config: ConfigFile = None, model: Model = None) -> None:
    """Start a local Kafka and a worker, rank a small sample, and clean up."""
    from rerankq.cli.demo import run_demo
    from rerankq.cli.process import run
    from rerankq.config.loading import load_config

    run(run_demo(load_config(config, model=model)))


@app.command()
def broker(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 9092,
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Where topics are kept; else in your user data folder.")
    ] = None,
) -> None:
    """Run a single-node Apache Kafka on loopback, until interrupted."""
    from rerankq.cli.process import run_service
    from rerankq.cli.services import run_broker

    run_service(lambda stop: run_broker(port, folder, stop))


@app.command()
def serve(
    config: ConfigFile = None,
    model: Model = None,
    bootstrap_servers: Servers = None,
    http_port: Annotated[
        int | None,
        typer.Option(
            envvar="RERANKQ_HTTP_PORT", min=1, max=65535, help="Serve /healthz, /readyz and /metrics."
        ),
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(envvar="RERANKQ_GPUS", help="Run a worker on each of these: all, or 0,2.")
    ] = None,
    processes: Annotated[
        int | None, typer.Option(envvar="RERANKQ_PROCESSES", min=1, help="Run this many workers on the CPU.")
    ] = None,
) -> None:
    """Run a worker: rank the requests in Kafka, until interrupted."""
    from rerankq.cli.process import run_service
    from rerankq.cli.services import run_workers
    from rerankq.config.loading import load_config

    settings = load_config(config, model=model, bootstrap_servers=bootstrap_servers, http_port=http_port)
    run_service(lambda stop: run_workers(settings, gpus, processes, stop))


@app.command(hidden=True)
def supervised() -> None:
    """Run one of the workers of `serve --gpus`."""
    from rerankq.cli.process import run_service
    from rerankq.cli.services import run_supervised
    from rerankq.serving.child import Orders

    orders = Orders.receive()
    run_service(lambda stop: run_supervised(orders, stop), worker=orders.name)


@app.command()
def send(
    file: File,
    config: ConfigFile = None,
    bootstrap_servers: Servers = None,
    bulk: Annotated[bool, typer.Option("--bulk", help="Use the bulk topics.")] = False,
    timeout: Annotated[
        float, typer.Option(min=0, help="Give up after this many seconds with no result.")
    ] = 120,
) -> None:
    """Send requests through Kafka and print their results, in input order."""
    from rerankq.cli.batch import send_file
    from rerankq.cli.process import run
    from rerankq.config.loading import load_config

    all_ok = run(send_file(file, load_config(config, bootstrap_servers=bootstrap_servers), bulk, timeout))
    raise typer.Exit(0 if all_ok else 1)


@app.command()
def rank(file: File, config: ConfigFile = None, model: Model = None) -> None:
    """Rank requests in this process, with no broker, and print their results in input order."""
    from rerankq.cli.batch import rank_file
    from rerankq.cli.process import run
    from rerankq.config.loading import load_config

    all_ok = run(rank_file(file, load_config(config, model=model)))
    raise typer.Exit(0 if all_ok else 1)


app.add_typer(load.commands)
app.add_typer(offline.commands)


def main() -> None:
    try:
        try:
            app()
        except* RerankqError as errors:
            raise _first(errors.subgroup(DeviceError) or errors) from None
    except RerankqError as error:
        print(f"rerankq: {error}", file=sys.stderr, flush=True)
        if isinstance(error, DeviceError):
            os._exit(3)  # An ordinary exit would wait for the thread of a stuck forward pass.
        sys.exit(2)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
