"""The files of TREC and BEIR: qrels, runs, corpora and queries."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import orjson

from rerankq.messages import DocumentObject, Request, document_text
from rerankq.offline.console import Complaints
from rerankq.offline.inputs.lines import parse_lines

Qrels = dict[str, dict[str, int]]
"""Grades, by query id and then by document id."""

MAX_GRADE = 1000


class Hit(NamedTuple):
    query_id: str
    document_id: str
    rank: float
    score: float


def read_qrels(file: str, complaints: Complaints) -> Qrels:
    qrels: Qrels = {}
    for _, (query_id, document_id, grade) in parse_lines(file, _judgment, complaints):
        qrels.setdefault(query_id, {})[document_id] = grade
    return qrels


def read_run(
    run: str, corpus: str, queries: str, pool: int | None, complaints: Complaints
) -> Iterator[Request]:
    """A request for each query of the run. Of the corpus, only what the pools need is held in memory."""
    pools: dict[str, list[tuple[int, Hit]]] = {}
    for number, hit in parse_lines(run, _hit, complaints):
        pools.setdefault(hit.query_id, []).append((number, hit))
    for hits in pools.values():
        hits[:] = sorted(hits, key=lambda line: (-line[1].score, line[1].rank))[:pool]
    questions = _read_texts(queries, pools, complaints)
    texts = _read_texts(corpus, {hit.document_id for hits in pools.values() for _, hit in hits}, complaints)
    for query_id, hits in pools.items():
        if not (query := document_text(questions.get(query_id))):
            complaints.add(f"{run}: line {hits[0][0]}: {queries} has no text for the query {query_id!r}")
            continue
        for number, hit in hits:
            if hit.document_id not in texts:
                complaints.add(f"{run}: line {number}: {corpus} has no document {hit.document_id!r}")
        documents = [texts[hit.document_id] for _, hit in hits if hit.document_id in texts]
        yield Request(id=query_id, query=query, documents=list(documents))


def run_lines(rankings: Mapping[str, Sequence[str]], tag: str) -> Iterable[str]:
    """Scores count down from the length of the list, since tools sort by score, and stages' scales differ."""
    for query_id, ranking in rankings.items():
        for place, document_id in enumerate(ranking):
            fields = query_id, "Q0", document_id, str(place + 1), str(len(ranking) - place), tag
            yield " ".join(re.sub(r"\s", "_", field) for field in fields)


def _read_texts(file: str, wanted: Container[str], complaints: Complaints) -> dict[str, DocumentObject]:
    return {str(text["id"]): text for _, text in parse_lines(file, _text, complaints) if text["id"] in wanted}


def _judgment(line: str) -> tuple[str, str, int]:
    # Between BEIR's tabs, an id may hold spaces.
    fields = tabbed if len(tabbed := line.strip().split("\t")) in (3, 4) else line.split()
    if len(fields) not in (3, 4):
        raise ValueError("expected 'query 0 document grade', or 'query document grade'")
    if not (grade := _number(fields[-1], "grade")).is_integer() or abs(grade) > MAX_GRADE:
        raise ValueError(f"the grade must be a whole number, up to {MAX_GRADE}")
    return fields[0].strip(), fields[-2].strip(), int(grade)


def _hit(line: str) -> Hit:
    if len(fields := line.split()) != 6:
        raise ValueError("expected 'query Q0 document rank score tag'")
    return Hit(fields[0], fields[2], _number(fields[3], "rank"), _number(fields[4], "score"))


def _text(line: str) -> DocumentObject:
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
