//! The `lockstep.v1.Lockstep` service: each method converts its message and makes one [`Call`].

use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use lockstep_model::{self as model, Result};
use lockstep_proto::to_status;
use lockstep_proto::v1::{self, lockstep_server::Lockstep};
use tonic::{Request, Response, Status};
use tracing::{Instrument, Span};

use crate::call::{Call, ChangeStream, compute};

/// Holds nothing: the gate puts a [`Call`] in each request's extensions.
pub struct Service;

type Chunks = BoxStream<'static, Result<v1::ScanResponse, Status>>;
type ChangePages = BoxStream<'static, Result<v1::ChangesResponse, Status>>;

macro_rules! methods {
    ($($name:ident($call:ident, $request:tt: $input:ident) -> $output:ty $body:block)*) => {
        #[tonic::async_trait]
        impl Lockstep for Service {
            type ScanStream = Chunks;
            type StreamChangesStream = ChangePages;

            $(async fn $name(&self, request: Request<v1::$input>) -> Result<Response<$output>, Status> {
                async fn run($call: &Arc<Call>, #[allow(unused_mut)] mut $request: v1::$input) -> Result<$output> $body

                let (_, mut extensions, message) = request.into_parts();
                let call: Arc<Call> = extensions.remove().ok_or_else(|| Status::internal("the gate was bypassed"))?;
                run(&call, message).await.map(Response::new).map_err(|error| to_status(call.redact(error)))
            })*
        }
    };
}

/// Takes the table's name out of a message, and converts the rest.
macro_rules! split {
    ($request:ident $(. $rows:ident)? => $model:ident) => {{
        let (table, bytes) = (std::mem::take(&mut $request.table), [$($request.$rows.len())?].iter().sum());
        (table, compute(bytes, || model::$model::try_from($request))?)
    }};
}

methods! {
    write(call, request: WriteRequest) -> v1::WriteResponse {
        let (table, write) = split!(request.rows => WriteRequest);
        Ok(call.write(&table, write.request_id.as_deref(), |_| Ok(write.clone())).await?.into())
    }

    get(call, request: GetRequest) -> v1::GetResponse {
        let (table, get) = split!(request.keys => GetRequest);
        let reply = call.get(&table, |_| Ok(get.clone())).await?;
        compute(reply.rows.get_array_memory_size(), || reply.try_into())
    }

    contains(call, request: ContainsRequest) -> v1::ContainsResponse {
        let (table, contains) = split!(request.keys => ContainsRequest);
        Ok(v1::ContainsResponse { contains: call.contains(&table, |_| Ok(contains.clone())).await? })
    }

    query(call, request: QueryRequest) -> v1::QueryResponse {
        let (table, query) = split!(request => QueryRequest);
        let reply = call.query(&table, query).await?;
        compute(reply.rows.get_array_memory_size(), || reply.try_into())
    }

    queries(call, request: QueriesRequest) -> v1::QueriesResponse {
        let (table, batch) = split!(request => QueryBatch);
        let replies = call.queries(&table, batch).await?;
        compute(replies.iter().map(|reply| reply.rows.get_array_memory_size()).sum(), || replies.try_into())
    }

    aggregate(call, request: AggregateRequest) -> v1::AggregateResponse {
        let (table, aggregate) = split!(request => AggregateRequest);
        let reply = call.aggregate(&table, aggregate).await?;
        compute(reply.rows.get_array_memory_size(), || reply.try_into())
    }

    scan(call, request: ScanRequest) -> Chunks {
        let (table, scan) = split!(request => ScanRequest);
        Ok(chunks(call.scan(&table, scan).await?))
    }

    changes(call, request: ChangesRequest) -> v1::ChangesResponse {
        let (table, changes) = split!(request => ChangesRequest);
        encode_changes(call.changes(&table, changes).await?)
    }

    stream_changes(call, request: StreamChangesRequest) -> ChangePages {
        let (first, rest) = call.stream_changes(request.table, request.since, request.limit).await?;
        Ok(change_pages(encode_changes(first)?, rest))
    }

    set_feed(call, request: SetFeedRequest) -> v1::SetFeedResponse {
        let feed = call.set_feed(&request.table, &request.name, request.since.as_deref()).await?;
        Ok(v1::SetFeedResponse { feed: Some(feed.into()) })
    }

    get_feed(call, request: GetFeedRequest) -> v1::GetFeedResponse {
        Ok(v1::GetFeedResponse { feed: Some(call.get_feed(&request.table, &request.name).await?.into()) })
    }

    list_feeds(call, request: ListFeedsRequest) -> v1::ListFeedsResponse {
        Ok(v1::ListFeedsResponse { feeds: all(call.list_feeds(&request.table).await?) })
    }

    drop_feed(call, request: DropFeedRequest) -> v1::DropFeedResponse {
        call.drop_feed(&request.table, &request.name).await.map(empty)
    }

    create_table(call, request: CreateTableRequest) -> v1::CreateTableResponse {
        let (table, spec) = split!(request => TableSpec);
        call.create_table(&table, spec).await.map(empty)
    }

    describe_table(call, request: DescribeTableRequest) -> v1::DescribeTableResponse {
        Ok(call.describe_table(&request.table).await?.into())
    }

    list_tables(call, _request: ListTablesRequest) -> v1::ListTablesResponse {
        Ok(v1::ListTablesResponse { tables: all(call.list_tables().await?) })
    }

    alter_table(call, request: AlterTableRequest) -> v1::AlterTableResponse {
        let (table, change) = split!(request => TableChange);
        call.alter_table(&table, change).await.map(empty)
    }

    drop_table(call, request: DropTableRequest) -> v1::DropTableResponse {
        call.drop_table(&request.table).await.map(empty)
    }

    clone_table(call, request: CloneTableRequest) -> v1::CloneTableResponse {
        call.clone_table(&request.table, &request.new_name).await.map(empty)
    }

    rename_table(call, request: RenameTableRequest) -> v1::RenameTableResponse {
        call.rename_table(&request.table, &request.new_name).await.map(empty)
    }

    set_alias(call, request: SetAliasRequest) -> v1::SetAliasResponse {
        call.set_alias(&request.alias, &request.table).await.map(empty)
    }

    drop_alias(call, request: DropAliasRequest) -> v1::DropAliasResponse {
        call.drop_alias(&request.alias).await.map(empty)
    }

    flush(call, request: FlushRequest) -> v1::FlushResponse {
        call.flush(&request.table, request.node.as_deref()).await.map(empty)
    }

    compact(call, request: CompactRequest) -> v1::CompactResponse {
        call.compact(&request.table, request.node.as_deref()).await.map(empty)
    }

    verify(call, request: VerifyRequest) -> v1::VerifyResponse {
        Ok(call.verify(&request.table).await?.into())
    }

    create_snapshot(call, request: CreateSnapshotRequest) -> v1::CreateSnapshotResponse {
        let snapshot = call.create_snapshot(&request.table, &request.name).await?;
        Ok(v1::CreateSnapshotResponse { snapshot: Some(snapshot.into()) })
    }

    list_snapshots(call, request: ListSnapshotsRequest) -> v1::ListSnapshotsResponse {
        Ok(v1::ListSnapshotsResponse { snapshots: all(call.list_snapshots(&request.table).await?) })
    }

    drop_snapshot(call, request: DropSnapshotRequest) -> v1::DropSnapshotResponse {
        call.drop_snapshot(&request.table, &request.name).await.map(empty)
    }

    describe_cluster(call, _request: DescribeClusterRequest) -> v1::DescribeClusterResponse {
        Ok(call.describe_cluster().await?.into())
    }

    list_events(call, request: ListEventsRequest) -> v1::ListEventsResponse {
        Ok(v1::ListEventsResponse { events: all(call.list_events(request.limit).await?) })
    }

    remove_node(call, request: RemoveNodeRequest) -> v1::RemoveNodeResponse {
        call.remove_node(&request.name).await.map(empty)
    }

    create_backup(call, request: CreateBackupRequest) -> v1::CreateBackupResponse {
        Ok(v1::CreateBackupResponse { backup: Some(call.create_backup(&request.table).await?.into()) })
    }

    list_backups(call, _request: ListBackupsRequest) -> v1::ListBackupsResponse {
        Ok(v1::ListBackupsResponse { backups: all(call.list_backups().await?) })
    }

    delete_backup(call, request: DeleteBackupRequest) -> v1::DeleteBackupResponse {
        call.delete_backup(&request.backup).await.map(empty)
    }

    restore_backup(call, request: RestoreBackupRequest) -> v1::RestoreBackupResponse {
        call.restore_backup(&request.backup, &request.table).await.map(empty)
    }
}

fn empty<T: Default>((): ()) -> T {
    T::default()
}

fn all<A, B: From<A>>(items: Vec<A>) -> Vec<B> {
    items.into_iter().map(B::from).collect()
}

/// Reads a chunk only when the client has room for it.
fn chunks(scan: lockstep_node::Scan) -> Chunks {
    let span = Span::current();
    let next = move |mut scan: lockstep_node::Scan| {
        let step = async move {
            let Some(chunk) = scan.next().await? else { return Ok(None) };
            Ok(Some((compute(chunk.rows.get_array_memory_size(), || chunk.try_into())?, scan)))
        };
        step.instrument(span.clone())
    };
    stream::try_unfold(scan, next).map(|chunk| chunk.map_err(to_status)).boxed()
}

fn encode_changes(page: model::ChangesReply) -> Result<v1::ChangesResponse> {
    compute(page.rows.get_array_memory_size(), || page.try_into())
}

/// Reads a page only when the client has room for it.
fn change_pages(first: v1::ChangesResponse, rest: ChangeStream) -> ChangePages {
    let next = async |mut rest: ChangeStream| {
        let (page, _claim) = rest.next().await?;
        Ok(Some((encode_changes(page)?, rest)))
    };
    stream::iter([Ok(first)]).chain(stream::try_unfold(rest, next)).map(|page| page.map_err(to_status)).boxed()
}
