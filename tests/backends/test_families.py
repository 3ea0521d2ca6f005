"""Each family's score, against a reference written from its authors' description."""

import asyncio

import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.texts import IRRELEVANT, PASSAGES, QUERY, RELEVANT
from rerankq import Config, Reranker
from rerankq.backends.profiles import PROFILES
from rerankq.config import PairwiseConfig
from rerankq.engines.packed import PackedEngine
from rerankq.ranking.types import Comparison, ModelError
from tests.support.helpers import engine_of, local_model, make_query, order, reranker_with, score_request
from tests.support.tiny_models import FLAN_T5


async def scores(model, **settings):
    async with reranker_with(model, **settings) as reranker:
        result = await reranker.rerank(QUERY, PASSAGES)
    return [ranked.relevance_score for ranked in sorted(result.results, key=lambda ranked: ranked.index)]


def probabilities(logits):
    return pytest.approx(torch.stack(logits).sigmoid().tolist(), abs=2e-4)


@pytest.fixture(scope="module")
def t5_logits():
    tokenizer, model = AutoTokenizer.from_pretrained(FLAN_T5), AutoModelForSeq2SeqLM.from_pretrained(FLAN_T5)

    @torch.inference_mode()
    def logits(prompt, reply="<pad>"):
        reply_ids = tokenizer(reply, add_special_tokens=False, return_tensors="pt").input_ids
        return model(**tokenizer(prompt, return_tensors="pt"), decoder_input_ids=reply_ids).logits[0, -1]

    return logits


@pytest.mark.parametrize(
    ("profile", "prompt", "yes", "no"),
    [
        (
            None,
            "Passage: {1}\nQuery: {0}\nDoes the passage answer the query? Answer 'Yes' or 'No'",
            2163,
            465,
        ),
        ("monot5", "Query: {0} Document: {1} Relevant:", 1176, 6136),
    ],
)
async def test_t5_pointwise(t5_logits, profile, prompt, yes, no):
    rows = [t5_logits(prompt.format(QUERY, passage)) for passage in PASSAGES]
    found = await scores(
        {
            "model": FLAN_T5,
            "device": "cpu",
            "precision": "fp32",
            "profile": profile,
            "self_check": not profile,
        }
    )
    assert found == probabilities([row[yes] - row[no] for row in rows])


@pytest.mark.parametrize(
    ("profile", "prompt", "reply", "answers"),
    [
        ("duot5", "Query: {} Document0: {} Document1: {} Relevant:", "<pad>", [1176, 6136]),
        (
            "flan-t5",
            'Given a query "{}", which of the following two passages is more relevant to the query?\n\n'
            'Passage A: "{}"\n\nPassage B: "{}"\n\nOutput Passage A or Passage B:',
            "<pad> Passage",
            [71, 272],
        ),
    ],
)
def test_t5_pairwise(t5_logits, profile, prompt, reply, answers, caplog):
    model = local_model(model=FLAN_T5, device="cpu", precision="fp32", profile=profile)
    request = score_request([IRRELEVANT, RELEVANT], make_query(QUERY))
    prompts = model.judge(PairwiseConfig(use="m"))._prompts(request, [Comparison([0, 1])])
    expected = t5_logits(prompt.format(QUERY, IRRELEVANT, RELEVANT), reply)[answers].tolist()
    assert model.loaded.scheduled.engine.run(prompts) == [pytest.approx(expected, abs=1e-3)]
    assert "disagrees" not in caplog.text


async def test_one_real_model_serves_every_mode_at_once():
    stages = {
        "pointwise": {},
        "letters": {"mode": "listwise", "window_size": 3},
        "written": {"mode": "listwise", "readout": "text"},
        "top": {"mode": "pairwise", "top_k": 2},
        "all": {"mode": "pairwise", "all_pairs": True},
        "sets": {"mode": "setwise", "set_size": 3},
    }
    pipelines = {name: {"stages": [{"use": "t5", **stage}]} for name, stage in stages.items()}
    documents = [IRRELEVANT, "Bake the bread for forty minutes.", "Rates rose again.", RELEVANT]
    config = Config(models={"t5": {"model": "google/flan-t5-base"}}, pipelines=pipelines)
    async with Reranker(config) as reranker:
        results = await asyncio.gather(*(reranker.rerank(QUERY, documents, pipeline=name) for name in stages))
    assert [(result.status, sorted(order(result))) for result in results] == [("ok", [0, 1, 2, 3])] * len(
        stages
    )
    assert {order(result)[0] for result in results if result.pipeline != "written"} == {3}


@pytest.mark.parametrize(
    ("profile", "yes", "no", "offset"),
    [
        ("mxbai-rerank-base-v2", "1", "0", 4.5),
        ("mxbai-rerank-large-v2", "1", "0", 6),
        ("bge-reranker-v2-gemma", "Yes", None, 0),
    ],
)
async def test_trained_causal_rerankers(tiny, profile, yes, no, offset):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(tiny["gemma"]),
        AutoModelForCausalLM.from_pretrained(tiny["gemma"]),
    )
    logits = []
    for passage in PASSAGES:
        parts = [
            part.format(query=QUERY, document=passage, instruction="")
            for part in PROFILES[profile].pointwise.prompt
        ]
        ids = [id_ for part in tokenizer(parts, add_special_tokens=False).input_ids for id_ in part]
        row = model(torch.tensor([ids])).logits[0, -1].detach()
        logits.append(row[tokenizer.vocab[yes]] - (row[tokenizer.vocab[no]] if no else 0) - offset)
    found = torch.tensor(await scores(tiny.settings("gemma", profile=profile)), dtype=torch.float64).logit()
    assert found.tolist() == pytest.approx(torch.stack(logits).tolist(), abs=1e-3)


async def test_a_profile_written_in_the_configuration(tiny):
    profiles = {
        "mine": {"pointwise": {"prompt": "Q: {query}\nD: {document}\nMatch:", "answers": ["yes", "no"]}}
    }
    tokenizer, model = (
        AutoTokenizer.from_pretrained(tiny["llama"]),
        AutoModelForCausalLM.from_pretrained(tiny["llama"]),
    )
    [yes], [no] = tokenizer([" yes", " no"]).input_ids
    inputs = [tokenizer(f"Q: {QUERY}\nD: {passage}\nMatch:", return_tensors="pt") for passage in PASSAGES]
    rows = [model(**each).logits[0, -1].detach() for each in inputs]
    found = await scores(tiny.settings("llama", profile="mine"), profiles=profiles)
    assert found == probabilities([row[yes] - row[no] for row in rows])


def save_modular(checkpoint, folder, pooling, width):
    AutoModel.from_pretrained(checkpoint).save_pretrained(folder / "encoder")
    AutoTokenizer.from_pretrained(checkpoint).save_pretrained(folder / "encoder")
    torch.manual_seed(0)
    layers = [
        modules.Transformer(str(folder / "encoder")),
        modules.Pooling(32, pooling),
        modules.Dense(32, 32, bias=False, activation_function=torch.nn.GELU()),
        modules.LayerNorm(32),
        modules.Dense(32, width, activation_function=None, module_output_name="scores"),
    ]
    model = CrossEncoder(modules=layers, device="cpu", activation_fn=torch.nn.Sigmoid())
    model.save_pretrained(str(folder / "reranker"))
    return model, {
        "model": str(folder / "reranker"),
        "device": "cpu",
        "precision": "fp32",
        "self_check": False,
    }


@pytest.mark.parametrize(
    ("name", "pooling"), [("modernbert", "cls"), ("modernbert", "mean"), ("electra", "mean")]
)
async def test_an_encoder_with_sentence_transformers_modules(tiny, tmp_path, name, pooling):
    reference, settings = save_modular(tiny[name], tmp_path, pooling, width=1)
    expected = reference.predict([(QUERY, passage) for passage in PASSAGES]).tolist()
    assert await scores(settings) == pytest.approx(expected, abs=2e-4)
    assert isinstance(engine_of(local_model(**settings)), PackedEngine) == (name == "modernbert")


async def test_an_embedding_model_is_refused(tiny, tmp_path):
    _, settings = save_modular(tiny["modernbert"], tmp_path, "mean", width=8)
    with pytest.raises(ModelError, match="an embedding, not a score"):
        await scores(settings)
