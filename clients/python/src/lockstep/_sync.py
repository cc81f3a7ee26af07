"""The blocking client."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from . import _admin, _changes, _reads, _writes
from ._calls import DEFAULT_URL, IN_FLIGHT, Emit, Nodes, Receive, Send, Sleep, Steps, T, Together
from ._errors import from_rpc
from ._handles import ClientHandle, TableHandle
from ._results import Changes, Page, Rows

P = ParamSpec("P")
Handle = TypeVar("Handle", bound=ClientHandle | TableHandle)


def _advance(nodes: Nodes, steps: Steps[T]) -> tuple[Emit | None, Any]:
    """Does what `steps` asks for, until it emits an item or returns its result."""
    try:
        step = next(steps)
        while True:
            result: Any = None
            try:
                match step:
                    case Send():
                        result = nodes.start(step)
                    case Receive():
                        result = next(step.stream, None)
                    case Sleep():
                        time.sleep(step.seconds)
                    case Together(operations=[only]):
                        result = [_advance(nodes, only)[1]]
                    case Together():
                        with ThreadPoolExecutor(IN_FLIGHT) as threads:
                            result = [end[1] for end in threads.map(partial(_advance, nodes), step.operations)]
                    case Emit():
                        return step, None
            except grpc.RpcError as failure:
                error = from_rpc(failure, nodes.addresses[getattr(step, "node", 0)])
            else:
                step = steps.send(result)
                continue
            step = steps.throw(error)
    except StopIteration as end:
        return None, end.value


def _blocking(operation: Callable[Concatenate[Handle, P], Steps[T]]) -> Callable[Concatenate[Handle, P], T]:
    @wraps(operation)
    def method(handle: Handle, /, *args: P.args, **kwargs: P.kwargs) -> T:
        returned: T = _advance(handle._nodes, operation(handle, *args, **kwargs))[1]
        return returned

    return method


def _iterating(
    operation: Callable[Concatenate[TableHandle, P], Steps[None]], _item: type[T]
) -> Callable[Concatenate[TableHandle, P], Iterator[T]]:
    @wraps(operation)
    def method(handle: TableHandle, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        steps = operation(handle, *args, **kwargs)
        try:
            while emitted := _advance(handle._nodes, steps)[0]:
                yield emitted.item
        finally:
            steps.close()

    return method


class Table(TableHandle):
    """A table or an alias, by name. Get one from `Client.table`."""

    pages = _iterating(_reads.pages, Page)
    scan = _iterating(_reads.scan, Rows)
    changes = _iterating(_changes.changes, Changes)
    write = _blocking(_writes.write)
    upsert = _blocking(_writes.upsert)
    patch = _blocking(_writes.patch)
    update_where = _blocking(_writes.update_where)
    delete = _blocking(_writes.delete)
    delete_where = _blocking(_writes.delete_where)
    get = _blocking(_reads.get)
    contains = _blocking(_reads.contains)
    query = _blocking(_reads.query)
    queries = _blocking(_reads.queries)
    aggregate = _blocking(_reads.aggregate)
    create = _blocking(_admin.create)
    drop = _blocking(_admin.drop)
    clone = _blocking(_admin.clone)
    rename = _blocking(_admin.rename)
    describe = _blocking(_admin.describe)
    add_column = _blocking(_admin.add_column)
    drop_column = _blocking(_admin.drop_column)
    add_index = _blocking(_admin.add_index)
    drop_index = _blocking(_admin.drop_index)
    set_synonyms = _blocking(_admin.set_synonyms)
    synonyms = _blocking(_admin.synonyms)
    configure = _blocking(_admin.configure)
    wait_indexed = _blocking(_admin.wait_indexed)
    flush = _blocking(_admin.flush)
    compact = _blocking(_admin.compact)
    verify = _blocking(_admin.verify)
    create_snapshot = _blocking(_admin.create_snapshot)
    snapshots = _blocking(_admin.snapshots)
    drop_snapshot = _blocking(_admin.drop_snapshot)
    set_feed = _blocking(_changes.set_feed)
    get_feed = _blocking(_changes.get_feed)
    feeds = _blocking(_changes.feeds)
    drop_feed = _blocking(_changes.drop_feed)
    backup = _blocking(_admin.backup)
    restore = _blocking(_admin.restore)


class Client(ClientHandle):
    """A connection to a cluster, safe to share between threads.

    Give several `urls` for failover. A request that fails as unavailable or overloaded is sent again,
    to the next node, for up to `retry_seconds`. `ca_file` holds the certificates to trust for https.
    """

    def __init__(
        self,
        urls: str | Sequence[str] = DEFAULT_URL,
        *,
        token: str | None = None,
        ca_file: str | Path | None = None,
        retry_seconds: float = 30,
    ) -> None:
        self._nodes = Nodes(grpc, urls, token, ca_file, retry_seconds)

    def table(self, name: str) -> Table:
        """The table need not exist yet: see `Table.create`."""
        return Table(self._nodes, name)

    def close(self) -> None:
        for channel in self._nodes.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    tables = _blocking(_admin.tables)
    set_alias = _blocking(_admin.set_alias)
    drop_alias = _blocking(_admin.drop_alias)
    cluster = _blocking(_admin.cluster)
    events = _blocking(_admin.events)
    remove_node = _blocking(_admin.remove_node)
    backups = _blocking(_admin.backups)
    delete_backup = _blocking(_admin.delete_backup)
