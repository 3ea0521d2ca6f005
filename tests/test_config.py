import pytest

from rerankq import Config, RerankClient
from rerankq.config import DEFAULT_MODEL, load_config
from rerankq_client.errors import ConfigError
from rerankq_client.settings import WORKER_TABLES, ClientConfig, KafkaConfig

STAGE = '[pipelines.default]\nstages = [{ use = "default", %s }]'


@pytest.fixture
def toml(tmp_path):
    def write(text):
        path = tmp_path / "rerankq.toml"
        path.write_bytes(text.encode())
        return path

    return write


def test_the_default_is_one_stage_of_minilm():
    config = load_config()
    [stage] = config.pipelines["default"].stages
    assert (config.models[stage.use].model, stage.mode) == (DEFAULT_MODEL, "pointwise")


def test_flags_override_variables_which_override_the_file(toml, monkeypatch):
    path = toml('[kafka]\nbootstrap_servers = "file:1"\ngroup_id = "file"\npartitions = 3')
    monkeypatch.setenv("RERANKQ_KAFKA__BOOTSTRAP_SERVERS", "variable:1")
    monkeypatch.setenv("RERANKQ_KAFKA__GROUP_ID", "variable")
    kafka = load_config(path, bootstrap_servers="flag:1").kafka
    assert (kafka.bootstrap_servers, kafka.group_id, kafka.partitions) == ("flag:1", "variable", 3)


def test_a_file_saved_on_windows(toml):
    assert load_config(toml('\ufeff[kafka]\r\n\r\ngroup_id = "g"\r\n')).kafka.group_id == "g"


def test_the_model_flag_keeps_the_device_but_not_the_old_revision(toml):
    path = toml('[models.fast]\nmodel = "old"\nrevision = "abc"\ndevice = "cpu"')
    model = load_config(path, model="new").models["fast"]
    assert (model.model, model.revision, model.device) == ("new", None, "cpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[kafak]", "kafak: unknown key"),
        ('_env_file = "x"', "_env_file: unknown key"),
        ('[models.a]\nmodle = "x"', "models.a.modle: unknown key"),
        ('[pipelines.default]\nstages = [{ use = "b" }]', "uses the model 'b'"),
        ("[pipelines.default]\nstages = []", "pipelines.default.stages"),
        ('[pipelines.p]\nstages = [{ use = "default" }, { use = "default" }]', "the same name"),
        ("[models.a]\n[models.b]", "must say which to use"),
        ('[kafka]\nresults_topic = "rerank.requests"', "a name of their own"),
        (STAGE % 'mode = "listwise", stride = 21', "'stride' may not exceed 'window_size'"),
        (STAGE % 'mode = "listwise", stride = 0', "stride: Input should be greater than 0"),
        (STAGE % "window_size = 5", "'window_size' does not apply to a pointwise stage"),
        (STAGE % 'mode = "setwise"' + "\nmin_score = 0.5", "no pointwise stage"),
        ("[models.a]\nmax_qps = 5", "'max_qps' does not apply to a model with no base_url"),
        ('[profiles.p.pointwise]\nprompt = "{query}"', "{document} must appear exactly once"),
        (STAGE % 'mode = "listwize"', "stages.0: 'mode' should be one of .'pointwise', 'listwise'"),
        ('[models.a]\nmodel = "m"\nbase_url = "http://h"\ndevice = "cpu"', "'device' does not apply"),
        ("[models.a]\nmax_qps = 'x'", "'max_qps' does not apply"),
        ("[kafka", "cannot read .*rerankq.toml"),
    ],
)
def test_mistakes_are_named(toml, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(toml(text))


def test_an_error_does_not_quote_a_value(toml):
    with pytest.raises(ConfigError) as raised:
        load_config(toml('[cache]\nredis_uri = "redis://:hunter2@host"'))
    assert "hunter2" not in str(raised.value)


def test_reply_topics():
    assert KafkaConfig().allows_reply_to("rerank.results.shop")
    assert not KafkaConfig().allows_reply_to("rerank.resultsX")
    assert not KafkaConfig(reply_topics=["*"]).allows_reply_to("rerank.requests")


def test_arguments_override_variables(monkeypatch):
    monkeypatch.setenv("RERANKQ_KAFKA__GROUP_ID", "variable")
    monkeypatch.setenv("RERANKQ_KAFKA__PARTITIONS", "3")
    config = Config(kafka={"group_id": "argument"})
    assert (config.kafka.group_id, config.kafka.partitions) == ("argument", 3)
    assert RerankClient(config=config).config.kafka.group_id == "argument"


def test_variables_reach_into_either_kind_of_model(toml, monkeypatch):
    variables = {
        "JUDGE__API_KEY": "123",
        "JUDGE__REVISION": "2026",
        "JUDGE__PARAMS": '{"seed": 7}',
        "JUDGE__COMPILE": "true",
        "FAST__SCRIPTS": '["Latin"]',
        "FAST__BATCH_TOKENS": "512",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"RERANKQ_MODELS__{name}", value)
    text = (
        '[models.judge]\nmodel = "m"\nbase_url = "http://h"\n[pipelines.default]\nstages = [{ use = "fast" }]'
    )
    judge, fast = map(load_config(toml(text)).models.get, ("judge", "fast"))
    assert (judge.api_key.get_secret_value(), judge.revision, judge.params) == ("123", "2026", {"seed": 7})
    assert (fast.scripts, fast.batch_tokens) == (["Latin"], 512)


def test_a_client_reads_its_tables_from_a_workers_file_and_variables(toml, monkeypatch):
    monkeypatch.setenv("RERANKQ_LIMITS__MAX_MESSAGE_BYTES", "1000")
    monkeypatch.setenv("RERANKQ_MODELS__A__DEVICE", "cpu")
    config = RerankClient(config=toml('[kafka]\nrequests_topic = "mine"\n[models.a]\n[cache]')).config
    assert (config.kafka.requests_topic, config.limits.max_message_bytes) == ("mine", 1000)
    assert Config.model_fields.keys() - ClientConfig.model_fields.keys() == WORKER_TABLES
    with pytest.raises(ConfigError, match="kafak: unknown key"):
        RerankClient(config=toml("[kafak]"))


def test_a_variable_keeps_the_order_of_the_files_pipelines(toml, monkeypatch):
    """`eval` compares the others with the first."""
    monkeypatch.setenv("RERANKQ_PIPELINES__NEW__DEADLINE_MS", "500")
    text = "".join(f'[pipelines.{name}]\nstages = [{{ use = "default" }}]\n' for name in ("base", "new"))
    assert list(load_config(toml(text)).pipelines) == ["base", "new"]
