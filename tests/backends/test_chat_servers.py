"""The ways in which chat servers differ: the settings that they refuse, their replies and their limits."""

import asyncio
import logging
import math
import re

import orjson
import pytest
from aiohttp import web

from benchmarks.servers import KEY, ScriptedServer, passages_in
from rerankq import Config, Reranker
from rerankq.backends.profiles import PROFILES
from rerankq.backends.remote.chat import ChatBackend
from rerankq.backends.remote.chat_client import ChatDialect
from rerankq.config import ChatModelConfig, PointwiseConfig
from rerankq.ranking.calibration import Calibration, calibration_fingerprints
from rerankq.ranking.types import ModelError
from tests.support.helpers import eventually, order, reranker_with

QUERY, DOCUMENTS = "capital of France", ["Knead the dough.", "Paris is the capital."]
PADDING = " Turtles swim a long way in the open sea." * 60
LISTWISE = {"mode": "listwise", "window_size": 2}
MODES = [{}, LISTWISE, {"mode": "pairwise"}, {"mode": "setwise"}]


class Simulated(ScriptedServer):
    """A model that prefers passages about Paris, or the others if it has lost the query."""

    reports_streamed_usage = True

    def __init__(self, context=math.inf, keeps=None, count=lambda prompt: len(prompt) // 4 + 9):
        super().__init__()
        self.context, self.keeps, self.count = context, keeps, count

    def refusal(self, request, body):
        """An error status, if the call is refused."""

    def reasoning_tokens(self, body):
        return 0

    @property
    def fillers(self):
        return [body for body in self.bodies if "the old man" in body["messages"][-1]["content"]]

    async def _complete(self, request):
        self.bodies.append(body := await request.json())
        if status := self.refusal(request, body):
            return web.json_response({"error": {"message": "refused"}}, status=status)
        prompt = body["messages"][-1]["content"]
        counted = self.count(prompt)
        is_cut = counted > self.context
        text = self._answer(prompt, is_cut)
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        reasoning = self.reasoning_tokens(body)
        if reasoning >= body.get("max_tokens", body.get("max_completion_tokens")):
            choice = {"message": {"content": ""}, "finish_reason": "length"}
        elif body.get("logprobs") and not reasoning:
            choice["logprobs"] = {"content": [{"top_logprobs": [{"token": text, "logprob": -0.1}]}]}
        usage = {
            "prompt_tokens": (self.keeps or self.context) if is_cut else counted,
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
        if not body.get("stream"):
            return web.json_response({"choices": [choice], "usage": usage})
        chunks = [{"choices": [{"delta": {"content": each}}]} for each in choice["message"]["content"]]
        if "stream_options" in body and self.reports_streamed_usage:
            chunks.append({"choices": [], "usage": usage})
        return stream(chunks)

    def _answer(self, prompt, is_cut):
        good = [("Paris" in passage) != is_cut for passage in passages_in(prompt) or [prompt]]
        best_first = sorted(range(len(good)), key=lambda place: not good[place])
        if "Order all" in prompt:
            return " > ".join(f"[{place + 1}]" for place in best_first) + " since it is so"
        if "letter" in prompt:
            return "ABCD"[best_first[0]]
        return (("0.1", "0.9") if "decimal" in prompt else ("No", "Yes"))[good[0]]


class OpenAiReasoning(Simulated):
    def __init__(self, *efforts):
        super().__init__()
        self.efforts = efforts

    def refusal(self, request, body):
        if {"max_tokens", "chat_template_kwargs"} & body.keys() or body["max_completion_tokens"] == 1:
            return 400
        if body.get("reasoning_effort", "medium") not in ("medium", *self.efforts):
            return 400
        if reasoning := self.reasoning_tokens(body):
            is_short = body["max_completion_tokens"] <= reasoning
            return 403 if "logprobs" in body else 400 if is_short or "temperature" in body else None
        return None

    def reasoning_tokens(self, body):
        return 0 if body.get("reasoning_effort") == "none" else 900


class Azure(Simulated):
    def settings(self, **overrides):
        return super().settings(**{"base_url": f"{self.base_url}?api-version=2024-10-21"} | overrides)

    def refusal(self, request, body):
        if request.headers.get("api-key") != KEY:
            return 401
        if request.query.get("api-version") != "2024-10-21":
            return 404
        return 400 if body.get("top_logprobs", 0) > 5 or "stream_options" in body else None


class Thinking(Simulated):
    """As Ollama and llama.cpp, it ignores the settings that it does not know."""

    def __init__(self, **off):
        super().__init__()
        self.off = off

    def reasoning_tokens(self, body):
        return 0 if self.off and self.off.items() <= body.items() else 300


def stream(chunks):
    body = b"".join(b"data: " + orjson.dumps(chunk) + b"\n\n" for chunk in chunks)
    return web.Response(body=body + b"data: [DONE]\n\n", content_type="text/event-stream")


async def rerank(server, documents=DOCUMENTS, stage=None, **model):
    async with reranker_with(server.settings(**model), stage) as reranker:
        return await reranker.rerank(QUERY, documents)


class TestProbe:
    @pytest.mark.parametrize(
        ("server", "sent", "gives_logprobs"),
        [
            (OpenAiReasoning("none", "low"), {"reasoning_effort": "none", "temperature": 0}, True),
            (OpenAiReasoning("minimal", "low"), {"reasoning_effort": "minimal"}, False),
            (OpenAiReasoning("low"), {"reasoning_effort": "low"}, False),
            (OpenAiReasoning(), {}, False),
            (Azure(), {"temperature": 0}, True),
            (Thinking(reasoning_effort="none"), {"reasoning_effort": "none", "temperature": 0}, True),
            (Thinking(chat_template_kwargs={"enable_thinking": False}), {}, True),
            (Thinking(), {"temperature": 0}, False),
        ],
    )
    async def test_every_mode_works_with_no_params(self, server, sent, gives_logprobs, caplog):
        caplog.set_level(logging.INFO, "rerankq")
        pipelines = {str(n): {"stages": [{"use": "m", **stage}]} for n, stage in enumerate(MODES)}
        async with (
            server,
            Reranker(Config(models={"m": server.settings(self_check=True)}, pipelines=pipelines)) as reranker,
        ):
            results = [await reranker.rerank(QUERY, DOCUMENTS, pipeline=name) for name in pipelines]
        assert [(result.status, order(result)) for result in results] == [("ok", [1, 0])] * len(MODES)
        assert sent.items() <= server.bodies[-1].items()
        [line] = [record for record in caplog.records if record.name == "rerankq"]
        assert line.gives_logprobs == gives_logprobs
        assert line.reasoning_params.items() <= server.bodies[-1].items()

    @pytest.mark.parametrize("params", [{"reasoning_effort": "high"}, {"max_completion_tokens": 950}])
    async def test_params_are_never_overridden(self, params):
        async with OpenAiReasoning("none", "high") as server:
            assert (await rerank(server, params=params)).status == "ok"
        assert all(params.items() <= body.items() for body in server.bodies)

    async def test_a_model_that_was_given_room_to_think_still_thinks(self):
        async with Thinking(reasoning_effort="none") as server:
            assert (await rerank(server, params={"max_tokens": 1000})).status == "ok"
        assert "reasoning_effort" not in server.bodies[-1]

    @pytest.mark.parametrize(
        ("server", "model", "message"),
        [
            (OpenAiReasoning("low"), {"params": {"temperature": 0.5}}, "HTTP 400.*params"),
            (Thinking(), {"params": {"max_tokens": 50}}, "reasoning leaves no tokens.*params"),
            (Azure(), {"api_key": "wrong"}, "check api_key"),
        ],
    )
    async def test_a_setting_that_cannot_work_is_named(self, server, model, message):
        async with server:
            with pytest.raises(ModelError, match=message):
                await rerank(server, **model)

    def test_choices_are_in_the_caches_key_but_not_in_a_calibrations(self):
        dialects = [
            ChatDialect(),
            ChatDialect(top_logprobs=5),
            ChatDialect(sends_temperature=False),
            ChatDialect(reasoning_params={"reasoning_effort": "low"}),
        ]
        infos = [scorer_info("http://host", gives_logprobs=True, dialect=each) for each in dialects]
        assert len({info.fingerprint for info in infos}) == len(dialects)
        assert {info.calibration_fingerprints[0] for info in infos} == {infos[0].fingerprint}

    @pytest.mark.parametrize("is_down", [False, True])
    async def test_a_calibration_of_decimals_holds_where_logprobs_are_now_found(
        self, is_down, tmp_path, monkeypatch
    ):
        monkeypatch.setattr("rerankq.reranker.FIRST_RECONNECT_S", 0.01)
        async with Azure() as server:
            model = server.settings(revision="1", max_retries=0)
            fitted_on = scorer_info(model["base_url"]).calibration_fingerprints
            [fingerprint] = calibration_fingerprints(PointwiseConfig(use="m"), fitted_on)
            calibration = Calibration(model="judge@1", fingerprint=fingerprint, slope=2, intercept=0)
            (path := tmp_path / "calibration.json").write_text(calibration.model_dump_json())
            pipelines = {"default": {"stages": [{"use": "m", "calibration": path}]}}
            if is_down:
                await server.stop()
            async with Reranker(
                Config(models={"m": model}, pipelines=pipelines), allow_outage=True
            ) as reranker:
                if is_down:
                    await server.start()

                async def best_score():
                    return (await reranker.rerank(QUERY, DOCUMENTS)).results[0].relevance_score

                assert await eventually(best_score, 5) == pytest.approx(calibration.apply(0.9))


def scorer_info(base_url, **probed):
    model = ChatModelConfig(model="judge", base_url=base_url, revision="1")
    return (
        ChatBackend(model, PROFILES["chat"], None, None, None, **probed).scorer(PointwiseConfig(use="m")).info
    )


class TestReplies:
    async def test_content_in_parts(self, server):
        parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "0.1"}]}]
        parts += [{"type": "reasoning", "text": "0.2"}, *({"type": "text", "text": t} for t in ("0.", "8"))]
        server.script = lambda _: parts
        assert (await rerank(server, ["a"])).results[0].relevance_score == 0.8

    async def test_a_stream_of_odd_chunks(self, server):
        deltas = [None, {}, {"content": None}, {"content": [{"type": "thinking", "text": "[1] > [2]"}]}]
        deltas += [{"reasoning": "[1] > [2]"}, {"content": [{"type": "text", "text": "[2] >"}]}]
        chunks = [{"choices": None}, {"choices": []}, {"choices": [None]}, {"usage": {"prompt_tokens": None}}]
        chunks += [{"choices": [{"delta": delta}]} for delta in [*deltas, {"content": " [1]"}]]
        server.script = lambda _: stream(chunks)
        result = await rerank(server, stage={"mode": "listwise"})
        assert (result.status, order(result), result.repair_rate) == ("ok", [1, 0], 0)

    @pytest.mark.parametrize(
        ("status", "body"),
        [
            (200, {"choices": []}),
            (200, {"choices": None}),
            (200, {"choices": [{"message": None}]}),
            (200, {"choices": [{"message": {"content": "1", "refusal": "No."}}]}),
            (200, {"choices": [{"message": {"content": "1"}, "finish_reason": "content_filter"}]}),
            (400, {"error": {"code": "content_filter"}}),
        ],
    )
    async def test_no_answer_costs_only_its_own_candidate(self, server, status, body):
        server.script = lambda prompt: web.json_response(body, status=status) if "bad" in prompt else "0.5"
        documents = [f"bad {n}" for n in range(4)] + ["good"]
        result = await rerank(server, documents, {"fallback_score": 0.1}, max_concurrency=1)
        assert [ranked.relevance_score for ranked in result.results] == [0.5] + [0.1] * 4
        assert len(server.bodies) == 5

    async def test_a_refusals_logprobs_are_no_score(self, server):
        server.gives_logprobs, server.script = True, lambda _: {"I": -0.01, "Yes": -9, "No": -12}
        assert (await rerank(server)).status == "fallback"


class TestTruncation:
    @pytest.mark.parametrize("stage", MODES[:3])
    @pytest.mark.parametrize(
        "limits",
        [{"context": 333}, {"context": 440}, {"context": 440, "keeps": 250}, {"context": 600, "count": len}],
        ids=["far over", "just over", "cut to half", "more tokens than estimated"],
    )
    async def test_prompts_shrink_and_no_truncated_score_is_used_or_cached(self, stage, limits, caplog):
        documents = [text + PADDING for text in DOCUMENTS]
        async with (
            Simulated(**limits) as server,
            reranker_with(server.settings(revision="1"), stage) as reranker,
        ):
            first = await reranker.rerank(QUERY, documents)
            fillers = len(server.fillers)
            again = await reranker.rerank(QUERY, documents)
        assert [(result.status, order(result)) for result in (first, again)] == [("ok", [1, 0])] * 2
        [warning] = caplog.messages
        assert "context_tokens" in warning
        assert len(server.fillers) <= fillers + 3

    async def test_a_stream_is_left_unread_once_the_model_talks_on_and_the_prompt_surely_fits(self):
        async with Simulated() as server, reranker_with(server.settings(), LISTWISE) as reranker:
            await reranker.rerank(QUERY, [PADDING, PADDING])
            server._answer = lambda *_: "[2] > [1] or rather [1] > [2]"
            assert order(await reranker.rerank(QUERY, DOCUMENTS)) == [1, 0]

    async def test_with_no_usage_in_streams(self):
        async with Simulated(context=512) as server:
            server.reports_streamed_usage = False
            result = await rerank(server, [text + PADDING for text in DOCUMENTS], LISTWISE)
        assert (result.status, order(result)) == ("ok", [1, 0])

    async def test_a_context_that_shrinks_later(self):
        documents = [text + PADDING for text in DOCUMENTS]
        async with Simulated() as server, reranker_with(server.settings()) as reranker:
            await reranker.rerank(QUERY, documents)
            server.context = 256
            assert order(await reranker.rerank(QUERY, documents)) == [1, 0]

    async def test_a_context_too_short_for_any_prompt(self, caplog):
        async with Simulated(context=90) as server:
            result = await rerank(server, [PADDING])
        assert (result.status, result.reason) == ("fallback", "model_error")
        assert "context_tokens" in caplog.messages[-1]

    async def test_a_measurement_that_fails_still_catches_a_plain_case(self):
        async with Simulated(context=256) as server:
            server.refusal = lambda _, body: 500 if body in server.fillers else None
            result = await rerank(server, [text + PADDING for text in DOCUMENTS], max_retries=0)
        assert (result.status, order(result)) == ("ok", [1, 0])

    async def test_a_measurement_outlasts_a_deadline(self):
        class SlowToMeasure(Simulated):
            async def _complete(self, request):
                await asyncio.sleep(0.6 if "the old man" in await request.text() else 0)
                return await super()._complete(request)

        async with SlowToMeasure() as server, reranker_with(server.settings()) as reranker:

            async def is_ok():
                return (await reranker.rerank(QUERY, [PADDING], deadline_ms=300)).status == "ok"

            await eventually(is_ok, 5)

    @pytest.mark.parametrize(
        "count",
        [
            lambda prompt: len(prompt) // 12,
            lambda prompt: len(prompt.encode()),
            lambda prompt: 3 if re.match("Query", prompt) else len(prompt) // 4,
            lambda prompt: 100,
            lambda prompt: 0,
        ],
        ids=["long tokens", "short tokens", "cached tokens left out", "made up", "none"],
    )
    async def test_no_false_alarm(self, count, caplog):
        documents = [PADDING[:1000], "海龟在海里游泳。" * 50, "Paris" + PADDING[:1200]]
        async with Simulated(count=count) as server, reranker_with(server.settings()) as reranker:
            await reranker.rerank(QUERY, documents)
            fillers, result = len(server.fillers), await reranker.rerank(QUERY, documents)
        assert (result.status, result.stages[0].calls, caplog.messages) == ("ok", 3, [])
        assert not any(ranked.truncated for ranked in result.results)
        assert len(server.fillers) == fillers
