"""llama.cpp's real server, with SmolLM2."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.llamacpp import TYPES, start_server, write_gguf
from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT
from rerankq.backends.profiles import PROFILES
from tests.support.helpers import reranker_with
from tests.support.programs import needs
from tests.support.tiny_models import SMOLLM2

pytestmark = needs("llama-server")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    write_gguf(SMOLLM2, path, TYPES.F16)
    server, url = start_server(path, slots=1, context_tokens=256, threads=1)
    yield {"model": path.name, "base_url": f"{url}/v1", "self_check": False}
    server.kill()
    server.wait()


async def rerank(model, documents):
    async with reranker_with(model) as reranker:
        return await reranker.rerank(QUERY, documents)


async def test_logprobs_give_the_score_of_the_stock_model(model):
    [template] = PROFILES["chat"].pointwise.prompt
    prompt = template.format(query=QUERY, document=RELEVANT, instruction="")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.inference_mode():
        stock = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
        yes, no = stock(**inputs).logits[0, -1, tokenizer.convert_tokens_to_ids(["Yes", "No"])]
    [served] = (await rerank(model, [RELEVANT])).results
    assert served.relevance_score == pytest.approx((yes - no).sigmoid().item(), abs=0.02)


async def test_a_streamed_reply_is_read_and_its_cached_prompt_is_no_alarm(model, caplog):
    async with reranker_with(model | {"params": {"max_tokens": 8}}, {"mode": "listwise"}) as reranker:
        results = [await reranker.rerank(QUERY, [IRRELEVANT, RELEVANT]) for _ in range(2)]
    # The model is too small to rank well, but a reply must have come, usable or not.
    assert all(result.status == "ok" or result.repair_rate == 1 for result in results)
    assert caplog.messages == []


async def test_a_prompt_that_is_too_long_is_refused_and_the_log_names_the_setting(model, caplog):
    result = await rerank(model, [RELEVANT, "Turtles swim in the sea. " * 70])
    assert (result.status, result.reason, result.stages[0].scored) == ("partial", "model_error", 1)
    assert "context_tokens" in caplog.records[-1].error
