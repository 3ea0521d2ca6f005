"""The servers that tests and benchmarks start besides Kafka: Redis, and a scripted chat server."""

import asyncio
import re
import subprocess
import time

import orjson
from aiohttp import web
from redis import Redis
from redis.exceptions import RedisError

from rerankq.backends.remote.chat_probe import PROBE
from rerankq.dev_broker import HOST, free_port

KEY = "sk-right"


class ScriptedServer:
    """An OpenAI-compatible server that misbehaves on cue. It may be started again, at the same address.

    `script`, which may be async, maps a prompt to text, top log-probabilities (a dict), a whole response,
    or None to hang.
    """

    def __init__(self, script=lambda prompt: "0.5"):
        self.script = script
        self.gives_logprobs = False
        self.finish_reason = "stop"
        self.bodies, self.times = [], []
        self.in_flight = self.most_in_flight = 0
        self.delay_s = 0
        self._port = 0

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._complete)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()
        self._port = self._runner.addresses[0][1]
        self.base_url = f"http://127.0.0.1:{self._port}/v1"

    async def stop(self):
        await self._runner.cleanup()

    def settings(self, **overrides):
        return {"model": "judge", "base_url": self.base_url, "api_key": KEY, "self_check": False, **overrides}

    async def _complete(self, request):
        body = await request.json()
        if (sent := request.headers["Authorization"]) != f"Bearer {KEY}":
            self.refused_key = sent
            return web.json_response({"error": {"message": f"wrong key {sent}"}}, status=401)
        if body["model"] != "judge":
            return web.json_response({"error": {"message": "no such model"}}, status=404)
        if (prompt := body["messages"][-1]["content"]) == PROBE:
            if body.get("logprobs") and not self.gives_logprobs:
                return web.json_response({"error": {"message": "logprobs are not supported"}}, status=400)
            return self._whole({"Yes": -0.1} if self.gives_logprobs else "Yes")
        self.bodies.append(body)
        self.times.append(time.monotonic())
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            if asyncio.iscoroutine(reply := self.script(prompt)):
                reply = await reply
            await (asyncio.Event().wait() if reply is None else asyncio.sleep(self.delay_s))
            if isinstance(reply, web.Response):
                return reply
            return await self._streamed(request, reply) if body.get("stream") else self._whole(reply)
        finally:
            self.in_flight -= 1

    def _whole(self, reply):
        choice = {
            "index": 0,
            "finish_reason": self.finish_reason,
            "message": {"role": "assistant", "content": reply},
        }
        if isinstance(reply, dict):
            top = [{"token": token, "logprob": logprob} for token, logprob in reply.items()]
            choice["message"]["content"] = top[0]["token"]
            choice["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
        return web.json_response({"choices": [choice]})

    async def _streamed(self, request, reply):
        """A reply that ends in "..." never finishes."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in re.findall(".{1,3}", reply, re.DOTALL):
            chunk = {"choices": [{"index": 0, "delta": {"content": piece}}]}
            await response.write(b"data: " + orjson.dumps(chunk) + b"\n\n")
        if reply.endswith("..."):
            await asyncio.Event().wait()
        await response.write(b"data: [DONE]\n\n")
        return response


def passages_in(prompt):
    return [passage.strip() for passage in re.findall("<passage>(.*?)</passage>", prompt, re.DOTALL)]


class RedisServer:
    """A real Redis with no persistence. It may be started again, at the same address."""

    def __init__(self):
        self._port = free_port()
        self.url = f"redis://{HOST}:{self._port}"
        self.client = Redis.from_url(self.url)

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.kill()

    async def start(self):
        options = ["--bind", HOST, "--port", str(self._port), "--save", ""]
        self.process = await asyncio.create_subprocess_exec(
            "redis-server", *options, stdout=subprocess.DEVNULL
        )
        async with asyncio.timeout(30):
            while not self._answers():  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
            await self.process.wait()

    def _answers(self):
        try:
            return self.client.ping()
        except RedisError:
            return False
