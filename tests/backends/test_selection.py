"""Which engine and precision a model gets."""

import logging

import pytest
import torch

from rerankq.backends.local.loading import choose_precisions
from rerankq.backends.local.warmup import probe_prompts
from rerankq.engines.cpu import matmul
from rerankq.engines.padded import PaddedEngine
from rerankq.engines.registry import ENGINES, EngineFactory
from rerankq.ranking.types import ModelError
from rerankq.scheduler.types import Engine
from tests.support.helpers import local_model, local_scorer, only_engine
from tests.support.parity import PAIRS, prompts_for
from tests.support.tiny_models import MINILM, SMOLLM2, stock_logits


class Faulty(Engine):
    def __init__(self, model, spec, fault):
        self._stock, self._fault = PaddedEngine(model, spec), fault
        self.is_closed = False

    def run(self, prompts):
        return [list(map(self._fault, row)) for row in self._stock.run(prompts)]

    def close(self):
        self.is_closed = True


def faulty(fault, precision, built=None):
    def build(model, spec):
        engine = Faulty(model, spec, fault)
        (built if built is not None else []).append(engine)
        return engine

    return EngineFactory("faulty", lambda *asked: asked[-1] == precision, build)


def choice(model):
    return model.loaded.identity.split()[-2:]


@pytest.mark.parametrize(("is_faster", "precision"), [(True, "bf16"), (False, "fp32")])
def test_the_default_is_the_fused_engine_in_bf16_where_that_is_faster(
    monkeypatch, caplog, is_faster, precision
):
    monkeypatch.setattr(matmul, "is_bf16_faster", lambda: is_faster)
    with caplog.at_level(logging.INFO, "rerankq"):
        scorer, engine = local_scorer(device="cpu")
    [loaded] = [record for record in caplog.records if record.msg == "model loaded"]
    assert (loaded.engine, loaded.precision) == ("fused", precision)
    found = list(map(scorer.logit, engine.run(prompts_for(scorer, PAIRS))))
    assert found == pytest.approx(stock_logits(MINILM, PAIRS), abs=0.05 if is_faster else 1e-4)


@pytest.mark.parametrize(
    "fault",
    [lambda logit: logit + 0.01, lambda _: torch.nan, lambda _: 1 / 0],
    ids=["wrong", "nan", "raising"],
)
def test_a_faulty_engine_is_loudly_replaced_by_the_next(caplog, fault):
    built = []
    assert choice(local_model([faulty(fault, "fp32", built), *ENGINES], device="cpu", precision="fp32")) == [
        "fused",
        "fp32",
    ]
    assert "disagrees with the stock model" in caplog.text
    assert [engine.is_closed for engine in built] == [True]


def test_with_no_engine_left_the_stock_model_runs():
    broken = EngineFactory("broken", lambda *_: True, lambda model, _: model.to("meta") and 1 / 0)
    scorer, engine = local_scorer(engines=[broken], device="cpu")
    [relevant], [irrelevant], _long = engine.run(probe_prompts(scorer.builder))
    assert (type(engine), engine.model.dtype) == (PaddedEngine, torch.float32)
    assert relevant > 5 > -5 > irrelevant


def test_auto_takes_fp32_where_bf16_moves_the_scores(monkeypatch, caplog):
    monkeypatch.setattr(matmul, "is_bf16_faster", lambda: True)
    in_fp32 = ENGINES[0]._replace(supports=lambda *asked: asked[-1] == "fp32")
    assert choice(local_model([faulty(lambda logit: logit + 0.2, "bf16"), in_fp32], device="cpu")) == [
        "fused",
        "fp32",
    ]
    assert "mean logit error is 0.200" in caplog.records[0].cause


def test_int8_is_refused_for_a_model_that_it_harms():
    with pytest.raises(ModelError, match=r"cannot be trusted in int8.*mean logit error is 0\.\d+"):
        local_model(model=SMOLLM2, device="cpu", precision="int8")


def test_each_engine_and_precision_has_its_own_fingerprint(tiny):
    """It is the key of cached scores, and of the calls and timings that `eval` stores."""
    fused = [local_scorer(**tiny.settings("bert", precision=each))[0] for each in ("fp32", "bf16", "int8")]
    packed, _ = local_scorer(engines=only_engine("packed"), **tiny.settings("bert"))
    assert len({scorer.info.fingerprint for scorer in [*fused, packed]}) == 4


@pytest.mark.parametrize(
    ("capability", "usual", "for_t5"), [((9, 0), "bf16", "bf16"), ((7, 5), "fp16", "fp32")]
)
def test_a_gpus_precision_follows_its_generation(monkeypatch, capability, usual, for_t5):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_precisions("auto", torch.device("cuda")) == [usual]
    assert choose_precisions("auto", torch.device("cuda"), overflows_fp16=True) == [for_t5]
