"""Runs the teacher: first where people have judged, then for a test and for labels."""

from collections.abc import Callable
from dataclasses import dataclass

from rerankq.messages import Request
from rerankq.offline.distillation.comparison import agreement, judged_by_teacher
from rerankq.offline.distillation.labels import Labels
from rerankq.offline.distillation.split import Split
from rerankq.offline.inputs.collection import Collection
from rerankq.offline.running.bench import Bench, Outcome


@dataclass(frozen=True)
class Lessons:
    labelled: list[Labels]
    test: Collection
    test_outcomes: list[Outcome]
    test_is_by_qrels: bool
    agreement: list[str]


def teach(
    bench: Bench, pipeline: str, split: Split, judged: Collection | None, report: Callable[[str], None]
) -> Lessons:
    """`report` is told how well the teacher agrees with `judged`, before any other call is paid for."""
    # By identity, since the ids of live traffic may repeat.
    known: dict[int, Outcome] = {}

    def outcomes_of(requests: list[Request], activity: str) -> list[Outcome]:
        if new := [request for request in requests if id(request) not in known]:
            known.update(zip(map(id, new), bench.run(pipeline, new, activity), strict=True))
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

    stage = bench.stages(pipeline)[-1]
    taught = zip(split.training, outcomes_of(split.training, "teacher, training queries"), strict=True)
    labelled = [Labels.of(request, stage, outcome.stages[-1]) for request, outcome in taught]
    return Lessons([each for each in labelled if each.documents], test, outcomes, bool(with_qrels), findings)
