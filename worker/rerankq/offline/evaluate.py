"""`rerankq eval`: measures whether a pipeline helps, what it costs, and whether it can be fooled."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from rerankq.config import Config
from rerankq.console import ExitStatus, print_json, print_lines, print_table
from rerankq.offline.baseline import Baseline, Tolerances, digest_of_inputs
from rerankq.offline.datasets import Collection, JudgedSource, run_lines
from rerankq.offline.metrics import DEFAULT_K, Evaluator
from rerankq.offline.report import render_report
from rerankq.offline.results import Evaluation, PipelineResult, findings, tables
from rerankq.offline.robustness import run_probes
from rerankq.offline.runner import PipelineRunner, Session, open_runner, with_pipelines
from rerankq.stored import write_lines
from rerankq_client.errors import RerankqError


@dataclass(frozen=True)
class EvalCommand:
    """The `eval` command, with its options."""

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
        collection = self.source.read(config, session.errors)
        evaluator = Evaluator(collection, self.k or _usual_top_n(collection))
        inputs = digest_of_inputs(evaluator, self.probe_queries)
        baseline = Baseline.read(self.baseline) if self.baseline else None
        if baseline and baseline.inputs != inputs:
            raise RerankqError(
                f"{self.baseline} was saved from other requests or qrels, "
                "or with another --k, --min-grade or --probe-queries"
            )
        with open_runner(config, session) as runner:
            results = {name: self._evaluate(runner, name, evaluator) for name in config.pipelines}
        evaluation, drift = Evaluation(evaluator, results), []
        if baseline:
            drift = list(baseline.drift(evaluation, self.tolerances, expects_all=not self.pipelines))
        self._print(evaluation, drift)
        self._write(evaluation, drift, inputs)
        if drift:
            session.errors.add(f"the results have drifted from {self.baseline}", ExitStatus.DRIFT)

    def _evaluate(self, runner: PipelineRunner, name: str, evaluator: Evaluator) -> PipelineResult:
        outcomes = runner.run(name, evaluator.collection.requests, name)
        probes = run_probes(runner, name, evaluator.collection, outcomes, self.probe_queries)
        return PipelineResult.of(evaluator, runner.stages(name), outcomes, probes)

    def _print(self, evaluation: Evaluation, drift: list[str]) -> None:
        sentences = [finding.text for finding in findings(evaluation)]
        if self.as_json:
            print_json(
                evaluation.as_json() | {"findings": sentences, "drift": drift if self.baseline else None}
            )
            return
        for table in tables(evaluation):
            print_table(table)
        print_lines(*sentences, *(f"DRIFT in {cause}." for cause in drift))
        if self.baseline and not drift:
            print_lines(f"No drift from {self.baseline}.")

    def _write(self, evaluation: Evaluation, drift: list[str], inputs: str) -> None:
        if self.runs:
            _write_runs(evaluation, self.runs)
        if self.report:
            write_lines(self.report, [render_report(evaluation, drift)])
        if self.save_baseline:
            Baseline.of(evaluation, inputs).write(self.save_baseline)


def _usual_top_n(collection: Collection) -> int:
    [(top_n, _)] = Counter(request.top_n for request in collection.requests).most_common(1)
    return top_n or DEFAULT_K


def _write_runs(evaluation: Evaluation, folder: Path) -> None:
    runs = {"first-stage": evaluation.evaluator.first_stage}
    for name, pipeline in evaluation.pipelines.items():
        runs[name] = pipeline.measured
        if len(pipeline.stages) > 1:
            runs |= {f"{name}.{stage.config.name}": stage.measured for stage in pipeline.stages}
    for tag, measured in runs.items():
        write_lines(folder / f"{quote(tag, safe='')}.run", run_lines(measured.rankings, tag))
