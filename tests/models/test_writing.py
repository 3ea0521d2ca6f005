"""Written rankings from local models."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from rerankq.models.local.writing import write_ranking
from rerankq.models.profiles import PROFILES
from rerankq.models.user_text import PLACEHOLDER
from tests.support.helpers import order, record_passes, reranker_with
from tests.support.texts import PASSAGES, QUERY
from tests.support.tiny_models import FLAN_T5

DOCUMENTS = [f"{passage[:60]} {number}" for number, passage in enumerate(PASSAGES * 2)]
LISTWISE = {"mode": "listwise", "readout": "text"}


async def test_the_model_is_asked_only_where_it_has_a_choice():
    one, two, close = 1, 2, 9
    asked = []

    async def choose(unseen, allowed):
        asked.append((unseen, allowed))
        return allowed[0]

    spellings = [(one, close), (two, close), (one, two, close)]
    assert [place async for place in write_ranking(spellings, choose)] == [2, 0, 1]
    assert asked == [([], [one, two]), ([one], [two, close]), ([two, close], [one, two])]


@torch.inference_mode()
def stock_ranking(checkpoint, query):
    """transformers' own greedy `generate`, a token at a time, held to writing a permutation."""
    tokenizer, is_t5 = AutoTokenizer.from_pretrained(checkpoint), checkpoint == FLAN_T5
    model = (AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM).from_pretrained(checkpoint)
    [text] = PROFILES["flan-t5" if is_t5 else "chat"].listwise.parts_for(
        len(DOCUMENTS), with_instruction=False
    )
    documents = iter(DOCUMENTS)
    text = PLACEHOLDER.sub(lambda match: query if match[1] == "query" else next(documents), text)
    if is_t5:
        inputs = {**tokenizer(text, return_tensors="pt")}
        start = inputs["decoder_input_ids"] = tokenizer(
            "<pad>[", add_special_tokens=False, return_tensors="pt"
        ).input_ids
    else:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
        start = (inputs := tokenizer(text + "[", return_tensors="pt")).input_ids
    spelt = {
        n: tokenizer(f"[{n + 1}] > [", add_special_tokens=False).input_ids[1:] for n in range(len(DOCUMENTS))
    }

    def read(ids):
        done, rest = [], ids[start.shape[1] :].tolist()
        while found := [n for n, own in spelt.items() if rest[: len(own)] == own]:
            done, rest = done + found, rest[len(spelt[found[0]]) :]
        return done, rest

    def allowed(_, ids):
        done, rest = read(ids)
        return [own[len(rest)] for n, own in spelt.items() if n not in done and own[: len(rest)] == rest]

    length = sum(map(len, spelt.values()))
    return read(
        model.generate(**inputs, do_sample=False, max_new_tokens=length, prefix_allowed_tokens_fn=allowed)[0]
    )[0]


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in ("llama", "mistral-sliding", "gpt-neox", FLAN_T5)),
        pytest.param("qwen3", "cuda", marks=pytest.mark.gpu),
    ],
)
async def test_concurrent_rankings_equal_stock_generation(tiny, name, device):
    checkpoint, queries = name if name == FLAN_T5 else tiny[name], [QUERY, "Trains", "café prices"]
    model = {
        "model": checkpoint,
        "self_check": False,
        "precision": "fp32",
        "device": device,
    }
    async with reranker_with(model, LISTWISE) as reranker:
        results = await asyncio.gather(*(reranker.rerank(query, DOCUMENTS) for query in queries))
    assert [order(result) for result in results] == [stock_ranking(checkpoint, query) for query in queries]
    assert [(result.status, result.stages[0].calls) for result in results] == [("ok", 1)] * 3


async def test_windows_of_several_requests_share_passes_up_to_max_concurrency(tiny, interceptor):
    async with reranker_with(tiny.settings("llama", max_concurrency=4), LISTWISE) as reranker:
        passes = record_passes(interceptor)
        results = await asyncio.gather(*(reranker.rerank(f"query {n}", DOCUMENTS) for n in range(8)))
    assert max(len({step.kv_cache for step in steps}) for steps in passes) == 4
    assert all(result.repair_rate == 1 for result in results), "a random model has to be steered"
