//! Gets an entry into a shard's log from any node: the path of every write.
//!
//! Invariant: an error says `not_applied` only if no attempt reached a log. Every command may be applied
//! twice, so an attempt whose fate is unknown is simply made again.

mod batching;
mod delivery;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, try_join_all};
use lockstep_catalog::{Catalog, Placement, TableRecord};
use lockstep_consensus::{Leadership, ProposeError};
use lockstep_env::{Env, Instant};
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Applied, Command, Error, GroupId, NodeId, Outcome, Result, ShardId, TableId, codec, quoted};
use parking_lot::RwLock;

use self::batching::Batcher;
pub use self::delivery::Growth;
use self::delivery::{Address, Courier, Delivered, ProposeFailure};
use crate::metadata::Metadata;
use crate::peers::Peers;
use crate::replica::{Replica, Replicas, SchemaPublisher};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(40);

/// Each shard that applied a command, and what it made of it.
pub type Answers = Vec<(ShardId, Applied)>;

pub struct Router {
    env: Env,
    metadata: Arc<Metadata>,
    courier: Arc<Courier>,
    batcher: Arc<Batcher>,
    /// The last known leaders of the groups that this node has no replica of.
    leader_hints: RwLock<HashMap<GroupId, NodeId>>,
}

enum Entry {
    Small { entry: Bytes, may_share: bool },
    Addressed(Bytes),
}

impl SchemaPublisher for Router {
    fn publish_schema(&self, table: TableId) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let Some(record) = self.metadata.catalog().live_table(table).cloned() else { return Ok(()) };
            self.tell_shards(&record, &Command::SetSchema(Box::new(record.table.as_ref().clone()))).await.map(drop)
        })
    }
}

impl Router {
    pub fn new(env: Env, peers: Arc<Peers>, metadata: Arc<Metadata>, replicas: Arc<Replicas>) -> Self {
        let courier = Arc::new(Courier { peers, replicas });
        let batcher = Batcher::new(env.clone(), courier.clone());
        Self { env, metadata, courier, batcher, leader_hints: RwLock::default() }
    }

    /// What each shard made of `command`.
    pub async fn tell_shards(&self, record: &TableRecord, command: &Command) -> Result<Answers> {
        self.tell_each(record.table.id, record.table.shards.ids(), command).await
    }

    /// For a command that is not a user's write. If the shard has been split, its heirs are told. A refusal is an error.
    pub fn tell_shard<'a>(
        &'a self,
        table: TableId,
        shard: ShardId,
        command: &'a Command,
    ) -> BoxFuture<'a, Result<Answers>> {
        Box::pin(async move {
            let catalog =
                match self.propose(table, shard, command.encode()?, Growth::Frees, self.env.now() + PATIENCE).await {
                    Ok(Applied::Split) | Err(_) if self.is_split(table, shard) => self.metadata.catalog(),
                    Ok(Applied::Split) => self.metadata.refresh().await?,
                    Ok(Applied::Refused(error)) | Err(error) => return Err(Error { outcome: None, ..error }),
                    Ok(applied) => return Ok(vec![(shard, applied)]),
                };
            match catalog.tables.get(&table) {
                Some(record) => self.tell_each(table, &record.table.shards.heirs(shard), command).await,
                None => Ok(vec![(shard, Applied::Dropped)]),
            }
        })
    }

    async fn tell_each(&self, table: TableId, shards: &[ShardId], command: &Command) -> Result<Answers> {
        Ok(try_join_all(shards.iter().map(|&shard| self.tell_shard(table, shard, command))).await?.concat())
    }

    /// Whether this node has heard that the shard was split.
    pub fn is_split(&self, table: TableId, shard: ShardId) -> bool {
        self.metadata.catalog().is_split(table, shard)
    }

    /// Commits an encoded [`Command`] and gives what the leader's replica made of it.
    pub async fn propose(
        &self,
        table: TableId,
        shard: ShardId,
        entry: Vec<u8>,
        growth: Growth,
        deadline: Instant,
    ) -> Result<Applied> {
        let address = Address { table, shard, growth };
        // A leader that is short of room judges such deletes by their keys, and must judge each request by its own.
        let has_sequence = || self.metadata.catalog().tables.get(&table).is_some_and(|it| it.table.sequence.is_some());
        let entry = match Command::is_small(&entry) {
            true => Entry::Small { entry: entry.into(), may_share: growth == Growth::Adds || !has_sequence() },
            false => Entry::Addressed(address.message(entry)),
        };
        let (mut outcome, mut why) = (Outcome::NotApplied, None);
        let (mut redirect, mut pause) = (None, FIRST_PAUSE);
        for attempt in 0.. {
            let catalog = self.metadata.catalog();
            let Some(record) = catalog.tables.get(&table) else { return Ok(Applied::Dropped) };
            let Some(placement) = catalog.placement(table, shard) else {
                let unknown = Error::unavailable(format!("shard {shard} has been split")).with_outcome(outcome);
                return if outcome == Outcome::NotApplied { Ok(Applied::Split) } else { Err(unknown) };
            };
            let local = self.courier.replicas.get(table, shard);
            let target = redirect.take().or_else(|| self.likely_leader(placement, local.as_deref(), attempt));
            let reply = match target {
                None => Ok(Err(ProposeFailure::Elsewhere(None))),
                Some(node) => {
                    self.env.timeout_at(deadline, self.attempt(node, address, &entry, local.as_deref())).await
                }
            };
            match reply
                .unwrap_or_else(|_| Err(ProposeFailure::Unknown("a majority of its replicas did not answer".into())))
            {
                Ok(applied) => {
                    if let Some(leader) = target.filter(|_| attempt > 0 && local.is_none()) {
                        self.remember_leader(&catalog, placement.group, leader);
                    }
                    return Ok(applied);
                }
                Err(ProposeFailure::Refused(error)) => return Err(error.with_outcome(outcome)),
                Err(ProposeFailure::Elsewhere(hint)) => {
                    redirect = hint.filter(|&node| Some(node) != target && self.courier.peers.is_up(node))
                }
                Err(ProposeFailure::Unserved(reason)) => why = Some(reason),
                Err(ProposeFailure::Unknown(reason)) => (outcome, why) = (Outcome::Unknown, Some(reason)),
            }
            if self.env.now() + pause >= deadline {
                let why = why.or_else(|| self.courier.replicas.outage(table, shard));
                let why = why.as_deref().unwrap_or("it has no leader; a majority of its replicas must be up");
                let message = format!("shard {shard} of table {} takes no writes: {why}", quoted(&record.table.name));
                return Err(Error::unavailable(message).with_outcome(outcome));
            }
            if redirect.is_none() || attempt > 0 {
                self.env.sleep(pause).await;
                let is_about_to_start = record.unfinished_parent(shard).is_some();
                pause = (pause * 2).min(if is_about_to_start { LONGEST_PAUSE / 4 } else { LONGEST_PAUSE });
            }
        }
        unreachable!("the deadline ends the attempts")
    }

    /// It also forgets the groups that are gone.
    fn remember_leader(&self, catalog: &Catalog, group: GroupId, leader: NodeId) {
        let mut hints = self.leader_hints.write();
        if hints.insert(group, leader).is_none() {
            let groups = catalog.tables.values().flat_map(|record| &record.shards).map(|placement| placement.group);
            *hints = groups.filter_map(|group| Some((group, *hints.get(&group)?))).collect();
        }
    }

    /// The leader that the local replica follows, else the last one that took an entry, else each node in turn.
    fn likely_leader(&self, placement: &Placement, local: Option<&Replica>, attempt: usize) -> Option<NodeId> {
        let known = match local {
            Some(replica) => replica.group().leader(),
            None if attempt == 0 => self.leader_hints.read().get(&placement.group).copied().or(Some(placement.leader)),
            None => None,
        };
        known.filter(|&node| self.courier.peers.is_up(node)).or_else(|| {
            let up: Vec<NodeId> = placement.holders().filter(|&node| self.courier.peers.is_up(node)).collect();
            up.get(attempt.checked_rem(up.len())?).copied()
        })
    }

    async fn attempt(&self, leader: NodeId, address: Address, entry: &Entry, local: Option<&Replica>) -> Delivered {
        let delivered = async {
            match entry {
                Entry::Small { entry, may_share: true } => self.batcher.deliver(leader, address, entry.clone()).await,
                Entry::Small { entry, .. } => self.batcher.deliver_alone(leader, address, entry).await,
                Entry::Addressed(message) => self.courier.deliver(leader, message.clone()).await,
            }
        };
        // A frozen leader is replaced before its connection is given up on.
        let replaced = async {
            if let Some(replica) = local.filter(|_| leader != self.courier.peers.own_id()) {
                let mut leadership = replica.group().watch_leader();
                let term = leadership.borrow().term;
                let succeeded = |now: &Leadership| now.term > term && now.leader.is_some_and(|node| node != leader);
                if leadership.wait_for(succeeded).await.is_ok() {
                    return;
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            delivered = delivered => delivered,
            () = replaced => Err(ProposeFailure::Unknown(ProposeError::Unknown.to_string())),
        }
    }

    pub async fn serve_proposal(&self, message: Bytes) -> Bytes {
        codec::encode(&self.courier.propose_here(message).await).into()
    }
}
