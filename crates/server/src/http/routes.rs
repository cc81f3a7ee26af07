//! Every route under `/v1`. One entry gives a route its handler and its place in the OpenAPI document, so the
//! two cannot disagree about a type.

use futures::future::BoxFuture;
use http::Method;
use lockstep_model::{Error, Result, TableChange};
use lockstep_proto::json::{self, Empty};
use schemars::{Schema, SchemaGenerator};

use super::encode;
use crate::call::{Call, compute};
use crate::operation::{self, Operation};

type Handler = for<'a> fn(&'a Call, &'a [String], &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>>>;

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    /// The fields of the request that go in the query string, since a `GET` has no body. They are whole numbers.
    pub query: &'static [&'static str],
    pub id: &'static str,
    pub summary: &'static str,
    pub operation: &'static Operation,
    pub request: fn(&mut SchemaGenerator) -> Schema,
    pub reply: fn(&mut SchemaGenerator) -> Schema,
    /// Takes the names in the path, and the body.
    pub handle: Handler,
}

/// A handler gives what its reply type is made from: by `From`, or by `new` if it borrows rows.
macro_rules! routes {
    ($(
        #[doc = $summary:literal]
        $id:ident: $method:ident $path:literal $(? $($query:ident)&+)?, $operation:ident, $request:ident => $reply:ident $(with $rows:ident)?,
        |$call:ident, $names:pat_param, $body:pat_param $(, $size:ident)?| $handler:expr;
    )*) => {
        pub static ROUTES: &[Route] = &[$(Route {
            method: Method::$method,
            path: $path,
            query: &[$($(stringify!($query)),+)?],
            id: stringify!($id),
            summary: $summary,
            operation: operation::$operation,
            request: |generator| generator.subschema_for::<json::$request>(),
            reply: |generator| generator.subschema_for::<json::$reply>(),
            handle: |$call, names, body| Box::pin(async move {
                let $names = names else { return Err(Error::internal("a route does not fit its path")) };
                let $body: json::$request = compute(body.len(), || json::parse(body))?;
                $(let $size = body.len();)?
                let reply = $handler;
                encoded!(reply, $reply $(, $rows)?)
            }),
        }),*];
    };
}

macro_rules! encoded {
    ($value:ident, $reply:ident) => {
        encode(&json::$reply::from($value))
    };
    ($values:ident, $reply:ident, rows_of_each) => {
        compute($values.iter().map(|value| value.rows.get_array_memory_size()).sum(), || {
            let rows = $values.iter().map(|value| json::Rows::new(&value.rows));
            encode(&json::$reply::new(&$values, &rows.collect::<Result<Vec<_>>>()?))
        })
    };
    ($value:ident, $reply:ident, $rows:ident) => {
        compute($value.$rows.get_array_memory_size(), || {
            encode(&json::$reply::new(&$value, &json::Rows::new(&$value.$rows)?))
        })
    };
}

routes! {
    /// Gives one page of a scan, or of a text, vector or hybrid search.
    query: POST "/v1/tables/{table}/query", QUERY, QueryRequest => QueryReply with rows,
    |call, [table], body| call.query(table, body.into()).await?;

    /// Applies ops in order. A reply means that a majority has them on disk and that every read sees them.
    write: POST "/v1/tables/{table}/write", WRITE, WriteRequest => WriteReply,
    |call, [table], body, size| {
        call.write(table, body.request_id.as_deref(), |schema| compute(size, || body.to_model(schema))).await?
    };

    /// Reads rows by key.
    get: POST "/v1/tables/{table}/get", GET, GetRequest => GetReply with rows,
    |call, [table], body, size| call.get(table, |schema| compute(size, || body.to_model(schema))).await?;

    /// Tells whether keys are visible, or whether they changed since a snapshot.
    contains: POST "/v1/tables/{table}/contains", CONTAINS, ContainsRequest => ContainsReply,
    |call, [table], body, size| call.contains(table, |schema| compute(size, || body.to_model(schema))).await?;

    /// Answers several queries from one snapshot.
    queries: POST "/v1/tables/{table}/queries", QUERIES, QueriesRequest => QueriesReply with rows_of_each,
    |call, [table], body| call.queries(table, body.into()).await?;

    /// Groups the matching rows and computes exact metrics.
    aggregate: POST "/v1/tables/{table}/aggregate", AGGREGATE, AggregateRequest => AggregateReply with rows,
    |call, [table], body| call.aggregate(table, body.into()).await?;

    /// Deletes the rows that match a filter.
    delete_where: POST "/v1/tables/{table}/delete", WRITE, DeleteRequest => DeleteReply,
    |call, [table], body| call.write(table, body.request_id.as_deref(), |schema| body.to_model(schema)).await?;

    /// Gives one page of the changes since a snapshot.
    changes: POST "/v1/tables/{table}/changes", CHANGES, ChangesRequest => ChangesReply with rows,
    |call, [table], body| call.changes(table, body.try_into()?).await?;

    /// Lists a table's named feeds.
    list_feeds: GET "/v1/tables/{table}/feeds", LIST_FEEDS, Empty => FeedList,
    |call, [table], _| call.list_feeds(table).await?;

    /// Records a consumer's place, and keeps the table's history from there on.
    set_feed: PUT "/v1/tables/{table}/feeds/{feed}", SET_FEED, FeedPlace => Feed,
    |call, [table, name], body| call.set_feed(table, name, body.since.as_deref()).await?;

    /// Gives a consumer's place.
    get_feed: GET "/v1/tables/{table}/feeds/{feed}", GET_FEED, Empty => Feed,
    |call, [table, name], _| call.get_feed(table, name).await?;

    /// Forgets a consumer, and releases the history that it held.
    drop_feed: DELETE "/v1/tables/{table}/feeds/{feed}", DROP_FEED, Empty => Empty,
    |call, [table, name], _| call.drop_feed(table, name).await.map(done)?;

    /// Lists the tables that the caller may read.
    list_tables: GET "/v1/tables", LIST_TABLES, Empty => TableList,
    |call, [], _| call.list_tables().await?;

    /// Creates a table. A repeat succeeds if all that it states is true of the table.
    create_table: PUT "/v1/tables/{table}", CREATE_TABLE, TableDefinition => Empty,
    |call, [table], body| call.create_table(table, body.try_into()?).await.map(done)?;

    /// Gives a table's definition, the state of its indexes and the layout of its replicas.
    describe_table: GET "/v1/tables/{table}", DESCRIBE_TABLE, Empty => TableDescription,
    |call, [table], _| call.describe_table(table).await?;

    /// Changes a table's settings, or begins to split it into more shards.
    configure_table: PATCH "/v1/tables/{table}", ALTER_TABLE, TableSettings => Empty,
    |call, [table], body| call.alter_table(table, body.into()).await.map(done)?;

    /// Drops a table. One created later under the same name inherits nothing.
    drop_table: DELETE "/v1/tables/{table}", DROP_TABLE, Empty => Empty,
    |call, [table], _| call.drop_table(table).await.map(done)?;

    /// Makes an independent table of the same rows and indexes, which shares files until it differs.
    clone_table: POST "/v1/tables/{table}/clone", CLONE_TABLE, TableName => Empty,
    |call, [table], body| call.clone_table(table, &body.table).await.map(done)?;

    /// Changes a table's name.
    rename_table: POST "/v1/tables/{table}/rename", RENAME_TABLE, TableName => Empty,
    |call, [table], body| call.rename_table(table, &body.table).await.map(done)?;

    /// Adds a column, which is NULL in the existing rows.
    add_column: POST "/v1/tables/{table}/columns", ALTER_TABLE, Column => Empty,
    |call, [table], body| call.alter_table(table, TableChange::AddColumn(body.try_into()?)).await.map(done)?;

    /// Drops a column and its indexes.
    drop_column: DELETE "/v1/tables/{table}/columns/{column}", ALTER_TABLE, Empty => Empty,
    |call, [table, name], _| call.alter_table(table, TableChange::DropColumn(name.clone())).await.map(done)?;

    /// Adds an index. Searches may use it at once.
    add_index: POST "/v1/tables/{table}/indexes", ALTER_TABLE, Index => Empty,
    |call, [table], body| call.alter_table(table, TableChange::AddIndex(body.try_into()?)).await.map(done)?;

    /// Drops an index.
    drop_index: DELETE "/v1/tables/{table}/indexes/{index}", ALTER_TABLE, Empty => Empty,
    |call, [table, name], _| call.alter_table(table, TableChange::DropIndex(name.clone())).await.map(done)?;

    /// Replaces a table's synonyms. Searches use them from the moment that it returns.
    set_synonyms: PUT "/v1/tables/{table}/synonyms", ALTER_TABLE, Synonyms => Empty,
    |call, [table], body| call.alter_table(table, TableChange::SetSynonyms(body.synonyms)).await.map(done)?;

    /// Gives a table's synonyms.
    list_synonyms: GET "/v1/tables/{table}/synonyms", DESCRIBE_TABLE, Empty => Synonyms,
    |call, [table], _| call.describe_table(table).await?;

    /// Points a second name at a table, atomically.
    set_alias: PUT "/v1/aliases/{alias}", SET_ALIAS, TableName => Empty,
    |call, [alias], body| call.set_alias(alias, &body.table).await.map(done)?;

    /// Removes an alias and leaves its table.
    drop_alias: DELETE "/v1/aliases/{alias}", DROP_ALIAS, Empty => Empty,
    |call, [alias], _| call.drop_alias(alias).await.map(done)?;

    /// Writes memtables to files. Covers every write acknowledged before the call.
    flush: POST "/v1/tables/{table}/flush", FLUSH, NodeChoice => Empty,
    |call, [table], body| call.flush(table, body.node.as_deref()).await.map(done)?;

    /// Flushes, then rewrites files without their hidden rows.
    compact: POST "/v1/tables/{table}/compact", COMPACT, NodeChoice => Empty,
    |call, [table], body| call.compact(table, body.node.as_deref()).await.map(done)?;

    /// Hashes each replica's logical rows at one log position per shard.
    verify: POST "/v1/tables/{table}/verify", VERIFY, Empty => VerifyReport,
    |call, [table], _| call.verify(table).await?;

    /// Lists a table's named snapshots.
    list_snapshots: GET "/v1/tables/{table}/snapshots", LIST_SNAPSHOTS, Empty => SnapshotList,
    |call, [table], _| call.list_snapshots(table).await?;

    /// Keeps the table's present state readable under a name.
    create_snapshot: PUT "/v1/tables/{table}/snapshots/{snapshot}", CREATE_SNAPSHOT, Empty => Snapshot,
    |call, [table, name], _| call.create_snapshot(table, name).await?;

    /// Releases a named snapshot.
    drop_snapshot: DELETE "/v1/tables/{table}/snapshots/{snapshot}", DROP_SNAPSHOT, Empty => Empty,
    |call, [table, name], _| call.drop_snapshot(table, name).await.map(done)?;

    /// Gives the state of each node, and the replica moves in progress.
    describe_cluster: GET "/v1/cluster", DESCRIBE_CLUSTER, Empty => ClusterStatus,
    |call, [], _| call.describe_cluster().await?;

    /// Lists the newest events of every node that answers.
    list_events: GET "/v1/cluster/events" ? limit, LIST_EVENTS, EventChoice => EventList,
    |call, [], choice| call.list_events(choice.limit).await?;

    /// Moves a node's replicas away, whether it is alive or dead, and then removes it.
    remove_node: DELETE "/v1/cluster/nodes/{node}", REMOVE_NODE, Empty => Empty,
    |call, [node], _| call.remove_node(node).await.map(done)?;

    /// Backs a table up under the server's backup URL, and returns when the backup is complete.
    create_backup: POST "/v1/tables/{table}/backups", CREATE_BACKUP, Empty => Backup,
    |call, [table], _| call.create_backup(table).await?;

    /// Lists the complete backups.
    list_backups: GET "/v1/backups", LIST_BACKUPS, Empty => BackupList,
    |call, [], _| call.list_backups().await?;

    /// Deletes a backup, and the files that no other backup needs.
    delete_backup: DELETE "/v1/backups/{backup}", DELETE_BACKUP, Empty => Empty,
    |call, [backup], _| call.delete_backup(backup).await.map(done)?;

    /// Makes a new table of a backup.
    restore_backup: POST "/v1/backups/{backup}/restore", RESTORE_BACKUP, TableName => Empty,
    |call, [backup], body| call.restore_backup(backup, &body.table).await.map(done)?;
}

fn done((): ()) -> Empty {
    Empty {}
}
