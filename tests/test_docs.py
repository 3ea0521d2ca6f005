"""The manual's examples work, its links lead somewhere, and it leaves no setting out."""

import asyncio
import re
import shlex
import sys
from pathlib import Path

import orjson
import pytest
import typer
from pydantic import BaseModel
from pydantic_settings import BaseSettings

from benchmarks.harness import environment
from rerankq import Request, Reranker, Result, config, prompt_formats
from rerankq.cli.app import app
from rerankq.config import load_config
from rerankq_client import settings
from tests.support.kafka import running_worker
from tests.support.programs import output_of

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())
COMMANDS = typer.main.get_command(app).commands


def examples(language, text=MANUAL):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands_shown():
    script = "".join(examples("sh")).replace("\\\n", " ")
    return re.findall(r"(?:^|[ /])rerankq ([^#|>\n]+)", script, re.MULTILINE)


def anchors(text):
    headings = re.findall("^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("example", examples("toml"))
def test_configurations_load(example, tmp_path):
    (path := tmp_path / "rerankq.toml").write_text(example)
    assert "default" in load_config(path).pipelines


def test_messages_are_valid():
    request, result = examples("json", PAGES[ROOT / "docs/messages.md"])
    assert Request.model_validate_json(request).id == Result.model_validate_json(result).id


def test_every_setting_is_documented():
    classes = [each for module in (settings, config, prompt_formats) for each in vars(module).values()]
    sections = [each for each in classes if isinstance(each, type) and issubclass(each, BaseModel)]
    sections = [each for each in sections if not issubclass(each, BaseSettings)]
    keys = {key for section in sections for key in section.model_fields}
    assert [key for key in keys if f"`{key}`" not in MANUAL] == []


def test_every_flag_is_documented():
    flags = {option.opts[0] for command in COMMANDS.values() for option in command.params}
    assert [flag for flag in flags if flag.startswith("--") and flag not in MANUAL] == []


@pytest.mark.parametrize("line", commands_shown())
def test_commands_parse(line):
    name, *arguments = shlex.split(line)
    _, left_over, _ = COMMANDS[name].make_parser(typer.Context(COMMANDS[name])).parse_args(arguments)
    assert left_over == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target.read_text()), f"{file}#{anchor}"


async def test_programs_run_and_the_request_in_the_readme_gets_the_result_shown(config):
    env = environment({"kafka": config.kafka.model_dump()})
    (send,) = re.findall(r"echo '.*?' \| rerankq send -", PAGES[ROOT / "README.md"], re.DOTALL)

    def run(program):
        program = program.replace("localhost:9092", config.kafka.bootstrap_servers).replace("=600", "=60_000")
        return output_of(sys.executable, "-c", program, env=env)

    async with Reranker(config) as reranker, running_worker(config, reranker):
        sent, *printed = await asyncio.gather(
            output_of(
                "sh", "-c", send.replace("rerankq", f"{shlex.quote(sys.executable)} -m rerankq"), env=env
            ),
            *map(run, examples("python")),
        )
    starts = ["To rotate", "Paris", "Paris", "pyarrow.Table"]
    assert [text[: len(start)] for text, start in zip(printed, starts, strict=True)] == starts
    result, shown = orjson.loads(sent), orjson.loads(*examples("jsonc"))
    (best,), (shown_best,) = result.pop("results"), shown.pop("results")
    assert shown.items() <= result.items()
    assert {key: best[key] for key in shown_best} == pytest.approx(shown_best, abs=1e-4)
