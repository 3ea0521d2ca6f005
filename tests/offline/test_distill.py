import asyncio
from pathlib import Path

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.servers import passages_in
from benchmarks.texts import TOO_LONG
from rerankq import Request, RerankqError
from rerankq.config import load_config
from rerankq.kafka.topic_sample import sample_requests
from rerankq.offline.distill import judged_by_teacher, split_by_query
from rerankq.offline.labels import Labels, margin_examples, pointwise_examples, query_hash
from rerankq.offline.replay import StageTrace
from rerankq.offline.runner import Outcome, RunOptions, open_runner, open_session
from rerankq_client.connection import open_admin
from rerankq_client.errors import BrokerError
from tests.support.judged import FILES, honest, worths_in, write_capitals, write_worths
from tests.support.kafka import body, produce

VERSION_1 = (
    '{"version": 1, "labels": "model-labelled", "teacher": "old@1", "kind": "probabilities", "query": "old", '
    '"documents": [{"text": "yes", "score": 0.9}, {"text": "no", "score": 0.1}]}'
)


def labels_in(file):
    return [orjson.loads(line) for line in Path(file).read_text().splitlines()]


def test_a_real_teacher_makes_a_student_that_is_served_and_never_tested_on_its_training(rerankq):
    write_capitals()
    found = rerankq(
        f"distill {FILES} --layers 2 --hold-out 0.25 --epochs 4 --batch-size 4 --learning-rate 3e-4 --json"
    )
    assert found["teacher_agreement"][0].startswith("By the qrels, nDCG@10 is 1.0000 for the teacher")
    assert [found[name]["nDCG@10"] for name in ("first_stage", "teacher", "student")] == [0.5, 1, 1]

    labels, config = labels_in("student.labels.jsonl"), orjson.loads(Path("student/config.json").read_bytes())
    assert {(each["labels"], each["kind"]) for each in labels} == {("model-labelled", "probabilities")}
    assert config["rerankq"]["training_queries"] == sorted(query_hash(each["query"]) for each in labels)
    assert (len(labels), config["num_hidden_layers"]) == (9, 2)
    assert not any(b"keep goats" in file.read_bytes() for file in Path("student").iterdir())

    evaluated = rerankq(f"eval {FILES} --model student --probe-queries 0 --json")
    assert (evaluated["queries"], evaluated["pipelines"]["default"]["nDCG@10"]) == (3, 1)
    with pytest.raises(RerankqError, match="student is there already"):
        rerankq(f"distill {FILES}")


def test_an_ordering_of_the_topics_requests_is_learnt_by_margins(
    rerankq, configure, config, monkeypatch, tiny
):
    write_worths(10)
    asyncio.run(produce(config, *Path("requests.jsonl").read_bytes().splitlines()))
    monkeypatch.setenv("RERANKQ_KAFKA", config.kafka.model_dump_json(exclude_defaults=True))
    configure(default=[{"mode": "listwise"}])
    held_out = min((f"query {number}" for number in range(10)), key=query_hash)
    Path("old.jsonl").write_text(VERSION_1 + "\n" + VERSION_1.replace('"old"', f'"{held_out}"'))
    options = f"--student {tiny['student']} --labels old.jsonl --epochs 12 --learning-rate 3e-3 --json"
    with pytest.raises(RerankqError, match="bce needs probabilities"):
        rerankq("distill --sample 50 --loss bce")
    # It starts from random weights, so it fails a worker's checks.
    found = rerankq(f"distill --sample 50 {options}", status=1)
    assert found["judged_by"] == "teacher"
    assert found["student_before_training"]["nDCG@10"] < found["student"]["nDCG@10"] == 1
    assert [each["kind"] for each in labels_in("student.labels.jsonl")] == ["ordering"] * 8 + [
        "probabilities"
    ]
    assert len(labels_in("student.sample.jsonl")) == 10


async def test_a_sample_is_the_latest_usable_requests_and_joins_no_group(config):
    with pytest.raises(BrokerError, match="no topic"):
        await sample_requests(config, 3)
    await produce(config, *map(body, range(6)), b"junk", None, partition=1, key=b"k")
    assert [request.id for request in await sample_requests(config, 100)] == list(range(6))
    await produce(config, *map(body, range(6, 12)), partition=1)
    assert [request.id for request in await sample_requests(config, 3)] == [9, 10, 11]
    async with open_admin(config) as admin:
        assert config.kafka.group_id not in dict(await admin.list_consumer_groups())


def taught(tmp_path, request=None):
    request = request or Request(query="q", documents=[f"worth {each}" for each in (0.1, 0.4, 0.6, 0.9)])
    with (
        open_session(RunOptions(tmp_path / "calls")) as session,
        open_runner(load_config(), session) as runner,
    ):
        made, replayed = runner.run("default", [request, request], "teacher")
        labels = [
            Labels.of(request, runner.stages("default")[-1], each.stages[-1]) for each in (made, replayed)
        ]
    assert labels[0] == labels[1]
    return labels[0]


def test_repaired_and_fallback_scores_are_no_labels(configure, server, tmp_path):
    configure(default=[{"fallback_score": 0.5}])
    server.script = lambda prompt: (
        {0.1: "about 0.1", 0.6: "no idea"}.get(worths_in(prompt)[0]) or honest(prompt)
    )
    assert {each.text: each.score for each in taught(tmp_path).documents} == {
        "worth 0.4": 0.4,
        "worth 0.9": 0.9,
    }


@pytest.mark.parametrize("stage", [{}, {"max_chunks_per_doc": 99}, {"mode": "setwise"}])
def test_a_label_holds_the_window_that_was_scored(configure, server, tmp_path, stage):
    def script(prompt):
        shown.extend(passages_in(prompt))
        return "A" if "mode" in stage else "0.9" if "zebra" in shown[-1] else "0.1"

    configure({"max_concurrency": 1}, default=[stage])
    shown, server.script = [], script
    page = {"title": TOO_LONG, "text": f"{TOO_LONG} (data:image/gif;base64,R0lGOD==) A zebra. {TOO_LONG}"}
    labels = taught(tmp_path, Request(query="zebra", documents=[page, "short"]))
    [text] = [each.text for each in labels.documents if "zebra" in each.text]
    assert text in shown


def test_a_student_is_tested_with_the_limits_that_its_teacher_had():
    request = Request(query="q", documents=["a"], max_tokens_per_doc=9, max_chunks_per_doc=2)
    outcome = Outcome({0: 0.5}, [StageTrace([0], {0: 0.5})], None)
    [asked] = judged_by_teacher([(request, outcome)])[0].requests
    assert (asked.max_tokens_per_doc, asked.max_chunks_per_doc) == (9, 2)


def test_a_repaired_ordering_is_no_label(configure, server, tmp_path):
    configure(default=[{"mode": "listwise"}])
    server.script = lambda prompt: "[4] > [3]"
    assert taught(tmp_path).documents == []


def test_places_that_a_tournament_did_not_sort_make_no_pairs(configure, tmp_path):
    configure(default=[{"mode": "setwise", "top_k": 1}])
    assert [pair.better for pair in margin_examples([taught(tmp_path)])] == ["worth 0.9"]


def test_the_first_version_of_labels_opens():
    yes, no = pointwise_examples([Labels.parse(VERSION_1)])
    assert (yes.passage, yes.label, no.label) == (
        "yes",
        pytest.approx(2.1972, abs=1e-4),
        pytest.approx(-yes.label),
    )


@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.sampled_from(["{}", " {}?", "{}!"]), st.booleans())))
def test_repeats_of_a_query_stay_on_one_side(repeats):
    queries = [*"abcd", *(form.format(word.upper() if upper else word) for word, form, upper in repeats)]
    requests = [Request(id=number, query=query, documents=[]) for number, query in enumerate(queries)]
    training, held_out = split_by_query(requests, 0.3, judged_ids={"0", "2"}, seen={query_hash("a")})
    held_words = {request.query.strip(" ?!").lower() for request in held_out.values()}
    assert training == [
        request for request in requests if request.query.strip(" ?!").lower() not in held_words
    ]
    assert "c" in held_words
    assert "a" not in held_words
