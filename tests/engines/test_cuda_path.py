"""All of the CUDA path that a CPU can run, and the whole of it on a GPU."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.texts import LONG, QUERY, RELEVANT
from rerankq.backends.local import warmup
from rerankq.engines.batch import pack_whole
from rerankq.engines.cuda import graphs
from rerankq.engines.packed import PackedEngine
from rerankq.engines.parity import disagreement, in_two_steps
from rerankq.engines.quantization import quantize_to_fp8
from rerankq.engines.registry import EngineFactory
from tests.support.helpers import local_scorer
from tests.support.parity import PAIRS, assert_parity, prompts_for
from tests.support.tiny_models import MINILM, SMOLLM2, stock_logits

triton = pytest.importorskip("triton")

from rerankq.engines.cuda import kernels  # noqa: E402
from tests.support.kernels import interpret_the_kernel, trace_in_place_of_graphs  # noqa: E402

# The interpreter is slow. One passage spans several blocks, and the prefixes take turns.
FEW = [(QUERY, RELEVANT), ("Trains", LONG[:450]), (QUERY, "Bread")]


@pytest.fixture
def on_the_cuda_path(tiny, monkeypatch):
    packed = EngineFactory("packed", lambda *_: True, PackedEngine)

    def load(name, **settings):
        scorer, engine = local_scorer(engines=[packed], **tiny.settings(name, **settings))
        interpret_the_kernel(monkeypatch, engine)
        return scorer, engine

    return load


@pytest.mark.parametrize("name", ["bert", "modernbert-mean", "qwen3", "mistral-sliding"])
def test_a_graph_recorded_on_an_empty_batch_serves_any_that_fits(tiny, on_the_cuda_path, name, monkeypatch):
    scorer, engine = on_the_cuda_path(name)
    trace_in_place_of_graphs(monkeypatch)
    monkeypatch.setattr(graphs, "bucket_sizes", lambda _: [384])
    engine.record_graphs(384)
    monkeypatch.setattr(engine, "_run_eagerly", None)
    assert_parity(scorer, engine, FEW, stock_logits(tiny[name], FEW))


def test_replies_and_oversized_batches_pass_the_graphs_by(tiny, on_the_cuda_path, monkeypatch):
    scorer, engine = on_the_cuda_path("qwen2-sliding")
    trace_in_place_of_graphs(monkeypatch)
    engine.record_graphs(128)
    prompts, expected = prompts_for(scorer, FEW), stock_logits(tiny["qwen2-sliding"], FEW)
    assert engine.graphs.run(pack_whole(prompts)) is None
    assert list(map(scorer.logit, engine.run(prompts))) == pytest.approx(expected, abs=1e-3)
    assert scorer.logit(in_two_steps(engine, prompts[0])) == pytest.approx(expected[0], abs=1e-3)


@pytest.mark.parametrize(("name", "precision"), [("bert", None), ("modernbert", None), ("qwen3", "fp8")])
def test_layers_compile_whole_and_never_after_start_up(on_the_cuda_path, name, precision, monkeypatch):
    compiled = []

    def backend(graph, _inputs):
        compiled.append(graph)
        return graph.forward

    scorer, engine = on_the_cuda_path(name)
    if precision:
        quantize_to_fp8(engine.model)
    prompts = prompts_for(scorer, FEW)
    expected = engine.run(prompts)
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(graphs.GraphRecorder, "__init__", lambda _: None)
    monkeypatch.setattr(graphs.GraphRecorder, "record", lambda _, forward: (forward(), forward)[1])
    engine.record_graphs(512)
    at_start_up = len(compiled)
    assert disagreement(engine.run(prompts), expected, "fp32") is None
    engine.run(prompts[:1])
    assert 0 < at_start_up == len(compiled) <= 6


def test_graphs_that_fail_are_loudly_left_out(tiny, on_the_cuda_path, monkeypatch, caplog):
    scorer, engine = on_the_cuda_path("bert")
    trace_in_place_of_graphs(monkeypatch)
    monkeypatch.setattr(graphs, "upload", lambda flat, _: torch.zeros(len(flat)))
    engine.warm_up(prompts_for(scorer, FEW[:1]), 128)
    assert (engine.graphs, "CUDA graphs do not work" in caplog.text) == (None, True)


@pytest.mark.parametrize(
    ("architecture", "dtype", "size", "shared_kib"),
    [(90, "bf16", 128, 227), (90, "fp16", 32, 227), (86, "bf16", 256, 99)],
)
def test_the_kernel_compiles_for_real_cards(architecture, dtype, size, shared_kib):
    constants = kernels.constants(16, 8, size)
    types = [*[f"*{dtype}"] * 4, "*i64", "fp32", "i32", "i32", *["constexpr"] * len(constants)]
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(4)}
    signature = dict(zip(kernels.attend_blocks.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(kernels.attend_blocks, signature, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    binary = triton.compile(source, target, kernels.LAUNCH_OPTIONS)
    assert ("wgmma" if architecture == 90 else "mma.sync") in binary.asm["ptx"]
    assert binary.metadata.shared <= shared_kib * 1024


@given(st.integers(1, 40_000))
def test_a_batch_is_padded_by_an_eighth_at_most(tokens):
    assert 0 <= graphs.bucket_sizes(tokens)[-1] - tokens <= max(tokens / 8, graphs.MIN_BUCKET_STEP)


def test_a_gpus_batches_fit_its_memory_and_keep_waits_short():
    assert warmup.gpu_batch_tokens(1e-6, 1e5, 2**36) == warmup.MAX_GPU_BATCH_TOKENS
    assert warmup.gpu_batch_tokens(1e-6, 1e5, 2 * 10**9) == 5000
    assert warmup.gpu_batch_tokens(2e-5, 1e5, 2**36) == 2500


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), [(MINILM, "bf16"), (SMOLLM2, "bf16"), (MINILM, "fp8")])
def test_on_a_gpu_a_batch_neither_compiles_nor_makes_the_host_wait(name, precision):
    scorer, engine = local_scorer(model=name, device="cuda", precision=precision)
    prompts = prompts_for(scorer, PAIRS)
    assert engine.graphs
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = list(map(scorer.logit, engine.run(prompts)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert found == pytest.approx(stock_logits(name, PAIRS), abs=1.0 if precision == "fp8" else 0.4, rel=0.1)
