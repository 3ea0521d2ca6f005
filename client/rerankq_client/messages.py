"""The public message contract. The files in schemas/ are generated from it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    GetPydanticSchema,
    Tag,
    field_validator,
    model_validator,
    with_config,
)
from pydantic.alias_generators import to_camel
from pydantic_core import core_schema
from typing_extensions import TypedDict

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


@with_config(ConfigDict(extra="allow", strict=True))
class DocumentObject(TypedDict):
    """A candidate with an identity. `title` is scored in front of `text`; other keys are carried along."""

    text: str | None
    title: NotRequired[str | None]
    id: NotRequired[Id | None]
    version: NotRequired[Id | None]


def _document_form(document: object) -> str | None:
    if isinstance(document, dict):
        return "object"
    return "string" if isinstance(document, str | None) else None


Document = Annotated[
    Annotated[str | None, Tag("string")] | Annotated[DocumentObject, Tag("object")],
    Discriminator(
        _document_form,
        custom_error_type="document_type",
        custom_error_message="Input should be a string or an object with a 'text' key",
    ),
]


def document_id(document: Document) -> Id | None:
    return document.get("id") if isinstance(document, dict) else None


def document_text(document: Document) -> str:
    """What a model reads. Empty where there is nothing to read."""
    title, text = (
        (document.get("title"), document["text"]) if isinstance(document, dict) else (None, document)
    )
    if not text or text.isspace():
        text = ""
    if not title or title.isspace():
        return text
    return f"{title} {text}" if text else title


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
    top_n: Annotated[int, Field(ge=0)] | None = None
    """How many results to return. 0 means all."""
    pipeline: str = "default"
    """The name of a pipeline in the worker's configuration."""
    deadline_ms: Annotated[float, Field(ge=-1e15, le=1e15)] | None = None
    """The time allowed, counted from the record's Kafka timestamp."""
    deadline_at: Annotated[AwareDatetime, Field(strict=False)] | None = None
    """An RFC 3339 time by which to answer. The earlier of the two deadlines wins."""
    min_score: Fraction | None = None
    """Drop candidates that score below this."""
    min_score_ratio: Fraction | None = None
    """Drop candidates that score below this share of the best score."""
    instruction: str | None = None
    """Guidance for models that take it, added to the stage's hint."""
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None
    """The most tokens of each document that a model reads. It cannot raise a stage's own limit."""
    return_documents: bool = False
    """Give each result its document, as sent."""
    metadata: Any = None
    """Any JSON. Comes back as sent."""

    @model_validator(mode="before")
    @classmethod
    def _accept_other_spellings(cls, sent: Any) -> Any:
        if not isinstance(sent, dict):
            return sent
        fields: dict[str, Any] = {}
        spelt_as: dict[str, str] = {}
        for spelling, value in sent.items():
            name = SPELLINGS.get(spelling) or spelling
            if value is None and name in cls.model_fields:
                continue
            if name in fields and fields[name] != value:
                raise ValueError(f"'{spelt_as[name]}' and '{spelling}' mean the same field, but disagree")
            fields[name], spelt_as[name] = value, spelling
        return fields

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

    def title_and_text(self, document: Document) -> tuple[str, str]:
        """What a model reads of one of the documents. Each part is empty where there is nothing to read."""
        title, text = (
            (document.get("title"), document["text"]) if isinstance(document, dict) else (None, document)
        )
        return "" if not title or title.isspace() else title, "" if not text or text.isspace() else text

    def seconds_allowed(self, sent_at: float) -> float | None:
        """The time from `sent_at` (Unix time) to the earlier of the two deadlines, if there is one."""
        allowed = [] if self.deadline_ms is None else [self.deadline_ms / 1000]
        if self.deadline_at is not None:
            allowed.append(self.deadline_at.timestamp() - sent_at)
        return min(allowed, default=None)

    def to_json(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)


SPELLINGS = {to_camel(name): name for name in Request.model_fields if "_" in name} | {
    "candidates": "documents",
    "top_k": "top_n",
    "topK": "top_n",
    "hint": "instruction",
}
"""The other accepted names of a request's fields."""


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
        order = sorted(range(len(documents)), key=lambda index: not document_text(documents[index]))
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


def build_request(query: str, documents: Sequence[str | dict[str, Any] | None], **options: Any) -> Request:
    """A request from a Python call's arguments. Raises `ValueError` for ones that break the contract."""
    # A lone string is a sequence too, and must not be ranked letter by letter.
    listed = documents if isinstance(documents, str | dict) else list(documents)
    return Request.model_validate({"query": query, "documents": listed, **options})
