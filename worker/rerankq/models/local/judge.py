"""A local model as a judge of several passages, read from its labels' logits or from what it writes."""

import asyncio
import math

from rerankq.config import StageConfig
from rerankq.errors import ModelError
from rerankq.models.local.host import SLICE_PROMPTS, Host, traffic_of
from rerankq.models.local.text.answers import reading_of, spellings
from rerankq.models.local.writing import AFTER_LABEL, write_ranking
from rerankq.models.profiles import format_for_stage
from rerankq.prompt_formats import REPLY_TOKENS_PER_LABEL
from rerankq.ranking.protocol import Comparison, Passage, Scoresheet
from rerankq.ranking.replies import Permutation
from rerankq.scheduling.engine import KVCache, Prompt, as_bytes
from rerankq.scheduling.jobs import Pair, Traffic

STEPS_PER_LABEL = 1.3


class LocalJudge:
    def __init__(self, host: Host, stage: StageConfig) -> None:
        model = host.model
        readout = stage.readout or (model.profile.listwise_readout if stage.mode == "listwise" else "logits")
        form = format_for_stage(model.profile, stage, readout)
        self.name = model.name
        self.takes_instruction = form.takes_instruction
        self.can_read = model.literacy.can_read
        self._host = host
        self._stage = stage
        self._writes = readout == "text"
        self._prompter = host.prompter(form, stage.group_size, keeps_room_for_reply=self._writes)
        self.fingerprint = host.fingerprint(self._prompter, stage.group_size, model.identity)
        labels = form.labels_for(stage.group_size)
        answers = () if self._writes else form.answers or labels
        self._reading = reading_of(self._prompter, answers, check=host.config.self_check)
        self._spellings = (
            spellings(self._prompter, [label + AFTER_LABEL for label in labels]) if self._writes else []
        )
        if self._writes and (form.reply_start != "[" or len(set(self._spellings)) < len(labels)):
            raise ModelError('to write a ranking, it needs reply_start = "[" and a spelling for each label')

    def expected_seconds(self, passages: list[Passage]) -> float:
        model = self._host.model
        template = self._prompter.template(self._stage.group_size, self.takes_instruction)
        tokens = template.own_tokens + self._host.passage_tokens(passages, self._stage.max_document_tokens)
        speed, steps = model.runner.speed, STEPS_PER_LABEL * len(passages) * self._writes
        return speed.seconds(min(tokens, model.tokenizing.context_tokens)) + steps * speed.seconds(4)

    async def compare(self, sheet: Scoresheet, comparisons: list[Comparison]) -> None:
        is_huge = max(len(sheet.passages), len(comparisons)) > SLICE_PROMPTS
        traffic = traffic_of(sheet.urgency, is_huge=is_huge)
        if self._writes:
            await asyncio.gather(*(self._write(sheet, comparison, traffic) for comparison in comparisons))
            return
        for start in range(0, len(comparisons), SLICE_PROMPTS):
            some = comparisons[start : start + SLICE_PROMPTS]
            job = self._host.job(
                await self._host.tokenize(traffic, self._prompts, sheet, some), sheet.urgency, traffic
            )
            try:
                await self._host.scheduler.run(job)
            finally:
                sheet.calls += len(job.paid_for)
                for comparison, pair in zip(some, job.pairs, strict=True):
                    if logits := _finite_logits(pair, sheet):
                        comparison.weights = logits[: len(comparison.positions)]
            if not job.is_complete:
                return

    def _prompts(self, sheet: Scoresheet, comparisons: list[Comparison]) -> list[Prompt]:
        sizes = {len(comparison.positions) for comparison in comparisons}
        frames = {size: self._prompter.frame(sheet.question, size) for size in sizes}
        prompts = []
        for comparison in comparisons:
            frame = frames[len(comparison.positions)]
            texts = [sheet.passages[position].text for position in comparison.positions]
            prompt, comparison.truncated = self._prompter.group_prompt(frame, texts, self._reading)
            comparison.query_truncated = frame.query_truncated
            prompts.append(prompt)
        return prompts

    async def _write(self, sheet: Scoresheet, comparison: Comparison, traffic: Traffic) -> None:
        """Each step is a job of its own, so steps of all requests share batches and yield to other work."""
        count = len(comparison.positions)
        [prompt] = await self._host.tokenize(traffic, self._prompts, sheet, [comparison])
        kv_cache = KVCache(capacity=prompt.tokens + count * REPLY_TOKENS_PER_LABEL)
        order: list[int] = []
        was_steered = False

        async def choose(unseen: list[int], allowed: list[int]) -> int | None:
            nonlocal was_steered
            tokens = (b"" if kv_cache.tokens else prompt.prefix + prompt.suffix) + as_bytes(unseen)
            step = Prompt(b"", tokens, prompt.reading._replace(answer_ids=tuple(allowed)), kv_cache)
            await self._host.scheduler.run(job := self._host.job([step], sheet.urgency, traffic))
            if not (logits := _finite_logits(job.pairs[0], sheet)):
                return None
            was_steered |= kv_cache.argmax_token not in allowed
            return allowed[logits.index(max(logits))]

        try:
            async with self._host.writing[traffic].held(sheet.urgency):
                async for place in write_ranking(self._spellings[:count], choose):
                    order.append(place)
        finally:
            sheet.calls += bool(kv_cache.tokens)
            if order:
                # The best come first, so a reply that was stopped early is still worth having.
                comparison.weights = Permutation.starting_with(order, count, repaired=was_steered).weights()
                sheet.replies += 1
                sheet.repaired += was_steered
                sheet.failure = sheet.failure or ("deadline" if len(order) < count else None)


def _finite_logits(pair: Pair, sheet: Scoresheet) -> list[float] | None:
    if pair.logits and not all(map(math.isfinite, pair.logits)):
        sheet.failure = "model_error"
        return None
    return pair.logits
