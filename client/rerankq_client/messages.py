"""The public message contract. The files in schemas/ are generated from it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import core_schema

from rerankq_client.documents import document_id, missing_text_problem, title_and_text
from rerankq_client.errors import did_you_mean
from rerankq_client.values import (
    Count,
    Milliseconds,
    PositiveCount,
    Threshold,
    replace_surrogates,
    whole_float_as_int,
)

Status = Literal["ok", "partial", "fallback", "error"]
Reason = Literal["deadline", "model_error", "unsupported_language", "timeout"]
ErrorCode = Literal[
    "invalid_json", "invalid_request", "too_large", "unknown_pipeline", "reply_topic_refused", "internal"
]

_ID_SCHEMA = core_schema.union_schema(
    [core_schema.str_schema(strict=True), core_schema.int_schema(strict=True)],
    custom_error_type="id_type",
    custom_error_message="Input should be a string or an integer",
)
Id = Annotated[str | int, GetPydanticSchema(lambda *_: _ID_SCHEMA)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Span = Annotated[list[int], Field(min_length=2, max_length=2)]
FieldPath = Annotated[str, Field(min_length=1, max_length=256)]
Document = Any
"""A string, or an object with a text field. Since one odd document fails no request, it may be any JSON."""

VALID_UNICODE = object()
"""The validation context for fields that were decoded from UTF-8, and need no search for lone surrogates."""


def document_text(document: Document) -> str:
    """As `Request.text_of`, for a document that is in no request."""
    return " ".join(filter(None, title_and_text(document)))


class Request(BaseModel):
    """A query and its candidates."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True, frozen=True
    )

    id: Id | None = None
    """Comes back as sent. The default is the record's topic:partition:offset, or its line in a file."""
    query: str
    """What the documents are ranked for."""
    documents: list[Document]
    """The candidates, in first-stage order."""
    top_n: Count | None = None
    """How many results to return. 0 means all."""
    pipeline: str = "default"
    """The name of a pipeline in the worker's configuration."""
    model: str | None = None
    """Picks a pipeline by its name or its model's, unless `pipeline` is given. It never loads a model."""
    rank_fields: Annotated[list[FieldPath], Field(max_length=64)] | None = None
    """The fields of each document object to read, in order. A path such as `author.name` reaches inside."""
    deadline_ms: Milliseconds | None = None
    """The time allowed, counted from the record's Kafka timestamp."""
    deadline_at: Annotated[AwareDatetime, Field(strict=False)] | None = None
    """An RFC 3339 time by which to answer. The earlier of the two deadlines wins."""
    min_score: Threshold | None = None
    """Drop candidates that score below this."""
    min_score_ratio: Threshold | None = None
    """Drop candidates that score below this share of the best score."""
    instruction: str | None = None
    """Guidance for models that take it, added to the stage's hint."""
    max_tokens_per_doc: PositiveCount | None = None
    """The most tokens of each document that a model reads. It cannot raise a stage's own limit."""
    max_chunks_per_doc: PositiveCount | None = None
    """The most chunks of each document that a model reads. It cannot raise a stage's own limit."""
    return_documents: bool = False
    """Give each result its document, as sent."""
    metadata: Any = None
    """Any JSON. Comes back as sent."""

    # The options of other rerank APIs. One that asks for what rerankq does not do gives a warning.
    truncate: bool = True
    """TEI's and Voyage's. Long text is cut even if this is false, with the warning `truncate_ignored`."""
    truncation_direction: Literal["Right", "right", "Left", "left"] = "Right"
    """TEI's. If this is left and text is cut, the warning is `truncation_direction_ignored`."""
    raw_scores: bool = False
    """TEI's. Scores are in [0, 1] even if this is true, with the warning `raw_scores_ignored`."""
    return_embeddings: bool = False
    """Jina's. True gives the warning `return_embeddings_ignored`."""
    relevant_spans: dict[str, Any] | None = None
    """Cohere's. Unless its mode is disabled, it gives the warning `relevant_spans_ignored`."""
    priority: Count | None = None
    """Cohere's. It has no effect: work is ordered by its deadline."""

    @model_validator(mode="before")
    @classmethod
    def _accept_other_spellings(cls, sent: Any, info: ValidationInfo) -> Any:
        if not isinstance(sent, dict):
            return sent
        if info.context is not VALID_UNICODE:
            sent = replace_surrogates(sent)
        fields: dict[str, Any] = {}
        for spelling, value in sent.items():
            if (name := _FIELD_NAMES.get(spelling)) is None:
                raise ValueError(_unknown_field(str(spelling)[:80]))
            if value is None:
                continue
            if name in fields and fields[name] != value:
                first = next(each for each in sent if _FIELD_NAMES[each] == name and sent[each] is not None)
                raise ValueError(f"'{first}' and '{spelling}' mean the same field, but disagree")
            fields[name] = value
        if isinstance(fields.get("id"), float):
            fields["id"] = whole_float_as_int(fields["id"])
        return fields

    @model_validator(mode="after")
    def _require_a_text_field(self) -> Self:
        if problem := missing_text_problem(self.documents, self.rank_fields):
            raise ValueError(problem)
        return self

    @field_validator("query")
    @classmethod
    def _refuse_blank(cls, query: str) -> str:
        if not query or query.isspace():
            raise ValueError("is empty, so there is nothing to rank by")
        return query

    @field_validator("deadline_at", mode="before")
    @classmethod
    def _refuse_number(cls, sent: Any) -> Any:
        # pydantic would read 600, or "600", as a moment in 1970.
        if ":" not in str(sent):
            raise ValueError("should be an RFC 3339 time, such as 2030-01-31T12:00:00Z")
        return sent

    @property
    def names_pipeline(self) -> bool:
        """Whether `pipeline` was given, and so overrides `model`."""
        return "pipeline" in self.model_fields_set

    def title_and_text(self, document: Document) -> tuple[str, str]:
        """What a model reads of one of the documents. Each part is empty where there is nothing to read."""
        return title_and_text(document, self.rank_fields)

    def text_of(self, document: Document) -> str:
        """The title and the text, as one string."""
        return " ".join(filter(None, self.title_and_text(document)))

    def seconds_allowed(self, sent_at: float) -> float | None:
        """The time from `sent_at` (Unix time) to the earlier of the two deadlines, if there is one."""
        allowed = [] if self.deadline_ms is None else [self.deadline_ms / 1000]
        if self.deadline_at is not None:
            allowed.append(self.deadline_at.timestamp() - sent_at)
        return min(allowed, default=None)

    def to_json(self) -> bytes:
        # Beside a `model`, even the default pipeline means something.
        if self.model and self.names_pipeline:
            return self.__pydantic_serializer__.to_json(self, exclude_unset=True)
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)


_SYNONYMS = {
    "candidates": "documents",
    "texts": "documents",
    "top_k": "top_n",
    "hint": "instruction",
    "max_doc_length": "max_tokens_per_doc",
    "return_text": "return_documents",
    "truncation": "truncate",
}
_SNAKE_CASE_NAMES = {name: name for name in Request.model_fields} | _SYNONYMS
_FIELD_NAMES = _SNAKE_CASE_NAMES | {to_camel(spelling): name for spelling, name in _SNAKE_CASE_NAMES.items()}
SPELLINGS = {spelling: name for spelling, name in _FIELD_NAMES.items() if spelling != name}
"""The other accepted names of a request's fields."""
DOCUMENTS_SPELLINGS = [spelling for spelling, name in _FIELD_NAMES.items() if name == "documents"]


def _unknown_field(name: str) -> str:
    if question := did_you_mean(name.lower(), _SNAKE_CASE_NAMES):
        return f"unknown field {name!r}: {question} Your own data goes in 'metadata'"
    return f"unknown field {name!r}: check its spelling, or put your own data in 'metadata'"


class _ResultPart(BaseModel):
    """The base of a result and its parts."""

    # Unknown fields are kept, since a newer worker may add some.
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)


class Ranked(_ResultPart):
    """One candidate in a ranking."""

    index: int
    """Its position in the request's documents."""
    id: Id | None
    relevance_score: Fraction | None
    """The score from the stage named in `scored_by`, or null if that stage did not score it."""
    scores: dict[str, float]
    """The score from each stage that scored it."""
    truncated: bool
    """Whether a model read only part of it."""
    span: Span | None = None
    """The part of its text that was scored, as [start, end] in characters. Null if all of it was read."""
    document: Any = None
    """The document as sent. Present only with `return_documents`."""


def ranked_fields(
    request: Request,
    index: int,
    relevance_score: float | None,
    scores: dict[str, float],
    truncated: bool,
    span: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """A `Ranked` as plain data, since a result validates a whole list of them quicker than one at a time."""
    document = request.documents[index]
    fields = {
        "index": index,
        "id": document_id(document),
        "relevance_score": relevance_score,
        "scores": scores,
        "truncated": truncated,
        "span": span,
    }
    return fields | {"document": document} if request.return_documents else fields


class Latency(_ResultPart):
    """Milliseconds from the request's timestamp to its result."""

    queue: float
    """Before a worker began on the request."""
    rerank: float
    """In the pipeline, waits for the device included."""
    total: float

    @classmethod
    def of(cls, queue_s: float, rerank_s: float) -> Self:
        queue, rerank = round(queue_s * 1000, 1), round(rerank_s * 1000, 1)
        return cls(queue=queue, rerank=rerank, total=round(queue + rerank, 1))


class StageReport(_ResultPart):
    """What one stage did."""

    name: str
    model: str
    """name@revision"""
    mode: str
    candidates: int
    """How many it was asked to score."""
    scored: int
    cached: int
    """How many scores came from the cache, or from an identical pair in flight."""
    calls: int
    """How many inputs the model ran for this request."""
    repaired: int
    """How many model replies needed repair."""
    ms: float


class Failure(_ResultPart):
    """Why a request was unusable."""

    code: ErrorCode
    message: str


_EMPTY_RESULT = dict.fromkeys(
    ("id", "reason", "pipeline", "scored_by", "no_evidence", "error", "metadata")
) | {
    "results": (),
    "stages": (),
    "warnings": (),
    "repair_rate": 0.0,
    "latency_ms": {"queue": 0, "rerank": 0, "total": 0},
}


class Result(_ResultPart):
    """The answer to one request."""

    id: Id | None
    status: Status
    reason: Reason | None
    """Why a `partial` or `fallback` result is not `ok`."""
    pipeline: str | None
    scored_by: str | None
    """The last stage that scored anything."""
    results: list[Ranked]
    """Best first."""
    no_evidence: bool | None
    """Whether no candidate passed the score threshold. Null if there is none, or if that is not known."""
    repair_rate: float
    """The share of a model's text replies that needed repair or were unusable."""
    latency_ms: Latency
    stages: list[StageReport]
    warnings: list[str]
    error: Failure | None
    metadata: Any

    @classmethod
    def of(cls, status: Status, **fields: Any) -> Self:
        """A result whose other fields are null, empty or zero."""
        return cls.model_validate({"status": status, **_EMPTY_RESULT, **fields})

    @classmethod
    def answering(cls, request: Request, status: Status, **fields: Any) -> Self:
        return cls.of(status, id=request.id, pipeline=request.pipeline, metadata=request.metadata, **fields)

    @classmethod
    def refusing(cls, request: Request, code: ErrorCode, message: str) -> Self:
        return cls.answering(request, "error", error=Failure(code=code, message=message))

    @classmethod
    def unranked(cls, request: Request, reason: Reason, waited_s: float) -> Self:
        """The first-stage order, for a caller who can wait no longer."""
        documents = request.documents
        order = sorted(range(len(documents)), key=lambda index: not request.text_of(documents[index]))
        return cls.answering(
            request,
            "fallback",
            reason=reason,
            results=[
                ranked_fields(request, index, None, {}, False) for index in order[: request.top_n or None]
            ],
            no_evidence=None if documents else True,
            latency_ms=Latency.of(waited_s, 0),
        )

    def to_json(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_unset=True)


def too_many_bytes(size: int, limit: int) -> str | None:
    """The error message for a message that is past limits.max_message_bytes."""
    return f"the message has {size:,} bytes; limits.max_message_bytes is {limit:,}" if size > limit else None


def too_many_documents(count: int, limit: int) -> str | None:
    """The error message for a request that is past limits.max_documents."""
    return (
        f"the request has {count:,} documents; limits.max_documents is {limit:,}" if count > limit else None
    )


def build_request(query: str, documents: Sequence[Document], **options: Any) -> Request:
    """A request from a Python call's arguments. Raises `ValueError` for ones that break the contract."""
    # A lone string is a sequence too, and must not be ranked letter by letter.
    listed = documents if isinstance(documents, str | dict) else list(documents)
    return Request.model_validate({"query": query, "documents": listed, **options})
