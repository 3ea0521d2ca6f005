"""The fused CPU engine against stock models of awkward shapes, on batches of random tokens."""

import copy
import gc
import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from rerankq.engines.cpu import engine as fused
from rerankq.engines.cpu import llvm
from rerankq.engines.cpu.engine import FusedEngine
from rerankq.engines.cpu.matmul import Method, onednn_address
from rerankq.engines.cpu.models import can_fuse
from rerankq.engines.padded import PaddedEngine
from rerankq.engines.spec import EngineSpec
from rerankq.scheduler.types import KVCache, OutputSpec, Prompt, as_bytes
from tests.support.tiny_models import random_model

VOCABULARY = 300
CPU = torch.device("cpu")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def shape(hidden, intermediate, layers, heads, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "initializer_range": hidden**-0.5}
    common = {"vocab_size": VOCABULARY, "max_position_embeddings": 1400, "num_labels": 1}
    return {"num_hidden_layers": layers, "num_attention_heads": heads, **sizes, **common, **more}


SHAPES = {
    "whole vectors": ("BertForSequenceClassification", shape(64, 128, 3, 2)),
    "heads of 26": ("BertForSequenceClassification", shape(78, 100, 2, 3, hidden_act="relu")),
    "one layer": ("RobertaForSequenceClassification", shape(80, 40, 1, 1, hidden_act="gelu_new")),
    "projected": ("ElectraForSequenceClassification", shape(48, 64, 2, 4, embedding_size=20)),
    "grouped": (
        "LlamaForCausalLM",
        shape(
            72,
            90,
            3,
            6,
            num_key_value_heads=2,
            attention_bias=True,
            mlp_bias=True,
            rope_parameters=LLAMA3_ROPE,
        ),
    ),
    "heads of 80": ("Qwen3ForCausalLM", shape(40, 64, 2, 2, num_key_value_heads=1, head_dim=80)),
    "window": ("MistralForCausalLM", shape(64, 64, 3, 4, num_key_value_heads=4, sliding_window=45)),
}
DECODERS = [name for name, (class_name, _) in SHAPES.items() if "Causal" in class_name]
# The mean error, as a share of the logits' standard deviation.
ERRORS = {"fp32": 3e-5, "bf16": 0.03, "int8": 0.08}


@pytest.fixture
def build():
    """Gives a fused engine, and the stock model's."""
    engines, cores = [], torch.get_num_threads()

    def build(name, precision="fp32", threads=2, change=lambda model: None):
        class_name, config = SHAPES[name]
        model = random_model(getattr(transformers, class_name), config).eval().requires_grad_(False)
        change(model)
        if not can_fuse(model, precision):
            pytest.skip(f"this CPU has no {precision}")
        spec = EngineSpec("causal" if name in DECODERS else "classifier", CPU, precision, suffix_type=1)
        torch.set_num_threads(threads)
        engines.append(FusedEngine(copy.deepcopy(model), spec))
        torch.set_num_threads(cores)
        return engines[-1], PaddedEngine(model, spec)

    yield build
    for engine in engines:
        engine.close()


def tokens(chance, count):
    return as_bytes(chance.choices(range(2, VOCABULARY), k=count))


def random_prompts(lengths=(1, 2, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 97, 200), seed=0):
    """Lengths on each side of a tile's and a page's end, after prefixes of such lengths."""
    chance = random.Random(seed)
    prefixes = [tokens(chance, count) for count in (0, 1, 32, 47)]
    return [Prompt(chance.choice(prefixes), tokens(chance, count), OutputSpec((7, 8))) for count in lengths]


def one_by_one(engine, prompts):
    return np.array([engine.run([prompt])[0] for prompt in prompts])


def assert_close(found, expected, precision="fp32"):
    assert np.abs(np.array(found) - expected).mean() <= ERRORS[precision] * np.std(expected)


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("name", SHAPES)
def test_any_shape_gives_the_stock_logits_whatever_shares_its_batch(build, name, precision):
    (engine, stock), prompts = build(name, precision), random_prompts()
    together = engine.run(prompts)
    assert_close(together, one_by_one(stock, prompts), precision)
    assert together == pytest.approx(one_by_one(engine, prompts), abs=1e-5)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("name", ["heads of 26", "grouped", "window"])
def test_any_number_of_threads_runs_few_rows_or_many(build, name, threads):
    engine, stock = build(name, threads=threads)
    for lengths in ([3], [40] * 5, [1300, 9], [2] * 900):
        prompts = random_prompts(lengths)
        assert engine.run(prompts) == pytest.approx(np.array(stock.run(prompts)), abs=1e-4)


@pytest.mark.parametrize("name", ["whole vectors", "window"])
def test_scores_far_outside_the_range_of_exp_are_shifted(build, name):
    def sharpen(model):
        for path, parameter in model.named_parameters():
            if path.endswith(("0.attention.self.query.weight", "0.self_attn.q_proj.weight")):
                parameter *= 200

    (engine, stock), prompts = build(name, change=sharpen), random_prompts()
    assert engine.run(prompts) == pytest.approx(one_by_one(stock, prompts), abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["whole vectors", "grouped"])
def test_a_prompt_that_gives_nan_harms_neither_its_batch_nor_the_next(build, name, precision):
    def break_a_token(model):
        model.get_input_embeddings().weight[1] = math.nan

    (engine, _), prompts = build(name, precision, change=break_a_token), random_prompts()
    broken, expected = Prompt(b"", as_bytes([1] * 999), OutputSpec((7, 8))), np.array(engine.run(prompts))
    first, *others = engine.run([broken, *prompts])
    assert math.isnan(first[0])
    assert others == pytest.approx(expected, abs=1e-5)
    assert engine.run(prompts) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", DECODERS)
def test_replies_generated_together_match_the_stock_models_cache(build, name):
    (engine, stock), chance = build(name), random.Random(0)
    caches = {each: [KVCache(400) for _ in range(3)] for each in (engine, stock)}
    for lengths in ([150, 31, 1], [1, 1, 4], [3, 2, 70], [1, 1, 1]):
        new = [tokens(chance, count) for count in lengths]
        found, expected = (
            each.run(
                [Prompt(b"", ids, OutputSpec((7, 8)), cache) for ids, cache in zip(new, own, strict=True)]
            )
            for each, own in caches.items()
        )
        assert_close(found, expected)
        assert [each.argmax_token for each in caches[engine]] == [each.argmax_token for each in caches[stock]]


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("whole vectors", Prompt(b"", as_bytes([VOCABULARY]))),
        ("whole vectors", Prompt(b"", as_bytes([-1]))),
        ("whole vectors", Prompt(b"", as_bytes([5] * 1401))),
        ("grouped", Prompt(b"", as_bytes([VOCABULARY]))),
        ("grouped", Prompt(b"", as_bytes([5] * 1401))),
        ("grouped", Prompt(b"", as_bytes([5] * 40), kv_cache=KVCache(39))),
    ],
)
def test_what_would_reach_outside_a_table_is_refused(build, name, prompt):
    with pytest.raises(IndexError):
        build(name)[0].run([prompt])


def test_a_pass_leaves_nothing_for_the_garbage_collector(build):
    """A worker collects seldom, so a cycle would hold each batch's arrays for thousands of requests."""
    (engine, _), prompts = build("grouped"), random_prompts()
    engine.run(prompts)
    gc.collect()
    engine.run(prompts)
    assert gc.collect() == 0


def test_a_thread_that_fails_leaves_no_other_waiting(build, monkeypatch):
    (engine, stock), prompts, forward = build("whole vectors"), random_prompts(), fused.forward

    def fail_in_one(*arguments):
        if arguments[-1].member == 1:
            raise MemoryError
        forward(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(fused, "forward", fail_in_one)
        with pytest.raises(MemoryError):
            engine.run(prompts)
    assert_close(engine.run(prompts), stock.run(prompts))


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_onednns_microkernel_serves_in_place_of_ours(build, monkeypatch, precision):
    """It is chosen only where it is faster, but runs on any CPU with these instructions."""
    if not (llvm.HAS_AVX512_BF16 and onednn_address()):
        pytest.skip("needs torch 2.16, and AVX-512 with bf16")
    monkeypatch.setattr(fused, "fastest_method", lambda _: Method(precision, onednn=onednn_address()))
    (engine, stock), prompts = build("grouped", precision), random_prompts()
    assert_close(engine.run(prompts), one_by_one(stock, prompts), precision)


@pytest.mark.parametrize("in_pairs", [False, True])
def test_fp32_is_exact_by_either_method_even_beside_an_outlier_channel(build, monkeypatch, in_pairs):
    def add_outlier(model):
        model.model.layers[1].input_layernorm.weight[4] = 30

    monkeypatch.setattr(fused, "fastest_method", lambda _: Method("fp32", in_pairs=in_pairs))
    (engine, stock), prompts = build("grouped", change=add_outlier), random_prompts()
    assert_close(engine.run(prompts), one_by_one(stock, prompts))


AVX512 = "+avx512f,+avx512bw,+avx512dq,+avx512vl"


@pytest.mark.parametrize(
    ("needs", "cpu", "features", "onednn", "precisions"),
    [
        ("+avx2", "haswell", "+avx2,+fma", "AVX2", "fp32 or bf16 or int8"),
        ("+avxvnni", "alderlake", "+avx2,+fma,+avxvnni", "AVX2_VNNI", "int8"),
        ("+avx512bw", "skylake-avx512", AVX512, "AVX512_CORE", "int8"),
        ("+sse2", "generic", "", "SSE41", "fp32"),
    ],
)
def test_other_instruction_sets(needs, cpu, features, onednn, precisions):
    if needs not in llvm.CPU_FEATURES:
        pytest.skip(f"needs a CPU with {needs}")
    variables = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "ONEDNN_MAX_CPU_ISA": onednn}
    files = [__file__, __file__.replace("test_fused", "test_onednn")]
    chosen = f"(test_any_shape or test_a_layer_keeps) and ({precisions})"
    command = [sys.executable, "-m", "pytest", *files, "-k", chosen, "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "passed" in done.stdout


def test_kernels_compile_with_no_other_program_and_are_then_read_from_the_cache(tmp_path):
    program = (
        "from rerankq.engines.cpu import matmul;"
        "matmul.ProductTrial(matmul.Method('fp32')).seconds();"
        "print(len(matmul.multiply.stats.cache_hits))"
    )
    variables = os.environ | {"PATH": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [subprocess.check_output([sys.executable, "-c", program], env=variables) for _ in range(2)]
    assert hits == [b"0\n", b"1\n"]
