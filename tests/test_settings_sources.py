"""Variables and addresses, as deployments give them."""

import tomllib
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from rerankq import Config, RerankClient
from rerankq.cli.app import app
from rerankq.config import load_config
from rerankq_client.errors import ConfigError
from rerankq_client.settings import ClientConfig
from rerankq_client.variables import FLAG_VARIABLES

SERVICE_VARIABLES = {
    "RERANKQ_SERVICE_HOST": "10.0.0.1",
    "RERANKQ_SERVICE_PORT_METRICS": "9464",
    "RERANKQ_KAFKA_SERVICE_PORT": "9092",
    "RERANKQ_PORT": "tcp://10.0.0.1:9464",
    "RERANKQ_WORKER_PORT": "tcp://10.0.0.1:9464",
    "RERANKQ_PORT_9464_TCP": "tcp://10.0.0.1:9464",
    "RERANKQ_PORT_9464_TCP_ADDR": "10.0.0.1",
    "RERANKQ_KAFKA_1_NAME": "/worker/rerankq_kafka_1",
    "RERANKQ_KAFKA_1_ENV_LANG": "C",
}


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("KAFKA_GROUP_ID", "KAFKA__GROUP_ID"),
        ("KAFKA__GROUPID", "KAFKA__GROUP_ID"),
        ("KAFAK__GROUP_ID", "KAFKA__GROUP_ID"),
        ("KAFKA_BOOTSTRAP_SERVERS", "KAFKA__BOOTSTRAP_SERVERS"),
        ("LOG_LEVEL", "MONITORING__LOG_LEVEL"),
        ("MODELS_MY_JUDGE_API_KEY", "MODELS__MY_JUDGE__API_KEY"),
        ("MODELS__JUDGE_DEVICE", "MODELS__JUDGE__DEVICE"),
        ("MODELS__JUDGE__DEVISE", "MODELS__JUDGE__DEVICE"),
        ("PORT", "HTTP_PORT"),
        ("GPU", "GPUS"),
    ],
)
def test_a_variable_that_is_no_setting_is_an_error(monkeypatch, variable, meant):
    monkeypatch.setenv(f"RERANKQ_{variable}", "hunter2")
    message = f"^the variable RERANKQ_{variable} is not a setting: did you mean 'RERANKQ_{meant}'.$"
    for read in (load_config, Config):
        with pytest.raises(ConfigError, match=message):
            read()


def test_service_variables_and_those_of_flags_stop_nothing(monkeypatch):
    options = [option for each in typer.main.get_command(app).commands.values() for option in each.params]
    flags = {option.envvar for option in options if option.envvar}
    assert flags == {f"RERANKQ_{name}" for name in FLAG_VARIABLES}
    expected = load_config(), ClientConfig.load()
    for name, value in (SERVICE_VARIABLES | dict.fromkeys(flags, "1")).items():
        monkeypatch.setenv(name, value)
    assert (load_config(), ClientConfig.load()) == expected


def test_a_service_named_rerankq_http_is_not_taken_for_the_flag(monkeypatch):
    monkeypatch.setenv("RERANKQ_HTTP_PORT", "tcp://10.0.0.1:80")
    outcome = CliRunner().invoke(app, ["serve", "--config", "absent.toml"])
    assert "cannot read absent.toml" in str(outcome.exception)


def test_a_client_checks_only_the_variables_that_are_not_a_workers(monkeypatch):
    for name in ("WORKER__DRAIN_MS", "WORKER_DRAIN_MS", "PIPELINES", "PROCESSES"):
        monkeypatch.setenv(f"RERANKQ_{name}", "x")
    RerankClient()
    monkeypatch.setenv("RERANKQ_KAFKA_REQUESTS_TOPIC", "x")
    with pytest.raises(ConfigError, match="did you mean 'RERANKQ_KAFKA__REQUESTS_TOPIC'"):
        RerankClient()


@pytest.fixture(params=["flag", "file", "variable", "copy"])
def kafka_with(request, tmp_path, monkeypatch):
    def load(servers, **keys):
        if request.param == "copy":
            return load_config(Config(kafka=keys), bootstrap_servers=servers).kafka
        if request.param == "variable":
            monkeypatch.setenv("RERANKQ_KAFKA__BOOTSTRAP_SERVERS", servers)
        if request.param == "file":
            keys["bootstrap_servers"] = servers
        path = tmp_path / "rerankq.toml"
        path.write_text("[kafka]\n" + "".join(f'{key} = "{value}"\n' for key, value in keys.items()))
        return load_config(path, bootstrap_servers=servers if request.param == "flag" else None).kafka

    return load


@pytest.mark.parametrize(
    ("servers", "keys", "expected"),
    [
        ("PLAINTEXT://a:1, plaintext://[::1]:2/,", {}, ("a:1,[::1]:2", "PLAINTEXT")),
        ("SSL://a:1,b:2", {}, ("a:1,b:2", "SSL")),
        ("kafka+ssl://a:1", {"security_protocol": "SSL"}, ("a:1", "SSL")),
        ("kafka://a:1", {"security_protocol": "SSL"}, ("a:1", "SSL")),
    ],
)
def test_addresses_may_have_a_scheme(kafka_with, servers, keys, expected):
    kafka = kafka_with(servers, **keys)
    assert (kafka.bootstrap_servers, kafka.security_protocol) == expected


@pytest.mark.parametrize(
    ("servers", "keys", "message"),
    [
        ("PLAINTEXT://a:1", {"security_protocol": "SSL"}, "says PLAINTEXT, but 'security_protocol' is SSL"),
        ("SSL://a:1", {"security_protocol": "PLAINTEXT"}, "says SSL, but 'security_protocol' is PLAINTEXT"),
        ("SSL://a:1,PLAINTEXT://b:2", {}, "mixes PLAINTEXT and SSL"),
        ("SASL_SSL://a:1", {}, "SASL needs 'sasl_username'"),
        ("https://a:1", {}, "is host:port, alone or after one of PLAINTEXT://"),
        ("kafka://me:hunter2@a:1", {}, "is host:port"),
    ],
)
def test_an_ambiguous_scheme_is_an_error(kafka_with, servers, keys, message):
    with pytest.raises(ConfigError, match=message) as raised:
        kafka_with(servers, **keys)
    assert "hunter2" not in str(raised.value)


def test_addresses_may_be_a_list():
    assert RerankClient(["PLAINTEXT://a:1", "b:2"]).config.kafka.bootstrap_servers == "a:1,b:2"


def test_version():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    outcome = CliRunner().invoke(app, ["--version"])
    assert (outcome.exit_code, outcome.output) == (0, f"rerankq {project['version']}\n")
