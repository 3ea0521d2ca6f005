import asyncio
import re
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from benchmarks.harness import environment
from rerankq import Request, Reranker, Result, prompt_formats
from rerankq.config.loading import load_config
from rerankq.config.section import Section
from rerankq.decoding import Limits
from tests.support.kafka import running_worker

ROOT = Path(__file__).parent.parent
MANUAL = "\n".join(path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("example", examples("toml"))
def test_configurations_load(example, tmp_path):
    (path := tmp_path / "rerankq.toml").write_text(example)
    assert "default" in load_config(path).pipelines


def test_messages_are_valid():
    request, result = examples("json")
    assert Request.model_validate_json(request).id == Result.model_validate_json(result).id


def test_every_setting_is_documented():
    classes = [Limits, *Section.__subclasses__(), *vars(prompt_formats).values()]
    sections = [each for each in classes if isinstance(each, type) and issubclass(each, BaseModel)]
    keys = {key for section in sections for key in section.model_fields}
    assert [key for key in keys if f"`{key}`" not in MANUAL] == []


async def test_programs_run(config):
    client_program, arrow_program = examples("python")
    env = environment({"kafka": config.kafka.model_dump()})

    async def output_of(program):
        program = program.replace("localhost:9092", config.kafka.bootstrap_servers).replace("=600", "=60_000")
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", program, env=env, stdout=asyncio.subprocess.PIPE
        )
        return (await process.communicate())[0].decode()

    async with Reranker(config) as reranker, running_worker(config, reranker):
        assert re.match(r"ok 0\.9\d+ To rotate", await output_of(client_program))
    assert "scores: [[[" in await output_of(arrow_program)
