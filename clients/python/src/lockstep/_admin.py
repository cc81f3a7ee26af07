"""Changing and inspecting tables, snapshots, backups and the cluster."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from ._calls import Sleep, Steps, call, call_once
from ._definitions import ColumnType, Index, as_dict, column_message, description, index_message, listed
from ._handles import ClientHandle, TableHandle, described
from .v1 import lockstep_pb2 as pb

_POLL_SECONDS = 0.2


class Settings(TypedDict, total=False):
    replicas: int
    history_seconds: int
    """How long a snapshot token or cursor stays readable."""
    auto_compact: bool
    shards: int | None
    """It can only grow. A live table is split in the background."""
    max_shard_bytes: int | None
    """A shard that grows larger is split. None turns that off."""
    expires: str | None
    """A timestamp column: a row is deleted once that time has passed. None turns that off."""


def create(
    table: TableHandle,
    columns: Mapping[str, ColumnType],
    *,
    key: Sequence[str],
    indexes: Sequence[Index] = (),
    shard_by: Sequence[str] = (),
    sequence: str | None = None,
    **settings: Unpack[Settings],
) -> Steps[None]:
    """Creates the table. If it exists, this succeeds as long as all that is stated is true of it."""
    definition = pb.TableDefinition(
        columns=[column_message(name, kind) for name, kind in columns.items()],
        key=listed(key),
        indexes=[index_message(index) for index in indexes],
        shard_by=listed(shard_by),
        sequence=sequence,
        **settings,
    )
    table._columns = None
    yield from call(table._nodes, "CreateTable", pb.CreateTableRequest(table=table.name, definition=definition))


def drop(table: TableHandle) -> Steps[None]:
    yield from call(table._nodes, "DropTable", pb.DropTableRequest(table=table.name), removes=True)


def clone(table: TableHandle, new_name: str) -> Steps[None]:
    """Makes an independent table of the same rows and indexes, which shares files until it differs."""
    yield from call_once(table._nodes, "CloneTable", pb.CloneTableRequest(table=table.name, new_name=new_name))


def rename(table: TableHandle, new_name: str) -> Steps[None]:
    """Changes the table's name. This handle keeps the old one."""
    table._columns = None
    yield from call_once(table._nodes, "RenameTable", pb.RenameTableRequest(table=table.name, new_name=new_name))


def describe(table: TableHandle) -> Steps[dict[str, Any]]:
    """The definition, each index's state, the number of rows and the layout of the replicas."""
    return description((yield from described(table)))


def add_column(table: TableHandle, name: str, kind: ColumnType) -> Steps[None]:
    return _alter(table, pb.AlterTableRequest(add_column=column_message(name, kind)))


def drop_column(table: TableHandle, name: str) -> Steps[None]:
    return _alter(table, pb.AlterTableRequest(drop_column=name), removes=True)


def add_index(table: TableHandle, index: Index) -> Steps[None]:
    """Answers are right as soon as this returns, and fast once the index has been built."""
    return _alter(table, pb.AlterTableRequest(add_index=index_message(index)))


def drop_index(table: TableHandle, name: str) -> Steps[None]:
    return _alter(table, pb.AlterTableRequest(drop_index=name), removes=True)


def set_synonyms(table: TableHandle, groups: Iterable[Sequence[str]]) -> Steps[None]:
    """Replaces the groups of words and phrases that `search` mode takes as equivalent."""
    message = pb.Synonyms(groups=[pb.SynonymGroup(phrases=listed(group)) for group in groups])
    return _alter(table, pb.AlterTableRequest(set_synonyms=message))


def synonyms(table: TableHandle) -> Steps[list[list[str]]]:
    return [list(group.phrases) for group in (yield from described(table)).definition.synonyms.groups]


def configure(table: TableHandle, **settings: Unpack[Settings]) -> Steps[None]:
    """Changes the settings that are given. It does not wait for more `shards`: `describe` has the new number when they are there."""
    message = pb.TableSettings(**settings)
    if "max_shard_bytes" in settings:
        message.max_shard_bytes = settings["max_shard_bytes"] or 0
    if "expires" in settings:
        message.expires = settings["expires"] or ""
    # A server of the first level would pass over these in `settings`, and refuses `configure`.
    is_new = settings.keys() & {"shards", "max_shard_bytes", "expires"}
    return _alter(table, pb.AlterTableRequest(configure=message) if is_new else pb.AlterTableRequest(settings=message))


def _alter(table: TableHandle, request: pb.AlterTableRequest, removes: bool = False) -> Steps[None]:
    request.table, table._columns = table.name, None
    yield from call(table._nodes, "AlterTable", request, removes=removes)


def wait_indexed(table: TableHandle, timeout: float = 600) -> Steps[None]:
    """Returns once no index is building on any replica."""
    deadline = time.monotonic() + timeout
    while not all(index.ready for index in (yield from described(table)).indexes):
        if time.monotonic() > deadline:
            raise TimeoutError(f"an index of {table.name!r} is still building after {timeout} s")
        yield Sleep(_POLL_SECONDS)


def flush(table: TableHandle, *, node: str | None = None) -> Steps[None]:
    yield from call(table._nodes, "Flush", pb.FlushRequest(table=table.name, node=node))


def compact(table: TableHandle, *, node: str | None = None) -> Steps[None]:
    yield from call(table._nodes, "Compact", pb.CompactRequest(table=table.name, node=node))


def verify(table: TableHandle) -> Steps[dict[str, Any]]:
    """Compares the replicas: "status" is "identical", "diverged" or "incomplete"."""
    return as_dict((yield from call(table._nodes, "Verify", pb.VerifyRequest(table=table.name))))


def create_snapshot(table: TableHandle, name: str) -> Steps[dict[str, Any]]:
    """Keeps the table's present state readable as `snapshot=name`."""
    reply = yield from call_once(table._nodes, "CreateSnapshot", pb.CreateSnapshotRequest(table=table.name, name=name))
    return as_dict(reply.snapshot)


def snapshots(table: TableHandle) -> Steps[list[dict[str, Any]]]:
    reply = yield from call(table._nodes, "ListSnapshots", pb.ListSnapshotsRequest(table=table.name))
    return [as_dict(snapshot) for snapshot in reply.snapshots]


def drop_snapshot(table: TableHandle, name: str) -> Steps[None]:
    yield from call(table._nodes, "DropSnapshot", pb.DropSnapshotRequest(table=table.name, name=name), removes=True)


def backup(table: TableHandle) -> Steps[dict[str, Any]]:
    """Backs the table up under the server's backup URL. "backup" in the result is its id."""
    return as_dict((yield from call_once(table._nodes, "CreateBackup", pb.CreateBackupRequest(table=table.name))).backup)


def restore(table: TableHandle, backup: str) -> Steps[None]:
    """Creates this table from a backup."""
    yield from call_once(table._nodes, "RestoreBackup", pb.RestoreBackupRequest(backup=backup, table=table.name))


def tables(client: ClientHandle) -> Steps[list[str]]:
    return [table.name for table in (yield from call(client._nodes, "ListTables", pb.ListTablesRequest())).tables]


def set_alias(client: ClientHandle, alias: str, table: str) -> Steps[None]:
    """Points `alias` at `table`, atomically."""
    yield from call(client._nodes, "SetAlias", pb.SetAliasRequest(alias=alias, table=table))


def drop_alias(client: ClientHandle, alias: str) -> Steps[None]:
    yield from call(client._nodes, "DropAlias", pb.DropAliasRequest(alias=alias), removes=True)


def cluster(client: ClientHandle) -> Steps[dict[str, Any]]:
    """Each node's state, the number of replica moves in progress, the feature level, and warnings about tables."""
    reply = yield from call(client._nodes, "DescribeCluster", pb.DescribeClusterRequest())
    # A server of the first level names none.
    return as_dict(reply) | {"feature_level": reply.feature_level or 1}


def events(client: ClientHandle, limit: int | None = None) -> Steps[list[dict[str, Any]]]:
    """The newest events of every node that answers, newest first: `limit` of them, or 1,000."""
    reply = yield from call(client._nodes, "ListEvents", pb.ListEventsRequest(limit=limit))
    return [as_dict(event) for event in reply.events]


def remove_node(client: ClientHandle, name: str) -> Steps[None]:
    """Moves a node's replicas away, and then removes it."""
    yield from call(client._nodes, "RemoveNode", pb.RemoveNodeRequest(name=name), removes=True)


def backups(client: ClientHandle) -> Steps[list[dict[str, Any]]]:
    return [as_dict(backup) for backup in (yield from call(client._nodes, "ListBackups", pb.ListBackupsRequest())).backups]


def delete_backup(client: ClientHandle, backup: str) -> Steps[None]:
    yield from call(client._nodes, "DeleteBackup", pb.DeleteBackupRequest(backup=backup), removes=True)
