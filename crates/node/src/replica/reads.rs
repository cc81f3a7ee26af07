//! Answers one step of a read on this node's replica, for a coordinator here or on another node.
//!
//! Invariant: a step is answered only under the schema version that it was planned for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use lockstep_env::{Cost, Env};
use lockstep_model::{Error, Position, ShardId, TableId, codec};
use lockstep_shard::query::{FeedLag, ShardRead, ShardReply};
use lockstep_shard::{QueryMemory, ReadError, Reader, Reservation, Resources, View};
use tokio::sync::Semaphore;
use tracing::Instrument;

use super::leases::Leases;
use super::registry::Replicas;
use super::running::Replica;
use crate::peers::{Failure, LeaseId, ReadTarget, Step};

/// The rows that all shards together give when they are first asked to fetch. Of more, they tell the size, so that a
/// reply which is too large is refused before it is read.
pub const UNANNOUNCED_BYTES: usize = 2 << 20;
const SCHEMA_PATIENCE: Duration = Duration::from_millis(500);
const LEASE_SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// More than one, so that a few long scans do not keep short queries waiting.
const SEARCHES_PER_CORE: usize = 4;

/// Puts the catalog's definition of a table into its shards' logs, for a replica that finds its own behind.
pub trait SchemaPublisher: Sync {
    fn publish_schema(&self, table: TableId) -> BoxFuture<'_, Result<(), Error>>;
}

pub struct ReadService {
    env: Env,
    replicas: Arc<Replicas>,
    leases: Leases<OpenReader>,
    searches: Arc<Semaphore>,
    last_search_was_quick: AtomicBool,
    last_highlights_were_quick: AtomicBool,
}

/// A replica's rows at one position, held for a coordinator on the same node.
#[derive(Clone)]
pub struct OpenReader {
    replica: Arc<Replica>,
    reader: Reader,
}

/// A reply to a peer. It counts as its query's memory until the connection has sent it, which a slow peer puts off.
struct Unsent {
    encoded: Vec<u8>,
    _room: Option<Reservation>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.encoded
    }
}

impl OpenReader {
    pub fn position(&self) -> Position {
        self.reader.position()
    }
}

impl Replica {
    /// How far behind each named feed is here. The shard's own clock stands still between entries, so this goes by
    /// the one that stamps them.
    pub fn feed_lags(&self) -> Vec<(String, FeedLag)> {
        let view = self.shard().view();
        let lags = view.feed_lags(self.machine.stamp().now).filter(|_| !view.is_split() && !view.is_dropped());
        lags.map(|(name, lag)| (name.to_owned(), lag)).collect()
    }
}

impl ReadService {
    pub fn new(env: Env, replicas: Arc<Replicas>) -> Self {
        let (leases, searches) = (Leases::new(env.clone()), Arc::new(Semaphore::new(SEARCHES_PER_CORE * env.cores())));
        Self {
            env,
            replicas,
            leases,
            searches,
            last_search_was_quick: false.into(),
            last_highlights_were_quick: false.into(),
        }
    }

    pub fn resources(&self) -> &Resources {
        &self.replicas.resources
    }

    pub async fn serve_peer(&self, request: Bytes, publisher: &dyn SchemaPublisher) -> Bytes {
        let mut held = None;
        let answer = async {
            let (target, read): (ReadTarget, ShardRead) =
                self.env.compute(Cost::Bytes(request.len()), || codec::decode(&request))?;
            let resources = self.resources();
            let memory =
                target.query.map_or_else(|| resources.query_memory(), |query| resources.query_memory_of(query));
            let (open, mut room) = (self.open(&target, publisher).await?, memory.reservation());
            // A smaller bound is only a ceiling, which the rows are likely to be far below.
            if let ShardRead::Fetch { max_bytes: Some(bytes), .. } = read
                && bytes > UNANNOUNCED_BYTES
            {
                room.add(bytes)?;
            }
            let read = Arc::new(read);
            let mut reply = self.read(&open, &target, read.clone(), &memory).await?;
            if let (ShardRead::Search(search), ShardReply::Hits(hits)) = (&*read, &mut reply)
                && let Some(fetch) = search.page.as_ref().and_then(|page| page.fetch(&hits.hits))
                && let ShardReply::Rows(rows) = self.read(&open, &target, fetch.into(), &memory).await?
            {
                hits.page = Some(Box::new(rows));
            }
            if let Some(charge) = target.query.and(read.reply_charge()) {
                room.charge(charge, reply.bytes())?;
            }
            held = Some(room);
            Ok((open.position(), reply))
        };
        let answer: Step<(Position, ShardReply)> = answer.await;
        let bytes = answer.as_ref().map_or(0, |(_, reply)| reply.bytes());
        let encoded = self.env.compute(Cost::Bytes(bytes), move || codec::encode(&answer));
        Bytes::from_owner(Unsent { encoded, _room: held })
    }

    pub async fn open(&self, target: &ReadTarget, publisher: &dyn SchemaPublisher) -> Step<OpenReader> {
        let &ReadTarget { table, shard, lease, .. } = target;
        if let Some(held) = lease.and_then(|lease| self.leases.renew(lease, shard)) {
            return Ok(held);
        }
        let outage = || self.replicas.outage(table, shard).unwrap_or_else(|| "its replica is not running".into());
        let replica = self.replicas.get(table, shard).ok_or_else(|| Failure::unavailable(outage()))?;
        let caught_up = self.env.timeout(target.patience, self.catch_up(&replica, target, publisher)).await;
        let view = caught_up
            .map_err(|_| Failure::unavailable("its replica has no leader with a majority, or is behind"))??;
        let reader = match target.exactly {
            Some(position) => view.at(position).map_err(|error| failure(&replica, error))?,
            None => view.latest().map_err(|error| failure(&replica, error))?,
        };
        let open = OpenReader { replica, reader };
        if let Some(lease) = lease {
            self.leases.hold(lease, shard, open.clone());
        }
        Ok(open)
    }

    pub async fn read(
        &self,
        open: &OpenReader,
        target: &ReadTarget,
        read: Arc<ShardRead>,
        memory: &QueryMemory,
    ) -> Step<ShardReply> {
        let span = tracing::debug_span!("shard.read", shard = target.shard.0, node = self.replicas.process.name());
        let reply = if cost_of(&read).is_heavy() {
            self.read_where_it_is_quickest(open.reader.clone().with_memory(memory.clone()), read).instrument(span).await
        } else {
            span.in_scope(|| open.reader.read(&read))
        };
        if let (Some(lease), Ok(ShardReply::Chunk(chunk))) = (target.lease, &reply)
            && chunk.last
        {
            self.release(lease, target.shard);
        }
        reply.map_err(|error| failure(&open.replica, error))
    }

    pub fn release(&self, lease: LeaseId, shard: ShardId) {
        self.leases.release(lease, shard);
    }

    pub async fn expire_leases(self: Arc<Self>) {
        loop {
            self.env.sleep(LEASE_SWEEP_INTERVAL).await;
            self.leases.expire();
        }
    }

    async fn catch_up(
        &self,
        replica: &Replica,
        target: &ReadTarget,
        publisher: &dyn SchemaPublisher,
    ) -> Step<Arc<View>> {
        let passing = |error: lockstep_consensus::Error| Failure::Passing(error.into());
        let read = if target.linearizable {
            // The first release would show a long entry before it has settled.
            let passes_long = replica.shard().view().table().is_some_and(|table| !table.level.is_first());
            Some(replica.group().begin_read(passes_long).await.map_err(passing)?)
        } else {
            None
        };
        replica.wait_position(target.floor).await.map_err(Failure::Passing)?;
        let mut view = replica.shard().view();
        if !view.is_dropped() && view.table().is_none_or(|table| table.version < target.schema) {
            // The change has not reached this replica, and perhaps not its log either.
            let update = async {
                publisher.publish_schema(target.table).await?;
                replica.read_barrier().await
            };
            if let Ok(Err(error)) = self.env.timeout(SCHEMA_PATIENCE, update).await {
                tracing::debug!(%error, "a replica's schema is still behind");
            }
            view = replica.shard().view();
        }
        if let Some(read) = read.filter(|_| target.exactly.is_none()) {
            replica.group().finish_read(read, view.index()).await.map_err(passing)?;
        }
        match view.table() {
            _ if view.is_dropped() => Err(Failure::unavailable("the table is being dropped")),
            // It still has every moment up to its split, which serves the later steps of a read, and `local` ones.
            _ if view.is_split() && target.linearizable => Err(Failure::unavailable("it is being split")),
            None => Err(Failure::unavailable("the table is being created")),
            Some(table) if table.version != target.schema => Err(Failure::OtherSchema(table.clone())),
            Some(_) => Ok(view),
        }
    }

    /// Waking another thread takes as long as a brief search. But one that waits for the disk would hold up this
    /// thread's other tasks, so searches stay here only while the last one was quick.
    async fn read_where_it_is_quickest(&self, reader: Reader, read: Arc<ShardRead>) -> Result<ShardReply, ReadError> {
        let was_quick = match *read {
            ShardRead::Search(_) => &self.last_search_was_quick,
            ShardRead::Fetch { highlight: Some(_), .. } => &self.last_highlights_were_quick,
            _ => return self.read_on_a_search_thread(reader, read).await,
        };
        let started = self.env.now();
        let brief = if was_quick.load(Relaxed) { reader.read_if_brief(&read)? } else { None };
        let reply = match brief {
            Some(reply) => reply,
            None => self.read_on_a_search_thread(reader, read).await?,
        };
        was_quick.store(!Cost::LastTook(self.env.elapsed(started)).is_heavy(), Relaxed);
        Ok(reply)
    }

    async fn read_on_a_search_thread(&self, reader: Reader, read: Arc<ShardRead>) -> Result<ShardReply, ReadError> {
        let turn = self.searches.clone().acquire_owned().await;
        let abandoned = CancelOnDrop::default();
        let reader = reader.with_cancel(abandoned.0.clone());
        let search = self.env.blocking(move || {
            let _turn = turn;
            reader.read(&read)
        });
        search.await.map_err(|error| Error::internal(format!("a search failed: {error}")))?
    }
}

fn cost_of(read: &ShardRead) -> Cost {
    match read {
        ShardRead::Fetch { max_bytes, .. } if max_bytes.is_none_or(|bytes| Cost::Bytes(bytes).is_heavy()) => {
            Cost::Unbounded
        }
        ShardRead::Fetch { keys, highlight: None, .. } | ShardRead::Contains { keys, .. } => Cost::Keys(keys.len()),
        ShardRead::Feeds { .. } => Cost::Keys(0),
        _ => Cost::Unbounded,
    }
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
