"""The commands as real processes, and their HTTP port."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import environment
from tests.support.helpers import eventually


@contextlib.asynccontextmanager
async def started(*arguments, config=None, settings=None, variables=None, program=("-m", "rerankq")):
    """A command in a process group of its own, so that whatever it leaves behind can be seen."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    kafka = {"kafka": config.kafka.model_dump(), "worker": {"drain_ms": 100}} if config else {}
    env = environment(kafka | (settings or {})) | (variables or {})
    process = await asyncio.create_subprocess_exec(
        sys.executable, *program, *map(str, arguments), env=env, process_group=0, limit=2**22, **pipes
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def run(*arguments, stdin=b"", **options):
    async with started(*arguments, **options) as process:
        stdout, stderr = await process.communicate(stdin)
        assert_nothing_is_left_of(process)
    return process.returncode, stdout.decode(), stderr.decode()


def assert_nothing_is_left_of(process):
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


async def read_until(stream, text):
    while text not in (line := (await stream.readline()).decode()):
        assert line, f"the output ended without {text!r}"
    return line


async def get(port, path, **params):
    """The status and the body, or no status if nothing listens."""
    with contextlib.suppress(aiohttp.ClientConnectionError):
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}", params=params) as response:
            return response.status, await response.text()
    return None, ""


async def until_ready(port):
    async def is_ready():
        return (await get(port, "/readyz"))[0] == 200

    await eventually(is_ready, 120)


async def total(port, name, **labels):
    """The sum of a metric's samples that have these labels."""
    families = text_string_to_metric_families((await get(port, "/metrics"))[1])
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
