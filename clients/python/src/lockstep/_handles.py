"""What the blocking and the asyncio classes share: where the cluster is, and what a table's columns are."""

from collections.abc import Callable

from ._arrow import Columns
from ._calls import Nodes, Steps, T, call
from ._errors import InvalidArgument
from .v1 import lockstep_pb2 as pb


class ClientHandle:
    _nodes: Nodes


class TableHandle:
    def __init__(self, nodes: Nodes, name: str) -> None:
        self.name = name
        self._nodes = nodes
        self._columns: Columns | None = None
        self._key: list[str] = []

    def __repr__(self) -> str:
        return f"<table {self.name}>"


def described(table: TableHandle) -> Steps[pb.DescribeTableResponse]:
    reply: pb.DescribeTableResponse = yield from call(table._nodes, "DescribeTable", pb.DescribeTableRequest(table=table.name))
    table._columns = {column.name: column for column in reply.definition.columns}
    table._key = list(reply.definition.key)
    return reply


def with_columns(table: TableHandle, send: Callable[[Columns], Steps[T]]) -> Steps[T]:
    """Runs `send` with the table's columns as last seen, and once more if it is refused and they have changed."""
    remembered = table._columns
    if remembered is None:
        yield from described(table)
    try:
        return (yield from send(table._columns or {}))
    except InvalidArgument as refusal:
        if remembered is None or refusal.outcome == "unknown":
            raise
        yield from described(table)
        if table._columns == remembered:
            raise
    return (yield from send(table._columns or {}))
