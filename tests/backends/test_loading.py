import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rerankq.backends.profiles import PROFILES, choose_profile
from rerankq.ranking.types import ModelError
from tests.support.helpers import reranker_with
from tests.support.tiny_models import MINILM


async def assert_refused(message, model, stage=None, **settings):
    with pytest.raises(ModelError, match=message):
        await reranker_with(model, stage, **settings).__aenter__()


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
        ("bert", {"precision": "fp8"}, "fp8 needs a GPU"),
        ("bert", {"scripts": ["Russian"]}, "'Russian' is not a script"),
        ("bert", {"model": "./absent"}, "no such folder"),
    ],
)
async def test_a_model_that_cannot_work_is_refused_with_its_cause(tiny, name, settings, message):
    await assert_refused(message, tiny.settings(name, **settings))


@pytest.mark.parametrize(
    ("name", "settings", "stage", "message"),
    [
        ("bert", {}, {"mode": "listwise"}, "listwise stage 'model': its profile has no listwise prompt"),
        ("llama", {"profile": "rankzephyr"}, {}, "no pointwise prompt"),
        ("llama", {}, {"mode": "pairwise", "readout": "text"}, "read from logits"),
        ("llama", {}, {"mode": "listwise", "readout": "logits", "window_size": 27}, "too few labels for 27"),
        ("llama", {"context_tokens": 300}, {"mode": "listwise"}, "too short for a prompt with 20 passages"),
    ],
)
async def test_a_combination_that_cannot_work_is_refused(tiny, name, settings, stage, message):
    await assert_refused(message, tiny.settings(name, **settings), stage)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answers": ["Yesirree", "No"]}, "'Yesirree' is not exactly one token"),
        ({"prompt": "{query} in {document}", "chat": False}, "must end in words of its own"),
        ({"answer_ids": {"No": 7}}, "its profile expects 7"),
    ],
)
async def test_an_answer_must_be_the_one_token_that_its_profile_pins(tiny, changes, message):
    profiles = {"mine": {"pointwise": PROFILES["chat"].pointwise.model_dump() | changes}}
    await assert_refused(message, tiny.settings("llama", self_check=True, profile="mine"), profiles=profiles)


async def test_a_model_that_prefers_the_irrelevant_passage_is_refused(tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(MINILM)
    model.classifier.weight.data *= -1
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MINILM).save_pretrained(tmp_path)
    await assert_refused("plainly relevant", {"model": str(tmp_path)})
