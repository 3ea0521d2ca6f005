"""What release 0.1.0 documented is unchanged, and what it stored opens whole. See released/README.md."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import typer
from pydantic_core import to_jsonable_python

import rerankq
from rerankq import Result
from rerankq import config as worker_settings
from rerankq.backends.profiles import PROFILES
from rerankq.backends.remote.chat import ChatBackend
from rerankq.cli.app import app
from rerankq.codecs import decode
from rerankq.config import (
    CacheConfig,
    ChatModelConfig,
    LocalModelConfig,
    MonitoringConfig,
    PipelineConfig,
    PointwiseConfig,
    WorkerConfig,
    load_config,
)
from rerankq.kafka.offsets import Commit
from rerankq.kafka.partition import PartitionState
from rerankq.offline.labels import Labels, query_hash, training_queries
from rerankq.prompt_formats import Profile, PromptFormat
from rerankq.ranking.calibration import calibration_fingerprints, load_calibration
from rerankq.server.metrics import Metrics
from rerankq_client.settings import KafkaConfig, Limits

RELEASED = Path(__file__).parent / "released"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
TABLES = {
    "kafka": [KafkaConfig],
    "worker": [WorkerConfig],
    "monitoring": [MonitoringConfig],
    "limits": [Limits],
    "cache": [CacheConfig],
    "model": [ChatModelConfig, LocalModelConfig],
    "pipeline": [PipelineConfig],
    "stage": list(worker_settings.STAGE_CONFIGS.values())[::-1],
    "profile": [Profile],
    "prompt": [PromptFormat],
}
# Each has its upgrade step in CHANGELOG.md.
CHANGED_DEFAULTS = {"worker": {"drain_ms": 25_000}}


def stored(name):
    return (RELEASED / name).read_text().strip()


@pytest.mark.parametrize(("name", "methods"), SURFACE["imports"].items())
def test_imports_keep_their_methods_and_parameters(name, methods):
    exported = getattr(rerankq, name)
    for method, parameters in methods.items():
        now = list(inspect.signature(getattr(exported, method)).parameters)
        assert [each for each in now if each in parameters] == parameters


@pytest.mark.parametrize(("name", "options"), SURFACE["commands"].items())
def test_commands_keep_their_options_defaults_and_variables(name, options):
    parameters = typer.main.get_command(app).commands[name].params
    now = {each.opts[0]: [to_jsonable_python(each.default), each.envvar] for each in parameters}
    assert {option: now.get(option) for option in options} == options


@pytest.mark.parametrize(("table", "defaults"), SURFACE["settings"].items())
def test_settings_keep_their_names_and_defaults(table, defaults):
    fields = {key: field for section in TABLES[table] for key, field in section.model_fields.items()}
    now = {
        key: None if fields[key].is_required() else to_jsonable_python(fields[key].default)
        for key in defaults
    }
    assert now == defaults | CHANGED_DEFAULTS.get(table, {})


def test_metrics_keep_their_names_types_and_labels():
    metrics = Metrics()
    labels = {each._name: each._labelnames for each in vars(metrics).values() if hasattr(each, "_labelnames")}
    labels["rerankq_score"] = metrics.scores._labels
    now = {each.name: [each.type, *labels.get(each.name, ())] for each in metrics.registry.collect()}
    assert {name: now.get(name) for name in SURFACE["metrics"]} == SURFACE["metrics"]


def test_messages():
    assert decode(stored("request.json").encode(), 0, Limits()).to_json().decode() == stored("request.json")
    assert Result.model_validate_json(stored("result.json")).to_json().decode() == stored("result.json")


def test_commit_metadata():
    state = PartitionState(commit := Commit(40, stored("commit-metadata.json")))
    assert [offset for offset in range(40, 56) if state.offsets.start(offset)] == [40, 44, 45]
    assert (state.poison.crash_count(40), state.poison.is_suspect(55), state.poison.is_suspect(56)) == (
        1,
        True,
        False,
    )
    assert state.to_commit(is_final=True) == commit


def test_configuration():
    def assert_same(now, released):
        """Of the keys that there are now. A model or a stage no longer has those of the other kinds."""
        if isinstance(now, dict):
            for key in now.keys() & released.keys():
                assert_same(now[key], released[key])
        elif isinstance(now, list):
            for pair in zip(now, released, strict=True):
                assert_same(*pair)
        else:
            assert now == released

    config, released = load_config(RELEASED / "config.toml"), json.loads(stored("config.json"))
    released["worker"] |= CHANGED_DEFAULTS["worker"]
    assert (list(config.models), list(config.pipelines)) == (
        list(released["models"]),
        list(released["pipelines"]),
    )
    assert_same(config.model_dump(mode="json"), released)


def test_a_remote_models_calibration():
    model = load_config(RELEASED / "config.toml").models["judge"]
    stage = PointwiseConfig(use="judge", hint="Prefer primary sources")
    scorer = ChatBackend(model, PROFILES["chat"], None, None, None, gives_logprobs=True).scorer(stage)
    fingerprints = calibration_fingerprints(stage, scorer.info.calibration_fingerprints)
    assert load_calibration(RELEASED / "calibration-remote.json", fingerprints).slope == 0.5


def test_teacher_labels():
    assert Labels.parse(stored("labels.jsonl")).model_dump_json() == stored("labels.jsonl")


def test_a_students_provenance(tiny, tmp_path):
    student = shutil.copytree(tiny["bert"], tmp_path / "student")
    settings = json.loads((student / "config.json").read_text()) | {
        "rerankq": json.loads(stored("provenance.json"))
    }
    (student / "config.json").write_text(json.dumps(settings))
    assert training_queries([LocalModelConfig(model=str(student))]) == {query_hash("capital of  mali")}
