"""What is read of a document that does not fit, and the `span` that says so."""

import base64
import random
import threading
import unicodedata
from pathlib import Path

import pytest
import pytest_asyncio
from transformers import AutoTokenizer

from benchmarks.servers import passages_in
from benchmarks.texts import IRRELEVANT, LONG, QUERY, RELEVANT, TOO_LONG
from rerankq import Config, Request, Reranker
from rerankq.backends import windows
from rerankq.backends.payloads import PlainText
from rerankq.backends.profiles import PROFILES
from rerankq.backends.remote.chat_prompts import ChatPromptBuilder
from rerankq.ranking.types import Passage
from tests.support.helpers import make_query, order, reranker_with
from tests.support.tiny_models import MINILM

PAGE = f"{TOO_LONG} {RELEVANT} {TOO_LONG}"
BASE64 = base64.b64encode(random.Random(0).randbytes(6000)).decode()
CHAT = ChatPromptBuilder(PROFILES["chat"].pointwise, None, 8192, 1, 1)


def best_window(query, body, title="", size=100):
    """What a judge reads of one document, and the text of its span."""
    frame = CHAT.frame(make_query(query, max_document_tokens=size), 1)
    prompt, [excerpt] = CHAT.group_prompt(frame, [Passage.of(title, body)], {})
    return passages_in(prompt)[0], body[excerpt.start : excerpt.end]


def span_text(ranked, text):
    return text[slice(*ranked.span)]


@pytest.mark.parametrize(
    ("query", "filler", "answer"),
    [
        ("TURTLE lifespans", LONG, "A turtle's Lifespan is a century."),
        ("boiling eggs", LONG, "An egg is boiled in six minutes."),
        ("cafe creme", LONG, "Un CAFÉ CRÈME coûte trois euros."),
        ("café crème", LONG, unicodedata.normalize("NFD", "Un café crème coûte trois euros.")),
        ("Schildkröten", "Der Zug fährt um neun ab. " * 60, "Die Meeresschildkröte wird alt."),
        ("черепаха", "Поезд уходит утром. " * 60, "Черепахи живут сто лет."),
        ("海龟能活多久", "火车每天早上从海边的车站出发，能坐很多人。" * 60, "海龟能活一百年。"),
        ("ウミガメの寿命", "電車は毎朝海の近くの駅を出ます。" * 60, "ウミガメの寿命は百年です。"),
        ("เต่าทะเล", "รถไฟออกจากสถานีทุกเช้า" * 60, "เต่าทะเลมีอายุร้อยปี"),
        ("바다거북의 수명", "기차는 매일 아침 출발한다. " * 60, "바다거북은 수명이 길다."),
        ("error E4021", "查看日志中的error并重试。" * 60, "遇到E4021时请重启。"),
        ("keepers weighed hatchlings beach albino", LONG, "One was albino."),
        ("how should I do it with an egg", f"How should I do it? {LONG}", "Boil the egg."),
    ],
    ids=lambda value: value[:12],
)
def test_the_window_that_matches_is_read(query, filler, answer):
    read, span = best_window(query, f"{filler} {filler}{answer}{filler}")
    assert answer in read
    assert read == span.strip()


@pytest.mark.parametrize("query", ["zebra", "what is a zebra", "?!"])
def test_with_no_word_in_common_the_start_is_read(query):
    read, _ = best_window(query, f"{LONG} What is a week? {LONG}")
    assert LONG.startswith(read)


def test_no_edge_of_a_window_splits_the_answer_and_none_starts_in_a_word():
    words = LONG.replace(".", "").split()
    for count in range(len(words) + 1):
        body = " ".join([*words[:count], RELEVANT[:-1], *words[count:]])
        read, _ = best_window(QUERY, body)
        assert RELEVANT[:-1] in read
        assert f" {read}" in f" {body}"


def test_the_answer_is_found_in_text_that_is_denser_than_the_start():
    assert RELEVANT in best_window(QUERY, f"{LONG}{'1,2;' * 2000} {RELEVANT} {'1,2;' * 2000}")[0]


@pytest.mark.parametrize("title", ["Field notes", LONG], ids=["short", "very long"])
def test_the_title_is_kept_and_is_not_part_of_the_span(title):
    read, span = best_window(QUERY, PAGE, title)
    assert (read[:11], RELEVANT in span, read.endswith(span)) == (title[:11], True, True)


def test_a_very_long_title_leaves_room_for_a_short_text_and_takes_the_rest():
    read, span = best_window(QUERY, RELEVANT, TOO_LONG)
    assert (span, read.endswith(RELEVANT), len(read) > 300) == (RELEVANT, True, True)
    read, span = best_window(QUERY, "", TOO_LONG)
    assert (span, TOO_LONG.startswith(read), len(read) > 300) == ("", True, True)


@pytest.mark.parametrize(
    "uri",
    [
        f"data:image/png;base64,{BASE64}",
        f"data:;base64,{BASE64 * 20}==",
        f"data:application/pdf;name=a.pdf;base64,{base64.encodebytes(bytes(6001)).decode().strip()}",
        f"data:image/svg+xml,{'%3Cpath%20d%3D%22M0' * 500}",
        f"data:image/svg+xml;utf8,<svg>{'<path d=(M0 1)/>' * 500}</svg>",
    ],
    ids=lambda uri: uri[:30],
)
def test_a_document_is_read_whole_if_it_fits_without_its_payloads(uri):
    body = f"{IRRELEVANT} ![a]({uri}) {RELEVANT}"
    assert best_window("zebra", body) == (f"{IRRELEVANT} ![a]() {RELEVANT}", body)
    assert best_window("zebra", f"![a]({uri}) {RELEVANT} ![b]({uri})")[1] == f") {RELEVANT} ![b]("


def test_only_uris_are_payloads():
    text = "The data: 1,2 and data:3,4 are in metadata:x,y."
    assert PlainText(text).text == text


@pytest.mark.parametrize("mode", ["pointwise", "listwise", "pairwise", "setwise"])
async def test_a_server_reads_the_best_window_in_every_mode_after_one_search_off_the_loop(
    server, mode, monkeypatch
):
    def script(prompt):
        found = [RELEVANT in passage for passage in passages_in(prompt)]
        if mode == "pointwise":
            return "0.9" if found[0] else "0.1"
        best = found.index(max(found))
        return f"[{best + 1}]" if mode == "listwise" else "ABCD"[best]

    searches, search = [], windows.QueryMatches
    monkeypatch.setattr(
        windows, "QueryMatches", lambda *both: searches.append(threading.current_thread()) or search(*both)
    )
    server.script = script
    async with reranker_with(server.settings(), {"mode": mode}) as reranker:
        result = await reranker.rerank(QUERY, [IRRELEVANT, "Turtles", {"title": "Notes", "text": PAGE}])
    assert (order(result)[0], [each.span for each in result.results[1:]]) == (2, [None, None])
    assert RELEVANT in span_text(result.results[0], PAGE)
    assert [thread is threading.current_thread() for thread in searches] == [False]


@pytest_asyncio.fixture(scope="class", loop_scope="class")
async def reranker():
    stages = {
        "default": [{}],
        "start": [{"truncation": "start"}],
        "chunks": [{"max_chunks_per_doc": 3, "max_document_tokens": 100}],
        "cascade": [{"max_document_tokens": 50}, {"name": "second", "depth": 1}],
    }
    pipelines = {
        name: {"stages": [{"use": "default", **each} for each in own]} for name, own in stages.items()
    }
    async with Reranker(Config(pipelines=pipelines)) as reranker:
        yield reranker


@pytest.mark.asyncio(loop_scope="class")
class TestTheDefaultModel:
    @pytest.mark.parametrize(
        "line", (Path(__file__).parent / "long.jsonl").read_text().splitlines(), ids=lambda line: line[8:19]
    )
    async def test_the_page_with_the_answer_is_first_and_its_span_is_cached(self, reranker, line):
        request = Request.model_validate_json(line)
        first, again = [await reranker.submit(request) for _ in range(2)]
        assert (order(first), first.stages[0].calls <= 3, first.results[1].span) == ([1, 0], True, None)
        assert "six minutes" in span_text(first.results[0], request.documents[1])
        assert (again.results, again.stages[0].calls) == (first.results, 0)

    async def test_a_stage_can_read_the_start(self, reranker):
        results = [
            await reranker.rerank(QUERY, ["Turtles", PAGE], pipeline=name) for name in ("default", "start")
        ]
        assert list(map(order, results)) == [[1, 0], [0, 1]]
        assert results[1].results[1].span[0] == 0

    async def test_a_start_in_other_words_beats_a_stray_match(self, reranker):
        page = f"Dogs typically reach an age of 10 to 13 years. {TOO_LONG} A canine tooth was found. {LONG}"
        [ranked] = (await reranker.rerank("canine lifespan", [page], max_tokens_per_doc=30)).results
        assert ranked.span[0] == 0

    async def test_more_chunks_go_to_the_next_best_matches(self, reranker):
        page = f"{LONG} Sea sea turtles turtles long long live live. {PAGE}"
        result = await reranker.rerank(QUERY, [page], pipeline="chunks")
        assert (result.stages[0].calls, RELEVANT in span_text(result.results[0], page)) == (3, True)

    async def test_a_request_can_lower_the_limit_but_not_raise_it(self, reranker):
        usual, low, high = [
            (await reranker.rerank(QUERY, [PAGE], max_tokens_per_doc=limit)).results[0]
            for limit in (None, 20, 9999)
        ]
        assert high == usual
        assert RELEVANT in span_text(low, PAGE)
        assert len(AutoTokenizer.from_pretrained(MINILM).tokenize(span_text(low, PAGE))) == 20

    async def test_a_request_can_lower_the_number_of_chunks_but_not_raise_it(self, reranker):
        calls = []
        for limit in None, 2, 99:
            # A page of its own each time, so that the cache has no score for it.
            page = f"{limit} {PAGE}"
            result = await reranker.rerank(QUERY, [page], pipeline="chunks", max_chunks_per_doc=limit)
            calls.append(result.stages[0].calls)
        assert calls == [3, 2, 3]

    @pytest.mark.parametrize("start", ["", f"data:image/png;base64,{BASE64}"], ids=["blanks", "image"])
    async def test_the_start_of_a_page_is_after_its_blanks(self, reranker, start):
        page = start + " \n" * 25_000 + f"Dogs typically reach an age of 10 to 13 years. {TOO_LONG}"
        result = await reranker.rerank("canine lifespan", [IRRELEVANT, page])
        assert (order(result), span_text(result.results[0], page)[:4]) == ([1, 0], "Dogs")

    @pytest.mark.parametrize(
        "banner", ["Wir verwenden Cookies, um unsere Seite zu verbessern. ", "我们使用缓存来改善您的体验。"]
    )
    async def test_english_pages_with_a_foreign_banner_are_ranked(self, reranker, banner):
        result = await reranker.rerank(QUERY, [banner * 20 + page for page in (TOO_LONG, PAGE)])
        assert (result.status, order(result)) == ("ok", [1, 0])

    @pytest.mark.parametrize(
        "start",
        ["Skip to the content of this page. " * 10, " " * 50_000, f"data:image/png;base64,{BASE64} "],
        ids=["menu", "blanks", "image"],
    )
    async def test_foreign_pages_keep_their_order_however_they_start(self, reranker, start):
        page = start + "Eine Kündigung ist schriftlich mit einer Frist von drei Monaten möglich. " * 40
        result = await reranker.rerank("Vertrag kündigen", [page, page])
        assert result.reason == "unsupported_language"

    async def test_the_span_is_from_the_last_stage_that_scored_it(self, reranker):
        result = await reranker.rerank(QUERY, [f"{LONG} {RELEVANT}", LONG], pipeline="cascade")
        assert [(each.truncated, bool(each.span)) for each in result.results] == [(True, False), (True, True)]


async def test_a_score_that_no_model_gave_leaves_the_span_of_the_stage_before(server):
    server.script = lambda _: "0.5"
    stages = [{"use": "m"}, {"use": "m", "name": "alone", "mode": "listwise"}]
    async with Reranker(
        Config(models={"m": server.settings()}, pipelines={"default": {"stages": stages}})
    ) as reranker:
        [ranked] = (await reranker.rerank(QUERY, [PAGE])).results
    assert RELEVANT in span_text(ranked, PAGE)
