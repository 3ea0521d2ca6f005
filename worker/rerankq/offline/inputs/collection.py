"""Requests with their relevance judgments."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

from rerankq.config import Config
from rerankq.decoding import Limits
from rerankq.errors import RerankqError
from rerankq.messages import Request, Result, document_id
from rerankq.offline.console import Complaints, note
from rerankq.offline.inputs.provenance import query_hash, training_queries
from rerankq.offline.inputs.trec import Qrels, read_qrels, read_run
from rerankq.request_files import open_requests, read_requests


def document_ids(request: Request) -> list[str]:
    """As qrels name them. A document with no id goes by its index."""
    ids = map(document_id, request.documents)
    return [str(index if id_ is None else id_) for index, id_ in enumerate(ids)]


@dataclass(frozen=True)
class Source:
    """A request file or, with `corpus` and `queries`, a TREC run."""

    file: str
    corpus: str | None = None
    queries: str | None = None
    pool: int | None = None
    limit: int | None = None

    def read(self, limits: Limits, complaints: Complaints) -> list[Request]:
        if self.corpus and self.queries:
            requests = read_run(self.file, self.corpus, self.queries, self.pool, complaints)
        elif self.corpus or self.queries:
            raise RerankqError("a TREC run needs both --corpus and --queries")
        else:
            requests = self._read_requests(limits, complaints)
        return list(islice(requests, self.limit))

    def _read_requests(self, limits: Limits, complaints: Complaints) -> Iterator[Request]:
        for item in read_requests(open_requests(self.file), limits):
            if not isinstance(item, Result):
                yield item.model_copy(update={"documents": item.documents[: self.pool]})
            elif item.error:
                complaints.add(f"{self.file}: {item.error.message}")


@dataclass(frozen=True)
class Collection:
    """Each request has an id of its own, and judgments."""

    requests: list[Request]
    qrels: Qrels
    min_grade: int = 1
    """The lowest that counts as relevant."""

    @classmethod
    def of(cls, requests: Iterable[Request], qrels: Qrels, min_grade: int, complaints: Complaints) -> Self:
        judged: dict[str, Request] = {}
        unjudged = 0
        for request in requests:
            if (query_id := str(request.id)) in judged:
                complaints.add(f"the id {query_id!r} is used again; only its first request counts")
            elif query_id in qrels:
                judged[query_id] = request
            else:
                unjudged += 1
        if not judged:
            raise RerankqError(f"none of the {unjudged} requests has an id that the qrels name")
        if not any(id_ in qrels[query_id] for query_id, each in judged.items() for id_ in document_ids(each)):
            raise RerankqError(
                "no candidate has an id that the qrels name; a document with no id goes by index"
            )
        if unjudged:
            note(f"{unjudged} requests have no judgments, so quality is not measured on them")
        return cls([], qrels, min_grade).only(list(judged.values()))

    def only(self, requests: list[Request]) -> Self:
        qrels = {str(request.id): self.qrels[str(request.id)] for request in requests}
        return replace(self, requests=requests, qrels=qrels)

    def grades(self, request: Request) -> list[int | None]:
        """Of each of its candidates. None where it was not judged."""
        return list(map(self.qrels[str(request.id)].get, document_ids(request)))

    def relevance(self, request: Request) -> list[bool]:
        return [(grade or 0) >= self.min_grade for grade in self.grades(request)]


@dataclass(frozen=True)
class JudgedSource:
    source: Source
    qrels: str
    min_grade: int = 1

    def read(self, config: Config, complaints: Complaints) -> Collection:
        """Without the queries that any model in use was trained on, so that comparisons stay paired."""
        qrels = read_qrels(self.qrels, complaints)
        requests = self.source.read(config.limits, complaints)
        trained_on = training_queries(config.models[name] for name in config.models_in_use)
        unseen = [request for request in requests if query_hash(request.query) not in trained_on]
        if not unseen:
            cause = "a student was trained on all its queries" if requests else "it has no usable request"
            raise RerankqError(f"cannot measure anything on {self.source.file}: {cause}")
        if seen := len(requests) - len(unseen):
            note(f"{seen} requests are left out, since a student was trained on their queries")
        return Collection.of(unseen, qrels, self.min_grade, complaints)
