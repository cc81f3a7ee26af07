//! Answers one step of a read on this node's replica, for a coordinator here or on another node.
//!
//! Invariant: a step is answered only under the schema version that it was planned for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use lockstep_model::{Error, Position, SchemaVersion, ShardId, TableId, codec};
use lockstep_shard::query::{ShardRead, ShardReply};
use lockstep_shard::{ReadError, Reader, View};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tracing::Instrument;

use super::attempt::{Failure, Step};
use super::compute;
use super::leases::LeaseId;
use crate::Node;
use crate::replica::Replica;

/// Looking up this many keys takes less time than handing them to another thread.
const INLINE_KEYS: usize = 32;
const INLINE_MESSAGE_BYTES: usize = 256 << 10;
const QUICK_SEARCH: Duration = Duration::from_millis(2);
const SCHEMA_PATIENCE: Duration = Duration::from_millis(500);

/// Which rows a step reads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Moment {
    pub table: TableId,
    pub schema: SchemaVersion,
    pub shard: ShardId,
    /// First catch up with everything that the leader has committed.
    pub linearizable: bool,
    /// First apply this position.
    pub floor: Position,
    /// Read at this position instead of the latest.
    pub exactly: Option<Position>,
    /// Keeps the rows readable here between the steps of a long scan.
    pub lease: Option<LeaseId>,
    /// How long the replica may take to catch up.
    pub patience: Duration,
}

/// A replica's rows at one position, held for a coordinator on the same node.
#[derive(Clone)]
pub(super) struct Opened {
    replica: Arc<Replica>,
    reader: Reader,
}

pub(crate) async fn serve_peer(node: Node, request: Bytes) -> Bytes {
    let answer = async {
        let large = request.len() > INLINE_MESSAGE_BYTES;
        let (moment, read): (Moment, ShardRead) = compute(large, || codec::decode(&request))?;
        let opened = Opened::at(&node, &moment).await?;
        Ok((opened.position(), opened.read(&node, &moment, Arc::new(read)).await?))
    };
    let answer: Step<(Position, ShardReply)> = answer.await;
    let large = matches!(answer, Ok((_, ShardReply::Chunk(_) | ShardReply::Groups(_))));
    compute(large, || codec::encode(&answer)).into()
}

impl Opened {
    pub async fn at(node: &Node, moment: &Moment) -> Step<Self> {
        let leases = &node.coordinator().leases;
        if let Some(held) = moment.lease.and_then(|lease| leases.renew(lease, moment.shard)) {
            return Ok(held);
        }
        let replica = node.replica(moment.table, moment.shard);
        let outage = || node.outage(moment.table, moment.shard).unwrap_or_else(|| "its replica is not running".into());
        let replica = replica.ok_or_else(|| Failure::unavailable(outage()))?;
        let caught_up = timeout(moment.patience, catch_up(node, &replica, moment)).await;
        let view = caught_up
            .map_err(|_| Failure::unavailable("its replica has no leader with a majority, or is behind"))??;
        let reader = match moment.exactly {
            Some(position) => view.at(position).map_err(|error| failure(&replica, error))?,
            None => view.latest().map_err(|error| failure(&replica, error))?,
        };
        let opened = Self { replica, reader };
        if let Some(lease) = moment.lease {
            leases.hold(lease, moment.shard, opened.clone());
        }
        Ok(opened)
    }

    pub fn position(&self) -> Position {
        self.reader.position()
    }

    pub async fn read(&self, node: &Node, moment: &Moment, read: Arc<ShardRead>) -> Step<ShardReply> {
        let span = tracing::debug_span!("shard.read", shard = moment.shard.0, node = node.name());
        let reply = if is_quick(&read) {
            span.in_scope(|| self.reader.read(&read))
        } else {
            self.read_where_it_is_quickest(node, read).instrument(span).await
        };
        if let (Some(lease), Ok(ShardReply::Chunk(chunk))) = (moment.lease, &reply)
            && chunk.last
        {
            node.coordinator().leases.release(lease, moment.shard);
        }
        reply.map_err(|error| failure(&self.replica, error))
    }

    /// Waking another thread takes as long as a brief search. But one that waits for the disk would hold up this
    /// thread's other tasks, so searches stay here only while the last one was quick.
    async fn read_where_it_is_quickest(&self, node: &Node, read: Arc<ShardRead>) -> Result<ShardReply, ReadError> {
        let ShardRead::Search(search) = &*read else { return self.read_on_a_search_thread(node, read).await };
        let (was_quick, started) = (&node.coordinator().last_search_was_quick, Instant::now());
        let brief = if was_quick.load(Relaxed) { self.reader.search_if_brief(search)? } else { None };
        let reply = match brief {
            Some(reply) => reply,
            None => self.read_on_a_search_thread(node, read).await?,
        };
        was_quick.store(started.elapsed() < QUICK_SEARCH, Relaxed);
        Ok(reply)
    }

    async fn read_on_a_search_thread(&self, node: &Node, read: Arc<ShardRead>) -> Result<ShardReply, ReadError> {
        let turn = node.coordinator().searches.clone().acquire_owned().await;
        let abandoned = CancelOnDrop::default();
        let reader = self.reader.clone().with_cancel(abandoned.0.clone());
        let search = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            reader.read(&read)
        });
        search.await.map_err(|error| Error::internal(format!("a search failed: {error}")))?
    }
}

async fn catch_up(node: &Node, replica: &Replica, moment: &Moment) -> Step<Arc<View>> {
    if moment.linearizable {
        replica.read_barrier().await.map_err(Failure::Passing)?;
    }
    replica.wait_position(moment.floor).await.map_err(Failure::Passing)?;
    let mut view = replica.shard().view();
    if !view.is_dropped() && view.table().is_none_or(|table| table.version < moment.schema) {
        // The change has not reached this replica, and perhaps not its log either.
        let update = async {
            node.publish_schema(moment.table).await?;
            replica.read_barrier().await
        };
        if let Ok(Err(error)) = timeout(SCHEMA_PATIENCE, update).await {
            tracing::debug!(%error, "a replica's schema is still behind");
        }
        view = replica.shard().view();
    }
    match view.table() {
        _ if view.is_dropped() => Err(Failure::unavailable("the table is being dropped")),
        None => Err(Failure::unavailable("the table is being created")),
        Some(table) if table.version != moment.schema => Err(Failure::OtherSchema(table.clone())),
        Some(_) => Ok(view),
    }
}

fn is_quick(read: &ShardRead) -> bool {
    matches!(read, ShardRead::Fetch { keys, highlight: None, .. } | ShardRead::Contains { keys, .. } if keys.len() <= INLINE_KEYS)
}

fn failure(replica: &Replica, error: ReadError) -> Failure {
    match error {
        ReadError::Corrupt(damage) => {
            replica.report_damage(&damage);
            Failure::unavailable(damage)
        }
        other => Failure::Final(other.into()),
    }
}

/// Stops a search whose caller has gone.
#[derive(Default)]
struct CancelOnDrop(lockstep_shard::Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
