import dataclasses

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rerankq.config import ModelConfig
from rerankq.errors import ModelError
from rerankq.models import attention, checks, devices
from rerankq.models.engines import PaddedEngine
from rerankq.models.loading import load_model
from rerankq.models.profiles import PROFILES, choose_profile
from tests.support.tiny_models import MINILM


def test_a_profile_comes_from_the_config_or_the_table_and_never_from_part_of_a_name():
    assert choose_profile("Qwen/Qwen3-Reranker-4B", "Qwen3ForCausalLM", None) is PROFILES["qwen3-reranker"]
    assert choose_profile("me/Qwen3-Reranker-4B-ish", "Qwen3ForCausalLM", None) is PROFILES["chat"]
    assert choose_profile("me/chat", "BertForSequenceClassification", None) is PROFILES["classifier"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("headless", {}, "BertModel, is neither"),
        ("headless", {"profile": "classifier"}, "lacks weights, which would be random: classifier"),
        ("three-labels", {}, "has 3 labels"),
        ("bert", {"profile": "nope"}, "no profile 'nope'"),
        ("bert", {"device": "cuda:99"}, "no device cuda:99"),
        ("bert", {"device": "gpu"}, "none of auto, cpu"),
        ("bert", {"scripts": ["Russian"]}, "'Russian' is not a script"),
    ],
)
def test_a_model_that_cannot_work_is_refused_with_its_cause(tiny, name, settings, message):
    with pytest.raises(ModelError, match=message):
        load_model(ModelConfig(**tiny.settings(name, **settings)))


def test_a_missing_folder(tmp_path):
    with pytest.raises(ModelError, match="no such folder"):
        load_model(ModelConfig(model=str(tmp_path / "absent")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answers": ("Yesirree", "No")}, "'Yesirree' is not exactly one token"),
        ({"answer_ids": {"No": 7}}, "its profile expects 7"),
    ],
)
def test_an_answer_must_be_the_one_token_that_its_profile_pins(tiny, monkeypatch, changes, message):
    monkeypatch.setitem(PROFILES, "chat", dataclasses.replace(PROFILES["chat"], **changes))
    with pytest.raises(ModelError, match=message):
        load_model(ModelConfig(**tiny.settings("llama", self_check=True)))


def test_a_model_that_prefers_the_irrelevant_passage_is_refused(tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(MINILM)
    model.classifier.weight.data *= -1
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MINILM).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="plainly relevant"):
        load_model(ModelConfig(model=str(tmp_path)))


@pytest.mark.parametrize("broken", [lambda query, *_: query, lambda *_: 1 / 0], ids=["wrong", "raising"])
def test_a_broken_fast_path_is_loudly_replaced_by_the_stock_one(monkeypatch, caplog, broken):
    monkeypatch.setattr(attention, "_segment_by_segment", broken)
    model = load_model(ModelConfig(device="cpu"))
    relevant, irrelevant, _long = model.runner.engine.run(checks.probes(model.prompter))
    assert type(model.runner.engine) is PaddedEngine
    assert relevant > 5 > -5 > irrelevant
    assert "fast path disagrees" in caplog.text


@pytest.mark.parametrize(("capability", "dtype"), [((9, 0), torch.bfloat16), ((7, 5), torch.float16)])
def test_precision_follows_the_hardware(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.choose_dtype("auto", torch.device("cuda")) is dtype
    assert devices.choose_dtype("auto", torch.device("cpu")) is torch.float32
