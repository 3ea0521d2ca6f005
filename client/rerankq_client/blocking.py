"""The blocking client: a `RerankClient` on a thread of its own, for programs with no event loop."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from rerankq_client.client import DEFAULT_TIMEOUT_S, RerankClient
from rerankq_client.messages import Request, Result, build_request
from rerankq_client.settings import ClientConfig

T = TypeVar("T")


class BlockingRerankClient:
    """A blocking client, which connects when it is made. Any number of threads may share it."""

    def __init__(
        self,
        bootstrap_servers: str | None = None,
        *,
        config: ClientConfig | Path | str | None = None,
        bulk: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT_S,
        require_kafka: bool = False,
    ) -> None:
        self._client = RerankClient(
            bootstrap_servers, config=config, bulk=bulk, timeout=timeout, require_kafka=require_kafka
        )
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._owner_pid: int | None = os.getpid()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run_loop, name="rerankq-client", daemon=True)
        self._thread.start()
        try:
            self._wait_for(self._client.__aenter__())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def rerank(self, query: str, documents: Sequence[str | dict[str, Any] | None], **options: Any) -> Result:
        """Ranks `documents`. The options are a request's other fields, such as `top_n` and `deadline_ms`."""
        return self.submit(build_request(query, documents, **options))

    def submit(self, request: Request) -> Result:
        """As `RerankClient.submit`."""
        return self._wait_for(self._client.submit(request))

    def close(self) -> None:
        """Calls that are still waiting raise `CancelledError`. May be called twice."""
        with self._lock:
            if self._owner_pid != os.getpid():
                return
            self._owner_pid = None
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def _run_loop(self) -> None:
        # Closing a runner cancels the tasks that are left, so that no caller waits for ever.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())
            runner.run(self._client.__aexit__())

    def _wait_for(self, call: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._owner_pid != os.getpid():
                call.close()
                raise RuntimeError("this client is closed, or was made before a fork: make a new one")
            outcome = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return outcome.result()
        finally:
            outcome.cancel()
