"""The base of the versioned JSON formats that users keep, which every later release must open."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from rerankq_client.errors import RerankqError, describe_problem


class StoredFormat(BaseModel):
    """A versioned format. A later release may add fields, but raises `version` to change a meaning."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    version: Literal[1] = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises a `ValueError` that quotes none of the text."""
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
        if problem["loc"] == ("version",):
            raise ValueError("its version is unknown to this release of rerankq")
        raise ValueError(describe_problem(problem))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise RerankqError(f"cannot read the {cls.__name__.lower()} {path}: {error}") from None

    def write(self, path: Path) -> None:
        write_lines(path, [self.model_dump_json(indent=2)])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
    except OSError as error:
        raise RerankqError(f"cannot write {path}: {error.strerror}") from error
