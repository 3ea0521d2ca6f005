import os

import pytest

from rerankq import Config
from rerankq.server.supervisor import choose_gpus, worker_specs
from rerankq_client.errors import ConfigError

THREE = {0: "GPU-a", 1: "GPU-b", 4: "GPU-e"}


def cascade(local=None, **remote):
    models = {"fast": local or {}, "judge": {"model": "m", "base_url": "http://localhost/v1", **remote}}
    return Config(models=models, pipelines={"default": {"stages": [{"use": "fast"}, {"use": "judge"}]}})


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(script):
        (path := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
        path.chmod(0o755)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def test_gpus_are_named_by_uuid(nvidia_smi):
    nvidia_smi("echo GPU-a; echo GPU-b; echo GPU-c")
    assert choose_gpus("all") == {0: "GPU-a", 1: "GPU-b", 2: "GPU-c"}
    assert choose_gpus("0,2") == {0: "GPU-a", 2: "GPU-c"}


def test_only_visible_gpus_are_used(nvidia_smi, monkeypatch):
    nvidia_smi("echo GPU-a")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3")
    assert choose_gpus("all") == {0: "5", 1: "3"}


@pytest.mark.parametrize(
    ("script", "choice", "message"),
    [
        (None, "all", "found no GPU"),
        ("echo Driver mismatch; exit 9", "all", "cannot list the GPUs: Driver mismatch"),
        ("echo GPU-a", "1", "there is no GPU 1"),
        ("echo GPU-a", "0,0", "twice"),
        ("echo GPU-a", "cuda:0", "takes 'all' or numbers"),
    ],
)
def test_a_wrong_choice_of_gpus_is_named(nvidia_smi, script, choice, message):
    if script:
        nvidia_smi(script)
    with pytest.raises(ConfigError, match=message):
        choose_gpus(choice)


def test_together_the_workers_keep_to_the_limits_of_one(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    specs = worker_specs(cascade(max_qps=30, max_concurrency=7), THREE)
    judges = [spec.config.models["judge"] for spec in specs]
    assert [(judge.max_qps, judge.max_concurrency) for judge in judges] == [(10, 3), (10, 2), (10, 2)]
    assert [spec.environment["OMP_NUM_THREADS"] for spec in specs] == ["3", "3", "2"]
    assert [(spec.name, spec.environment["CUDA_VISIBLE_DEVICES"]) for spec in specs][2] == ("4", "GPU-e")


def test_with_more_workers_than_cores_each_has_one_thread(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    specs = worker_specs(Config(), dict.fromkeys(range(os.cpu_count() + 1)))
    assert {spec.environment["RAYON_NUM_THREADS"] for spec in specs} == {"1"}


@pytest.mark.parametrize(
    ("device", "gpus", "used"), [("auto", THREE, "cuda"), ("cpu", THREE, "cpu"), ("auto", {0: None}, "cpu")]
)
def test_no_model_is_left_to_choose_its_device(device, gpus, used):
    assert worker_specs(cascade({"device": device}), gpus)[0].config.models["fast"].device == used


@pytest.mark.parametrize(
    ("config", "gpus", "message"),
    [
        (cascade({"device": "cuda:1"}), THREE, "models.fast.device is 'cuda:1'"),
        (cascade({"device": "cuda"}), {0: None}, "on the CPU"),
        (cascade(max_concurrency=2), THREE, "models.judge.max_concurrency is too low"),
    ],
)
def test_what_cannot_be_divided_is_refused(config, gpus, message):
    with pytest.raises(ConfigError, match=message):
        worker_specs(config, gpus)
