"""The asyncio client: the blocking one's methods, awaited."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from functools import wraps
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


async def _advance(nodes: Nodes, steps: Steps[T]) -> tuple[Emit | None, Any]:
    """Does what `steps` asks for, until it emits an item or returns its result."""
    try:
        step = next(steps)
        while True:
            result: Any = None
            try:
                match step:
                    case Send(method="Scan"):
                        result = nodes.start(step)
                    case Send():
                        result = await nodes.start(step)
                    case Receive():
                        result = await step.stream.read() or None
                    case Sleep():
                        await asyncio.sleep(step.seconds)
                    case Together():
                        result = await _together(nodes, step.operations)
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


async def _together(nodes: Nodes, operations: Sequence[Steps[Any]]) -> list[Any]:
    slots = asyncio.Semaphore(IN_FLIGHT)

    async def run(operation: Steps[Any]) -> Any:
        async with slots:
            return (await _advance(nodes, operation))[1]

    return await asyncio.gather(*map(run, operations))


def _awaitable(operation: Callable[Concatenate[Handle, P], Steps[T]]) -> Callable[Concatenate[Handle, P], Coroutine[Any, Any, T]]:
    @wraps(operation)
    async def method(handle: Handle, /, *args: P.args, **kwargs: P.kwargs) -> T:
        returned: T = (await _advance(handle._nodes, operation(handle, *args, **kwargs)))[1]
        return returned

    return method


def _iterating(
    operation: Callable[Concatenate[TableHandle, P], Steps[None]], _item: type[T]
) -> Callable[Concatenate[TableHandle, P], AsyncIterator[T]]:
    @wraps(operation)
    async def method(handle: TableHandle, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        steps = operation(handle, *args, **kwargs)
        try:
            while emitted := (await _advance(handle._nodes, steps))[0]:
                yield emitted.item
        finally:
            steps.close()

    return method


class AsyncTable(TableHandle):
    """A table or an alias, by name. Get one from `AsyncClient.table`."""

    pages = _iterating(_reads.pages, Page)
    scan = _iterating(_reads.scan, Rows)
    changes = _iterating(_changes.changes, Changes)
    write = _awaitable(_writes.write)
    upsert = _awaitable(_writes.upsert)
    patch = _awaitable(_writes.patch)
    update_where = _awaitable(_writes.update_where)
    delete = _awaitable(_writes.delete)
    delete_where = _awaitable(_writes.delete_where)
    get = _awaitable(_reads.get)
    contains = _awaitable(_reads.contains)
    query = _awaitable(_reads.query)
    queries = _awaitable(_reads.queries)
    aggregate = _awaitable(_reads.aggregate)
    create = _awaitable(_admin.create)
    drop = _awaitable(_admin.drop)
    clone = _awaitable(_admin.clone)
    rename = _awaitable(_admin.rename)
    describe = _awaitable(_admin.describe)
    add_column = _awaitable(_admin.add_column)
    drop_column = _awaitable(_admin.drop_column)
    add_index = _awaitable(_admin.add_index)
    drop_index = _awaitable(_admin.drop_index)
    set_synonyms = _awaitable(_admin.set_synonyms)
    synonyms = _awaitable(_admin.synonyms)
    configure = _awaitable(_admin.configure)
    wait_indexed = _awaitable(_admin.wait_indexed)
    flush = _awaitable(_admin.flush)
    compact = _awaitable(_admin.compact)
    verify = _awaitable(_admin.verify)
    create_snapshot = _awaitable(_admin.create_snapshot)
    snapshots = _awaitable(_admin.snapshots)
    drop_snapshot = _awaitable(_admin.drop_snapshot)
    set_feed = _awaitable(_changes.set_feed)
    get_feed = _awaitable(_changes.get_feed)
    feeds = _awaitable(_changes.feeds)
    drop_feed = _awaitable(_changes.drop_feed)
    backup = _awaitable(_admin.backup)
    restore = _awaitable(_admin.restore)


class AsyncClient(ClientHandle):
    """Like `Client`. Create it inside the event loop that will use it."""

    def __init__(
        self,
        urls: str | Sequence[str] = DEFAULT_URL,
        *,
        token: str | None = None,
        ca_file: str | Path | None = None,
        retry_seconds: float = 30,
    ) -> None:
        self._nodes = Nodes(grpc.aio, urls, token, ca_file, retry_seconds)

    def table(self, name: str) -> AsyncTable:
        """The table need not exist yet: see `AsyncTable.create`."""
        return AsyncTable(self._nodes, name)

    async def close(self) -> None:
        for channel in self._nodes.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    tables = _awaitable(_admin.tables)
    set_alias = _awaitable(_admin.set_alias)
    drop_alias = _awaitable(_admin.drop_alias)
    cluster = _awaitable(_admin.cluster)
    events = _awaitable(_admin.events)
    remove_node = _awaitable(_admin.remove_node)
    backups = _awaitable(_admin.backups)
    delete_backup = _awaitable(_admin.delete_backup)
