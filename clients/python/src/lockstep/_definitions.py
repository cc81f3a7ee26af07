"""Columns and indexes as users state them, and replies about tables as plain dictionaries."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypeAlias

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from ._errors import InvalidArgument
from .v1 import lockstep_pb2 as pb

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Vector:
    """The type of a column of float vectors. Values are rounded to `element` as they are written; it is `f32` by default."""

    dimensions: int
    _: KW_ONLY
    element: Literal["f32", "f16"] | None = None


ColumnType: TypeAlias = Literal["bool", "int64", "float64", "string", "binary", "timestamp", "string_list", "json"] | Vector


@dataclass(frozen=True)
class TextIndex:
    """BM25 search on a column, or on a `path` inside a JSON column. It is named after its column by default."""

    column: str
    _: KW_ONLY
    analyzer: Literal["standard", "english", "keyword", "keyword_lowercase", "natural"] | None = None
    language: str | None = None
    """For `natural`: adds the stems of a language, such as "english" or "german"."""
    path: str | None = None
    json_path: str | None = None
    """In place of `path`, one that may pass through arrays, such as "items[*].name"."""
    name: str | None = None


@dataclass(frozen=True)
class VectorIndex:
    """Nearest-neighbour search on a vector column."""

    column: str
    _: KW_ONLY
    metric: Literal["l2", "cosine", "dot"] | None = None
    name: str | None = None


@dataclass(frozen=True)
class ValueIndex:
    """Faster filters on a column, or on a `path` inside a JSON column."""

    column: str
    _: KW_ONLY
    path: str | None = None
    json_path: str | None = None
    """In place of `path`, one that may pass through arrays, such as "items[*].name"."""
    value_type: Literal["bool", "int64", "float64", "string"] | None = None
    name: str | None = None


Index: TypeAlias = TextIndex | VectorIndex | ValueIndex


def _prefix(enum: Any) -> str:
    prefix: str = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return prefix


def enum_names(enum: Any) -> dict[int, str]:
    """The API's name for each value of a protobuf enum descriptor."""
    return {value.number: value.name.removeprefix(_prefix(enum)).lower() for value in enum.values if value.number}


def enum_value(enum: Any, name: str | None) -> Any:
    numbers = {known: number for number, known in enum_names(enum.DESCRIPTOR).items()}
    if name is not None and name not in numbers:
        raise InvalidArgument(f"{name!r} is not one of {', '.join(numbers)}")
    return numbers[name] if name else 0


def column_message(name: str, kind: ColumnType) -> pb.Column:
    if isinstance(kind, Vector):
        return pb.Column(name=name, type=pb.COLUMN_TYPE_VECTOR, dimensions=kind.dimensions, element=kind.element)
    return pb.Column(name=name, type=enum_value(pb.ColumnType, kind))


def index_message(index: Index) -> pb.Index:
    path, json_path = (None, None) if isinstance(index, VectorIndex) else (index.path, index.json_path)
    spelt = "_".join(part for part in (index.column, path, json_path) if part is not None)
    name = index.name or "".join(c if c.isascii() and c.isalnum() or c == "-" else "_" for c in spelt)
    message = pb.Index(name=name, column=index.column, path=path, json_path=json_path)
    match index:
        case TextIndex():
            message.text.CopyFrom(pb.TextIndex(analyzer=enum_value(pb.Analyzer, index.analyzer), language=index.language))
        case VectorIndex():
            message.vector.CopyFrom(pb.VectorIndex(metric=enum_value(pb.Metric, index.metric)))
        case ValueIndex():
            message.value.CopyFrom(pb.ValueIndex(value_type=enum_value(pb.ValueType, index.value_type)))
    return message


def as_dict(message: Message) -> dict[str, Any]:
    """A reply's fields by name, with enums spelt as the HTTP API spells them. Absent fields are left out."""
    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            fields[field.name] = [_plain(field, element) for element in value]
        elif not field.has_presence or message.HasField(field.name):
            fields[field.name] = _plain(field, value)
    return fields


def _plain(field: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        return as_dict(value)
    if field.type == FieldDescriptor.TYPE_ENUM:
        return enum_names(field.enum_type).get(value)
    return EPOCH + timedelta(microseconds=value) if field.name in ("at", "created_at", "measured_at") else value


def description(reply: pb.DescribeTableResponse) -> dict[str, Any]:
    """The flat form that the HTTP API gives."""
    table = as_dict(reply)
    definition: dict[str, Any] = table.pop("definition")
    for index, status in zip(definition["indexes"], table.pop("indexes"), strict=True):
        kind = next(kind for kind in ("text", "vector", "value") if kind in index)
        index.update(index.pop(kind), kind=kind, state="ready" if status.pop("ready") else "building", **status)
    if "synonyms" in definition:
        definition["synonyms"] = [group["phrases"] for group in definition["synonyms"]["groups"]]
    return table | definition


def listed(names: Iterable[Any]) -> list[Any]:
    """One name stands for a list of it, not for its letters."""
    return [names] if isinstance(names, str) else list(names)
