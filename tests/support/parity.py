"""Compares an engine with the stock model."""

import functools

import pytest

from benchmarks.texts import PASSAGES, QUERY
from rerankq.engines.parity import TOLERANCE
from tests.support.helpers import make_query

# Two queries take turns, so that no prompt can pass by using its neighbour's prefix.
PAIRS = [(query, passage) for passage in PASSAGES for query in (QUERY, "Trains")]


def prompts_for(scorer, pairs):
    builder = scorer.builder
    return [
        builder.prompts(builder.frame(make_query(query)), [passage], scorer.output)[0][0][0]
        for query, passage in pairs
    ]


def assert_parity(scorer, engine, pairs, expected, precision="fp32"):
    prompts = prompts_for(scorer, pairs)
    absolute, relative = TOLERANCE[precision]
    close = functools.partial(pytest.approx, abs=absolute, rel=relative)
    assert max(expected) - min(expected) > 0.05, "logits this alike would prove nothing"
    assert list(map(scorer.logit, engine.run(prompts))) == close(expected)
    assert list(map(scorer.logit, engine.run(prompts[::-1]))) == close(expected[::-1])
    assert list(map(scorer.logit, engine.run(prompts[:1]))) == close(expected[:1])
