"""A checkpoint is data: nothing in it is run."""

import json
import shutil

import pytest

from rerankq.ranking.types import ModelError
from tests.support.helpers import reranker_with


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny["bert"], tmp_path / "model")


async def load(folder):
    async with reranker_with({"model": str(folder), "self_check": False, "device": "cpu"}):
        pass


async def test_a_checkpoints_own_code_is_not_run(folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | custom))
    with pytest.raises(ModelError, match="its own code"):
        await load(folder)
    assert not (tmp_path / "ran").exists()
