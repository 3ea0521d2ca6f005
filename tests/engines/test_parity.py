"""Each engine gives the stock model's logits, short and long, whatever else shares the batch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder

from benchmarks.texts import LONG, QUERY, TOO_LONG
from rerankq.engines.architectures import PACKABLE
from rerankq.engines.cpu.engine import FusedEngine
from rerankq.engines.cpu.onednn import has_precision
from rerankq.engines.cpu.streams import split_evenly
from rerankq.engines.packed import PackedEngine
from rerankq.engines.padded import PaddedEngine
from rerankq.scheduler.types import Prompt
from tests.support.helpers import local_model, local_scorer, only_engine
from tests.support.parity import PAIRS, assert_parity, prompts_for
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
    engines = only_engine("packed" if name in PACKED else "padded")
    scorer, engine = local_scorer(engines=engines, **tiny.settings(name, device=device, precision=precision))
    assert type(engine) is (PackedEngine if name in PACKED else PaddedEngine)
    assert_parity(scorer, engine, PAIRS, stock_logits(tiny[name], PAIRS), precision)


@pytest.mark.parametrize("name", [name for name in PACKED if "modernbert" not in name])
def test_fused_architecture(tiny, name):
    scorer, engine = local_scorer(**tiny.settings(name))
    assert type(engine) is FusedEngine
    assert_parity(scorer, engine, PAIRS, stock_logits(tiny[name], PAIRS))


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL])
def test_real_cross_encoders_against_sentence_transformers(name, device, precision):
    pairs = [*PAIRS, (QUERY, TOO_LONG), (LONG[:900], TOO_LONG)]
    expected = CrossEncoder(name, device="cpu", activation_fn=torch.nn.Identity()).predict(pairs).tolist()
    scorer, engine = local_scorer(model=name, device=device, precision=precision)
    assert type(engine) is (FusedEngine if device == "cpu" else PackedEngine)
    assert_parity(scorer, engine, pairs, expected, precision)


@pytest.mark.parametrize(("device", "precision"), SETUPS)
def test_a_real_llm_against_its_stock_forward_pass(device, precision):
    scorer, engine = local_scorer(model=SMOLLM2, device=device, precision=precision)
    assert type(engine) is (FusedEngine if device == "cpu" else PackedEngine)
    assert_parity(scorer, engine, PAIRS[:6], stock_logits(SMOLLM2, PAIRS[:6]), precision)


@pytest.mark.parametrize("name", ["bert", "modernbert-mean", "qwen3", "deberta"])
def test_half_precision_runs_and_reads_its_scores_in_fp32(tiny, name):
    if name in ("modernbert-mean", "deberta") and not has_precision("bf16"):
        pytest.skip("oneDNN has no bf16 on this CPU")
    scorer, engine = local_scorer(**tiny.settings(name, precision="bf16"))
    assert_parity(scorer, engine, PAIRS, stock_logits(tiny[name], PAIRS), "bf16")
    logits = torch.tensor(engine.run(prompts_for(scorer, PAIRS)))
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.gpu
def test_a_gpu_is_chosen_in_half_precision_without_being_asked():
    _, engine = local_scorer()
    assert (engine.model.device.type, engine.model.dtype.itemsize) == ("cuda", 2)


def test_a_querys_prefix_is_computed_once(tiny):
    scorer, engine = local_scorer(engines=only_engine("packed"), **tiny.settings("llama"))
    prompts, lengths = prompts_for(scorer, PAIRS), []
    embedding = engine.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _module, inputs, _output: lengths.append(inputs[0].numel()))
    engine.run(prompts)
    assert lengths == [
        sum(p.suffix_tokens for p in prompts) + prompts[0].prefix_tokens + prompts[1].prefix_tokens
    ]


@pytest.mark.parametrize("name", ["modernbert", "gpt-neox"])
def test_the_streams_parts_of_a_batch_come_back_in_its_order(tiny, name):
    pairs, threads = PAIRS * 2, torch.get_num_threads()
    (scorer, _), engine = (
        local_scorer(**tiny.settings(name)),
        local_model(**tiny.settings(name)).loaded.scheduled.engine,
    )
    assert len(split_evenly(prompts_for(scorer, pairs), 2, shares_prefixes=False)) == 2
    assert_parity(scorer, engine, pairs, stock_logits(tiny[name], pairs))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(torch.get_num_threads).result() == threads


@pytest.mark.parametrize(
    ("lengths", "streams", "sizes"),
    [
        ([200] * 32, 16, [2] * 16),
        ([300, 100, 100, 100], 2, [1, 3]),
        ([500, 100], 2, [2]),
        ([200] * 5, 16, [5]),
    ],
)
def test_streams_are_used_only_where_all_get_an_even_share(lengths, streams, sizes):
    prompts = [Prompt(b"", bytes(4 * length)) for length in lengths]
    assert list(map(len, split_evenly(prompts, streams, shares_prefixes=False))) == sizes


@pytest.mark.parametrize("name", ["fused", "packed"])
def test_int8_is_close_to_the_stock_model_and_independent_of_batch_mates(name):
    scorer, engine = local_scorer(engines=only_engine(name), device="cpu", precision="int8")
    prompts, stock = prompts_for(scorer, PAIRS), stock_logits(MINILM, PAIRS)
    alone = [engine.run([prompt])[0][0] for prompt in prompts]
    assert 1e-3 < np.abs(np.subtract(alone, stock)).mean() < 0.04
    assert [logit for [logit] in engine.run(prompts * 2)] == pytest.approx(alone * 2, abs=2e-5)
