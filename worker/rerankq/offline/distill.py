"""`rerankq distill`: labels requests with a teacher pipeline, trains a student, and compares the two."""

import asyncio
import math
import tempfile
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from sklearn.metrics import roc_auc_score

from rerankq.config import Config, LocalModelConfig, PipelineConfig, PointwiseConfig
from rerankq.console import Table, print_json, print_lines, print_note, print_table
from rerankq.kafka.topic_sample import sample_requests
from rerankq.offline.datasets import Collection, ErrorCollector, Source, parse_lines, read_qrels
from rerankq.offline.labels import Labels, Provenance, margin_examples, query_hash, training_queries
from rerankq.offline.metrics import DEFAULT_K, NDCG, TOP, Evaluator, Measurement
from rerankq.offline.results import COST_COLUMNS, cost_cells, finding, measure_served
from rerankq.offline.runner import Outcome, PipelineRunner, Session, open_runner, with_pipelines
from rerankq.offline.training import Student, TrainingArgs, train
from rerankq.ranking.types import ModelError
from rerankq.stored import write_lines
from rerankq_client.errors import RerankqError
from rerankq_client.messages import Request, build_request

FIRST_STAGE, TEACHER, UNTRAINED, STUDENT = "first stage", "teacher", "student before training", "student"
# The fields of a request that bear on its ranking, apart from its query and documents.
RANKING_OPTIONS = {
    "instruction",
    "max_tokens_per_doc",
    "max_chunks_per_doc",
    "min_score",
    "min_score_ratio",
    "deadline_ms",
}


# The split between training and testing


class QuerySplit(NamedTuple):
    """Requests divided by query between training and testing."""

    training: list[Request]
    held_out: dict[str, Request]
    """One request for each query, by its hash."""


def split_by_query(
    requests: list[Request], share: float, judged_ids: Container[str], seen: set[str]
) -> QuerySplit:
    """Judged queries are held out first, as the better test. Those `seen` in earlier training never are."""

    def is_unjudged(request: Request) -> bool:
        return str(request.id) not in judged_ids

    by_query: dict[str, Request] = {}
    for request in sorted(requests, key=is_unjudged):
        by_query.setdefault(query_hash(request.query), request)
    unseen = sorted(by_query.keys() - seen, key=lambda digest: (is_unjudged(by_query[digest]), digest))
    held_out = {digest: by_query[digest] for digest in unseen[: math.ceil(share * len(by_query))]}
    training = [request for request in requests if query_hash(request.query) not in held_out]
    if not held_out or not training:
        raise RerankqError(
            f"cannot both train and hold out {share:.0%} of {len(by_query)} distinct queries, "
            f"of which {len(unseen)} are new to these models"
        )
    return QuerySplit(training, held_out)


# The comparison


def agreement(collection: Collection, outcomes: Sequence[Outcome]) -> list[str]:
    evaluator = Evaluator(collection, DEFAULT_K)
    first, teacher = evaluator.first_stage, measure_served(evaluator, outcomes)
    aucs = []
    for request, outcome in zip(collection.requests, outcomes, strict=True):
        scores, relevance = outcome.stages[-1].valid_scores, collection.relevance(request)
        if len(set(relevant := [relevance[index] for index in scores])) == 2:
            aucs.append(roc_auc_score(relevant, list(scores.values())))
    lines = [
        f"By the qrels, {NDCG} is {teacher.means[NDCG]:.4f} for the teacher and {first.means[NDCG]:.4f} for "
        "the first stage.",
        finding("the teacher", "the first stage", teacher.change_from(first)).text,
    ]
    if aucs:
        lines.append(
            f"The teacher puts a relevant candidate above an irrelevant one {fmean(aucs):.1%} of the time."
        )
    return lines


def judged_by_teacher(teacher_runs: Sequence[tuple[Request, Outcome]]) -> tuple[Collection, list[Outcome]]:
    """For lack of qrels: the teacher's first places, graded from the top down. With its outcomes on them."""
    requests, qrels, outcomes = [], {}, []
    for number, (request, outcome) in enumerate(teacher_runs):
        last = outcome.stages[-1]
        if best := [index for index in last.order if index in last.scores][:TOP]:
            # Ids are dropped, since live traffic need not keep them distinct.
            parts = map(request.title_and_text, request.documents)
            documents = [{"title": title, "text": text} for title, text in parts]
            options = request.model_dump(include=RANKING_OPTIONS)
            requests.append(build_request(request.query, documents, id=number, **options))
            qrels[str(number)] = {str(index): len(best) - 1 - place for place, index in enumerate(best)}
            outcomes.append(outcome)
    if not requests:
        raise RerankqError("the teacher scored none of the held-out queries")
    return Collection(requests, qrels), outcomes


@dataclass(frozen=True)
class StudentComparison:
    """The first stage, the teacher and the student, measured on the held-out queries."""

    systems: dict[str, Measurement]
    by_qrels: bool

    @classmethod
    def of(cls, collection: Collection, outcomes: Mapping[str, Sequence[Outcome]], *, by_qrels: bool) -> Self:
        evaluator = Evaluator(collection, DEFAULT_K)
        measured = {name: measure_served(evaluator, own) for name, own in outcomes.items()}
        return cls({FIRST_STAGE: evaluator.first_stage, **measured}, by_qrels)

    @property
    def speed_up(self) -> float:
        return self.systems[TEACHER].latency_ms() / self.systems[STUDENT].latency_ms()

    @property
    def gain_kept(self) -> float | None:
        """The student's share of the teacher's gain over the first stage, if there is one."""
        gain, kept = (
            self.systems[name].change_from(self.systems[FIRST_STAGE]).mean for name in (TEACHER, STUDENT)
        )
        return kept / gain if gain > 0 else None

    def table(self) -> Table:
        rows = [
            [name, f"{each.means[NDCG]:.4f}", f"{each.means['MRR']:.4f}", *cost_cells(each)]
            for name, each in self.systems.items()
        ]
        legend = (
            "Judged by the qrels."
            if self.by_qrels
            else "Judged by the teacher's own order, so this is agreement with it. Quality needs --qrels."
        )
        title = f"On {len(self.systems[STUDENT].rankings)} held-out queries"
        return Table(title, ["", NDCG, "MRR", *COST_COLUMNS], rows, legend)

    def findings(self) -> list[str]:
        student = self.systems[STUDENT]
        lines = [
            finding("the student", f"the {name}", student.change_from(self.systems[name])).text
            for name in (UNTRAINED, FIRST_STAGE, TEACHER)
        ]
        if self.gain_kept is not None:
            lines.append(f"It keeps {self.gain_kept:.0%} of the teacher's gain over the first stage.")
        return [*lines, f"It runs at {self.speed_up:.1f} times the teacher's speed."]

    def as_json(self) -> dict[str, Any]:
        return {
            "judged_by": "qrels" if self.by_qrels else "teacher",
            **{name.replace(" ", "_"): each.as_json() for name, each in self.systems.items()},
            "speed_up": self.speed_up,
            "gain_kept": self.gain_kept,
            "findings": self.findings(),
        }


# The teacher's and the student's runs


@dataclass(frozen=True)
class TeacherOutputs:
    """The teacher's labels, and its results on the test set."""

    labelled: list[Labels]
    test: Collection
    test_outcomes: list[Outcome]
    test_is_by_qrels: bool
    agreement: list[str]


def run_teacher(
    runner: PipelineRunner,
    pipeline: str,
    split: QuerySplit,
    judged: Collection | None,
    report: Callable[[str], None],
) -> TeacherOutputs:
    """`report` is told how well the teacher agrees with `judged`, before any other call is paid for."""
    # By identity, since the ids of live traffic may repeat.
    known: dict[int, Outcome] = {}

    def outcomes_of(requests: list[Request], activity: str) -> list[Outcome]:
        if new := [request for request in requests if id(request) not in known]:
            known.update(zip(map(id, new), runner.run(pipeline, new, activity), strict=True))
        return [known[id(request)] for request in requests]

    findings = agreement(judged, outcomes_of(judged.requests, "teacher, judged queries")) if judged else []
    for line in findings:
        report(line)

    held_out = list(split.held_out.values())
    # So far, only judged requests are known.
    with_qrels = [request for request in held_out if id(request) in known]
    outcomes = outcomes_of(with_qrels or held_out, "teacher, held-out queries")
    if judged and with_qrels:
        test = judged.only(with_qrels)
    else:
        test, outcomes = judged_by_teacher(list(zip(held_out, outcomes, strict=True)))

    stage = runner.stages(pipeline)[-1]
    teacher_runs = zip(split.training, outcomes_of(split.training, "teacher, training queries"), strict=True)
    labelled = [Labels.of(request, stage, outcome.stages[-1]) for request, outcome in teacher_runs]
    return TeacherOutputs(
        [each for each in labelled if each.documents], test, outcomes, bool(with_qrels), findings
    )


def run_student(folder: Path, activity: str, test: Collection, session: Session) -> list[Outcome]:
    """Runs a saved student without the start-up checks, which an untrained student may well fail."""
    with open_runner(_serving(folder, self_check=False), session) as runner:
        return runner.run("default", test.requests, activity)


def check_student(folder: Path, session: Session) -> None:
    try:
        with open_runner(_serving(folder, self_check=True), session):
            print_note(f"the student is ready: rerankq serve --model {folder}")
    except ModelError as error:
        session.errors.add(f"the student is saved, but a worker would refuse it: {error}")


def _serving(folder: Path, *, self_check: bool) -> Config:
    """A configuration that serves the student. Validating it would add the teacher's RERANKQ_* variables."""
    model = LocalModelConfig(model=str(folder), self_check=self_check)
    pipeline = PipelineConfig(stages=[PointwiseConfig(use="student")])
    return Config.model_construct(models={"student": model}, pipelines={"default": pipeline})


# The command


@dataclass(frozen=True)
class DistillCommand:
    """The `distill` command, with its options."""

    source: Source
    sample: int | None
    """How many requests to save from the topic into the source's file, unless that is there."""
    qrels: str | None
    min_grade: int
    pipeline: str
    held_out_share: float
    earlier_labels: Sequence[str]
    training: TrainingArgs
    out: Path
    as_json: bool

    def run(self, config: Config, session: Session) -> None:
        config, errors = with_pipelines(config, [self.pipeline]), session.errors
        self._fail_early(config.pipelines[self.pipeline])
        requests = self._requests(config, errors)
        qrels = read_qrels(self.qrels, errors) if self.qrels else {}
        judged = Collection.of(requests, qrels, self.min_grade, errors) if self.qrels else None
        student = Student(self.training.start_from, self.training.layers, self.training.seed)
        inherited = training_queries([LocalModelConfig(model=self.training.start_from)])
        seen = inherited | training_queries(config.models[name] for name in config.models_in_use)
        split = split_by_query(requests, self.held_out_share, qrels, seen)
        earlier = self._read_earlier_labels(split, errors)
        with open_runner(config, session) as runner:
            outputs = run_teacher(
                runner, self.pipeline, split, judged, print_note if self.as_json else print_lines
            )

        labelled = outputs.labelled + earlier
        examples = self.training.examples(labelled)
        self._save_labels(labelled)
        provenance = Provenance(
            teachers=sorted({each.teacher for each in labelled}),
            training_queries=sorted(inherited | {query_hash(each.query) for each in labelled}),
        )
        student.drop_layers(list(margin_examples(labelled)))
        with tempfile.TemporaryDirectory() as untrained:
            student.save(Path(untrained), provenance)
            before = run_student(Path(untrained), UNTRAINED, outputs.test, session)
        train(student.model, examples, self.training)
        student.save(self.out, provenance)
        after = run_student(self.out, STUDENT, outputs.test, session)
        self._report(outputs, {TEACHER: outputs.test_outcomes, UNTRAINED: before, STUDENT: after})
        check_student(self.out, session)

    def _fail_early(self, teacher: PipelineConfig) -> None:
        self.training.choose_loss(has_orderings=teacher.stages[-1].mode != "pointwise")
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RerankqError(f"cannot make the folder {self.out}: {error.strerror}") from error
        if any(self.out.iterdir()):
            raise RerankqError(f"{self.out} is there already; give --out a new folder")

    def _save_labels(self, labelled: list[Labels]) -> None:
        """Beside the student's folder, since that may be shipped and labels hold users' text."""
        file = Path(f"{self.out}.labels.jsonl")
        write_lines(file, (each.model_dump_json() for each in labelled))
        print_note(f"{len(labelled):,} model-labelled requests are saved in {file}")

    def _requests(self, config: Config, errors: ErrorCollector) -> list[Request]:
        if self.sample and Path(self.source.file).exists():
            print_note(f"using the sample in {self.source.file}; delete it to take a new one")
        elif self.sample:
            if not (sampled := asyncio.run(sample_requests(config, self.sample))):
                raise RerankqError(f"{config.kafka.requests_topic} holds no usable requests")
            write_lines(Path(self.source.file), (request.to_json().decode() for request in sampled))
        return self.source.read(config.limits, errors)

    def _read_earlier_labels(self, split: QuerySplit, errors: ErrorCollector) -> list[Labels]:
        lines = (line for file in self.earlier_labels for line in parse_lines(file, Labels.parse, errors))
        return [each for _, each in lines if each.documents and query_hash(each.query) not in split.held_out]

    def _report(self, outputs: TeacherOutputs, outcomes: dict[str, list[Outcome]]) -> None:
        comparison = StudentComparison.of(outputs.test, outcomes, by_qrels=outputs.test_is_by_qrels)
        if self.as_json:
            print_json({"teacher_agreement": outputs.agreement} | comparison.as_json())
        else:
            print_table(comparison.table())
            print_lines(*comparison.findings())
