"""The formats that a checkpoint may be in, and each way in which its folder can be wrong."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoTokenizer, T5ForConditionalGeneration

from benchmarks.texts import IRRELEVANT, PASSAGES, QUERY, RELEVANT
from rerankq.backends.local.checkpoint import Checkpoint
from rerankq.ranking.types import ModelError
from tests.support.helpers import local_model, reranker_with
from tests.support.tiny_models import FLAN_T5, random_model

WEIGHTS, BIN = "model.safetensors", "pytorch_model.bin"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny["bert"], tmp_path / "model"))


def to_bin(folder, extra=None, **options):
    torch.save(load_file(folder / WEIGHTS) | (extra or {}), folder / BIN, **options)
    (folder / WEIGHTS).unlink()


def to_legacy(folder):
    to_bin(folder, _use_new_zipfile_serialization=False)


def read_weights(folder):
    checkpoint = Checkpoint.open(str(folder), None)
    return checkpoint.load_model("classifier", torch.device("cpu"), torch.float32)


async def scores(folder, profile="monot5", **stage):
    model = {"model": str(folder), "profile": profile, "self_check": False, "precision": "fp32"}
    async with reranker_with(model | {"scripts": ["any"], "batch_tokens": 512}, stage) as reranker:
        result = await reranker.rerank(QUERY, [IRRELEVANT, RELEVANT])
    assert result.status == "ok"
    return [(ranked.index, ranked.relevance_score) for ranked in result.results]


async def test_t5_with_only_bin_weights_and_spiece_model_scores_as_its_modern_copy(tmp_path):
    shape = {
        "d_model": 16,
        "d_ff": 16,
        "d_kv": 4,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    model, modern, old = (
        random_model(T5ForConditionalGeneration, shape),
        tmp_path / "modern",
        tmp_path / "old",
    )
    model.save_pretrained(modern)
    (tokenizer := AutoTokenizer.from_pretrained(FLAN_T5)).save_pretrained(modern)
    model.config.save_pretrained(old)
    torch.save(model.state_dict(), old / BIN)
    shutil.copy(hf_hub_download(FLAN_T5, "spiece.model"), old)
    assert Checkpoint.open(str(old), None).tokenizer(PASSAGES).input_ids == tokenizer(PASSAGES).input_ids
    expected = await scores(modern)
    assert await scores(old) == expected
    pairwise = {"profile": "duot5", "mode": "pairwise", "all_pairs": True}
    assert await scores(old, **pairwise) == await scores(modern, **pairwise)
    torch.save(model.state_dict(), old / BIN, _use_new_zipfile_serialization=False)
    assert await scores(old) == expected


class WritesAFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_runs_no_code(folder, tmp_path, monkeypatch, is_zip):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    to_bin(folder, {"extra": WritesAFile(proof := tmp_path / "proof")}, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ModelError, match=f"{BIN} holds more than tensors"):
        read_weights(folder)
    assert not proof.exists()
    torch.load(folder / BIN, weights_only=False)["extra"].close()
    assert proof.exists()


def test_bin_weights_are_in_the_revision_only_where_they_are_read(folder):
    def revision():
        return Checkpoint.open(str(folder), None).revision

    released = revision()
    (folder / BIN).write_text("one")
    assert revision() == released
    (folder / WEIGHTS).unlink()
    one = revision()
    (folder / BIN).write_text("other")
    assert revision() != one


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def cut(name):
    return lambda folder: write(name, (data := (folder / name).read_bytes())[: len(data) // 2])(folder)


def remove(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def change(name="config.json", **values):
    return lambda folder: write(name, json.dumps(json.loads((folder / name).read_text()) | values).encode())(
        folder
    )


OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
NO_SHARD = b'{"metadata": {}, "weight_map": {"a": "model-1.safetensors"}}'
FAULTS = [
    ([write(WEIGHTS, POINTER)], f"{WEIGHTS} is only a Git LFS pointer; .*git lfs pull"),
    ([to_bin, write(BIN, POINTER)], f"{BIN} is only a Git LFS pointer"),
    ([write("tokenizer.json", POINTER)], "tokenizer.json is only a Git LFS pointer"),
    ([cut(WEIGHTS)], f"{WEIGHTS} is cut off or damaged; copy it again"),
    ([write(WEIGHTS, b"")], f"{WEIGHTS} is cut off"),
    ([to_bin, cut(BIN)], f"{BIN} is cut off"),
    ([to_bin, write(BIN, b"<html>Not found</html>")], f"{BIN} is cut off"),
    ([to_bin, write(BIN, b"")], f"{BIN} is cut off"),
    (
        [remove(WEIGHTS), write(f"{WEIGHTS}.index.json", NO_SHARD)],
        "lists model-1.safetensors, which is missing",
    ),
    ([remove(WEIGHTS)], f"no {WEIGHTS} or {BIN}"),
    ([remove("*")], f"no {WEIGHTS} or {BIN}"),
    ([remove("*"), write("adapter_config.json", b"{}")], "only an adapter; merge"),
    ([remove("*"), write("q4.gguf", b"GGUF")], "GGUF; .*'base_url'"),
    ([remove(WEIGHTS), write("model.onnx", b"")], "ONNX"),
    ([remove("config.json")], "no config.json"),
    ([cut("config.json")], "config.json is cut off"),
    ([write("config.json", b"[]")], "no model_type"),
    ([write("config.json", b"{}")], "no model_type"),
    ([change(model_type="bort9")], "does not know its model_type, 'bort9'"),
    ([change(hidden_size="wide")], "config.json cannot be read .*hidden_size"),
    ([change(intermediate_size=64)], "another shape than config.json says"),
    ([change(num_hidden_layers=4)], "lacks weights"),
    ([change(num_attention_heads=5)], "attention heads"),
    ([change(vocab_size=100)], "30522 tokens and the model only 100"),
    ([to_legacy, cut(BIN)], f"{BIN} is cut off"),
    ([change(model_type="own", auto_map=OWN_CODE)], "needs its own code"),
    ([change(num_hidden_layers=4, auto_map=OWN_CODE)], "needs its own code"),
    ([change(quantization_config={"quant_method": "gptq", "bits": 4})], "quantized"),
    ([change(architectures=["BertModel"]), write("modules.json", b"[{")], "modules.json is cut off"),
    ([remove("tokenizer*")], "no vocabulary; add the tokenizer.json"),
    ([remove("tokenizer.json")], "no vocabulary; add the tokenizer.json"),
    ([remove("tokenizer.json"), write("vocab.txt", POINTER)], "vocab.txt is only a Git LFS pointer"),
    ([remove("tokenizer.json"), write("spiece.model", b"cut")], "spiece.model is cut off"),
    ([cut("tokenizer.json")], "tokenizer.json is cut off"),
    ([cut("tokenizer_config.json")], "tokenizer_config.json is cut off"),
    ([write("tokenizer.json", b"{}")], "tokenizer cannot be read"),
]


@pytest.mark.parametrize(("steps", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_wrong_folder_is_refused_in_one_line_with_a_remedy(folder, steps, message, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    for step in steps:
        step(folder)
    with pytest.raises(ModelError, match=message) as refusal:
        read_weights(folder)
    line = str(refusal.value)
    assert ("; " in line, len(line) < 300, caplog.text) == (True, True, "")
    assert not any(alien in line for alien in ("\n", "=True", "=False", "from_pretrained", "pip install"))


def test_a_profile_of_the_wrong_kind_is_named(folder):
    with pytest.raises(ModelError, match="'profile'"):
        local_model(model=str(folder), profile="monot5", precision="fp32", scripts=["any"])


def test_a_file_is_not_a_model(folder):
    with pytest.raises(ModelError, match="it is a file; name the folder"):
        local_model(model=str(folder / WEIGHTS))


def test_a_model_that_is_too_large_says_so(folder):
    change(intermediate_size=2**42)(folder)
    with pytest.raises(ModelError, match=r"not enough memory; .*smaller model"):
        local_model(model=str(folder), precision="fp32", scripts=["any"])
