import pytest

from tests.support.scripted_server import ScriptedServer


@pytest.fixture
async def judge():
    """A remote model, with which a worker process starts quickly, since it does not import torch."""
    server = ScriptedServer()
    server.script = lambda prompt: "0.5"
    await server.start()
    yield server
    await server.stop()
