"""A real broker with a listener for each kind of security, and with access control."""

import asyncio
import logging
import re
import signal
from types import SimpleNamespace

import psutil
import pytest
import trustme
from aiohttp import web
from confluent_kafka import admin as acl
from cryptography.hazmat.primitives import serialization

from benchmarks.harness import own_topics
from benchmarks.servers import KEY
from rerankq import Config, RerankClient
from rerankq.config import load_config
from rerankq.dev_broker import HOST, LocalBroker, free_port
from rerankq.kafka.worker import Worker
from rerankq_client.errors import BrokerError, BrokerOutageError, ConfigError
from tests.support.commands import get, started, until_ready
from tests.support.helpers import eventually
from tests.support.kafka import GatedRanker, await_commit, await_results, body, produce, running_worker

PASSWORD = "hunter2 #$="
PROTOCOLS = {"TLS": "SSL", "MUTUAL": "SSL", "LOGIN": "SASL_PLAINTEXT", "BOTH": "SASL_SSL"}
PROPERTIES = """\
listeners=PLAINTEXT://{{host}}:{{port}},CONTROLLER://{{host}}:{{controller_port}},{listeners}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,{protocols}
ssl.keystore.type=PEM
ssl.keystore.location=broker.pem
ssl.truststore.type=PEM
ssl.truststore.location=ca.pem
listener.name.mutual.ssl.client.auth=required
listener.name.login.sasl.enabled.mechanisms=SCRAM-SHA-256
listener.name.login.scram-sha-256.sasl.jaas.config={module}.scram.ScramLoginModule required;
listener.name.both.sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
listener.name.both.scram-sha-512.sasl.jaas.config={module}.scram.ScramLoginModule required;
listener.name.both.plain.sasl.jaas.config={module}.plain.PlainLoginModule required \\
    user_root="{password}" user_limited="{password}";
ssl.principal.mapping.rules=RULE:^.*$/root/
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:root
"""


def pem(certificate, encryption):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    return pkcs8, certificate.cert_chain_pems[0].bytes()


def admin_of(broker):
    return acl.AdminClient({"bootstrap.servers": broker.bootstrap_servers, "log_level": 0})


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("secured"), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    (folder / "broker.pem").write_bytes(b"".join(pem(ca.issue_cert(HOST), serialization.NoEncryption())))
    key, chain = pem(ca.issue_cert("worker.test"), serialization.BestAvailableEncryption(PASSWORD.encode()))
    for name, content in ("client.key", key), ("client.pem", chain), ("password", f"{PASSWORD}\r\n".encode()):
        (folder / name).write_bytes(content)
    ports = {name: free_port() for name in PROTOCOLS}
    properties = PROPERTIES.format(
        listeners=",".join(f"{name}://{HOST}:{port}" for name, port in ports.items()),
        protocols=",".join(map(":".join, PROTOCOLS.items())),
        module="org.apache.kafka.common.security",
        password=PASSWORD,
    )
    broker = LocalBroker(folder, properties=properties)
    asyncio.run(broker.start())
    try:
        admin = admin_of(broker)
        for mechanism in acl.ScramMechanism.SCRAM_SHA_256, acl.ScramMechanism.SCRAM_SHA_512:
            user = acl.UserScramCredentialUpsertion(
                "root", acl.ScramCredentialInfo(mechanism, 4096), PASSWORD.encode()
            )
            admin.alter_user_scram_credentials([user])["root"].result()
        yield SimpleNamespace(broker=broker, folder=folder, ports=ports)
    finally:
        broker.kill()


@pytest.fixture
def config_for(secured, monkeypatch):
    monkeypatch.chdir(secured.folder)

    def build(listener, host=HOST, **settings):
        settings = {"security_protocol": PROTOCOLS[listener], "partitions": 1} | settings
        return Config(kafka=own_topics(f"{host}:{secured.ports[listener]}", **settings))

    return build


TRUST = {"ssl_ca_file": "ca.pem"}
IDENTITY = {"ssl_cert_file": "client.pem", "ssl_key_file": "client.key", "ssl_key_password": PASSWORD}
LOGIN = {"sasl_username": "root", "sasl_password": PASSWORD}


@pytest.mark.parametrize(
    ("listener", "settings"),
    [
        ("TLS", TRUST),
        ("MUTUAL", TRUST | IDENTITY),
        ("BOTH", TRUST | LOGIN),
        ("BOTH", TRUST | LOGIN | {"sasl_mechanism": "SCRAM-SHA-512"}),
        (
            "LOGIN",
            {"sasl_mechanism": "SCRAM-SHA-256", "sasl_username": "root", "sasl_password_file": "password"},
        ),
    ],
    ids=["TLS", "mutual TLS", "PLAIN", "SCRAM-SHA-512", "SCRAM-SHA-256"],
)
async def test_a_round_trip_leaves_no_password_or_query_in_a_log(config_for, listener, settings, caplog):
    caplog.set_level(logging.DEBUG)
    config = config_for(listener, **settings)
    async with running_worker(config, GatedRanker()), RerankClient(config=config) as client:
        assert (await client.rerank("hunter2", ["hunter2"], return_documents=True)).status == "ok"
    assert "hunter2" not in caplog.text + repr(config) + config.model_dump_json()


@pytest.mark.parametrize(
    ("listener", "settings", "message"),
    [
        ("TLS", {}, "certificate is not trusted"),
        ("TLS", TRUST | {"host": "localhost"}, "certificate is not trusted .Hostname mismatch"),
        ("TLS", {"security_protocol": "PLAINTEXT"}, "check kafka.security_protocol"),
        ("LOGIN", {"security_protocol": "SSL"}, "check kafka.security_protocol"),
        ("LOGIN", {"security_protocol": "PLAINTEXT"}, "check kafka.security_protocol"),
        ("BOTH", TRUST | {"security_protocol": "SSL"}, "check kafka.security_protocol"),
        ("MUTUAL", TRUST, "wants a client certificate"),
        ("BOTH", TRUST | LOGIN | {"sasl_password": "hunter2-wrong"}, "refused the login"),
        ("LOGIN", LOGIN, "does not offer the kafka.sasl_mechanism PLAIN"),
        ("MUTUAL", TRUST | IDENTITY | {"ssl_key_password": None}, "ssl_key_password"),
        ("TLS", {"ssl_ca_file": "absent.pem"}, "absent.pem: No such file"),
        ("LOGIN", {"sasl_username": "root", "sasl_password_file": "absent"}, "sasl_password_file, absent"),
    ],
)
async def test_a_connection_that_cannot_work_names_its_cause(config_for, listener, settings, message):
    with pytest.raises((BrokerError, ConfigError), match=message) as raised:
        await Worker(config_for(listener, **settings)).create_topics()
    assert "hunter2" not in str(raised.value)
    assert not isinstance(raised.value, BrokerOutageError)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "'sasl_password' does not apply to the security_protocol PLAINTEXT"),
        ({"SECURITY_PROTOCOL": "SASL_SSL"}, "SASL needs 'sasl_username'"),
    ],
)
def test_credentials_are_neither_ignored_nor_quoted(monkeypatch, variables, message):
    for name, value in (variables | {"SASL_PASSWORD": '["hunter2'}).items():
        monkeypatch.setenv(f"RERANKQ_KAFKA__{name}", value)
    with pytest.raises(ConfigError, match=message) as raised:
        load_config()
    assert "hunter2" not in str(raised.value)


def grant(secured, operation, *names, kind=acl.ResourceType.TOPIC):
    literal, allow = acl.ResourcePatternType.LITERAL, acl.AclPermissionType.ALLOW
    bindings = [
        acl.AclBinding(kind, name, literal, "User:limited", "*", acl.AclOperation[operation], allow)
        for name in names
    ]
    admin = admin_of(secured.broker)
    for created in admin.create_acls(bindings).values():
        created.result()


@pytest.mark.parametrize(
    ("on_requests", "on_results", "failure"),
    [("READ", "READ", "write to"), ("WRITE", "WRITE", "read the topic")],
)
async def test_a_client_that_lacks_a_permission_says_so_once(
    secured, config_for, caplog, on_requests, on_results, failure
):
    config = config_for("BOTH", **TRUST | LOGIN)
    await Worker(config).create_topics()
    grant(secured, on_requests, config.kafka.requests_topic)
    grant(secured, on_results, config.kafka.results_topic)
    config.kafka.sasl_username = "limited"
    async with RerankClient(config=config, timeout=10) as client:
        results = [await client.rerank("q", ["a"], deadline_ms=700) for _ in range(4)]
        with pytest.raises(BrokerError, match=f"cannot {failure}.*TopicAuthorizationFailed"):
            await client.rerank("q", ["a"])
    assert {result.status for result in results} == {"fallback"}
    [line] = caplog.messages
    assert re.search(f"cannot {failure}.*TopicAuthorizationFailed", line)


async def test_the_documented_permissions_are_enough(secured, config_for):
    config = config_for("BOTH", **TRUST | LOGIN)
    limited = config.model_copy(deep=True)
    limited.kafka.sasl_username = "limited"
    with pytest.raises(BrokerError, match="creating it failed: TopicAuthorizationFailed"):
        await Worker(limited).create_topics()
    kafka = config.kafka
    grant(secured, "READ", kafka.group_id, kind=acl.ResourceType.GROUP)
    grant(secured, "READ", kafka.requests_topic, kafka.bulk_requests_topic)
    grant(secured, "WRITE", kafka.results_topic, kafka.bulk_results_topic, kafka.dlq_topic)
    await produce(config, body(0), body(1), headers=[("reply_to", f"{kafka.results_topic}.theirs".encode())])
    await produce(config, body(2))
    async with running_worker(limited, GatedRanker()):
        await await_commit(config, 3)
    codes = {result.id: result.error and result.error.code for result in await await_results(config, 3)}
    assert codes == {0: "reply_topic_refused", 1: "reply_topic_refused", 2: None}


async def test_a_worker_process_shows_no_secret_and_listens_only_on_loopback(config_for, server):
    config, port = config_for("BOTH", **TRUST | LOGIN), free_port()
    # Its errors quote the key, as some servers' do.
    server.script = lambda _: web.Response(status=401, text=f"wrong key {KEY}")
    settings = {
        "kafka": config.kafka.model_dump(mode="json", exclude={"sasl_password"}),
        "models": {"judge": server.settings()},
        "cache": {"redis_url": f"redis://:hunter2@{HOST}:{free_port()}"},
    }
    variables = {"RERANKQ_KAFKA__SASL_PASSWORD": PASSWORD}
    async with started("serve", "--http-port", port, settings=settings, variables=variables) as serve:
        await until_ready(port)
        async with RerankClient(config=config) as client:
            result = await client.rerank("q", ["a"])
        listening = {each.laddr for each in psutil.Process(serve.pid).net_connections() if not each.raddr}
        _, metrics = await get(port, "/metrics")
        serve.terminate()
        _, log = await serve.communicate()
    assert (result.reason, listening) == ("model_error", {(HOST, port)})
    assert not re.search(f"hunter2|{KEY}", result.model_dump_json() + metrics + log.decode())


async def test_a_worker_is_not_ready_while_the_broker_is_silent_and_can_still_stop(
    secured, config_for, monkeypatch
):
    config, jvm = config_for("TLS", **TRUST, session_timeout_ms=1000), secured.broker
    try:
        async with running_worker(config, GatedRanker()) as worker:
            await eventually(lambda: worker.is_ready)
            jvm.send_signal(signal.SIGSTOP)
            await eventually(lambda: not worker.is_ready)
            jvm.send_signal(signal.SIGCONT)
            await eventually(lambda: worker.is_ready)
            monkeypatch.setattr("rerankq.kafka.assignment.COMMIT_TIMEOUT_S", 0.1)
            monkeypatch.setattr("rerankq.kafka.consumer.LEAVE_TIMEOUT_S", 0.1)
            monkeypatch.setattr("rerankq_client.connection.CLOSE_TIMEOUT_S", 0.1)
            jvm.send_signal(signal.SIGSTOP)
    finally:
        jvm.send_signal(signal.SIGCONT)
