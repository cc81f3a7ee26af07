"""What reads and writes give back."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ._arrow import decode
from ._definitions import as_dict
from ._values import plain
from .v1 import lockstep_pb2 as pb

if TYPE_CHECKING:
    import pandas
    import polars


class Rows:
    """Rows from one snapshot. They iterate and index as dictionaries, and convert to any frame."""

    def __init__(self, arrow: pa.Table, snapshot: str) -> None:
        self._arrow = arrow
        self.snapshot = snapshot
        """A token for the state that was read."""

    def __len__(self) -> int:
        return len(self._arrow)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._dicts)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return self._dicts[number]

    def __repr__(self) -> str:
        return f"<{len(self)} rows of {', '.join(self._arrow.column_names)}>"

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._arrow.__arrow_c_stream__(requested_schema)

    def to_arrow(self) -> pa.Table:
        return self._arrow

    def to_pandas(self) -> "pandas.DataFrame":
        """JSON columns hold Python objects. Integer columns with NULLs keep every digit, as `Int64`."""
        import pandas

        frame = self._json_as_text().to_pandas()
        for name, column in zip(self._arrow.column_names, self._arrow.columns, strict=True):
            if _is_json(column.type):
                frame[name] = pandas.Series(_cells(column), dtype=object)
            elif column.type == pa.int64() and column.null_count:
                frame[name] = pandas.array(column.to_pylist(), dtype="Int64")
        return frame

    def to_polars(self) -> "polars.DataFrame":
        """JSON columns hold JSON text."""
        import polars

        return polars.DataFrame(self._json_as_text())

    def to_numpy(self, column: str) -> np.ndarray[Any, Any]:
        """One column. A vector column gives a matrix, in which a NULL vector is a row of NaN."""
        array = self._arrow[column].combine_chunks()
        if not pa.types.is_fixed_size_list(array.type):
            return np.asarray(array.to_numpy(zero_copy_only=False))
        width = array.type.list_size
        matrix = np.full((len(array), width), np.nan, dtype=np.float32)
        matrix[array.is_valid().to_numpy(zero_copy_only=False)] = array.flatten().to_numpy().reshape(-1, width)
        return matrix

    @cached_property
    def _dicts(self) -> list[dict[str, Any]]:
        names = self._arrow.column_names
        return [dict(zip(names, row, strict=True)) for row in zip(*map(_cells, self._arrow.columns), strict=True)]

    def _json_as_text(self) -> pa.Table:
        columns = [column.cast(pa.string()) if _is_json(column.type) else column for column in self._arrow.columns]
        return pa.table(columns, names=self._arrow.column_names)


def _is_json(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.JsonType)


def _cells(column: pa.ChunkedArray) -> list[Any]:
    cells: list[Any] = column.to_pylist()
    return [None if text is None else json.loads(text) for text in cells] if _is_json(column.type) else cells


def _counts(facet: pb.FacetCounts) -> list[tuple[Any, int]]:
    ranges = [((plain(getattr(one, "from")), plain(one.to)), one.count) for one in facet.ranges]
    return ranges or [(plain(one.value), one.count) for one in facet.counts]


class Page(Rows):
    """One page of a query."""

    def __init__(self, reply: pb.QueryResponse) -> None:
        super().__init__(decode(reply.rows), reply.snapshot)
        self.cursor: str | None = reply.cursor or None
        """Pass it with the same query for the next page. None once nothing is left."""
        self.total: int | None = reply.total if reply.HasField("total") else None
        """The number of matches, if `count` was set."""
        self.facets = {facet.name or facet.column: _counts(facet) for facet in reply.facets}
        """For each facet, (value, count) with the most frequent first; for one with bounds, ((from, to), count) in order."""
        self.highlights: list[dict[str, dict[str, Any]]] = [
            {name: {"text": one.text, "matches": [(m.start, m.end) for m in one.matches]} for name, one in row.columns.items()}
            for row in reply.highlights.rows
        ]
        """For each row and highlighted column, a snippet and the slices of it that match."""
        self.plan = [as_dict(shard) for shard in reply.plan.shards]
        """What each shard did, if `explain` was set."""


class Change(NamedTuple):
    kind: Literal["upsert", "delete"]
    row: dict[str, Any]
    """Every column, or for a delete only the key; and `_version`."""


class Changes:
    """One page of the change feed. It iterates as a `Change` for each, in the order in which to apply them."""

    def __init__(self, reply: pb.ChangesResponse) -> None:
        self.next: str = reply.next
        """The `since` from which to go on after this page."""
        self.more: bool = reply.more
        """If False, a copy now equals the table at the snapshot whose token is `next`."""
        self.rows = Rows(decode(reply.rows), reply.next)
        """One for each change, to convert to a frame. A delete is NULL outside its key."""
        self.deleted = list(reply.deleted)
        """For each of `rows`, whether it is a delete."""
        self._delete_fields = [*reply.key, "_version"]

    def __len__(self) -> int:
        return len(self.deleted)

    def __iter__(self) -> Iterator[Change]:
        for row, is_delete in zip(self.rows, self.deleted, strict=True):
            yield Change("delete", {name: row[name] for name in self._delete_fields}) if is_delete else Change("upsert", row)

    def __repr__(self) -> str:
        return f"<{len(self)} changes>"


@dataclass
class WriteResult:
    statuses: list[str] = field(default_factory=list)
    """For each op: "applied", "aborted", "conflict", "not_found" or "stale"."""
    versions: list[int | None] = field(default_factory=list)
    """For each op that was applied to a key, the key's new `_version`."""
    deleted: int = 0
    """The rows that `DeleteWhere` ops deleted."""
    after: str | None = None
    """A token for a read's `after`. None if the rows took several requests, which no one token covers."""
    updated: int = 0
    """The rows that `UpdateWhere` ops updated."""
