"""The source keeps to its own rules, and the architecture page describes it truly."""

import ast
import re
import sys
import threading
import tomllib
from collections import Counter
from pathlib import Path

from rerankq import Reranker
from rerankq_client.connection import open_producer
from tests.support.helpers import eventually
from tests.support.kafka import body, running_worker

ROOT = Path(__file__).parent.parent
SOURCES = {
    path: ast.parse(path.read_text())
    for package in ("client/rerankq_client", "worker/rerankq")
    for path in sorted((ROOT / package).rglob("*.py"))
}
CLASSES = [
    (path, node)
    for path, tree in SOURCES.items()
    for node in ast.walk(tree)
    if isinstance(node, ast.ClassDef)
]


def test_every_module_and_class_has_a_docstring():
    assert [path for path, tree in SOURCES.items() if not ast.get_docstring(tree)] == []
    assert [(path, node.name) for path, node in CLASSES if not ast.get_docstring(node)] == []


def test_no_two_classes_share_a_name():
    assert [name for name, count in Counter(node.name for _, node in CLASSES).items() if count > 1] == []


def test_the_worker_needs_all_that_the_clients_need_and_not_the_clients_themselves():
    worker, client = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"] for folder in (".", "client")
    )
    assert set(client["dependencies"]) < set(worker["dependencies"])
    assert not any("rerankq" in each for each in worker["dependencies"])
    assert client["version"] == worker["version"]


async def test_the_architecture_page_lists_the_files_that_a_request_passes_through(config):
    section = (
        (ROOT / "docs/architecture.md").read_text().partition("## A request's path")[2].partition("\n## ")[0]
    )
    listed = re.findall(r"\]\(\.\./(\S+\.py)\)", section)
    called, completed, is_tracing = set(), [], threading.Event()

    def trace(frame, event, _):
        if is_tracing.is_set() and Path(frame.f_code.co_filename) in SOURCES:
            called.add(str(Path(frame.f_code.co_filename).relative_to(ROOT)))

    config.models["default"].device = "cpu"
    threading.setprofile(trace)
    try:
        async with (
            Reranker(config) as reranker,
            running_worker(config, reranker, on_completed=completed.append),
            open_producer(config) as producer,
        ):
            sys.setprofile(trace)
            is_tracing.set()
            await producer.send_and_wait(config.kafka.requests_topic, body(0), partition=0)
            await eventually(lambda: completed)
            is_tracing.clear()
    finally:
        threading.setprofile(None)
        sys.setprofile(None)
    # The page names the kernels' folder as a whole. The other files watch the cluster.
    others = re.compile(r"engines/cpu/(?!engine)|kafka/(health|worker)|aiokafka_compat/(clients|metadata)")
    assert sorted(listed) == sorted(path for path in called if not others.search(path))
