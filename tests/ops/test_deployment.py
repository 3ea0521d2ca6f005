"""What can be checked of the compose file and the manifests with no Docker engine and no cluster."""

import re
import tomllib
from pathlib import Path

import pytest
import yaml

from rerankq import Config
from rerankq.config import load_config
from rerankq.server.supervisor import STOP_TIMEOUT_S
from rerankq_client.connection import max_record_bytes
from tests.support.programs import needs, output_of

ROOT = Path(__file__).parents[2]
KUBERNETES = ROOT / "ops/kubernetes"
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DOCKERFILE = (ROOT / "ops/Dockerfile").read_text()
STAGES = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM |\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL))
MANIFESTS = {
    manifest["kind"]: manifest
    for name in yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["resources"]
    for manifest in yaml.safe_load_all((KUBERNETES / name).read_text())
}
POD = MANIFESTS["Deployment"]["spec"]["template"]["spec"]


@needs("docker-compose")
async def test_compose_accepts_the_file_with_all_its_profiles():
    profiles = [f"--profile={name}" for name in ("gpu", "redis", "monitoring")]
    resolved = yaml.safe_load(await output_of("docker-compose", *profiles, "config", cwd=ROOT))["services"]
    assert resolved.keys() == SERVICES.keys()


def test_what_the_compose_file_refers_to_exists_and_its_ports_are_private():
    for service in SERVICES.values():
        sources = [volume.split(":")[0] for volume in service.get("volumes", [])]
        assert all((ROOT / source).exists() for source in sources if source.startswith("./"))
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
    targets = {service["build"]["target"] for service in SERVICES.values() if "build" in service}
    assert targets == STAGES.keys() - {"base"} == {"cpu", "cuda"}


def test_the_compose_broker_takes_the_largest_request():
    assert SERVICES["kafka"]["environment"]["KAFKA_MESSAGE_MAX_BYTES"] >= max_record_bytes(Config())


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_no_image_runs_as_root(target):
    users = re.findall(r"^USER (.*)", STAGES[target], re.MULTILINE)
    assert users == [str(POD["securityContext"]["runAsUser"])]
    assert users[0] not in ("0", "root")


def test_the_images_are_given_every_package_of_the_wheel():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"][
        "wheel"
    ]
    included = re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {Path(package).parts[0] for package in packages["packages"]} <= set(included)


def test_the_variables_of_the_image_are_settings_that_open_the_port_that_is_probed(monkeypatch):
    for name, value in re.findall(r"(RERANKQ_\w+)=(\S+)", DOCKERFILE):
        monkeypatch.setenv(name, value)
    worker = load_config(KUBERNETES / "rerankq.toml").worker
    assert (worker.http_host, worker.http_port) == (
        "0.0.0.0",
        POD["containers"][0]["ports"][0]["containerPort"],
    )


def test_the_autoscaler_and_the_grace_period_suit_the_workers():
    config, scaling = load_config(KUBERNETES / "rerankq.toml"), MANIFESTS["ScaledObject"]["spec"]
    kafka, lag = config.kafka, scaling["triggers"][0]["metadata"]
    watched = lag["bootstrapServers"], lag["consumerGroup"], lag["topic"]
    assert watched == (kafka.bootstrap_servers, kafka.group_id, kafka.requests_topic)
    assert int(lag["lagThreshold"]) > config.worker.max_in_flight
    assert scaling["maxReplicaCount"] <= kafka.partitions
    assert POD["terminationGracePeriodSeconds"] > config.worker.drain_ms / 1000 + STOP_TIMEOUT_S


def test_kube_prometheus_stack_selects_the_pod_monitor():
    assert MANIFESTS["PodMonitor"]["metadata"]["labels"] == {"release": "kube-prometheus-stack"}


def test_the_autoscaler_does_not_read_missing_metrics_as_zero():
    triggers = MANIFESTS["ScaledObject"]["spec"]["triggers"]
    from_prometheus = [each["metadata"] for each in triggers if each["type"] == "prometheus"]
    assert [each.get("ignoreNullValues") for each in from_prometheus] == ["false", "false"]
