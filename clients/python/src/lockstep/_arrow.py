"""Whatever holds the user's rows, to Arrow in a table's own types; and Arrow IPC in both directions."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from difflib import get_close_matches
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._errors import InvalidArgument
from .v1 import lockstep_pb2 as pb

Data: TypeAlias = Any
"""Dictionaries, one for each row; a dictionary of columns; a pandas or Polars frame; a structured NumPy array; or Arrow."""

Columns: TypeAlias = Mapping[str, pb.Column]

_ARROW_TYPES = {
    pb.COLUMN_TYPE_BOOL: pa.bool_(),
    pb.COLUMN_TYPE_INT64: pa.int64(),
    pb.COLUMN_TYPE_FLOAT64: pa.float64(),
    pb.COLUMN_TYPE_STRING: pa.string(),
    pb.COLUMN_TYPE_BINARY: pa.binary(),
    pb.COLUMN_TYPE_TIMESTAMP: pa.timestamp("us", "UTC"),
    pb.COLUMN_TYPE_STRING_LIST: pa.list_(pa.string()),
}
_KEY_TYPES = (pa.bool_(), pa.int64(), pa.string(), pa.binary(), pa.timestamp("us", "UTC"))
# A row that was read may be written back as it is.
_REPLY_FIELDS = {"_version", "_score", "_distance", "_highlights"}


def encode(rows: pa.Table) -> bytes:
    return bytes(_stream(rows))


def serialise_with_rows(request: pb.WriteRequest, rows: pa.Table) -> bytes:
    """Fields may come in any order, so the rows are appended: one copy of them, where protobuf would make four."""
    stream = _stream(rows)
    length_delimited = 2
    tag = pb.WriteRequest.ROWS_FIELD_NUMBER << 3 | length_delimited
    return b"".join([request.SerializeToString(), _varint(tag), _varint(len(stream)), stream])


def _stream(rows: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows.combine_chunks())
    return memoryview(sink.getvalue())


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def decode(stream: bytes) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()


def has_distinct_keys(rows: pa.Table, key: Sequence[str]) -> bool:
    """False too if a key column is not in a table's own type, since the server may then make two values one."""
    is_exact = all(name in rows.column_names and rows[name].type in _KEY_TYPES for name in key)
    return is_exact and len(rows) == len(set(zip(*rows.select(key).to_pydict().values(), strict=True)))


def is_columnar(data: Data) -> bool:
    return isinstance(data, Mapping | np.ndarray) or _is_pandas(data) or hasattr(data, "__arrow_c_stream__")


def _is_pandas(data: Data) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def by_column(data: Data) -> dict[str, Any]:
    """Splits `data` into named columns, each still a list, a series or an array."""
    if not is_columnar(data):
        data = _transpose(data)
    elif _is_pandas(data):
        data = dict((data.reset_index() if any(data.index.names) else data).items())
    elif isinstance(data, np.ndarray):
        if not data.dtype.names:
            raise InvalidArgument("the array has no column names; pass {name: array, ...}", "not_applied")
        data = {name: data[name] for name in data.dtype.names}
    elif not isinstance(data, Mapping):
        table = pa.table(data)
        data = dict(zip(table.column_names, table.columns, strict=True))
    for name, values in data.items():
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            raise InvalidArgument(f"column {name!r} is one value, not a column of them; put a single row in a list", "not_applied")
    return {name: values for name, values in data.items() if name not in _REPLY_FIELDS}


def _transpose(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    rows = list(rows)
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping) or not row:
            raise InvalidArgument(f"row {number} is not a dictionary of column values", "not_applied")
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def to_table(data: Mapping[str, Any], columns: Columns) -> pa.Table:
    """Nothing is coerced from one kind to another here: what does not fit is left for the server to refuse."""
    arrays = {}
    for name, values in data.items():
        if name not in columns:
            hint = "".join(f"; did you mean {near!r}?" for near in get_close_matches(str(name), list(columns), n=1))
            raise InvalidArgument(f"unknown column {name!r}{hint}", "not_applied")
        try:
            arrays[name] = _convert(values, columns[name])
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise InvalidArgument(f"column {name!r}: {error}", "not_applied") from error
    if len(lengths := {len(array) for array in arrays.values()}) > 1:
        raise InvalidArgument(f"the columns differ in length: {sorted(lengths)}", "not_applied")
    return pa.table(arrays)


def _convert(values: Any, column: pb.Column) -> Any:
    if column.type == pb.COLUMN_TYPE_JSON:
        return _json_text(values)
    if column.type == pb.COLUMN_TYPE_VECTOR:
        return _vectors(values)
    wanted = _ARROW_TYPES[column.type]
    if isinstance(values, list | tuple) and column.type == pb.COLUMN_TYPE_TIMESTAMP:
        values = [_moment(value) for value in values]
    array = _array(values)
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if column.type == pb.COLUMN_TYPE_TIMESTAMP and _kind(array.type) == "text":
        return _array([_moment(value) for value in array.to_pylist()])
    if column.type == pb.COLUMN_TYPE_TIMESTAMP and pa.types.is_timestamp(array.type):
        return array  # The server cuts nanoseconds, where a cast would refuse them.
    if column.type == pb.COLUMN_TYPE_INT64 and pa.types.is_floating(array.type) and (pc.max(pc.abs(array)).as_py() or 0) > 2**53:
        raise ValueError("floats above 2**53 have lost digits; use an integer type")
    return array.cast(wanted) if _kind(array.type) == _kind(wanted) else array


def _array(values: Any) -> Any:
    return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)


def _kind(arrow_type: pa.DataType) -> str:
    types = pa.types
    if types.is_list(arrow_type) or types.is_large_list(arrow_type):
        return "list of text" if types.is_null(arrow_type.value_type) else f"list of {_kind(arrow_type.value_type)}"
    kinds = {
        "number": (types.is_integer, types.is_floating, types.is_decimal),
        "text": (types.is_string, types.is_large_string, types.is_string_view),
        "bytes": (types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary),
        "time": (types.is_timestamp, types.is_date),
    }
    return next((kind for kind, tests in kinds.items() if any(test(arrow_type) for test in tests)), str(arrow_type))


def _moment(value: Any) -> Any:
    if isinstance(value, str):
        value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
    return value


def _vectors(values: Any) -> Any:
    if isinstance(values, np.ndarray) and values.ndim == 2:
        flat = np.ascontiguousarray(values, dtype=np.float32).reshape(-1)
        return pa.FixedSizeListArray.from_arrays(pa.array(flat), values.shape[1])
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    vectors = [None if vector is None else np.asarray(vector, dtype=np.float32) for vector in _objects(values)]
    return pa.array(vectors, pa.large_list(pa.float32()))


def _objects(values: Any) -> Any:
    """The elements, with each of pandas's markers for a missing one as None."""
    if hasattr(values, "isna"):
        return [None if missing else value for value, missing in zip(values, values.isna(), strict=True)]
    return values


def _json_text(values: Any) -> Any:
    """Arrow strings are taken as JSON text already; anything else is a value to serialise."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if _kind(getattr(values.type, "storage_type", values.type)) == "text":
            return values.cast(pa.string())
        values = values.to_pylist()
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_from_numpy)
    return pa.array([None if value is None else encoder.encode(value) for value in _objects(values)], pa.string())


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
