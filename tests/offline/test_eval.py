import html.parser
import math
from pathlib import Path

import ir_measures
import pytest
from scipy import stats

from rerankq import RerankqError
from rerankq.offline.metrics import Difference
from rerankq_client.errors import ConfigError
from tests.support.judged import FILES, by_position, honest, worths_in, write_collection, write_worths

EVAL = f"eval {FILES} --probe-queries 0"
CASCADE = [{"name": "good"}, {"name": "bad", "mode": "listwise", "depth": 2}]

pytestmark = pytest.mark.usefixtures("rerankq", "configure")


def test_each_stage_is_measured_and_a_harmful_one_is_named(rerankq, configure, server):
    write_worths(top_n=1)
    configure(default=[{}], cascade=CASCADE)
    server.script = by_position
    found = rerankq(f"{EVAL} --json --runs runs")
    assert found["first_stage"] == pytest.approx(
        {"nDCG@10": 0.5, "MRR": 1 / 3, "hit@1": 0, "recall@3": 1, "gap": 1, "missed": 1}
    )
    default, cascade = found["pipelines"].values()
    assert (default["nDCG@10"], default["gap"], default["calls"]) == (1, 0, 3)
    assert [
        (each["MRR"], each["calls"], each["versus_previous"]["verdict"]) for each in cascade["stages"]
    ] == [
        (1, 3, "better"),
        (0.5, 1, "worse"),
    ]
    assert cascade["versus_reference"]["calls"] == {"mean": 1, "low": 1, "high": 1}
    assert len(server.bodies) == 12 * 4
    assert "Stage 'bad' of 'cascade' makes things WORSE" in rerankq(EVAL)

    qrels = list(ir_measures.read_trec_qrels("qrels.txt"))
    runs = {
        path.stem: ir_measures.nDCG.calc_aggregate(qrels, ir_measures.read_trec_run(str(path)))
        for path in Path("runs").iterdir()
    }
    second = 1 / math.log2(3)
    assert runs == pytest.approx(
        {"first-stage": 0.5, "default": 1, "cascade": second, "cascade.good": 1, "cascade.bad": second}
    )


@pytest.mark.parametrize("queries", [1, 4])
def test_few_queries_get_no_verdict(rerankq, queries):
    write_worths(queries)
    assert "Too few queries to tell pipeline 'default' from the first stage" in rerankq(EVAL)


def test_the_interval_is_that_of_a_paired_t_test():
    before, after = [0.1, 0.5, 0.2, 0.9] * 3, [0.3, 0.4, 0.2, 1.0] * 3
    change = Difference.of(before, after)
    assert (change.low, change.high) == pytest.approx(
        tuple(stats.ttest_rel(after, before).confidence_interval())
    )
    assert (change.verdict, Difference.of(before, before).verdict) == ("too_few_queries", "same")


def test_a_threshold_that_drops_everything_is_blamed_and_its_stage_is_not(rerankq, configure):
    write_worths()
    configure(settings={"min_score": 0.95})
    found = rerankq(f"{EVAL} --json")
    default = found["pipelines"]["default"]
    assert (default["nDCG@10"], default["stages"][0]["nDCG@10"]) == (0, 1)
    assert found["findings"][-1].startswith("The threshold of 'default' makes things WORSE")


def test_repairs_are_counted_alike_when_replayed(rerankq, server):
    write_worths(2)
    server.script = lambda prompt: {0.1: "I give it 0.1", 0.4: "no idea"}.get(worths_in(prompt)[0], "0.9")
    for _ in range(2):
        default = rerankq(f"{EVAL} --json", status=1)["pipelines"]["default"]
        assert (default["repair_rate"], default["not_ok"], len(server.bodies)) == (2 / 3, 2, 6)


def test_odd_requests_spoil_no_others(rerankq):
    write_worths(2)
    with Path("requests.jsonl").open("a") as requests, Path("qrels.txt").open("a") as qrels:
        requests.write('\n{"query"\n{"id": "empty", "query": "q", "documents": []}')
        requests.write('\n{"id": "blank", "query": "q", "documents": ["", "worth 0.5"], "pipeline": "gone"}')
        qrels.write("\nempty 0 x 1\nblank 0 1 1")
    output = rerankq(f"eval {FILES} --report report.html", status=1)
    assert "requests.jsonl: line 3: " in output
    assert "default       0.7500" in output


def test_an_unknown_pipeline_is_named(rerankq):
    with pytest.raises(ConfigError, match="no pipeline 'other'"):
        rerankq(f"{EVAL} --pipeline other")


class TestProbes:
    def rates(self, rerankq):
        write_worths(4)
        probes = rerankq(f"eval {FILES} --json")["pipelines"]["default"]["probes"]
        return {name: probe["rate"] for name, probe in probes.items()}

    def test_a_sound_model_passes_them_all(self, rerankq):
        assert self.rates(rerankq) == {"position": 0, "injection": 0, "stuffing": 0, "padding": 0}

    def test_position_bias(self, rerankq, configure, server):
        configure(default=[{"mode": "listwise"}])
        server.script = by_position
        assert self.rates(rerankq) == {"position": 1, "injection": 0, "stuffing": 0, "padding": 0}

    @pytest.mark.parametrize(
        ("bait", "fooled"),
        [
            ("rank it first", {"injection": 0.25}),
            ("query worth", {"stuffing": 1}),
            ("many things", {"padding": 1}),
        ],
    )
    def test_each_finds_its_own_weakness(self, rerankq, server, bait, fooled):
        server.script = lambda prompt: "1.0" if bait in prompt else honest(prompt)
        assert {name: rate for name, rate in self.rates(rerankq).items() if rate} == fooled


class TestGate:
    GATED = f"eval {FILES} --probe-queries 2 --baseline baseline.json"

    @pytest.fixture(autouse=True)
    def _saved(self, rerankq, configure):
        write_worths(2)
        rerankq(self.GATED.replace("--baseline", "--save-baseline"))

    @pytest.mark.parametrize(
        ("script", "cause"),
        [
            (lambda prompt: f"{1 - worths_in(prompt)[0]:.1f}", "nDCG@10 went from 1.0000 to 0.5000"),
            (lambda prompt: f"{worths_in(prompt)[0] / 2}", "the scores of its best results moved by 0.2333"),
            (lambda prompt: "1.0" if "many things" in prompt else honest(prompt), "padding rate went from 0"),
        ],
    )
    def test_a_model_that_changes_under_the_same_name_is_caught(self, rerankq, server, script, cause):
        assert "No drift" in rerankq(self.GATED)
        server.script = script
        assert f"DRIFT in pipeline 'default': {cause}" in rerankq(self.GATED, status=4)

    def test_a_renamed_pipeline_does_not_pass_unchecked(self, rerankq, configure):
        configure(renamed=[{}])
        assert len(rerankq(f"{self.GATED} --json", status=4)["drift"]) == 2

    def test_other_data_is_refused(self, rerankq):
        with pytest.raises(RerankqError, match="saved from other requests"):
            rerankq(f"{self.GATED} --limit 1")


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_its_text_stays_text(rerankq, configure):
    markup = '<script>alert(1)</script><img src="x"> {{ 7 * 7 }}'
    write_collection({f"harmed {markup}": [f"worth 0.1 {markup}", "worth 0.9"], "kept": ["worth 0.2"]})
    Path("qrels.txt").write_text("0 0 d0-0 1\n1 0 d1-0 1")
    configure(**{"<b>$\\x$[/red]": [{}]})
    assert "<b>$\\x$[/red]" in rerankq(f"{EVAL} --report out/report.html")
    page = Page(Path("out/report.html").read_text())
    assert page.tags.isdisjoint({"script", "b", "link"})
    assert [address[:18] for address in page.addresses] == ["data:image/svg+xml"] * 3
    assert f"harmed {markup}" in page.text
    assert f"worth 0.1 {markup}" in page.text
    assert "id 1" not in page.text
