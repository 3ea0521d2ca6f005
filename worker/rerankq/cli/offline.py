"""`eval`, `calibrate` and `distill`. Each imports its machinery only when it runs."""

import logging
import signal
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn, Protocol

import typer

from rerankq.cli import offline_options as shared
from rerankq.cli.options import ConfigFile, Model, Servers
from rerankq.extras import needing_extra

if TYPE_CHECKING:
    from rerankq.config import Config
    from rerankq.offline.running.session import Session

commands = typer.Typer()

gate, training = shared.in_panel("Regression gate"), shared.in_panel("Training")


@commands.command("eval")
def evaluate(
    file: shared.Requests,
    qrels: shared.Qrels,
    config: ConfigFile = None,
    model: Model = None,
    pipeline: Annotated[list[str] | None, typer.Option(help="Only this one. May be repeated.")] = None,
    k: Annotated[
        int | None, typer.Option("--k", min=1, help="Results that the generator reads; else top_n, else 5.")
    ] = None,
    probe_queries: Annotated[int, typer.Option(min=0, help="Queries to try each probe on.")] = 20,
    as_json: shared.AsJson = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page.")] = None,
    runs: Annotated[Path | None, typer.Option(help="Write TREC runs into this folder.")] = None,
    save_baseline: Annotated[Path | None, gate("Save the results, to compare with later.")] = None,
    baseline: Annotated[Path | None, gate("Exit 4 on drift from this. Implies --fresh.")] = None,
    tolerance: Annotated[float, gate("The drift allowed in metrics and scores.", min=0)] = 0.01,
    probe_tolerance: Annotated[float, gate("The drift allowed in probes.", min=0)] = 0.05,
    corpus: shared.Corpus = None,
    queries: shared.Queries = None,
    pool: shared.Pool = None,
    limit: shared.Limit = None,
    min_grade: shared.MinGrade = 1,
    store: shared.Store = None,
    fresh: shared.Fresh = False,
    deadlines: shared.Deadlines = False,
    concurrency: shared.Concurrency = 1,
) -> None:
    """Measure the quality, cost and robustness of pipelines on judged queries."""
    with _starting("eval", extra="eval"):
        from rerankq.offline.evaluation.command import EvalCommand
    from rerankq.config.loading import load_config
    from rerankq.offline.evaluation.gate import Tolerances
    from rerankq.offline.inputs.collection import JudgedSource, Source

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
    file: shared.Requests,
    qrels: shared.Qrels,
    config: ConfigFile = None,
    model: Model = None,
    pipeline: Annotated[str, typer.Option(help="The pipeline that has the stage.")] = "default",
    stage: Annotated[str | None, typer.Option(help="Else the last pointwise one.")] = None,
    precision: Annotated[float | None, typer.Option(min=0, max=1, help="Fit a floor for this.")] = None,
    recall: Annotated[float | None, typer.Option(min=0, max=1, help="Or for this.")] = None,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("calibration.json"),
    as_json: shared.AsJson = False,
    corpus: shared.Corpus = None,
    queries: shared.Queries = None,
    pool: shared.Pool = None,
    limit: shared.Limit = None,
    min_grade: shared.MinGrade = 1,
    store: shared.Store = None,
    fresh: shared.Fresh = False,
    deadlines: shared.Deadlines = False,
    concurrency: shared.Concurrency = 1,
) -> None:
    """Turn a stage's scores into probabilities of relevance, and fit a floor, on judged queries."""
    if precision is not None and recall is not None:
        raise typer.BadParameter("one floor meets one target: give --precision or --recall")
    with _starting("calibrate", extra="eval"):
        from rerankq.offline.calibration.command import CalibrateCommand
    from rerankq.config.loading import load_config
    from rerankq.offline.calibration.fitting import Target
    from rerankq.offline.inputs.collection import JudgedSource, Source

    target = Target("precision", precision) if precision else Target("recall", recall) if recall else None
    source = JudgedSource(Source(file, corpus, queries, pool, limit), qrels, min_grade)
    command = CalibrateCommand(source, pipeline, stage, target, out, as_json)
    _run(command, load_config(config, model=model), store, fresh, deadlines, concurrency)


@commands.command()
def distill(
    file: Annotated[str | None, typer.Argument(help=shared.FILE_HELP)] = None,
    config: ConfigFile = None,
    model: Model = None,
    pipeline: Annotated[str, typer.Option(help="The teacher.")] = "default",
    out: Annotated[Path, typer.Option(help="A new folder for the student.")] = Path("student"),
    as_json: shared.AsJson = False,
    sample: Annotated[int | None, shared.data("In place of FILE: so many from the topic.", min=1)] = None,
    bootstrap_servers: Servers = None,
    qrels: Annotated[str | None, shared.data(shared.QRELS_HELP)] = None,
    labels: Annotated[list[str] | None, shared.data("Also train on these saved labels.")] = None,
    student: Annotated[str | None, training("The model to start from; else MiniLM-L6.")] = None,
    layers: Annotated[int | None, training("Keep only so many of its layers.", min=1)] = None,
    loss: Annotated[Literal["bce", "margin"] | None, training("Else the one that suits the labels.")] = None,
    hold_out: Annotated[float, training("The share of queries kept for the test.", min=0, max=1)] = 0.2,
    epochs: Annotated[int, training("Passes over the examples.", min=1)] = 2,
    batch_size: Annotated[int, training("Examples in a step.", min=1)] = 16,
    learning_rate: Annotated[float, training("At its peak.", min=0)] = 5e-5,
    seed: Annotated[int, training("For the order of examples, and dropout.", min=0)] = 0,
    corpus: shared.Corpus = None,
    queries: shared.Queries = None,
    pool: shared.Pool = None,
    limit: shared.Limit = None,
    min_grade: shared.MinGrade = 1,
    store: shared.Store = None,
    fresh: shared.Fresh = False,
    deadlines: shared.Deadlines = False,
    concurrency: shared.Concurrency = 1,
) -> None:
    """Train a small cross-encoder to rank as a pipeline does."""
    if (file is None) == (sample is None):
        raise typer.BadParameter("give either FILE or --sample")
    with _starting("distill", extra="distill"):
        from rerankq.offline.distillation.command import DistillCommand
    from rerankq.config.loading import load_config
    from rerankq.config.models import DEFAULT_MODEL
    from rerankq.offline.distillation.recipe import Recipe
    from rerankq.offline.inputs.collection import Source

    command = DistillCommand(
        source=Source(file or f"{out}.sample.jsonl", corpus, queries, pool, limit),
        sample=sample,
        qrels=qrels,
        min_grade=min_grade,
        pipeline=pipeline,
        held_out_share=hold_out,
        earlier_labels=labels or [],
        recipe=Recipe(student or DEFAULT_MODEL, layers, loss, epochs, batch_size, learning_rate, seed),
        out=out,
        as_json=as_json,
    )
    settings = load_config(config, model=model, bootstrap_servers=bootstrap_servers)
    _run(command, settings, store, fresh, deadlines, concurrency)


class _Command(Protocol):
    def run(self, config: "Config", session: "Session") -> None: ...


def _starting(name: str, extra: str) -> AbstractContextManager[None]:
    """Wraps a command's first import, since libraries read their settings as they load."""
    from rerankq.cli.process import configure

    configure(logging.WARNING)
    return needing_extra(extra, name)


def _run(
    command: _Command, config: "Config", store: Path | None, fresh: bool, deadlines: bool, concurrency: int
) -> NoReturn:
    from rerankq.offline.running.session import Conditions, open_session

    # SIGTERM does as Ctrl-C does, even in the background, so that the answers in hand are kept.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with open_session(Conditions(store, fresh, deadlines, concurrency)) as session:
        command.run(config, session)
    raise typer.Exit(session.complaints.exit_status)
