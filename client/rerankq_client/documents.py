"""Finds the title, the text and the id of a document, in the shapes that search engines and frameworks give.

A document is any JSON and is never changed, so that it can be returned as sent.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

# Cohere, Jina and LlamaIndex; LangChain in Python and JavaScript; Haystack; Pyserini; LlamaIndex's Node.
TEXT_FIELDS = ("text", "page_content", "pageContent", "content", "contents", "text_resource")
# Objects that hold a document's fields: in a search hit; LlamaIndex's NodeWithScore; LangChain's dumpd.
WRAPPERS = ("_source", "fields", "node", "kwargs")
ID_FIELDS = ("id", "_id", "id_")

MAX_KEYS_NAMED = 20

Object = dict[str, Any]
RankFields = Sequence[str] | None


def title_and_text(document: Any, rank_fields: RankFields = None) -> tuple[str, str]:
    """What a model reads. Each part is empty where there is nothing to read."""
    if isinstance(document, str):
        return "", "" if document.isspace() else document
    if isinstance(document, dict) and not rank_fields:
        # The usual object, with no further call.
        title, text = document.get("title", ""), document.get("text")
        if type(title) is type(text) is str:
            return "" if title.isspace() else title, "" if text.isspace() else text
    title, text = title_and_text_values(document, rank_fields)
    return _as_text(title), _as_text(text)


def title_and_text_values(document: Any, rank_fields: RankFields) -> tuple[Any, Any]:
    """The JSON values that a document's title and text are made of."""
    if not isinstance(document, dict):
        return None, document
    if rank_fields:
        found = _select(document, rank_fields)
        has_title = len(rank_fields) > 1 and rank_fields[0].rpartition(".")[2] == "title"
        title = found.pop(rank_fields[0], None) if has_title else None
        return title, [found.pop(path) for path in rank_fields if path in found]
    if "text" in document:
        return document.get("title"), document["text"]
    scopes = _scopes(document)
    return next(_values(scopes, ["title"]), None), next(_values(scopes, TEXT_FIELDS), None)


def document_id(document: Any) -> str | int | None:
    """The first of its ids that is a string or a whole number."""
    if not isinstance(document, dict):
        return None
    id_ = document.get("id")
    if type(id_) is str or type(id_) is int:
        return id_
    if "text" in document and document.keys().isdisjoint(ID_FIELDS):
        return None
    for id_ in _values([document] if "text" in document else _scopes(document), ID_FIELDS):
        if isinstance(id_, float) and id_.is_integer():
            return int(id_)
        if isinstance(id_, str | int) and not isinstance(id_, bool):
            return id_
    return None


def scalars(value: Any) -> Iterator[Any]:
    """The values in nested lists and objects, in order. Of an object with a text field, only that field's."""
    pending = [iter([value])]
    while pending:
        for each in pending[-1]:
            if isinstance(each, dict):
                each = [next(_values([each], TEXT_FIELDS), list(each.values()))]
            if isinstance(each, list):
                pending.append(iter(each))
                break
            yield each
        else:
            pending.pop()


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return "" if value.isspace() else value
    if isinstance(value, list | dict):
        return "\n".join(filter(None, map(_as_text, scalars(value))))
    # NaN is how pandas writes a missing text.
    return str(value) if type(value) is int or (isinstance(value, float) and math.isfinite(value)) else ""


def _scopes(document: Object) -> list[Object]:
    """The objects in which its fields are looked for, in order."""
    return [document, *(document[key] for key in WRAPPERS if isinstance(document.get(key), dict))]


def _values(scopes: list[Object], keys: Sequence[str]) -> Iterator[Any]:
    return (scope[key] for scope in scopes for key in keys if key in scope)


# rank_fields


def _select(document: Object, rank_fields: Sequence[str]) -> dict[str, list[Any]]:
    """The values at each of the paths that the document has. One walk serves all the paths."""
    paths, parents = _paths_and_parents(tuple(rank_fields))

    def walk(node: Object, prefix: str, found: dict[str, list[Any]]) -> dict[str, list[Any]]:
        # A key may have dots of its own, as in a hit's `fields`.
        for key, child in node.items():
            if (path := f"{prefix}{key}") in paths:
                found.setdefault(path, []).append(child)
            elif path in parents:
                for each in child if isinstance(child, list) else [child]:
                    if isinstance(each, dict):
                        walk(each, f"{path}.", found)
        return found

    selected: dict[str, list[Any]] = {}
    for scope in reversed(_scopes(document)):
        selected |= walk(scope, "", {})
    return selected


@lru_cache(maxsize=16)
def _paths_and_parents(paths: tuple[str, ...]) -> tuple[set[str], set[str]]:
    return set(paths), {path[:at] for path in paths for at, letter in enumerate(path) if letter == "."}


def absent_fields(documents: Sequence[Any], rank_fields: Sequence[str]) -> set[str]:
    """The paths that none of the objects among the documents has. Empty if there are no objects."""
    objects = [document for document in documents if isinstance(document, dict)]
    absent = set(rank_fields if objects else ())
    for document in objects:
        absent.difference_update(_select(document, rank_fields))
        if not absent:
            break
    return absent


# Requests with nothing to rank by


def missing_text_problem(documents: Sequence[Any], rank_fields: RankFields) -> str | None:
    """The error message for documents of which none has a text field. Nulls count for neither side."""
    for document in documents:
        if isinstance(document, (str, list)) or (
            isinstance(document, dict) and _has_text_field(document, rank_fields)
        ):
            return None
    if all(document is None for document in documents):
        return None
    keys: dict[str, None] = {}
    for key in _keys(documents):
        keys[key[:40]] = None
        if len(keys) == MAX_KEYS_NAMED:
            break
    if rank_fields:
        return f"no document has any of the rank_fields; their keys are {list(keys)}"
    if not keys:
        return "no document is a string, or an object with a text field"
    return (
        f"no document has a text field, such as 'text' or 'content'; their keys are {list(keys)}: "
        "name those to read in 'rank_fields'"
    )


def _has_text_field(document: Object, rank_fields: RankFields) -> bool:
    if rank_fields:
        return bool(_select(document, rank_fields))
    return "text" in document or any(True for _ in _values(_scopes(document), TEXT_FIELDS))


def _keys(documents: Sequence[Any]) -> Iterator[str]:
    for document in documents:
        if isinstance(document, dict):
            # The wrapped fields come first, since the text is among them.
            for scope in reversed(_scopes(document)):
                yield from map(str, scope)
