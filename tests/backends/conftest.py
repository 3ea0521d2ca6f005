import huggingface_hub
import pytest
from huggingface_hub import constants

from rerankq.backends import model_files
from tests.support.hub import LocalHub


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """A hub that has me/bert, with an empty cache."""
    hub = LocalHub()
    hub.models["me/bert"] = tiny["bert"]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(model_files, "CACHED_TIMEOUT_S", 1)
    monkeypatch.setattr(model_files, "UNCACHED_TIMEOUT_S", 1)
    yield hub
    hub.close()
