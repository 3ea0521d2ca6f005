"""Stand-ins for models, for testing logic and injecting faults."""

import asyncio

from rerankq.config import PipelineConfig
from rerankq.ranking.cascade import Cascade
from rerankq.ranking.pointwise import PointwiseStage
from rerankq.ranking.protocol import Score


class TableScorer:
    """Looks logits up by text. A text that is not in the table is a model error, or hangs."""

    takes_instruction = True

    def __init__(self, logits, *, hangs=False, reads=True, seconds=0):
        self.name = "table@1"
        self.sheets = []
        self._logits, self._hangs, self._reads, self._seconds = logits, hangs, reads, seconds

    def can_read(self, query, passages):
        return self._reads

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


def cascade(scorers, stages=None, **settings):
    config = PipelineConfig(stages=stages or [{"use": name} for name in scorers], **settings)
    return Cascade(
        config, [PointwiseStage(stage, [scorers[name] for name in stage.models]) for stage in config.stages]
    )
