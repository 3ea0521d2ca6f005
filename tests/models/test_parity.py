"""The fast path gives the stock model's logits, short and long, whatever else shares the batch."""

import functools

import pytest
import torch
from sentence_transformers import CrossEncoder

from rerankq.models.local.architectures import PACKABLE
from rerankq.models.local.checks import TOLERANCE
from rerankq.models.local.devices import DTYPES
from rerankq.models.local.packed import PackedEngine
from rerankq.models.local.padded import PaddedEngine
from tests.support.helpers import local_scorer, question
from tests.support.kernels import use_documented_varlen_kernel
from tests.support.texts import LONG, PASSAGES, QUERY, TOO_LONG
from tests.support.tiny_models import MINILM, MULTILINGUAL, PACKED, PADDED, SMOLLM2, stock_logits

# Two queries take turns, so that no prompt can pass by using its neighbour's head.
PAIRS = [(query, passage) for passage in PASSAGES for query in (QUERY, "Trains")]

SETUPS = [
    pytest.param("cpu", "fp32", id="cpu"),
    *(pytest.param("cuda", precision, id=f"cuda-{precision}", marks=pytest.mark.gpu) for precision in DTYPES),
]


def prompts_for(scorer, pairs):
    prompter = scorer.prompter
    return [
        prompter.prompts(prompter.frame(question(query)), [passage], scorer.reading)[0].chunks[0]
        for query, passage in pairs
    ]


def assert_parity(scorer, engine, pairs, expected, precision="fp32"):
    prompts = prompts_for(scorer, pairs)
    absolute, relative = TOLERANCE[DTYPES[precision]]
    close = functools.partial(pytest.approx, abs=absolute, rel=relative)
    assert max(expected) - min(expected) > 0.05, "logits this alike would prove nothing"
    assert list(map(scorer.logit, engine.run(prompts))) == close(expected)
    assert list(map(scorer.logit, engine.run(prompts[::-1]))) == close(expected[::-1])
    assert list(map(scorer.logit, engine.run(prompts[:1]))) == close(expected[:1])


def test_every_packed_architecture_is_covered():
    assert {class_name for class_name, _, _ in PACKED.values()} == set(PACKABLE) - {
        "ModernBertModel"
    }  # In test_families.


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize("name", [*PACKED, *PADDED])
def test_architecture(tiny, name, device, precision):
    scorer, engine = local_scorer(**tiny.settings(name, device=device, precision=precision))
    assert type(engine) is (PackedEngine if name in PACKED else PaddedEngine)
    assert_parity(scorer, engine, PAIRS, stock_logits(tiny[name], PAIRS), precision)


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL])
def test_real_cross_encoders_against_sentence_transformers(name, device, precision):
    pairs = [*PAIRS, (QUERY, TOO_LONG), (LONG[:900], TOO_LONG)]
    expected = CrossEncoder(name, device="cpu", activation_fn=torch.nn.Identity()).predict(pairs).tolist()
    scorer, engine = local_scorer(model=name, device=device, precision=precision)
    assert type(engine) is PackedEngine
    assert_parity(scorer, engine, pairs, expected, precision)


@pytest.mark.parametrize(("device", "precision"), SETUPS)
def test_a_real_llm_against_its_stock_forward_pass(device, precision):
    scorer, engine = local_scorer(model=SMOLLM2, device=device, precision=precision)
    assert type(engine) is PackedEngine
    assert_parity(scorer, engine, PAIRS[:6], stock_logits(SMOLLM2, PAIRS[:6]), precision)


@pytest.mark.parametrize("name", ["bert", "modernbert", "qwen3", "mistral-sliding"])
def test_the_cuda_path_calls_its_kernel_as_documented(tiny, name, monkeypatch):
    scorer, engine = local_scorer(**tiny.settings(name))
    use_documented_varlen_kernel(monkeypatch)
    assert_parity(scorer, engine, PAIRS, stock_logits(tiny[name], PAIRS))


@pytest.mark.parametrize("name", ["bert", "modernbert-mean", "qwen3"])
def test_half_precision_runs_and_reads_its_scores_in_fp32(tiny, name):
    scorer, engine = local_scorer(**tiny.settings(name, precision="bf16"))
    assert_parity(scorer, engine, PAIRS, stock_logits(tiny[name], PAIRS), "bf16")
    logits = torch.tensor(engine.run(prompts_for(scorer, PAIRS)))
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.gpu
def test_a_gpu_is_chosen_in_half_precision_without_being_asked():
    _, engine = local_scorer()
    assert (engine.model.device.type, engine.model.dtype.itemsize) == ("cuda", 2)


def test_a_querys_head_is_computed_once(tiny):
    scorer, engine = local_scorer(**tiny.settings("llama"))
    prompts, lengths = prompts_for(scorer, PAIRS), []
    embedding = engine.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _module, inputs, _output: lengths.append(inputs[0].numel()))
    engine.run(prompts)
    assert lengths == [sum(p.tail_tokens for p in prompts) + prompts[0].head_tokens + prompts[1].head_tokens]
