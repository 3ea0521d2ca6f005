"""A model in this process, as ranking methods see it: text in, scores out."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rerankq.models.loading import LoadedModel
from rerankq.models.prompts import Frame, Prompts
from rerankq.models.scripts import SAMPLED_PASSAGES
from rerankq.ranking.protocol import Passage, Score, Scoresheet
from rerankq.scheduling.jobs import Job, Traffic
from rerankq.scheduling.scheduler import Scheduler

# A request with more prompts than this is huge: it goes in a slower lane, a slice at a time.
SLICE_PROMPTS = 256
CHARACTERS_PER_TOKEN = 4

T = TypeVar("T")


class LocalScorer:
    def __init__(self, model: LoadedModel, scheduler: Scheduler, *, share_pairs: bool) -> None:
        self.name = model.name
        self.takes_instruction = model.prompter.takes_instruction
        self._model = model
        self._scheduler = scheduler
        self._share_pairs = share_pairs
        # A thread for each kind of traffic, so that live requests never queue behind a bulk job's text.
        self._tokenizing = {traffic: ThreadPoolExecutor(1, "tokenize") for traffic in Traffic}

    def close(self) -> None:
        for thread in self._tokenizing.values():
            thread.shutdown(wait=False)

    def can_read(self, query: str, passages: list[Passage]) -> bool:
        sample = passages[:: len(passages) // SAMPLED_PASSAGES + 1]
        return self._model.literacy.can_read(query, (passage.text for passage in sample))

    def expected_seconds(self, passages: list[Passage]) -> float:
        prompter = self._model.prompter
        own_tokens = sum(len(passage.text) for passage in passages) / CHARACTERS_PER_TOKEN
        tokens = own_tokens + len(passages) * prompter.fixed_tokens()
        return self._model.runner.speed.seconds(min(tokens, len(passages) * prompter.context_tokens))

    async def score(self, sheet: Scoresheet) -> None:
        question, prompter = sheet.question, self._model.prompter
        slices = _slices(sheet)
        traffic = Traffic.BULK if sheet.urgency.bulk else Traffic.HUGE if len(slices) > 1 else Traffic.LIVE

        def tokenize(positions: list[int], frame: Frame | None) -> tuple[Frame, list[Prompts]]:
            frame = frame or prompter.frame(question)
            texts = [sheet.passages[position].text for position in positions]
            return frame, prompter.prompts(frame, texts, question.max_chunks)

        frame = None
        for positions in slices:
            frame, prompts = await self._off_loop(traffic, tokenize, positions, frame)
            chunks = [chunk for passage in prompts for chunk in passage.chunks]
            job = Job(self._model.runner, chunks, sheet.urgency, traffic, share=self._share_pairs)
            try:
                await self._scheduler.run(job)
            finally:
                _record(sheet, job, dict(zip(positions, prompts, strict=True)), frame.query_truncated)
            if any(pair.logit is None for pair in job.pairs):
                return

    def _off_loop(self, traffic: Traffic, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._tokenizing[traffic], work, *arguments)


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


def _record(sheet: Scoresheet, job: Job, prompts: dict[int, Prompts], query_truncated: bool) -> None:
    """Give each passage whose chunks were all scored the best of their logits."""
    pairs = iter(job.pairs)
    paid_for = {pair for pair in job.pairs if pair.taken_by is job}
    sheet.calls += len(paid_for)
    for position, (chunks, truncated) in prompts.items():
        own = [next(pairs) for _ in chunks]
        logits = [pair.logit for pair in own if pair.logit is not None]
        if not all(map(math.isfinite, logits)):
            sheet.failure = "model_error"
        elif len(logits) == len(own):
            sheet.scores[position] = Score(max(logits), truncated, query_truncated)
            sheet.cached += paid_for.isdisjoint(own)
            paid_for.difference_update(own)
