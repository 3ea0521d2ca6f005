"""The commands. Each imports what it needs only when it runs, so that `--help` is quick."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from rerankq.cli import offline
from rerankq.cli.options import AsJson, ConfigFile, ModelName, RequestFile, Servers
from rerankq_client.errors import ConfigError, RerankqError
from rerankq_client.variables import FLAG_VARIABLES, PREFIX, is_service_variable

app = typer.Typer(
    help="Rerank search results from Kafka.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"rerankq {version('rerankq')}")
        raise typer.Exit


@app.callback()
def before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    # For a Service named rerankq-http, Kubernetes sets RERANKQ_HTTP_PORT to tcp://address:port.
    for name in (PREFIX + flag for flag in FLAG_VARIABLES):
        if name in os.environ and is_service_variable(name):
            del os.environ[name]


@app.command()
def demo(config: ConfigFile = None, model: ModelName = None) -> None:
    """Start a local Kafka and a worker, rank a small sample, and clean up."""
    from rerankq.cli.demo import run_demo
    from rerankq.cli.process import run_command
    from rerankq.config import load_config

    run_command(run_demo(load_config(config, model=model)))


@app.command()
def broker(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Port to listen on. 0 picks a free one.")
    ] = 9092,
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Folder for its data. Default: in your user data folder.")
    ] = None,
) -> None:
    """Run a single-node Apache Kafka on loopback, until interrupted."""
    from rerankq.cli.process import run_service
    from rerankq.dev_broker import run_broker

    run_service(lambda stop: run_broker(port, folder, stop))


@app.command()
def serve(
    config: ConfigFile = None,
    model: ModelName = None,
    bootstrap_servers: Servers = None,
    http_port: Annotated[
        int | None,
        typer.Option(
            envvar="RERANKQ_HTTP_PORT", min=1, max=65535, help="Port for /healthz, /readyz and /metrics."
        ),
    ] = None,
    gpus: Annotated[
        str | None,
        typer.Option(
            envvar="RERANKQ_GPUS", help="GPUs to run one worker on each: all, or a list such as 0,2."
        ),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(envvar="RERANKQ_PROCESSES", min=1, help="Number of workers to run on the CPU."),
    ] = None,
) -> None:
    """Run a worker, which ranks the requests in Kafka until interrupted."""
    from rerankq.cli.process import run_service
    from rerankq.config import load_config
    from rerankq.server.app import WorkerService
    from rerankq.server.supervisor import Supervisor, choose_gpus

    settings = load_config(config, model=model, bootstrap_servers=bootstrap_servers, http_port=http_port)
    if gpus is not None and processes:
        raise ConfigError("--gpus runs one process for each GPU, so it does not go with --processes")
    log_level = settings.monitoring.log_level
    if gpus is not None:
        run_service(Supervisor(settings, choose_gpus(gpus)).run, log_level)
    elif processes:
        run_service(Supervisor(settings, dict.fromkeys(range(processes))).run, log_level)
    else:
        run_service(lambda stop: WorkerService(settings).run(stop), log_level)


@app.command(hidden=True)
def supervised() -> None:
    """Run one of the workers of `serve --gpus` or `--processes`."""
    from rerankq.cli.process import run_service
    from rerankq.server.supervisor import WorkerArgs

    arguments = WorkerArgs.receive()
    run_service(arguments.run, arguments.config.monitoring.log_level, worker=arguments.name)


@app.command()
def send(
    file: RequestFile,
    config: ConfigFile = None,
    bootstrap_servers: Servers = None,
    bulk: Annotated[bool, typer.Option("--bulk", help="Use the bulk topics.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds without any result before giving up.")] = 120,
) -> None:
    """Send requests through Kafka, and print their results in input order."""
    from rerankq.cli.files import send_file
    from rerankq.cli.process import run_command
    from rerankq.config import load_config

    settings = load_config(config, bootstrap_servers=bootstrap_servers)
    raise typer.Exit(run_command(send_file(file, settings, bulk, timeout)))


@app.command()
def rank(file: RequestFile, config: ConfigFile = None, model: ModelName = None) -> None:
    """Rank requests in this process, with no broker, and print their results in input order."""
    from rerankq.cli.files import rank_file
    from rerankq.cli.process import run_command
    from rerankq.config import load_config

    raise typer.Exit(run_command(rank_file(file, load_config(config, model=model))))


def _positive(number: float | None) -> float | None:
    if number is not None and not 0 < number < math.inf:
        raise typer.BadParameter("should be a number above 0")
    return number


@app.command()
def load(
    file: RequestFile,
    rate: Annotated[float, typer.Option(callback=_positive, help="Requests per second.")],
    deadline_ms: Annotated[
        float | None,
        typer.Option(
            callback=_positive, help="Search, from --rate, for the highest rate that meets this deadline."
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(callback=_positive, help="Duration of each trial.")] = 10,
    trials: Annotated[int, typer.Option(min=1, help="Maximum number of trials in the search.")] = 8,
    allow_cache: Annotated[
        bool, typer.Option("--allow-cache", help="Repeat queries exactly, so that they can hit the cache.")
    ] = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
    bootstrap_servers: Servers = None,
) -> None:
    """Load-test running workers at a fixed rate, and report throughput and latency."""
    from rerankq.cli.process import run_command
    from rerankq.loadtest import LoadTest, print_trials, read_sample
    from rerankq_client import RerankClient

    client = RerankClient(bootstrap_servers, config=config, require_kafka=True)
    test = LoadTest(client, read_sample(file, client.config.limits), seconds, deadline_ms, allow_cache)
    print_trials(run_command(test.run(rate, trials)), deadline_ms, as_json=as_json)


app.add_typer(offline.commands)


def main(command: Callable[[], object] = app) -> None:
    try:
        command()
    except* RerankqError as errors:
        from rerankq.cli.process import exit_with_error

        exit_with_error(errors)
