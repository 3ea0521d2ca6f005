"""Compares an engine with the stock model."""

import functools

import pytest

from rerankq.engines.parity import TOLERANCE
from tests.support.helpers import question
from tests.support.texts import PASSAGES, QUERY

# Two queries take turns, so that no prompt can pass by using its neighbour's head.
PAIRS = [(query, passage) for passage in PASSAGES for query in (QUERY, "Trains")]


def prompts_for(scorer, pairs):
    prompter = scorer.prompter
    return [
        prompter.prompts(prompter.frame(question(query)), [passage], scorer.reading)[0][0][0]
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
