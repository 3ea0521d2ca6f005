"""The fast path gives the stock model's logits, short and long, whatever else shares the batch."""

import functools

import pytest
import torch
from sentence_transformers import CrossEncoder

from rerankq.config import ModelConfig
from rerankq.models import attention
from rerankq.models.architectures import PACKABLE
from rerankq.models.checks import TOLERANCE
from rerankq.models.devices import DTYPES
from rerankq.models.engines import PackedEngine, PaddedEngine
from rerankq.models.loading import load_model
from tests.support.helpers import question
from tests.support.texts import LONG, PASSAGES, QUERY, TOO_LONG
from tests.support.tiny_models import MINILM, MULTILINGUAL, PACKED, PADDED, SMOLLM2, stock_logits

# Two queries take turns, so that no prompt can pass by using its neighbour's head.
PAIRS = [(query, passage) for passage in PASSAGES for query in (QUERY, "Trains")]

SETUPS = [
    pytest.param("cpu", "fp32", id="cpu"),
    *(pytest.param("cuda", precision, id=f"cuda-{precision}", marks=pytest.mark.gpu) for precision in DTYPES),
]


def prompts_for(model, pairs):
    prompter = model.prompter
    return [
        prompter.prompts(prompter.frame(question(query)), [passage])[0].chunks[0] for query, passage in pairs
    ]


def assert_parity(model, pairs, expected, precision="fp32"):
    prompts, engine = prompts_for(model, pairs), model.runner.engine
    absolute, relative = TOLERANCE[DTYPES[precision]]
    close = functools.partial(pytest.approx, abs=absolute, rel=relative)
    assert max(expected) - min(expected) > 0.05, "logits this alike would prove nothing"
    assert engine.run(prompts) == close(expected)
    assert engine.run(prompts[::-1]) == close(expected[::-1])
    assert engine.run(prompts[:1]) == close(expected[:1])


def test_every_packed_architecture_is_covered():
    assert {class_name for class_name, _, _ in PACKED.values()} == set(PACKABLE)


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize("name", [*PACKED, *PADDED])
def test_architecture(tiny, name, device, precision):
    model = load_model(ModelConfig(**tiny.settings(name, device=device, precision=precision)))
    assert type(model.runner.engine) is (PackedEngine if name in PACKED else PaddedEngine)
    assert_parity(model, PAIRS, stock_logits(tiny[name], PAIRS), precision)


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL])
def test_real_cross_encoders_against_sentence_transformers(name, device, precision):
    pairs = [*PAIRS, (QUERY, TOO_LONG), (LONG[:900], TOO_LONG)]
    expected = CrossEncoder(name, device="cpu", activation_fn=torch.nn.Identity()).predict(pairs).tolist()
    model = load_model(ModelConfig(model=name, device=device, precision=precision))
    assert type(model.runner.engine) is PackedEngine
    assert_parity(model, pairs, expected, precision)


@pytest.mark.parametrize(("device", "precision"), SETUPS)
def test_a_real_llm_against_its_stock_forward_pass(device, precision):
    model = load_model(ModelConfig(model=SMOLLM2, device=device, precision=precision))
    assert type(model.runner.engine) is PackedEngine
    assert_parity(model, PAIRS[:6], stock_logits(SMOLLM2, PAIRS[:6]), precision)


def documented_varlen_attn(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, **options):
    """The CUDA kernel's documented arithmetic, after torch has checked the call on shapes alone."""
    on_meta = [tensor.to("meta") for tensor in (query, key, value, cu_q, cu_k)]
    torch.nn.attention.varlen.varlen_attn(
        *on_meta, max_q, max_k, scale=scale, window_size=window_size, **options
    )
    assert (cu_q.dtype, cu_k.dtype) == (torch.int32, torch.int32)
    assert (cu_q.diff().max(), cu_k.diff().max()) == (max_q, max_k)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    left, right = (torch.inf if reach == -1 else reach for reach in window_size)
    outputs = []
    for n in range(len(cu_q) - 1):
        q, k, v = query[cu_q[n] : cu_q[n + 1]], key[cu_k[n] : cu_k[n + 1]], value[cu_k[n] : cu_k[n + 1]]
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        weights = scores.masked_fill((ahead > right) | (-ahead > left), -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(outputs)


@pytest.mark.parametrize("name", ["bert", "modernbert", "qwen3", "mistral-sliding"])
def test_the_cuda_path_calls_its_kernel_as_documented(tiny, name, monkeypatch):
    model = load_model(ModelConfig(**tiny.settings(name)))
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "varlen_attn", documented_varlen_attn)
    monkeypatch.delattr(attention, "_segment_by_segment")
    assert_parity(model, PAIRS, stock_logits(tiny[name], PAIRS))


@pytest.mark.parametrize("name", ["bert", "modernbert-mean", "qwen3"])
def test_half_precision_runs_and_reads_its_scores_in_fp32(tiny, name):
    model = load_model(ModelConfig(**tiny.settings(name, precision="bf16")))
    assert_parity(model, PAIRS, stock_logits(tiny[name], PAIRS), "bf16")
    logits = torch.tensor(model.runner.engine.run(prompts_for(model, PAIRS)))
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.gpu
def test_a_gpu_is_chosen_in_half_precision_without_being_asked():
    network = load_model(ModelConfig()).runner.engine._network
    assert (network.model.device.type, network.model.dtype.itemsize) == ("cuda", 2)


def test_a_querys_head_is_computed_once(tiny):
    model = load_model(ModelConfig(**tiny.settings("llama")))
    prompts, lengths = prompts_for(model, PAIRS), []
    embedding = model.runner.engine._network.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _module, inputs, _output: lengths.append(inputs[0].numel()))
    model.runner.engine.run(prompts)
    assert lengths == [sum(p.tail_tokens for p in prompts) + prompts[0].head_tokens + prompts[1].head_tokens]
