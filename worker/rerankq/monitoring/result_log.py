"""A log line for each result, up to a rate: at full load, a line each would slow the worker down."""

from time import monotonic

from rerankq.logs import log
from rerankq.messages import Result


class ResultLog:
    def __init__(self, lines_per_second: int) -> None:
        self._lines_per_second = lines_per_second
        self._second = 0
        self._lines_left = 0
        self._skipped = 0

    def write(self, result: Result) -> None:
        if (second := int(monotonic())) != self._second:
            self._second, self._lines_left = second, self._lines_per_second
        if not self._lines_left:
            self._skipped += 1
            return
        log.info(
            "answered",
            request_id=result.id,
            pipeline=result.pipeline,
            status=result.status,
            reason=result.reason,
            ms=result.latency_ms.total,
            skipped=self._skipped,
        )
        self._lines_left -= 1
        self._skipped = 0
