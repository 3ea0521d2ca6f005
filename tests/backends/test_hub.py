import asyncio
import errno
import shutil

import pytest
import torch
from huggingface_hub import constants, file_download
from transformers import AutoModelForSequenceClassification

from rerankq.backends import model_files
from rerankq.backends.local.checkpoint import Checkpoint
from rerankq.backends.model_files import find_checkpoint, find_tokenizer
from rerankq.backends.remote.chat_prompts import open_tokenizer
from rerankq.ranking.types import ModelError
from tests.support.commands import started
from tests.support.helpers import eventually, local_model

OUTAGES = {
    "refuse": "Connection refused",
    "hang": "does not answer",
    "trickle": "does not answer",
    503: "answers 503",
    429: "answers 429",
}


@pytest.fixture
def break_hub(hub, monkeypatch):
    def start(fault):
        if fault in ("hang", "trickle"):
            monkeypatch.setattr(model_files, "CACHED_TIMEOUT_S", 0.1)
            monkeypatch.setattr(model_files, "UNCACHED_TIMEOUT_S", 0.1)
        hub.fault = fault
        if fault == "refuse":
            hub.close()

    return start


@pytest.mark.parametrize("fault", OUTAGES)
def test_in_an_outage_the_cache_is_used_and_an_uncached_model_is_refused(hub, break_hub, fault, caplog):
    files = find_checkpoint("me/bert", None)
    break_hub(fault)
    assert find_checkpoint("me/bert", None) == files
    [said] = [record for record in caplog.records if "cached copy" in record.message]
    assert (said.commit, OUTAGES[fault] in said.cause) == (hub.commit, True)
    assert find_tokenizer("me/bert") == files.folder / "tokenizer.json"
    with pytest.raises(ModelError, match=f"{OUTAGES[fault]}.*not in the cache.*HF_ENDPOINT"):
        find_checkpoint("me/other", None)


def test_loading_a_cached_model_calls_the_hub_once(hub):
    find_checkpoint("me/bert", None)
    hub.fault, hub.paths = 503, []
    Checkpoint.open("me/bert", None).load_model("classifier", torch.device("cpu"), torch.float32)
    assert sum("me/bert" in path for path in hub.paths) == 1
    assert Checkpoint.open("me/bert", hub.commit).revision == hub.commit


def test_a_new_commit_is_used_only_once_all_of_it_has_come(hub):
    old = find_checkpoint("me/bert", None)
    hub.commit, hub.fault, hub.faulty = "b" * 40, 502, "model.safetensors"
    assert find_checkpoint("me/bert", None) == old
    hub.faulty = ""
    assert find_checkpoint("me/bert", None) == old
    hub.fault = None
    new = find_checkpoint("me/bert", None)
    hub.close()
    assert (new.commit, find_checkpoint("me/bert", None)) == ("b" * 40, new)


def test_only_one_set_of_weights_is_fetched_and_a_cache_needs_every_shard(hub, tiny, tmp_path):
    folder = hub.models["me/shards"] = tmp_path / "shards"
    shutil.copytree(tiny["bert"], folder, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForSequenceClassification.from_pretrained(tiny["bert"]).save_pretrained(
        folder, max_shard_size="1MB"
    )
    needed = {path.name for path in folder.iterdir()}
    (folder / "onnx").mkdir()
    for name in ("pytorch_model.bin", "modeling.py", "onnx/model.onnx", "onnx/config.json"):
        (folder / name).write_text("unused")
    cached = find_checkpoint("me/shards", None).folder
    assert {path.name for path in cached.iterdir()} == needed
    next(cached.glob("model-00002*")).unlink()
    hub.close()
    with pytest.raises(ModelError, match="not in the cache"):
        find_checkpoint("me/shards", None)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("me/bret", None, "no such model on the hub; check the name, or set HF_TOKEN"),
        ("me/bert", "v9", "no revision 'v9'; set 'revision'"),
        ("me/my model", None, "neither a folder nor a hub name"),
        ("https://huggingface.co/me/bert", None, "neither a folder nor a hub name"),
        ("", None, "neither a folder nor a hub name"),
        ("models/of/mine", None, "no such folder"),
    ],
)
def test_a_wrong_name_is_refused_with_its_remedy(hub, name, revision, message):
    with pytest.raises(ModelError, match=message):
        find_checkpoint(name, revision)


def test_a_gated_model_asks_for_a_token(hub):
    hub.fault, hub.faulty, hub.error_code = 401, "/resolve/", "GatedRepo"
    with pytest.raises(ModelError, match=r"gated; accept its terms.*HF_TOKEN"):
        find_checkpoint("me/bert", None)


def test_offline_mode_uses_only_the_cache(hub, monkeypatch, caplog):
    files = find_checkpoint("me/bert", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (find_checkpoint("me/bert", None), "cached copy" in caplog.text) == (files, False)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        find_checkpoint("me/other", None)


@pytest.mark.parametrize(
    ("number", "message"), [(errno.ENOSPC, "disk is full"), (errno.EROFS, "no permission")]
)
def test_a_cache_that_cannot_be_written_names_hf_home(hub, monkeypatch, number, message):
    def fail(*_, **__):
        raise OSError(number, "failed")

    monkeypatch.setattr(file_download, "http_get", fail)
    with pytest.raises(ModelError, match=f"{message}.*HF_HOME"):
        find_checkpoint("me/bert", None)


def test_a_damaged_cache_names_the_folder_to_delete(hub):
    (find_checkpoint("me/bert", None).folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ModelError, match=r"damaged; delete \S+models--me--bert to download"):
        local_model(model="me/bert", precision="fp32", scripts=["any"])


def test_a_servers_tokenizer_and_a_student_come_from_the_cache_too(hub):
    from rerankq.offline.training import Student

    find_checkpoint("me/bert", None)
    hub.fault, hub.paths = 503, []
    assert open_tokenizer("me/bert").get_vocab_size() == len(Student("me/bert", None, 0).model.tokenizer)
    assert sum("me/bert" in path for path in hub.paths) == 2


async def test_a_signal_stops_a_command_whose_download_hangs(hub, server, tmp_path):
    hub.fault, hub.faulty = "hang", "GET /me/bert/resolve"
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
    settings = {"models": {"judge": server.settings(tokenizer="me/bert")}}
    async with started("rank", "-", settings=settings, variables=variables) as process:
        await eventually(lambda: sum("/resolve/" in path for path in hub.paths) == 3)
        process.terminate()
        assert await asyncio.wait_for(process.wait(), 20) == 130
