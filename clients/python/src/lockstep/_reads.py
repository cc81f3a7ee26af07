"""Reads: by key, by query, by page and by stream."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ._arrow import Columns, Data, by_column, decode, encode, to_table
from ._calls import Emit, Receive, Retries, Send, Steps, call
from ._definitions import enum_value, listed
from ._errors import InvalidArgument, LockstepError, Unavailable
from ._handles import TableHandle, with_columns
from ._results import Page, Rows
from ._values import message, parameters
from .v1 import lockstep_pb2 as pb


@dataclass(frozen=True)
class Text:
    """A `query` with its options, or else the parts `must`, `should` and `must_not`. Double quotes mark a phrase."""

    query: str = ""
    _: KW_ONLY
    columns: Sequence[str] = ()
    operator: Literal["or", "and"] = "or"
    weights: Mapping[str, float] = field(default_factory=dict)
    prefix: bool = False
    mode: Literal["bm25", "search"] = "bm25"
    """`search` is for what a person types into a box: exact matches first, typos, `-word` and `+word`."""
    typos: bool | None = None
    must: "Sequence[str | Text]" = ()
    should: "Sequence[str | Text]" = ()
    must_not: "Sequence[str | Text]" = ()
    minimum_should_match: int | None = None
    boost: float | None = None
    statistics: str | None = None
    """A filter, with the query's `params`. Only its rows match, and they are scored as if there were no others."""


@dataclass(frozen=True)
class Near:
    """A vector search with its options. In place of `vector`, `like` gives the key of the row whose vector to use."""

    vector: ArrayLike = ()
    _: KW_ONLY
    column: str | None = None
    k: int | None = None
    exact: bool = False
    effort: float | None = None
    overfetch: float | None = None
    like: Mapping[str, Any] | None = None
    max_distance: float | None = None


@dataclass(frozen=True)
class Fusion:
    """How a hybrid search weighs its two lists."""

    method: Literal["rrf", "linear"] = "rrf"
    _: KW_ONLY
    text: float = 1
    vector: float = 1


@dataclass(frozen=True)
class Facet:
    """A facet with its options. `filter` replaces the query's, and `bounds` counts ranges in place of values."""

    column: str
    _: KW_ONLY
    name: str | None = None
    filter: str | None = None
    bounds: Sequence[Any] = ()
    limit: int | None = None


Order = Sequence[str | tuple[str, Literal["asc", "desc"]]]


class ReadOptions(TypedDict, total=False):
    consistency: Literal["linearizable", "local"]
    after: str | None
    """A token: read something at least as new."""
    snapshot: str | None
    """A token or a snapshot's name: read exactly then."""
    replica: str | None
    """A node's name: read there."""


class FilterOptions(ReadOptions, total=False):
    filter: str | None
    """A SQL boolean expression, with `$name` for each of `params`."""
    params: Mapping[str, Any] | None


class QueryOptions(FilterOptions, total=False):
    text: str | Text | None
    near: ArrayLike | Near | None
    score: str | None
    """An expression over columns, `_score` and `_distance`. It becomes `_score`."""
    fusion: Fusion | None
    order_by: Order
    collapse: str | tuple[str, int] | None
    """Keeps the best row, or that many, of each value of a column."""
    select: Sequence[str] | None
    limit: int
    offset: int
    cursor: str | None
    count: bool
    facets: Sequence[str | Facet] | Mapping[str, int]
    """Columns, or columns with the number of values to give for each."""
    highlight: Sequence[str] | bool
    explain: bool


def get(
    table: TableHandle, keys: Data, *, select: Sequence[str] | None = None, **options: Unpack[ReadOptions]
) -> Steps[list[dict[str, Any] | None]]:
    """For each key its row, or None."""
    request = pb.GetRequest(table=table.name, select=_selected(select), options=_read_options(options, ReadOptions))
    reply = yield from _call_with_keys(table, "Get", request, keys)
    rows = iter(Rows(decode(reply.rows), ""))
    return [next(rows) if found else None for found in reply.found]


def contains(table: TableHandle, keys: Data, *, since: str | None = None, **options: Unpack[ReadOptions]) -> Steps[list[bool]]:
    """Whether each key is visible; with `since`, whether it was written or deleted after that snapshot."""
    request = pb.ContainsRequest(table=table.name, since=since, options=_read_options(options, ReadOptions))
    return list((yield from _call_with_keys(table, "Contains", request, keys)).contains)


def query(table: TableHandle, **options: Unpack[QueryOptions]) -> Steps[Page]:
    """One page of a scan, or of a search by `text`, by `near`, or by both."""
    return Page((yield from call(table._nodes, "Query", _query(table.name, options))))


def queries(table: TableHandle, queries: Sequence[QueryOptions], **options: Unpack[ReadOptions]) -> Steps[list[Page]]:
    """A page for each of `queries`, all from one snapshot. Each is a dictionary of the arguments of `query`."""
    requests = [_query("", one) for one in queries]
    request = pb.QueriesRequest(table=table.name, queries=requests, options=_read_options(options, ReadOptions))
    return [Page(reply) for reply in (yield from call(table._nodes, "Queries", request)).results]


def pages(table: TableHandle, **options: Unpack[QueryOptions]) -> Steps[None]:
    """Every page of a query, `limit` rows at a time, all from the first page's snapshot."""
    if options.get("limit") == 0:
        raise InvalidArgument("pages of 0 rows would never end")
    while True:
        page = yield from query(table, **options)
        yield Emit(page)
        if page.cursor is None:
            return
        options["cursor"] = page.cursor


def scan(table: TableHandle, *, select: Sequence[str] | None = None, **options: Unpack[FilterOptions]) -> Steps[None]:
    """Every matching row of one snapshot in key order, in chunks. It goes on through another node if one fails."""
    nodes = table._nodes
    request = pb.ScanRequest(
        table=table.name,
        filter=options.get("filter"),
        params=parameters(options.get("params")),
        select=_selected(select),
        options=_read_options(options, FilterOptions),
    )
    retries = None
    while True:
        node = nodes.current
        stream = yield Send(node, "Scan", request)
        try:
            while reply := (yield Receive(node, stream)):
                yield Emit(Rows(decode(reply.rows), reply.snapshot))
                if not reply.cursor:
                    return
                request.cursor, retries = reply.cursor, None
            raise Unavailable(f"{nodes.addresses[node]}: the scan ended before its last row")
        except LockstepError as error:
            retries = retries or Retries(nodes)
            yield from retries.after(error, node)
        finally:
            stream.cancel()


def aggregate(
    table: TableHandle,
    metrics: Sequence[str],
    *,
    group_by: Sequence[str] = (),
    text: str | Text | None = None,
    order_by: Order = (),
    limit: int | None = None,
    **options: Unpack[FilterOptions],
) -> Steps[Rows]:
    """Exact `metrics`, such as "count(*)" or "sum(price)", for each group of the matching rows."""
    request = pb.AggregateRequest(
        table=table.name,
        filter=options.get("filter"),
        params=parameters(options.get("params")),
        text=_text(text),
        group_by=listed(group_by),
        metrics=listed(metrics),
        order_by=[_order(column) for column in listed(order_by)],
        limit=limit,
        options=_read_options(options, FilterOptions),
    )
    reply = yield from call(table._nodes, "Aggregate", request)
    return Rows(decode(reply.rows), reply.snapshot)


def _query(table: str, options: QueryOptions) -> pb.QueryRequest:
    highlight = options.get("highlight")
    collapse = options.get("collapse")
    column, rows = (collapse, None) if isinstance(collapse, str | None) else collapse
    return pb.QueryRequest(
        table=table,
        text=_text(options.get("text")),
        vector=_near(options.get("near")),
        filter=options.get("filter"),
        params=parameters(options.get("params")),
        score=options.get("score"),
        fusion=_fusion(options.get("fusion")),
        collapse=None if column is None else pb.Collapse(column=column, rows=rows),
        order_by=[_order(column) for column in listed(options.get("order_by", ()))],
        count=options.get("count", False),
        facets=_facets(options.get("facets", ())),
        highlight=_selected(() if highlight is True else highlight or None),
        select=_selected(options.get("select")),
        limit=options.get("limit"),
        offset=options.get("offset", 0),
        cursor=options.get("cursor"),
        explain=options.get("explain", False),
        options=_read_options(options, QueryOptions),
    )


def _fusion(fusion: Fusion | None) -> pb.Fusion | None:
    if fusion is None:
        return None
    return pb.Fusion(method=enum_value(pb.FusionMethod, fusion.method), text=fusion.text, vector=fusion.vector)


def _facets(facets: Sequence[str | Facet] | Mapping[str, int]) -> list[pb.Facet]:
    if isinstance(facets, Mapping):
        return [pb.Facet(column=column, limit=limit) for column, limit in facets.items()]
    return [_facet(Facet(one) if isinstance(one, str) else one) for one in listed(facets)]


def _facet(facet: Facet) -> pb.Facet:
    bounds = [message("bounds", bound) for bound in facet.bounds]
    return pb.Facet(column=facet.column, name=facet.name, filter=facet.filter, bounds=bounds, limit=facet.limit)


def _call_with_keys(table: TableHandle, method: str, request: pb.GetRequest | pb.ContainsRequest, keys: Data) -> Steps[Any]:
    data = by_column(keys)

    def send(columns: Columns) -> Steps[Any]:
        request.keys = encode(to_table(data, columns))
        return call(table._nodes, method, request)

    return with_columns(table, send)


def _read_options(options: ReadOptions, allowed: type) -> pb.ReadOptions:
    if unknown := options.keys() - allowed.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return pb.ReadOptions(
        consistency=enum_value(pb.Consistency, options.get("consistency")),
        after=options.get("after"),
        snapshot=options.get("snapshot"),
        replica=options.get("replica"),
    )


def _selected(names: Sequence[str] | None) -> pb.ColumnNames | None:
    return None if names is None else pb.ColumnNames(names=listed(names))


def _text(text: str | Text | None) -> pb.TextQuery | None:
    return None if text is None else _text_part(text)


def _text_part(text: str | Text) -> pb.TextQuery:
    text = Text(text) if isinstance(text, str) else text
    part = pb.TextQuery(
        query=text.query,
        columns=listed(text.columns),
        operator=enum_value(pb.Operator, text.operator),
        weights=text.weights,
        prefix=text.prefix,
        mode=enum_value(pb.TextMode, text.mode),
        must=map(_text_part, listed(text.must)),
        should=map(_text_part, listed(text.should)),
        must_not=map(_text_part, listed(text.must_not)),
        minimum_should_match=text.minimum_should_match,
        boost=text.boost,
        statistics=text.statistics,
    )
    if text.typos is not None:
        part.typos = text.typos
    return part


def _near(near: ArrayLike | Near | None) -> pb.VectorQuery | None:
    if near is None:
        return None
    near = near if isinstance(near, Near) else Near(near)
    vector = np.asarray(near.vector, dtype=np.float32)
    if vector.ndim != 1:
        raise InvalidArgument(f"near must be one vector, not an array of shape {vector.shape}")
    return pb.VectorQuery(
        near=vector.tolist(),
        like=parameters(near.like),
        column=near.column,
        k=near.k,
        exact=near.exact,
        effort=near.effort,
        overfetch=near.overfetch,
        max_distance=near.max_distance,
    )


def _order(column: str | tuple[str, str]) -> pb.OrderBy:
    name, direction = (column, "asc") if isinstance(column, str) else column
    if direction not in ("asc", "desc"):
        raise InvalidArgument(f'order_by {name!r}: the direction is "asc" or "desc", not {direction!r}')
    return pb.OrderBy(column=name, descending=direction == "desc")
