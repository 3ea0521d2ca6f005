"""Scores Arrow columns, for data pipelines."""

from collections.abc import Awaitable, Callable
from typing import Any

import pyarrow as pa

from rerankq.concurrency import for_each
from rerankq.messages import Request, Result, build_request

ROWS_IN_FLIGHT = 64


async def score_columns(
    submit: Callable[[Request], Awaitable[Result]], queries: Any, candidates: Any, options: dict[str, Any]
) -> Any:
    if len(queries) != len(candidates):
        raise ValueError(f"there are {len(queries)} queries, but {len(candidates)} lists of candidates")
    scores: list[list[float | None] | None] = [None] * len(queries)

    async def score(number: int) -> None:
        query, documents = queries[number], candidates[number]
        if query.is_valid and documents.is_valid:
            try:
                request = build_request(query.as_py(), documents.as_py(), **options)
                scores[number] = _in_input_order(request, await submit(request))
            except ValueError as error:
                raise ValueError(f"row {number}: {error}") from error

    await for_each(range(len(queries)), score, ROWS_IN_FLIGHT)
    return pa.array(scores, type=pa.list_(pa.float64()))


def _in_input_order(request: Request, result: Result) -> list[float | None]:
    if result.error:
        raise ValueError(result.error.message)
    found = {ranked.index: ranked.relevance_score for ranked in result.results}
    return [found.get(index) for index in range(len(request.documents))]
