"""From a teacher and requests to a student in a folder, with its report."""

import asyncio
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rerankq.config import Config, ModelConfig, PipelineConfig
from rerankq.errors import RerankqError
from rerankq.messages import Request
from rerankq.offline.console import Complaints, note, say, say_json, show_table
from rerankq.offline.distillation.comparison import STUDENT, TEACHER, UNTRAINED, SideBySide
from rerankq.offline.distillation.examining import check_as_a_worker_would, examine
from rerankq.offline.distillation.labels import Labels, pairs
from rerankq.offline.distillation.recipe import Recipe
from rerankq.offline.distillation.split import Split, split
from rerankq.offline.distillation.student import Student
from rerankq.offline.distillation.teaching import Lessons, teach
from rerankq.offline.distillation.training import train
from rerankq.offline.inputs.collection import Collection, Source
from rerankq.offline.inputs.lines import parse_lines
from rerankq.offline.inputs.provenance import Provenance, query_hash, training_queries
from rerankq.offline.inputs.topic import sample_requests
from rerankq.offline.inputs.trec import read_qrels
from rerankq.offline.running.bench import Outcome, open_bench, with_pipelines
from rerankq.offline.running.session import Session
from rerankq.stored import write_lines


@dataclass(frozen=True)
class DistillCommand:
    source: Source
    sample: int | None
    """How many requests to save from the topic into the source's file, unless that is there."""
    qrels: str | None
    min_grade: int
    pipeline: str
    held_out_share: float
    earlier_labels: Sequence[str]
    recipe: Recipe
    out: Path
    as_json: bool

    def run(self, config: Config, session: Session) -> None:
        config, complaints = with_pipelines(config, [self.pipeline]), session.complaints
        self._fail_early(config.pipelines[self.pipeline])
        requests = self._requests(config, complaints)
        qrels = read_qrels(self.qrels, complaints) if self.qrels else {}
        judged = Collection.of(requests, qrels, self.min_grade, complaints) if self.qrels else None
        student = Student(self.recipe.start_from, self.recipe.layers, self.recipe.seed)
        inherited = training_queries([ModelConfig(model=self.recipe.start_from)])
        seen = inherited | training_queries(config.models[name] for name in config.models_in_use)
        sides = split(requests, self.held_out_share, qrels, seen)
        earlier = self._read_earlier_labels(sides, complaints)
        with open_bench(config, session) as bench:
            lessons = teach(bench, self.pipeline, sides, judged, note if self.as_json else say)

        examples = self.recipe.examples(labelled := lessons.labelled + earlier)
        self._save_labels(labelled)
        provenance = Provenance(
            teachers=sorted({each.teacher for each in labelled}),
            training_queries=sorted(inherited | {query_hash(each.query) for each in labelled}),
        )
        student.drop_layers(list(pairs(labelled)))
        with tempfile.TemporaryDirectory() as untrained:
            student.save(Path(untrained), provenance)
            before = examine(Path(untrained), UNTRAINED, lessons.test, session)
        train(student.model, examples, self.recipe)
        student.save(self.out, provenance)
        after = examine(self.out, STUDENT, lessons.test, session)
        self._report(lessons, {TEACHER: lessons.test_outcomes, UNTRAINED: before, STUDENT: after})
        check_as_a_worker_would(self.out, session)

    def _fail_early(self, teacher: PipelineConfig) -> None:
        self.recipe.choose_loss(has_orderings=teacher.stages[-1].mode != "pointwise")
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RerankqError(f"cannot make the folder {self.out}: {error.strerror}") from error
        if any(self.out.iterdir()):
            raise RerankqError(f"{self.out} is there already; give --out a new folder")

    def _save_labels(self, labelled: list[Labels]) -> None:
        """Beside the student's folder, since that may be shipped and labels hold users' text."""
        write_lines(file := Path(f"{self.out}.labels.jsonl"), (each.model_dump_json() for each in labelled))
        note(f"{len(labelled):,} model-labelled requests are saved in {file}")

    def _requests(self, config: Config, complaints: Complaints) -> list[Request]:
        if self.sample and Path(self.source.file).exists():
            note(f"using the sample in {self.source.file}; delete it to take a new one")
        elif self.sample:
            if not (sampled := asyncio.run(sample_requests(config, self.sample))):
                raise RerankqError(f"{config.kafka.requests_topic} holds no usable requests")
            write_lines(Path(self.source.file), (request.to_json().decode() for request in sampled))
        return self.source.read(config.limits, complaints)

    def _read_earlier_labels(self, sides: Split, complaints: Complaints) -> list[Labels]:
        lines = (line for file in self.earlier_labels for line in parse_lines(file, Labels.parse, complaints))
        return [each for _, each in lines if each.documents and query_hash(each.query) not in sides.held_out]

    def _report(self, lessons: Lessons, outcomes: dict[str, list[Outcome]]) -> None:
        comparison = SideBySide.of(lessons.test, outcomes, by_qrels=lessons.test_is_by_qrels)
        if self.as_json:
            say_json({"teacher_agreement": lessons.agreement} | comparison.as_json())
        else:
            show_table(comparison.table())
            say(*comparison.findings())
