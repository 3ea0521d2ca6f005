"""`eval`, `calibrate` and `distill`. Each imports what it needs only when it runs."""

import logging
import signal
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn, Protocol

import typer

from rerankq.cli import options
from rerankq.cli.options import ConfigFile, ModelName, Servers
from rerankq_client.errors import needing_extra

if TYPE_CHECKING:
    from rerankq.config import Config
    from rerankq.offline.runner import Session

commands = typer.Typer()

gate, training = options.option_in("Regression gate"), options.option_in("Training")


@commands.command("eval")
def evaluate(
    file: options.DatasetFile,
    qrels: options.QrelsFile,
    config: ConfigFile = None,
    model: ModelName = None,
    pipeline: Annotated[
        list[str] | None, typer.Option(help="Pipeline to evaluate. May be repeated. Default: all.")
    ] = None,
    k: Annotated[
        int | None, typer.Option("--k", min=1, help="K for hit@K. Default: the usual top_n, or 5.")
    ] = None,
    probe_queries: Annotated[
        int, typer.Option(min=0, help="Number of queries for each robustness probe.")
    ] = 20,
    as_json: options.AsJson = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report to this file.")] = None,
    runs: Annotated[Path | None, typer.Option(help="Write TREC runs into this folder.")] = None,
    save_baseline: Annotated[Path | None, gate("Save the results to this baseline file.")] = None,
    baseline: Annotated[
        Path | None, gate("Compare with this baseline, and fail on drift. Implies --fresh.")
    ] = None,
    tolerance: Annotated[float, gate("Drift allowed in metrics and scores.", min=0)] = 0.01,
    probe_tolerance: Annotated[float, gate("Drift allowed in probes.", min=0)] = 0.05,
    corpus: options.Corpus = None,
    queries: options.Queries = None,
    pool: options.Pool = None,
    limit: options.Limit = None,
    min_grade: options.MinGrade = 1,
    store: options.StoreFile = None,
    fresh: options.Fresh = False,
    deadlines: options.Deadlines = False,
    concurrency: options.Concurrency = 1,
) -> None:
    """Measure the quality, cost and robustness of pipelines on judged queries."""
    with _starting("eval", extra="eval"):
        from rerankq.offline.evaluate import EvalCommand
    from rerankq.config import load_config
    from rerankq.offline.baseline import Tolerances
    from rerankq.offline.datasets import JudgedSource, Source

    command = EvalCommand(
        source=JudgedSource(Source(file, corpus, queries, pool, limit), qrels, min_grade),
        pipelines=pipeline or [],
        k=k,
        probe_queries=probe_queries,
        as_json=as_json,
        runs=runs,
        report=report,
        save_baseline=save_baseline,
        baseline=baseline,
        tolerances=Tolerances(tolerance, probe_tolerance),
    )
    # Stored answers would hide the very change that a gate is there to find.
    _run(command, load_config(config, model=model), store, fresh or bool(baseline), deadlines, concurrency)


@commands.command()
def calibrate(
    file: options.DatasetFile,
    qrels: options.QrelsFile,
    config: ConfigFile = None,
    model: ModelName = None,
    pipeline: Annotated[str, typer.Option(help="Pipeline that has the stage.")] = "default",
    stage: Annotated[
        str | None, typer.Option(help="Stage to calibrate. Default: the last pointwise one.")
    ] = None,
    precision: Annotated[
        float | None, typer.Option(min=0, max=1, help="Fit a score threshold for this precision.")
    ] = None,
    recall: Annotated[
        float | None, typer.Option(min=0, max=1, help="Fit a score threshold for this recall.")
    ] = None,
    out: Annotated[Path, typer.Option(help="File to write.")] = Path("calibration.json"),
    as_json: options.AsJson = False,
    corpus: options.Corpus = None,
    queries: options.Queries = None,
    pool: options.Pool = None,
    limit: options.Limit = None,
    min_grade: options.MinGrade = 1,
    store: options.StoreFile = None,
    fresh: options.Fresh = False,
    deadlines: options.Deadlines = False,
    concurrency: options.Concurrency = 1,
) -> None:
    """Turn a stage's scores into probabilities of relevance, and fit a score threshold."""
    if precision is not None and recall is not None:
        raise typer.BadParameter("a threshold has one target: give --precision or --recall")
    with _starting("calibrate", extra="eval"):
        from rerankq.offline.calibrate import CalibrateCommand
    from rerankq.config import load_config
    from rerankq.offline.calibrate import ThresholdTarget
    from rerankq.offline.datasets import JudgedSource, Source

    target = None
    if precision:
        target = ThresholdTarget("precision", precision)
    elif recall:
        target = ThresholdTarget("recall", recall)
    source = JudgedSource(Source(file, corpus, queries, pool, limit), qrels, min_grade)
    command = CalibrateCommand(source, pipeline, stage, target, out, as_json)
    _run(command, load_config(config, model=model), store, fresh, deadlines, concurrency)


@commands.command()
def distill(
    file: Annotated[str | None, typer.Argument(help=options.DATASET_HELP)] = None,
    config: ConfigFile = None,
    model: ModelName = None,
    pipeline: Annotated[str, typer.Option(help="Pipeline to use as the teacher.")] = "default",
    out: Annotated[Path, typer.Option(help="New folder for the student.")] = Path("student"),
    as_json: options.AsJson = False,
    sample: Annotated[
        int | None, options.data_option("Sample N requests from the topic, in place of FILE.", min=1)
    ] = None,
    bootstrap_servers: Servers = None,
    qrels: Annotated[str | None, options.data_option(options.QRELS_HELP)] = None,
    labels: Annotated[list[str] | None, options.data_option("Also train on these saved labels.")] = None,
    student: Annotated[str | None, training("Model to start from. Default: MiniLM-L6.")] = None,
    layers: Annotated[int | None, training("Keep only N of its layers.", min=1)] = None,
    loss: Annotated[
        Literal["bce", "margin"] | None, training("Loss function. Default: chosen from the label type.")
    ] = None,
    hold_out: Annotated[float, training("Share of queries held out for the test.", min=0, max=1)] = 0.2,
    epochs: Annotated[int, training("Passes over the examples.", min=1)] = 2,
    batch_size: Annotated[int, training("Examples per step.", min=1)] = 16,
    learning_rate: Annotated[float, training("Peak learning rate.", min=0)] = 5e-5,
    seed: Annotated[int, training("Seed for the order of examples, and for dropout.", min=0)] = 0,
    corpus: options.Corpus = None,
    queries: options.Queries = None,
    pool: options.Pool = None,
    limit: options.Limit = None,
    min_grade: options.MinGrade = 1,
    store: options.StoreFile = None,
    fresh: options.Fresh = False,
    deadlines: options.Deadlines = False,
    concurrency: options.Concurrency = 1,
) -> None:
    """Train a small cross-encoder to rank as a pipeline does."""
    if (file is None) == (sample is None):
        raise typer.BadParameter("give either FILE or --sample")
    with _starting("distill", extra="distill"):
        from rerankq.offline.distill import DistillCommand
    from rerankq.config import DEFAULT_MODEL, load_config
    from rerankq.offline.datasets import Source
    from rerankq.offline.training import TrainingArgs

    command = DistillCommand(
        source=Source(file or f"{out}.sample.jsonl", corpus, queries, pool, limit),
        sample=sample,
        qrels=qrels,
        min_grade=min_grade,
        pipeline=pipeline,
        held_out_share=hold_out,
        earlier_labels=labels or [],
        training=TrainingArgs(
            student or DEFAULT_MODEL, layers, loss, epochs, batch_size, learning_rate, seed
        ),
        out=out,
        as_json=as_json,
    )
    settings = load_config(config, model=model, bootstrap_servers=bootstrap_servers)
    _run(command, settings, store, fresh, deadlines, concurrency)


class _Command(Protocol):
    """An offline command, with its options."""

    def run(self, config: "Config", session: "Session") -> None: ...


def _starting(name: str, extra: str) -> AbstractContextManager[None]:
    """Wraps a command's first import, since libraries read their settings as they load."""
    from rerankq.cli.process import configure_logs

    configure_logs(logging.WARNING)
    return needing_extra(extra, name)


def _run(
    command: _Command, config: "Config", store: Path | None, fresh: bool, deadlines: bool, concurrency: int
) -> NoReturn:
    from rerankq.offline.runner import RunOptions, open_session

    # SIGTERM does as Ctrl-C does, even in the background, so that the answers in hand are kept.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with open_session(RunOptions(store, fresh, deadlines, concurrency)) as session:
        command.run(config, session)
    raise typer.Exit(session.errors.exit_status)
