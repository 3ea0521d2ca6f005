"""Values as other programs write them: numbers as text or with a decimal point, and strings cut mid-emoji."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, GetPydanticSchema
from pydantic_core import PydanticSerializationError, to_json

SURROGATE = re.compile("[\ud800-\udfff]")
_HIGH, _LOW = "u[dD][89abAB][0-9a-fA-F]{2}", "u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE_ESCAPE = re.compile(rf"\\(?:{_HIGH}(?!\\{_LOW})|(?<!\\{_HIGH}\\){_LOW})")


def whole_float_as_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _number(kind: Any, meaning: str, pattern: str, **bounds: Any) -> Any:
    """The type of a number that may come as text. `pattern` keeps text within the bounds."""
    as_text = re.compile(pattern)

    def read(value: Any) -> Any:
        if isinstance(value, str):
            if not as_text.search(value):
                raise ValueError(f"should be {meaning}")
            value = float(value)
        return whole_float_as_int(value) if kind is int else value

    number: Any = Annotated[kind, Field(**bounds)]
    either = number | Annotated[str, Field(pattern=pattern)]
    return GetPydanticSchema(
        lambda _, handler: handler(Annotated[number, BeforeValidator(read, json_schema_input_type=either)])
    )


Count = Annotated[int, _number(int, "a whole number, 0 or more", r"^[0-9]{1,15}(\.0+)?$", ge=0)]
PositiveCount = Annotated[int, _number(int, "a whole number, 1 or more", r"^[1-9][0-9]{0,14}(\.0+)?$", ge=1)]
Milliseconds = Annotated[float, _number(float, "a number", r"^-?[0-9]{1,15}(\.[0-9]+)?$", ge=-1e15, le=1e15)]
_UP_TO_ONE = r"^(0|0?\.[0-9]+|1(\.0+)?|[0-9](\.[0-9]+)?[eE]-0?[1-9][0-9]?)$"
Threshold = Annotated[float, _number(float, "a number from 0 to 1", _UP_TO_ONE, ge=0, le=1)]


# Half an emoji, a lone surrogate, has no UTF-8. It becomes U+FFFD, so that positions in the text stay valid.


def replace_surrogate_escapes(raw: bytes) -> bytes:
    """In JSON text."""
    if b"\\" not in raw:
        return raw
    # Escaped backslashes are respelt, so that each one that is left starts an escape.
    text = raw.decode("latin-1").replace("\\\\", "\\u005c")
    text, count = _LONE_SURROGATE_ESCAPE.subn(r"\\ufffd", text)
    return text.encode("latin-1") if count else raw


def replace_surrogates(value: Any) -> Any:
    """In a Python value, which is copied if it has any."""
    try:
        # Far quicker than a search in Python.
        to_json(value, fallback=lambda _: None)
    except (PydanticSerializationError, UnicodeEncodeError) as error:
        if "surrogates" in str(error):
            return _replaced(value)
    return value


def _replaced(value: Any) -> Any:
    if isinstance(value, dict):
        return {_replaced(key): _replaced(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_replaced, value))
    if isinstance(value, tuple):
        return tuple(map(_replaced, value))
    return SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value
