"""Stand-ins for models, for testing logic and injecting faults."""

import asyncio
import time
from types import SimpleNamespace

from rerankq import Request
from rerankq.config import PipelineConfig
from rerankq.ranking.pipeline import Pipeline, Stage
from rerankq.ranking.types import ModelInfo, Priority, Score
from rerankq.reranker import build_method


class TableScorer:
    """Looks logits up by text. A text that is not in the table is a model error, or hangs."""

    def __init__(self, logits, *, hangs=False, seconds=0, takes_instruction=True):
        self.info = ModelInfo("table@1", "table@1", takes_instruction, can_read=lambda *_: True)
        self.requests = []
        self._logits, self._hangs, self._seconds = logits, hangs, seconds

    def expected_seconds(self, passages):
        return self._seconds

    async def score(self, request, sink):
        self.requests.append(request)
        for position, passage in request.passages.items():
            if passage.text in self._logits:
                sink.scores[position] = Score(self._logits[passage.text])
                sink.stats.calls += 1
        if request.passages.keys() - sink.scores.keys():
            if self._hangs:
                await asyncio.Event().wait()
            sink.failure = "model_error"


class PerfectJudge(TableScorer):
    """Weighs each passage by the number that is its text, plus `bias` for being shown first."""

    def __init__(self, *, bias=0, fails=lambda group: False, seconds=0):
        super().__init__({}, seconds=seconds)
        self.rounds = []
        self._bias, self._fails = bias, fails

    async def compare(self, request, comparisons, sink):
        self.requests.append(request)
        self.rounds.append([comparison.positions for comparison in comparisons])
        for comparison in comparisons:
            sink.stats.calls += 1
            if self._fails(comparison.positions):
                sink.failure = "model_error"
            else:
                comparison.scores = [
                    float(request.passages[position].text) for position in comparison.positions
                ]
                comparison.scores[0] += self._bias


def pipeline_of(models, stages=None, **settings):
    def method(stage):
        model = models[stage.use]
        return build_method(stage, SimpleNamespace(scorer=lambda _: model, judge=lambda _: model))

    config = PipelineConfig(stages=stages or [{"use": name} for name in models], **settings)
    return Pipeline(config, [Stage(stage, [method(stage)]) for stage in config.stages])


async def rank(pipeline, documents="abcd", seconds=None, **fields):
    now = time.monotonic()
    priority = Priority(now, None if seconds is None else now + seconds)
    return await pipeline.rank(Request(query="q", documents=list(documents), **fields), priority)
