"""The fast path gives the stock model's logits, short and long, whatever else shares the batch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sentence_transformers import CrossEncoder

from rerankq.engines.architectures import PACKABLE
from rerankq.engines.cpu.streams import Halves
from rerankq.engines.packed import PackedEngine
from rerankq.engines.padded import PaddedEngine
from rerankq.engines.quantization import QUANTIZED
from tests.support.helpers import local_scorer, record_passes
from tests.support.parity import PAIRS, assert_parity, prompts_for
from tests.support.texts import LONG, QUERY, TOO_LONG
from tests.support.tiny_models import MINILM, MULTILINGUAL, PACKED, PADDED, SMOLLM2, stock_logits

SETUPS = [
    pytest.param("cpu", "fp32", id="cpu"),
    *(
        pytest.param("cuda", precision, id=f"cuda-{precision}", marks=pytest.mark.gpu)
        for precision in ("fp32", "bf16", "fp16")
    ),
]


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
    assert lengths == [
        sum(p.suffix_tokens for p in prompts) + prompts[0].prefix_tokens + prompts[1].prefix_tokens
    ]


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_the_halves_of_a_batch_come_back_in_its_order(tiny, name, monkeypatch):
    scorer, engine = local_scorer(**tiny.settings(name))
    pairs, threads = PAIRS * 2, torch.get_num_threads()
    halves, passes = Halves(engine), record_passes(monkeypatch)
    assert_parity(scorer, halves, pairs, stock_logits(tiny[name], pairs))
    assert len(passes[0]) + len(passes[1]) == len(pairs)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(torch.get_num_threads).result() == threads


def test_int8_is_close_to_the_stock_model_and_independent_of_batch_mates():
    scorer, engine = local_scorer(device="cpu", precision="int8")
    prompts, stock = prompts_for(scorer, PAIRS), stock_logits(MINILM, PAIRS)
    alone = [engine.run([prompt])[0][0] for prompt in prompts]
    assert alone == pytest.approx(stock, abs=0.4)
    assert alone != pytest.approx(stock, abs=1e-3)
    for each in (engine, Halves(engine)):
        assert [logit for [logit] in each.run(prompts * 2)] == pytest.approx(alone * 2, abs=2e-5)
    assert scorer.fingerprint != local_scorer(device="cpu")[0].fingerprint


@pytest.mark.parametrize("precision", QUANTIZED)
@pytest.mark.parametrize("bias", [True, False])
def test_a_quantized_layer_keeps_small_tokens_beside_large_ones(precision, bias):
    torch.manual_seed(0)
    linear = torch.nn.Linear(64, 32, bias=bias).requires_grad_(False)
    tokens = torch.randn(1, 4, 64) * torch.tensor([0, 1e-3, 1, 1e3])[:, None]
    error = (QUANTIZED[precision](linear)(tokens) - linear(tokens)).norm(dim=-1)
    assert (error <= 0.06 * (tokens @ linear.weight.T).norm(dim=-1)).all()
