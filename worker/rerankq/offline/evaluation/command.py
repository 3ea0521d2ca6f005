"""Runs an evaluation, and writes out what it finds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from rerankq.config import Config
from rerankq.errors import RerankqError
from rerankq.offline.console import say, say_json, show_table
from rerankq.offline.evaluation.gate import Baseline, Tolerances, digest_of_inputs
from rerankq.offline.evaluation.metrics import DEFAULT_K, Yardstick
from rerankq.offline.evaluation.probes import probe
from rerankq.offline.evaluation.report import render
from rerankq.offline.evaluation.results import Evaluation, PipelineResult
from rerankq.offline.evaluation.summary import findings, tables
from rerankq.offline.inputs.collection import Collection, JudgedSource
from rerankq.offline.inputs.trec import run_lines
from rerankq.offline.running.bench import Bench, open_bench, with_pipelines
from rerankq.offline.running.session import Session
from rerankq.stored import write_lines

EXIT_DRIFT = 4


@dataclass(frozen=True)
class EvalCommand:
    source: JudgedSource
    pipelines: Sequence[str]
    """Empty for all."""
    k: int | None
    probe_queries: int
    as_json: bool
    runs: Path | None
    report: Path | None
    save_baseline: Path | None
    baseline: Path | None
    tolerances: Tolerances

    def run(self, config: Config, session: Session) -> None:
        config = with_pipelines(config, self.pipelines or list(config.pipelines))
        collection = self.source.read(config, session.complaints)
        yardstick = Yardstick(collection, self.k or _usual_top_n(collection))
        inputs = digest_of_inputs(yardstick, self.probe_queries)
        if (
            baseline := Baseline.read(self.baseline) if self.baseline else None
        ) and baseline.inputs != inputs:
            raise RerankqError(
                f"{self.baseline} was saved from other requests or qrels, "
                "or with another --k, --min-grade or --probe-queries"
            )
        with open_bench(config, session) as bench:
            results = {name: self._evaluate(bench, name, yardstick) for name in config.pipelines}
        evaluation, drift = Evaluation(yardstick, results), []
        if baseline:
            drift = list(baseline.drift(evaluation, self.tolerances, expects_all=not self.pipelines))
        self._print(evaluation, drift)
        self._write(evaluation, drift, inputs)
        if drift:
            session.complaints.add(f"the results have drifted from {self.baseline}", EXIT_DRIFT)

    def _evaluate(self, bench: Bench, name: str, yardstick: Yardstick) -> PipelineResult:
        outcomes = bench.run(name, yardstick.collection.requests, name)
        probes = probe(bench, name, yardstick.collection, outcomes, self.probe_queries)
        return PipelineResult.of(yardstick, bench.stages(name), outcomes, probes)

    def _print(self, evaluation: Evaluation, drift: list[str]) -> None:
        sentences = [finding.text for finding in findings(evaluation)]
        if self.as_json:
            say_json(
                evaluation.as_json() | {"findings": sentences, "drift": drift if self.baseline else None}
            )
            return
        for table in tables(evaluation):
            show_table(table)
        say(*sentences, *(f"DRIFT in {cause}." for cause in drift))
        if self.baseline and not drift:
            say(f"No drift from {self.baseline}.")

    def _write(self, evaluation: Evaluation, drift: list[str], inputs: str) -> None:
        if self.runs:
            _write_runs(evaluation, self.runs)
        if self.report:
            write_lines(self.report, [render(evaluation, drift)])
        if self.save_baseline:
            Baseline.of(evaluation, inputs).write(self.save_baseline)


def _usual_top_n(collection: Collection) -> int:
    [(top_n, _)] = Counter(request.top_n for request in collection.requests).most_common(1)
    return top_n or DEFAULT_K


def _write_runs(evaluation: Evaluation, folder: Path) -> None:
    runs = {"first-stage": evaluation.yardstick.first_stage}
    for name, pipeline in evaluation.pipelines.items():
        runs[name] = pipeline.measured
        if len(pipeline.stages) > 1:
            runs |= {f"{name}.{stage.config.name}": stage.measured for stage in pipeline.stages}
    for tag, measured in runs.items():
        write_lines(folder / f"{quote(tag, safe='')}.run", run_lines(measured.rankings, tag))
