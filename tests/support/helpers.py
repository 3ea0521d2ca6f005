import asyncio
import time

from rerankq import Config, Reranker
from rerankq.config import ModelConfig, StageConfig
from rerankq.engines import registry
from rerankq.models.local.host import Host
from rerankq.models.local.loading import load_model
from rerankq.models.local.scorer import LocalScorer
from rerankq.ranking.protocol import Question


def question(query, instruction="", max_query_tokens=256, max_document_tokens=512):
    return Question(query, instruction, max_query_tokens, max_document_tokens, 1)


def order(result):
    return [ranked.index for ranked in result.results]


def reranker_with(model, stage=None, **settings):
    pipelines = {"default": {"stages": [{"use": "model", **(stage or {})}]}}
    return Reranker(Config(models={"model": model}, pipelines=pipelines, **settings))


def local_host(profiles=None, **settings):
    """A loaded model, for calling its engine directly."""
    config = ModelConfig(**settings)
    return Host(config, load_model(config, profiles), scheduler=None, share_pairs=False)


def local_scorer(**settings):
    """A scorer and its engine."""
    host = local_host(**settings)
    return LocalScorer(host, StageConfig(use="model")), engine_of(host)


def engine_of(host):
    """Without the streams around it, if it has any."""
    return getattr(host.model.engine, "inner", host.model.engine)


def only_engine(monkeypatch, name):
    monkeypatch.setattr(registry, "ENGINES", [each for each in registry.ENGINES if each.name == name])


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
