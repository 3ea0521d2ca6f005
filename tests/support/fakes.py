"""Stand-ins for models, for testing logic and injecting faults."""

import asyncio
import time

from rerankq import Request
from rerankq.config import PipelineConfig
from rerankq.ranking.cascade import Cascade
from rerankq.ranking.ordering import Ordering
from rerankq.ranking.pointwise import Pointwise
from rerankq.ranking.protocol import Score, Urgency
from rerankq.ranking.stage import Stage


class TableScorer:
    """Looks logits up by text. A text that is not in the table is a model error, or hangs."""

    fingerprint = "table@1"
    takes_instruction = True
    gives_probabilities = False
    calibration_fingerprints = ()

    def __init__(self, logits, *, hangs=False, seconds=0):
        self.name = "table@1"
        self.sheets = []
        self._logits, self._hangs, self._seconds = logits, hangs, seconds

    def can_read(self, query, passages):
        return True

    def expected_seconds(self, passages):
        return self._seconds

    async def score(self, sheet):
        self.sheets.append(sheet)
        for position in sheet.unscored():
            if (text := sheet.passages[position].text) in self._logits:
                sheet.scores[position] = Score(self._logits[text])
                sheet.calls += 1
        if sheet.unscored() and self._hangs:
            await asyncio.Event().wait()
        if sheet.unscored():
            sheet.failure = "model_error"


class PerfectJudge(TableScorer):
    """Weighs each passage by the number that is its text, plus `bias` for being shown first."""

    def __init__(self, *, bias=0, fails=lambda group: False, seconds=0):
        super().__init__({}, seconds=seconds)
        self.rounds = []
        self._bias, self._fails = bias, fails

    async def compare(self, sheet, comparisons):
        self.sheets.append(sheet)
        self.rounds.append([comparison.positions for comparison in comparisons])
        for comparison in comparisons:
            sheet.calls += 1
            if self._fails(comparison.positions):
                sheet.failure = "model_error"
            else:
                comparison.weights = [
                    float(sheet.passages[position].text) for position in comparison.positions
                ]
                comparison.weights[0] += self._bias


def cascade(models, stages=None, **settings):
    def method(stage):
        model = models[stage.use]
        return Pointwise(model, stage.fallback_score) if stage.mode == "pointwise" else Ordering(model, stage)

    config = PipelineConfig(stages=stages or [{"use": name} for name in models], **settings)
    return Cascade(config, [Stage(stage, [method(stage)]) for stage in config.stages])


async def rank(pipeline, documents="abcd", seconds=None, **fields):
    now = time.monotonic()
    urgency = Urgency(now, None if seconds is None else now + seconds)
    return await pipeline.rank(Request(query="q", documents=list(documents), **fields), urgency)
