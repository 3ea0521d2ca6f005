import asyncio
import logging
import signal
import threading

import orjson
import pytest
from typer.testing import CliRunner

from benchmarks.servers import ScriptedServer
from rerankq.cli.offline import commands
from tests.support.judged import honest


@pytest.fixture
def server():
    """On a loop of its own, since the commands run theirs."""
    loop, server = asyncio.new_event_loop(), ScriptedServer(honest)
    loop.run_until_complete(server.start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield server
    asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def rerankq(tmp_path, monkeypatch):
    """Runs a command in this process, in a folder and with a store of the test's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RERANKQ_STORE", "calls.sqlite")
    monkeypatch.setattr(logging.root, "handlers", [])
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def run(command_line, status=0):
        result = CliRunner().invoke(commands, command_line, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return orjson.loads(result.stdout) if "--json" in command_line else result.output

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
    logging.getLogger("rerankq").setLevel(logging.NOTSET)


@pytest.fixture
def configure(server, monkeypatch):
    """Sets up pipelines, given as lists of stages, on the scripted server's model."""

    def configure(model=None, settings=None, **pipelines):
        model = server.settings(**{"revision": "1", "max_retries": 0} | (model or {}))
        pipelines = {
            name: {"stages": [{"use": "judge", **stage} for stage in stages], **(settings or {})}
            for name, stages in (pipelines or {"default": [{}]}).items()
        }
        monkeypatch.setenv("RERANKQ_MODELS", orjson.dumps({"judge": model}).decode())
        monkeypatch.setenv("RERANKQ_PIPELINES", orjson.dumps(pipelines).decode())

    configure()
    return configure
