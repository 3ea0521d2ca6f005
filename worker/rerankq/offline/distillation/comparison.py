"""How the teacher agrees with people, and how the student compares with both of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from sklearn.metrics import roc_auc_score

from rerankq.errors import RerankqError
from rerankq.messages import Request, document_text
from rerankq.offline.console import Table
from rerankq.offline.evaluation.metrics import DEFAULT_K, NDCG, TOP, Measured, Yardstick
from rerankq.offline.evaluation.results import measure_served
from rerankq.offline.evaluation.summary import COST_COLUMNS, cost_cells, finding
from rerankq.offline.inputs.collection import Collection
from rerankq.offline.running.bench import Outcome

FIRST_STAGE, TEACHER, UNTRAINED, STUDENT = "first stage", "teacher", "student before training", "student"


def agreement(collection: Collection, outcomes: Sequence[Outcome]) -> list[str]:
    yardstick = Yardstick(collection, DEFAULT_K)
    first, teacher = yardstick.first_stage, measure_served(yardstick, outcomes)
    shares = []
    for request, outcome in zip(collection.requests, outcomes, strict=True):
        scores, relevance = outcome.stages[-1].sound_scores, collection.relevance(request)
        if len(set(relevant := [relevance[index] for index in scores])) == 2:
            shares.append(roc_auc_score(relevant, list(scores.values())))
    lines = [
        f"By the qrels, {NDCG} is {teacher.means[NDCG]:.4f} for the teacher and {first.means[NDCG]:.4f} for "
        "the first stage.",
        finding("the teacher", "the first stage", teacher.change_from(first)).text,
    ]
    if shares:
        lines.append(f"The teacher puts a relevant candidate above another {fmean(shares):.1%} of the time.")
    return lines


def judged_by_teacher(taught: Sequence[tuple[Request, Outcome]]) -> tuple[Collection, list[Outcome]]:
    """For lack of qrels: the teacher's first places, graded from the top down. With its outcomes on them."""
    requests, qrels, outcomes = [], {}, []
    for number, (request, outcome) in enumerate(taught):
        last = outcome.stages[-1]
        if best := [index for index in last.order if index in last.scores][:TOP]:
            # Ids are dropped, since live traffic need not keep them distinct.
            texts = list(map(document_text, request.documents))
            requests.append(request.model_copy(update={"id": number, "documents": texts}))
            qrels[str(number)] = {str(index): len(best) - 1 - place for place, index in enumerate(best)}
            outcomes.append(outcome)
    if not requests:
        raise RerankqError("the teacher scored none of the held-out queries")
    return Collection(requests, qrels), outcomes


@dataclass(frozen=True)
class SideBySide:
    systems: dict[str, Measured]
    by_qrels: bool

    @classmethod
    def of(cls, collection: Collection, outcomes: Mapping[str, Sequence[Outcome]], *, by_qrels: bool) -> Self:
        yardstick = Yardstick(collection, DEFAULT_K)
        measured = {name: measure_served(yardstick, own) for name, own in outcomes.items()}
        return cls({FIRST_STAGE: yardstick.first_stage, **measured}, by_qrels)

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
