"""A local model as a pointwise scorer: text in, scores out."""

import math
from collections.abc import Iterable

from rerankq.config import StageConfig
from rerankq.models.local.host import CHARACTERS_PER_TOKEN, SLICE_PROMPTS, Host, traffic_of
from rerankq.models.local.text.answers import reading_of
from rerankq.models.local.text.prompts import Frame, Prompts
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
        self.fingerprint = host.fingerprint(self.prompter, 1, model.identity)
        self.calibration_fingerprints = [
            host.fingerprint(self.prompter, 1, identity) for identity in model.calibration_identities
        ]

    def expected_seconds(self, passages: list[Passage]) -> float:
        tokens = (
            self._host.passage_tokens(passages, self._max_tokens) + len(passages) * self._template.own_tokens
        )
        return self._host.model.runner.speed.seconds(tokens)

    async def score(self, sheet: Scoresheet) -> None:
        question, host = sheet.question, self._host
        slices = _slices(sheet)
        traffic = traffic_of(sheet.urgency, is_huge=len(slices) > 1)

        def tokenize(texts: list[str], frame: Frame | None) -> tuple[Frame, list[Prompts]]:
            frame = frame or self.prompter.frame(question)
            return frame, self.prompter.prompts(frame, texts, self.reading, question.max_chunks)

        frame = None
        for positions in slices:
            texts = [sheet.passages[position].text for position in positions]
            if host.is_quick_to_tokenize(len(question.query) + sum(map(len, texts))):
                frame, prompts = tokenize(texts, frame)
            else:
                frame, prompts = await host.tokenize(traffic, tokenize, texts, frame)
            job = host.job([chunk for chunks, _ in prompts for chunk in chunks], sheet.urgency, traffic)
            try:
                await host.scheduler.run(job)
            finally:
                self._record(sheet, job, zip(positions, prompts, strict=True), frame.query_truncated)
            if not job.is_complete:
                return

    def logit(self, logits: list[float]) -> float:
        """The one logit, or yes minus no. A classifier's labels have no first."""
        if len(logits) == 1:
            return logits[0] - self.prompter.form.offset
        yes, no = logits if self.reading.answer_ids else reversed(logits)
        return yes - no - self.prompter.form.offset

    def _record(
        self, sheet: Scoresheet, job: Job, prompts: Iterable[tuple[int, Prompts]], query_truncated: bool
    ) -> None:
        """Give each passage whose chunks were all scored the best of their logits."""
        sheet.calls += len(job.paid_for)
        logits = [None if pair.logits is None else self.logit(pair.logits) for pair in job.pairs]
        paid_for, end = set(job.paid_for), 0
        is_all_paid_for = len(paid_for) == len(logits)
        for position, (chunks, truncated) in prompts:
            start, end = end, end + len(chunks)
            if (logit := logits[start] if len(chunks) == 1 else _best(logits[start:end])) is None:
                continue
            if not math.isfinite(logit):
                sheet.failure = "model_error"
                sheet.unusable.append(position)
                continue
            sheet.scores[position] = Score(logit, truncated, query_truncated)
            if not is_all_paid_for:
                sheet.cached += paid_for.isdisjoint(job.pairs[start:end])
                paid_for.difference_update(job.pairs[start:end])


def _best(logits: list[float | None]) -> float | None:
    """NaN if any is not finite, else None if any is missing."""
    found = [logit for logit in logits if logit is not None]
    if not all(map(math.isfinite, found)):
        return math.nan
    return max(found) if len(found) == len(logits) else None


def _slices(sheet: Scoresheet) -> list[list[int]]:
    """The unscored positions, in runs of about SLICE_PROMPTS prompts at most."""
    question = sheet.question
    positions = sheet.unscored()
    if len(positions) * question.max_chunks <= SLICE_PROMPTS:
        return [positions]
    slices: list[list[int]] = []
    room = 0
    for position in positions:
        windows = len(sheet.passages[position].text) // (CHARACTERS_PER_TOKEN * question.max_document_tokens)
        if room <= 0:
            slices.append([])
            room = SLICE_PROMPTS
        slices[-1].append(position)
        room -= min(windows + 1, question.max_chunks)
    return slices
