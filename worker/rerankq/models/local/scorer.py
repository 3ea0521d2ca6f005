"""A local model as a pointwise scorer: text in, scores out."""

import math

from rerankq.config import StageConfig
from rerankq.models.local.answers import reading_of
from rerankq.models.local.host import CHARACTERS_PER_TOKEN, SLICE_PROMPTS, Host, traffic_of
from rerankq.models.local.prompts import Frame, Prompts
from rerankq.models.profiles import format_for_stage
from rerankq.ranking.protocol import Passage, Score, Scoresheet
from rerankq.scheduling.jobs import Job


class LocalScorer:
    gives_probabilities = False

    def __init__(self, host: Host, stage: StageConfig) -> None:
        model = host.model
        form = format_for_stage(model.profile, stage, "logits")
        self.name = model.name
        self.takes_instruction = form.takes_instruction
        self.can_read = model.literacy.can_read
        self.prompter = host.prompter(form, 1)
        self.reading = reading_of(self.prompter, form.answers, check=host.config.self_check)
        self._host = host
        self._template = self.prompter.template(1, form.takes_instruction)
        self._max_tokens = stage.max_document_tokens * stage.max_chunks_per_doc
        self.fingerprint = host.fingerprint(self.prompter, 1)

    def expected_seconds(self, passages: list[Passage]) -> float:
        tokens = (
            self._host.passage_tokens(passages, self._max_tokens) + len(passages) * self._template.own_tokens
        )
        return self._host.model.runner.speed.seconds(tokens)

    async def score(self, sheet: Scoresheet) -> None:
        question, host = sheet.question, self._host
        slices = _slices(sheet)
        traffic = traffic_of(sheet.urgency, is_huge=len(slices) > 1)

        def tokenize(positions: list[int], frame: Frame | None) -> tuple[Frame, list[Prompts]]:
            frame = frame or self.prompter.frame(question)
            texts = [sheet.passages[position].text for position in positions]
            return frame, self.prompter.prompts(frame, texts, self.reading, question.max_chunks)

        frame = None
        for positions in slices:
            frame, prompts = await host.tokenize(traffic, tokenize, positions, frame)
            job = host.job([chunk for passage in prompts for chunk in passage.chunks], sheet.urgency, traffic)
            try:
                await host.scheduler.run(job)
            finally:
                self._record(sheet, job, dict(zip(positions, prompts, strict=True)), frame.query_truncated)
            if any(pair.logits is None for pair in job.pairs):
                return

    def logit(self, logits: list[float]) -> float:
        """The one logit, or yes minus no. A classifier's labels have no first."""
        yes, *no = logits if self.reading.answer_ids else reversed(logits)
        return yes - sum(no) - self.prompter.form.offset

    def _record(
        self, sheet: Scoresheet, job: Job, prompts: dict[int, Prompts], query_truncated: bool
    ) -> None:
        """Give each passage whose chunks were all scored the best of their logits."""
        pairs = iter(job.pairs)
        paid_for = job.paid_for()
        sheet.calls += len(paid_for)
        for position, (chunks, truncated) in prompts.items():
            own = [next(pairs) for _ in chunks]
            logits = [self.logit(pair.logits) for pair in own if pair.logits is not None]
            if not all(map(math.isfinite, logits)):
                sheet.failure = "model_error"
                sheet.unusable.append(position)
            elif len(logits) == len(own):
                sheet.scores[position] = Score(max(logits), truncated, query_truncated)
                sheet.cached += paid_for.isdisjoint(own)
                paid_for.difference_update(own)


def _slices(sheet: Scoresheet) -> list[list[int]]:
    """The unscored positions, in runs of about SLICE_PROMPTS prompts at most."""
    question = sheet.question
    slices: list[list[int]] = []
    room = 0
    for position in sheet.unscored():
        windows = len(sheet.passages[position].text) // (CHARACTERS_PER_TOKEN * question.max_document_tokens)
        if room <= 0:
            slices.append([])
            room = SLICE_PROMPTS
        slices[-1].append(position)
        room -= min(windows + 1, question.max_chunks)
    return slices
