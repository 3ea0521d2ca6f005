"""A remote model as a pointwise scorer and as a judge."""

import asyncio
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rerankq.config import StageConfig
from rerankq.models.remote.calls import Caller
from rerankq.models.remote.server import Ask, Reply
from rerankq.models.remote.wording import Worded, Wording
from rerankq.models.scripts import Literacy
from rerankq.prompt_formats import PromptFormat
from rerankq.ranking.protocol import Comparison, Passage, Score, Scoresheet
from rerankq.ranking.replies import holds_whole_ranking, parse_choice, parse_decimal, parse_permutation


def answer_logprobs(reply: Reply, answers: Sequence[str]) -> list[float] | None:
    """Each answer's log-probability over its spellings, or None if the server listed none of them."""
    listed = [(token.strip(), logprob) for token, logprob in reply.logprobs if math.isfinite(logprob)]
    found = [
        # A single letter keeps its case, since "a" is a word.
        [
            logprob
            for token, logprob in listed
            if token == answer or (answer[1:] and token.lower() == answer.lower())
        ]
        for answer in answers
    ]
    if not any(found):
        return None
    # An answer that is not listed is less likely than any that is.
    unlisted = min(logprob for _, logprob in listed) - math.log(len(answers) + 1)
    return [
        max(own) + math.log(sum(math.exp(x - max(own)) for x in own)) if own else unlisted for own in found
    ]


@dataclass(frozen=True)
class _Reader:
    name: str
    stage: StageConfig
    form: PromptFormat
    reads_logprobs: bool
    reply_tokens: int
    wording: Wording
    caller: Caller
    literacy: Literacy
    fingerprint: str | None

    @property
    def takes_instruction(self) -> bool:
        return self.form.takes_instruction

    def can_read(self, query: str, passages: list[Passage]) -> bool:
        return self.literacy.can_read(query, passages)

    def _ask_for(self, worded: Worded) -> Ask:
        return Ask(self.form.system, worded.text, self.reply_tokens, self.reads_logprobs)


class RemoteScorer(_Reader):
    @property
    def gives_probabilities(self) -> bool:
        return not self.reads_logprobs

    @property
    def calibration_fingerprints(self) -> list[str]:
        return [self.fingerprint] if self.fingerprint else []

    def expected_seconds(self, passages: list[Passage]) -> float:
        return self.caller.expected_seconds(len(passages))

    async def score(self, sheet: Scoresheet) -> None:
        frame = await asyncio.to_thread(self.wording.frame, sheet.question, 1)

        async def score_one(position: int) -> None:
            chunks = await asyncio.to_thread(self.wording.chunks, frame, sheet.passages[position].text)
            values = []
            for chunk in chunks:
                if (reply := await self.caller.ask(sheet, self._ask_for(chunk))) is None:
                    return
                value, repaired = self._value(reply)
                sheet.repaired += repaired
                if value is None:
                    sheet.unusable.append(position)
                    sheet.failure = "model_error"
                    return
                values.append(value)
            sheet.scores[position] = Score(max(values), chunks[0].truncated[0], chunks[0].query_truncated)

        await self.caller.for_each(sheet, sheet.unscored(), score_one)

    def _value(self, reply: Reply) -> tuple[float | None, bool]:
        if not self.reads_logprobs:
            return parse_decimal(reply.text, is_cut_off=reply.is_cut_off)
        if (logprobs := answer_logprobs(reply, self.form.answers)) is None:
            return None, True
        return logprobs[0] - sum(logprobs[1:]) - self.form.offset, False


class RemoteJudge(_Reader):
    def expected_seconds(self, passages: list[Passage]) -> float:
        return self.caller.expected_seconds(1)

    async def compare(self, sheet: Scoresheet, comparisons: list[Comparison]) -> None:
        await self.caller.for_each(
            sheet, comparisons, lambda comparison: self._compare_one(sheet, comparison)
        )

    async def _compare_one(self, sheet: Scoresheet, comparison: Comparison) -> None:
        texts = [sheet.passages[position].text for position in comparison.positions]
        labels = self.form.labels_for(len(texts))
        worded = await asyncio.to_thread(self.wording.together, sheet.question, texts)
        comparison.truncated, comparison.query_truncated = worded.truncated, worded.query_truncated
        writes_ranking = self.stage.mode == "listwise" and not self.reads_logprobs

        is_complete = functools.partial(holds_whole_ranking, labels=labels)
        reply = await self.caller.ask(sheet, self._ask_for(worded), is_complete if writes_ranking else None)
        if reply is None:
            return
        if self.reads_logprobs:
            comparison.weights = answer_logprobs(reply, self.form.answers[: len(labels)] or labels)
            sheet.repaired += comparison.weights is None
        else:
            parsed = (
                parse_permutation(reply.text, labels)
                if writes_ranking
                else parse_choice(reply.text, labels, is_cut_off=reply.is_cut_off)
            )
            comparison.weights = parsed.weights() if parsed.named else None
            sheet.repaired += parsed.repaired
        if comparison.weights is None:
            sheet.failure = "model_error"
