"""How often the page that holds the answer comes first, and whether its `span` holds that answer.

Each page joins passages of a collection. One page of each request has a relevant passage, at a random place.
"""

import asyncio
import json
import random
import time
from statistics import fmean
from typing import NamedTuple

from benchmarks import harness
from benchmarks.targets import Targets
from rerankq import Config, Request, Reranker, Result
from rerankq.config import DEFAULT_MODEL
from rerankq_client.messages import document_id, document_text

PAGES = 5
# Of the passages on each wrong page, this many are the first stage's candidates for the same query.
NEAR_MISSES = 2


class LongCase(NamedTuple):
    """A request of long pages, with the index of the right one and the range of its answer."""

    request: Request
    page: int
    answer: range

    def is_first(self, result: Result) -> bool:
        return result.results[0].index == self.page

    def is_in_span(self, result: Result) -> bool:
        """Whether at least half of the answer is."""
        [span] = [ranked.span for ranked in result.results if ranked.index == self.page]
        return not span or 2 * len(set(self.answer) & set(range(*span))) >= len(self.answer)


def long_cases(collection: harness.Dataset, characters: int, seed: int) -> list[LongCase]:
    chance, cases = random.Random(seed), []
    for request in collection.requests:
        grades = collection.qrels.get(str(request.id), {})
        graded = [(document_text(each), grades.get(str(document_id(each)), 0)) for each in request.documents]
        best = max(grade for _, grade in graded)
        near_misses = [text for text, grade in graded if not grade]
        if not best or len(near_misses) < NEAR_MISSES:
            continue
        others = [other for other in collection.requests if other is not request]
        answer = chance.choice([text for text, grade in graded if grade == best])
        right, pages = chance.randrange(PAGES), []
        for number in range(PAGES):
            passages = [answer] if number == right else chance.sample(near_misses, NEAR_MISSES)
            while sum(map(len, passages)) < characters:
                passages.append(document_text(chance.choice(chance.choice(others).documents)))
            chance.shuffle(passages)
            pages.append("\n\n".join(passages))
        start = pages[right].index(answer)
        cases.append(
            LongCase(harness.changed(request, documents=pages), right, range(start, start + len(answer)))
        )
    return cases


async def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--stage", type=json.loads, action="append", help="settings to compare, as JSON")
    parser.add_argument("--characters", type=int, default=11_000, help="of each page")
    parser.add_argument("--queries", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    cases = long_cases(args.collection, args.characters, args.seed)[: args.queries]
    stages = args.stage or [{}, {"truncation": "start"}, {"max_chunks_per_doc": 16}]
    pipelines = {json.dumps(stage): {"stages": [{"use": "model", **stage}]} for stage in stages}
    config = Config(models={"model": {"model": args.model}}, pipelines=pipelines, cache={"enabled": False})
    targets = Targets()
    async with Reranker(config, tune_process=True) as reranker:
        for name in pipelines:
            started = time.process_time()
            runs = [
                (case, await reranker.submit(harness.changed(case.request, pipeline=name))) for case in cases
            ]
            seconds = (time.process_time() - started) / (PAGES * len(cases))
            calls = fmean(result.stages[0].calls for _, result in runs) / PAGES
            print(
                f"{name}: of {len(cases)}, first {sum(case.is_first(result) for case, result in runs)}, "
                f"answer in the span {sum(case.is_in_span(result) for case, result in runs)}; "
                f"a page takes {calls:.2f} calls and {seconds * 1000:.0f} ms of CPU",
                flush=True,
            )
            if name == "{}":
                targets.at_most("calls for each page", calls, 2)
    targets.exit()


if __name__ == "__main__":
    asyncio.run(main())
