import asyncio
import time

from rerankq import Config, Reranker
from rerankq.ranking.protocol import Question


def question(query, instruction="", max_query_tokens=256, max_document_tokens=512):
    return Question(query, instruction, max_query_tokens, max_document_tokens, 1)


def order(result):
    return [ranked.index for ranked in result.results]


def reranker_with(model, stage=None, **settings):
    pipelines = {"default": {"stages": [{"use": "model", **(stage or {})}]}}
    return Reranker(Config(models={"model": model}, pipelines=pipelines, **settings))


async def eventually(condition, seconds=30):
    """Poll until `condition`, which may be async, returns something true."""
    give_up_at = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < give_up_at, "the condition never held"
        await asyncio.sleep(0.02)
