import asyncio
import time

from rerankq import Config, Reranker
from rerankq.backends.local.loading import load_model
from rerankq.backends.local.model import LocalModel
from rerankq.config import LocalModelConfig, PointwiseConfig
from rerankq.engines.registry import ENGINES
from rerankq.ranking.types import Passage, Priority, Query, ScoreRequest


def make_query(query, instruction="", max_query_tokens=256, max_document_tokens=512):
    return Query(query, instruction, max_query_tokens, max_document_tokens, 1)


def order(result):
    return [ranked.index for ranked in result.results]


def reranker_with(model, stage=None, engines=None, **settings):
    pipelines = {"default": {"stages": [{"use": "model", **(stage or {})}]}}
    return Reranker(Config(models={"model": model}, pipelines=pipelines, **settings), engines=engines)


def score_request(passages, query, deadline=None):
    passages = [Passage(each) if isinstance(each, str) else each for each in passages]
    return ScoreRequest(query, dict(enumerate(passages)), Priority(time.monotonic(), deadline))


def local_model(engines=None, **settings):
    """A loaded model, for calling its engine directly."""
    config = LocalModelConfig(**settings)
    return LocalModel(config, load_model(config, engines=engines), scheduler=None, deduplicate=False)


def local_scorer(**settings):
    """A scorer and its engine."""
    model = local_model(**settings)
    return model.scorer(PointwiseConfig(use="model")), engine_of(model)


def engine_of(model):
    """Without the streams around it, if it has any."""
    engine = model.loaded.scheduled.engine
    return getattr(engine, "inner", engine)


def only_engine(name):
    return [each for each in ENGINES if each.name == name]


def record_passes(interceptor):
    """The prompts of each pass from now on. The first is slow, as on a busy device."""
    passes = []

    def spy(run, prompts):
        passes.append(prompts)
        if len(passes) == 1:
            time.sleep(0.5)
        return run(prompts)

    interceptor.around = spy
    return passes


async def eventually(condition, seconds=30):
    """Poll until `condition`, which may be async, returns something true."""
    give_up_at = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < give_up_at, "the condition never held"
        await asyncio.sleep(0.02)
