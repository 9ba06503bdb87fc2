"""Records in versioned JSON files. A record is a dataclass, and pydantic checks it against its annotations."""

from __future__ import annotations

import functools
import json
import os
import reprlib
import secrets
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import pydantic

from autopar.base.errors import AutoparError, PlanError
from autopar.base.units import format_bytes

T = TypeVar("T")

Positive = Annotated[float, pydantic.Field(gt=0, lt=1e30)]
NotNegative = Annotated[float, pydantic.Field(ge=0, lt=1e30)]
Proportion = Annotated[float, pydantic.Field(ge=0, le=1)]
Unbounded = Annotated[float, pydantic.Field(allow_inf_nan=True)]
"""Other floats must be finite."""
Count = Annotated[int, pydantic.Field(gt=0, lt=2**63)]
Natural = Annotated[int, pydantic.Field(ge=0, lt=2**63)]


def dump(record: Any, kind: type) -> Any:
    """The fields of ``kind`` as values of strict JSON, in which an infinity is text."""
    return json.loads(_adapter(kind).dump_json([record], warnings=False))[0]


def load(values: Any, kind: type[T]) -> T:
    """A ``ValueError`` names the first entry that does not fit or is unknown. One that is absent takes its default."""
    try:
        return _adapter(cast(type, kind)).validate_python([values])[0]
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
    path = "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in error["loc"][1:]).lstrip(".")
    cause = error.get("ctx", {}).get("error")
    if cause is not None:
        raise ValueError(f"in `{path}`: {cause}" if path else str(cause))
    if error["type"] == "missing":
        raise ValueError(f"`{path}` is missing")
    if error["type"] == "unexpected_keyword_argument":
        raise ValueError(f"`{path}` is no key of this format")
    wanted = {"dataclass_type": "must be an object", "tuple_type": "must be a list"}.get(error["type"], error["msg"])
    raise ValueError(f"`{path}` {wanted.replace('Input should', 'must')}, but is {reprlib.repr(error['input'])}")


def stored_as(read: Any, write: Any) -> pydantic.GetPydanticSchema:
    """An annotation for a field whose type has a stored form of its own."""

    def validate(value: Any) -> Any:
        try:
            return read(value)
        except AutoparError as error:  # The advice after its first sentence is not about this file.
            raise ValueError(str(error).partition(". ")[0].rstrip(".")) from None

    annotated = Annotated[Any, pydantic.PlainValidator(validate), pydantic.PlainSerializer(write)]
    return pydantic.GetPydanticSchema(lambda source, handler: handler.generate_schema(annotated))


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter:
    """Of a list, since pydantic takes no settings for a bare dataclass."""
    settings = pydantic.ConfigDict(allow_inf_nan=False, ser_json_inf_nan="strings", extra="forbid")
    return pydantic.TypeAdapter(list[kind], config=settings)


@dataclass(frozen=True)
class FileFormat:
    """One kind of file: its header, and how its faults are put to the user."""

    noun: str
    version: int
    max_bytes: int
    advice: str
    """How to get a good file."""

    @property
    def header(self) -> dict[str, Any]:
        return {"format": f"autopar-{self.noun}", "version": self.version}

    def fields(self, document: Any, source: str) -> dict[str, Any]:
        """A document of this or an earlier version, without its header."""
        if not isinstance(document, dict) or document.get("format") != self.header["format"]:
            raise PlanError(f"{source} is not a {self.noun}. {self.advice}")
        version = document.get("version")
        if isinstance(version, int | float) and version > self.version:
            raise PlanError(
                f"{source} has {self.noun} format version {version}, and this autopar reads up to version "
                f"{self.version}. Upgrade autopar, or make the {self.noun} again with this release."
            )
        if version not in range(1, self.version + 1):
            raise self.damaged(source, f"`version` must be a format's number, but is {reprlib.repr(version)}")
        return {name: value for name, value in document.items() if name not in self.header}

    def damaged(self, source: str, cause: object) -> PlanError:
        return PlanError(f"{source} is damaged: {str(cause).rstrip('.')}. {self.advice}")

    def source(self, path: str | os.PathLike[str]) -> str:
        return f"The {self.noun} file '{path}'"

    def read(self, path: str | os.PathLike[str]) -> Any:
        try:
            return read_json(Path(path).expanduser(), self.max_bytes, object_pairs_hook=_without_repeats)
        except OSError as error:
            raise PlanError(f"{self.source(path)} cannot be read: {error.strerror}. Check the path.") from None
        except ValueError as error:
            raise self.damaged(self.source(path), error) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError(f"`{Counter(key for key, _ in pairs).most_common(1)[0][0]}` is given twice")
    return entries


def read_json(path: Path, max_bytes: int, **settings: Any) -> Any:
    """``settings`` are those of ``json.loads``. A ``ValueError`` says what is wrong with the file's content."""
    with path.open("rb") as file:
        raw = file.read(max_bytes + 1)
    if len(raw) > max_bytes:
        raise ValueError(f"it is larger than the limit of {format_bytes(max_bytes)}")
    try:
        return json.loads(raw, **settings)  # From bytes, json finds the encoding and skips a byte-order mark.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})" if raw.strip() else "it is empty") from None


def write(path: str | os.PathLike[str], text: str) -> None:
    """Replace the file, or the one that it links to, whole. A device or a pipe is written to instead."""
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():
            target.write_text(text, encoding="utf-8")
            return
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.parent / f".autopar-{secrets.token_hex(6)}.tmp"
        try:
            draft.write_text(text, encoding="utf-8")
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PlanError(f"Cannot write '{path}': {error.strerror}. Choose another path.") from None
