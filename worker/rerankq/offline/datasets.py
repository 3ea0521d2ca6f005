"""The offline commands' input: requests, relevance judgments, TREC runs and corpora."""

import math
import re
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self, TypeVar

import orjson

from rerankq.config import Config
from rerankq.console import ExitStatus, print_note
from rerankq.offline.labels import query_hash, training_queries
from rerankq.request_files import open_input, read_requests
from rerankq_client.documents import document_id
from rerankq_client.errors import RerankqError
from rerankq_client.messages import Document, Request, Result, document_text
from rerankq_client.settings import Limits

T = TypeVar("T")

# The first column of a header row: "query-id", "qid", "_id", "docno", "topic" and the like.
_HEADER = re.compile(r"((q|query|topic|p|passage|doc|document|corpus)?[-_ ]?(id|no)|query|topic)\s", re.I)

Qrels = dict[str, dict[str, int]]
"""Grades, by query id and then by document id."""

MAX_GRADE = 1000


class ErrorCollector:
    """Reports problems that do not stop a command, and keeps the exit status that they call for."""

    def __init__(self) -> None:
        self.exit_status = ExitStatus.OK

    def add(self, message: str, exit_status: ExitStatus = ExitStatus.NOT_ALL_OK) -> None:
        self.exit_status = max(self.exit_status, exit_status)
        print_note(message)


def document_ids(request: Request) -> list[str]:
    """The documents' ids as qrels name them. A document with no id goes by its index."""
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

    def read(self, limits: Limits, errors: ErrorCollector) -> list[Request]:
        if self.corpus and self.queries:
            requests = read_run(self.file, self.corpus, self.queries, self.pool, errors)
        elif self.corpus or self.queries:
            raise RerankqError("a TREC run needs both --corpus and --queries")
        else:
            requests = self._read_requests(limits, errors)
        return list(islice(requests, self.limit))

    def _read_requests(self, limits: Limits, errors: ErrorCollector) -> Iterator[Request]:
        for item in read_requests(open_input(self.file), limits):
            if not isinstance(item, Result):
                yield item.model_copy(update={"documents": item.documents[: self.pool]})
            elif item.error:
                errors.add(f"{self.file}: {item.error.message}")


@dataclass(frozen=True)
class Collection:
    """Requests with their relevance judgments. Each request has a distinct id."""

    requests: list[Request]
    qrels: Qrels
    min_grade: int = 1
    """The lowest that counts as relevant."""

    @classmethod
    def of(cls, requests: Iterable[Request], qrels: Qrels, min_grade: int, errors: ErrorCollector) -> Self:
        judged: dict[str, Request] = {}
        unjudged = 0
        for request in requests:
            if (query_id := str(request.id)) in judged:
                errors.add(f"the id {query_id!r} is used again; only its first request counts")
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
            print_note(f"{unjudged} requests have no judgments, so quality is not measured on them")
        return cls([], qrels, min_grade).only(list(judged.values()))

    def only(self, requests: list[Request]) -> Self:
        qrels = {str(request.id): self.qrels[str(request.id)] for request in requests}
        return replace(self, requests=requests, qrels=qrels)

    def grades(self, request: Request) -> list[int | None]:
        """The grade of each of its candidates, or None if it was not judged."""
        return list(map(self.qrels[str(request.id)].get, document_ids(request)))

    def relevance(self, request: Request) -> list[bool]:
        return [(grade or 0) >= self.min_grade for grade in self.grades(request)]


@dataclass(frozen=True)
class JudgedSource:
    """A source of requests, and the file of their judgments."""

    source: Source
    qrels: str
    min_grade: int = 1

    def read(self, config: Config, errors: ErrorCollector) -> Collection:
        """Without the queries that any model in use was trained on, so that comparisons stay paired."""
        qrels = read_qrels(self.qrels, errors)
        requests = self.source.read(config.limits, errors)
        trained_on = training_queries(config.models[name] for name in config.models_in_use)
        unseen = [request for request in requests if query_hash(request.query) not in trained_on]
        if not unseen:
            cause = "a student was trained on all its queries" if requests else "it has no usable request"
            raise RerankqError(f"cannot measure anything on {self.source.file}: {cause}")
        if seen := len(requests) - len(unseen):
            print_note(f"{seen} requests are left out, since a student was trained on their queries")
        return Collection.of(unseen, qrels, self.min_grade, errors)


# Files of lines


def parse_lines(file: str, parse: Callable[[str], T], errors: ErrorCollector) -> Iterator[tuple[int, T]]:
    """Yields each line's number and content. `parse` raises `ValueError` to refuse a line."""
    is_first = True
    try:
        with open_input(file) as stream:
            for number, raw in enumerate(stream, start=1):
                try:
                    if not (line := raw.decode("utf-8-sig").rstrip("\r\n")).strip():
                        continue
                    is_header = is_first and _HEADER.match(line)
                    is_first = False
                    if not is_header:
                        yield number, parse(line)
                except ValueError as error:
                    errors.add(f"{file}: line {number}: {error}")
    except (OSError, EOFError, zlib.error) as error:
        raise RerankqError(f"cannot read {file}: {error}") from error


class Hit(NamedTuple):
    """One line of a TREC run."""

    query_id: str
    doc_id: str
    rank: float
    score: float


def read_qrels(file: str, errors: ErrorCollector) -> Qrels:
    qrels: Qrels = {}
    for _, (query_id, doc_id, grade) in parse_lines(file, _judgment, errors):
        qrels.setdefault(query_id, {})[doc_id] = grade
    return qrels


def read_run(
    run: str, corpus: str, queries: str, pool: int | None, errors: ErrorCollector
) -> Iterator[Request]:
    """A request for each query of the run. Of the corpus, only what the pools need is held in memory."""
    pools: dict[str, list[tuple[int, Hit]]] = {}
    for number, hit in parse_lines(run, _hit, errors):
        pools.setdefault(hit.query_id, []).append((number, hit))
    for hits in pools.values():
        hits[:] = sorted(hits, key=lambda line: (-line[1].score, line[1].rank))[:pool]
    query_texts = _read_texts(queries, pools, errors)
    texts = _read_texts(corpus, {hit.doc_id for hits in pools.values() for _, hit in hits}, errors)
    for query_id, hits in pools.items():
        if not (query := document_text(query_texts.get(query_id))):
            errors.add(f"{run}: line {hits[0][0]}: {queries} has no text for the query {query_id!r}")
            continue
        for number, hit in hits:
            if hit.doc_id not in texts:
                errors.add(f"{run}: line {number}: {corpus} has no document {hit.doc_id!r}")
        documents = [texts[hit.doc_id] for _, hit in hits if hit.doc_id in texts]
        yield Request(id=query_id, query=query, documents=list(documents))


def run_lines(rankings: Mapping[str, Sequence[str]], tag: str) -> Iterable[str]:
    """Scores count down from the length of the list, since tools sort by score, and stages' scales differ."""
    for query_id, ranking in rankings.items():
        for place, doc_id in enumerate(ranking):
            fields = query_id, "Q0", doc_id, str(place + 1), str(len(ranking) - place), tag
            yield " ".join(re.sub(r"\s", "_", field) for field in fields)


def _read_texts(file: str, wanted: Container[str], errors: ErrorCollector) -> dict[str, Document]:
    return {str(text["id"]): text for _, text in parse_lines(file, _text, errors) if text["id"] in wanted}


def _judgment(line: str) -> tuple[str, str, int]:
    # Between BEIR's tabs, an id may hold spaces.
    fields = line.strip().split("\t")
    if len(fields) not in (3, 4):
        fields = line.split()
    if len(fields) not in (3, 4):
        raise ValueError("expected 'query 0 document grade', or 'query document grade'")
    if not (grade := _number(fields[-1], "grade")).is_integer() or abs(grade) > MAX_GRADE:
        raise ValueError(f"the grade must be a whole number, up to {MAX_GRADE}")
    return fields[0].strip(), fields[-2].strip(), int(grade)


def _hit(line: str) -> Hit:
    if len(fields := line.split()) != 6:
        raise ValueError("expected 'query Q0 document rank score tag'")
    return Hit(fields[0], fields[2], _number(fields[3], "rank"), _number(fields[4], "score"))


def _text(line: str) -> Document:
    if not line.lstrip().startswith("{"):
        text_id, tab, text = line.partition("\t")
        if not tab:
            raise ValueError("expected a JSON object, or an id and a text with a tab between them")
        return {"id": text_id.strip(), "text": text}
    record = orjson.loads(line)
    text_id, text = record.get("_id", record.get("id")), record.get("text", record.get("contents"))
    title = record.get("title")
    if not (isinstance(text_id, str | int) and isinstance(text, str) and isinstance(title, str | None)):
        raise ValueError("expected '_id' or 'id', and a string in 'text' or 'contents'")
    return {"id": str(text_id), "title": title, "text": text}


def _number(field: str, name: str) -> float:
    try:
        if math.isfinite(number := float(field)):
            return number
    except ValueError:
        pass
    raise ValueError(f"the {name} is not a number")
