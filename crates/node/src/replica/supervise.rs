//! One replica's life on this node, from when the catalog puts it here until it takes it away.
//!
//! Raft will not repair a damaged replica, since its log still matches, and wiping it would forget its vote.
//! So the replica stops, keeps its log, takes a peer's files in place of its own, and starts again.
//!
//! Invariant: a log belongs to one incarnation, which never has a second. So a log is created or deleted only on the
//! word of a refreshed catalog, never of one that may be behind.

use std::sync::Arc;
use std::time::Duration;

use lockstep_catalog::{Catalog, Placement};
use lockstep_consensus::Start;
use lockstep_env::{Env, Instant};
use lockstep_model::{Error, EventKind, FeatureLevel, GroupId, NodeId, ReplicaId, Result, ShardId, TableId};
use lockstep_shard::{Shard, StorageError};

use super::lead;
use super::machine::ShardMachine;
use super::members::replica_on;
use super::registry::{Replicas, Slot};
use super::running::Replica;
use crate::env::{Process, blocking};
use crate::metadata::Metadata;
use crate::peers::Peers;

const RECHECK: Duration = Duration::from_millis(500);
/// How long a replica that could not be rebuilt goes on with its own files before it tries again.
const REPAIR_PAUSE: Duration = Duration::from_secs(5);
/// About how long a flush and the compaction after it take.
const FLUSH_TURN: Duration = Duration::from_secs(3);

/// A child waits this long to rewrite its rows. That would slow the table's next split, which writes wait for, and
/// would be in vain if the child is the next to be split.
const REST_AFTER_SPLIT: Duration = Duration::from_secs(5);

struct Supervisor<'a> {
    env: &'a Env,
    process: &'a Process,
    peers: &'a Peers,
    metadata: &'a Metadata,
    replicas: &'a Replicas,
    table: TableId,
    shard: ShardId,
    group: GroupId,
}

/// Gives a replica a supervisor, unless it has one.
pub(super) fn ensure(replicas: &Arc<Replicas>, table: TableId, shard: ShardId, group: GroupId) {
    replicas.slots.write().entry((table, shard)).or_insert_with(|| {
        let shared = replicas.clone();
        replicas.process.spawn(async move {
            let Replicas { env, process, peers, metadata, slots, .. } = &*shared;
            Supervisor { env, process, peers, metadata, replicas: &shared, table, shard, group }.supervise().await;
            slots.write().remove(&(table, shard));
        });
        Slot::Changing
    });
}

/// The files go first: a log without files is repaired, but files without their log would have lost a vote.
pub(super) async fn delete(replicas: &Replicas, group: GroupId) -> Result<()> {
    let dir = replicas.process.dir.clone();
    blocking(&replicas.env, move || dir.discard(&dir.shard(group))).await?;
    Ok(replicas.peers.host.destroy_group(group).await?)
}

impl Supervisor<'_> {
    async fn supervise(&self) {
        let mut unrepaired = None;
        loop {
            let catalog = self.metadata.catalog();
            let Some(placement) = self.placement(&catalog) else {
                match self.retire().await {
                    Ok(()) => return,
                    Err(_) => self.env.sleep(RECHECK).await,
                }
                continue;
            };
            if self.replicas.disks.must_sit_out(placement) {
                self.wait("it needs disk space".into()).await;
                continue;
            }
            let id = replica_on(placement, self.peers.own_id());
            if self.peers.host.stored_incarnation(self.group) != Some(id.incarnation)
                && self.make_way(id).await.is_err()
            {
                self.env.sleep(RECHECK / 10).await;
                continue;
            }
            let record = &catalog.tables[&self.table];
            // Without its parent, a child that has no files takes them from its leader.
            if let Some(parent) = record.unfinished_parent(self.shard).filter(|_| self.is_unborn())
                && let Err(error) = self.replicas.make_child(record, parent, self.shard).await
            {
                tracing::debug!(table = %self.table, shard = %self.shard, %error, "a replica has no files yet");
                self.env.sleep(RECHECK / 10).await;
                continue;
            }
            let seeded = record.is_seeded(self.shard);
            let opened = self.open().await;
            if let (Ok(shard), Some(_)) = (&opened, record.unfinished_parent(self.shard)) {
                shard.put_off_compaction(REST_AFTER_SPLIT);
            }
            let did_not_open = opened.is_err();
            let started = async { self.start(id, opened?, placement, seeded).await };
            let damage = match started.await {
                Ok(replica) => self.serve(replica, unrepaired.take()).await,
                Err(error @ StorageError::NewerFormat { .. }) => return self.process.fail(error.into()),
                Err(error) if error.is_retryable() => {
                    self.wait(error.to_string()).await;
                    continue;
                }
                Err(error) => Some(error.to_string()),
            };
            let Some(why) = damage else { continue };
            tracing::error!(table = %self.table, shard = %self.shard, why, "a replica is set aside");
            self.show(Slot::Damaged(why.clone()));
            // Files that open but have no log have lost a vote, and no copy brings that back.
            if (self.has_log() || did_not_open) && self.repair().await {
                let shard = catalog.shard_name(self.table, self.shard);
                self.process
                    .record(EventKind::Repair, format!("its replica of {shard} was rebuilt from a peer: {why}"));
                unrepaired = None;
            } else {
                // The peers may all be waiting for this replica, and much of it may be sound.
                unrepaired = Some(why);
                self.env.sleep(2 * RECHECK).await;
            }
        }
    }

    /// Sits out a round.
    async fn wait(&self, why: String) {
        let before = self.replicas.slots.write().insert((self.table, self.shard), Slot::Waiting(why.clone()));
        if !matches!(before, Some(Slot::Waiting(_))) {
            tracing::warn!(table = %self.table, shard = %self.shard, why, "a replica must wait");
        }
        self.env.sleep(RECHECK).await;
    }

    /// Comes before the first start of `id`. It deletes an earlier incarnation, which left while this node was down.
    async fn make_way(&self, id: ReplicaId) -> Result<()> {
        if self.placement(&*self.metadata.refresh().await?).is_none_or(|at| replica_on(at, id.node) != id) {
            return Err(Error::unavailable("the shard has moved on"));
        }
        match self.peers.host.stored_incarnation(self.group) {
            Some(_) => delete(self.replicas, self.group).await,
            None => Ok(()),
        }
    }

    async fn retire(&self) -> Result<()> {
        // An older build knows no incarnations, so until the level rises the shard could return under the same id.
        let catalog = self.metadata.catalog();
        if catalog.level < FeatureLevel::SECOND && catalog.tables.contains_key(&self.table) {
            return Err(Error::unavailable("the replica is kept until the upgrade ends"));
        }
        if self.placement(&*self.metadata.refresh().await?).is_some() {
            return Err(Error::unavailable("the replica is needed again"));
        }
        delete(self.replicas, self.group).await
    }

    fn is_unborn(&self) -> bool {
        !self.has_log() && !self.process.dir.files().exists(&self.process.dir.shard(self.group))
    }

    fn has_log(&self) -> bool {
        self.peers.host.stored_incarnation(self.group).is_some()
    }

    async fn open(&self) -> Result<Shard, StorageError> {
        let (path, resources) = (self.process.dir.shard(self.group), self.replicas.resources.clone());
        blocking(self.env, move || Ok(Shard::open(&path, resources))).await.map_err(StorageError::Internal)?
    }

    async fn start(
        &self,
        id: ReplicaId,
        shard: Shard,
        placement: &Placement,
        seeded: bool,
    ) -> Result<Arc<Replica>, StorageError> {
        let turn = placement.goal.iter().position(|&node| node == self.peers.own_id()).unwrap_or(0);
        shard.delay_flushes(FLUSH_TURN * turn as u32);
        // A founder that missed the seeding of its group gets the files from the leader.
        let founds = placement.founders.contains(&self.peers.own_id()) && (!seeded || shard.durable().is_some());
        let voters = placement.first_voters.clone();
        let leader = if voters.contains(&placement.leader) { placement.leader } else { self.peers.own_id() };
        let start = if founds { Start::Found { voters, leader } } else { Start::Join };
        let machine = Arc::new(ShardMachine::new(self.env.clone(), shard));
        let group =
            self.peers.host.start_group(self.group, id.incarnation, start, machine.clone()).await.map_err(|error| {
                machine.shard.close();
                StorageError::Io {
                    file: self.process.dir.shard(self.group).display().to_string(),
                    reason: error.to_string(),
                }
            })?;
        Ok(Arc::new(Replica::new(self.env.clone(), self.table, self.shard, id, machine, group)))
    }

    /// Runs the replica until it has to stop, and gives the damage if that was why.
    async fn serve(&self, replica: Arc<Replica>, unrepaired: Option<String>) -> Option<String> {
        let repair_from = self.env.now() + if unrepaired.is_some() { REPAIR_PAUSE } else { Duration::ZERO };
        unrepaired.into_iter().for_each(|why| replica.set_damage(why));
        self.show(Slot::Running(replica.clone()));
        let duties = async {
            let catch_up = async {
                while replica.read_barrier().await.is_err() {
                    self.env.sleep(RECHECK / 10).await;
                }
                replica.note_caught_up();
            };
            let relay_damage = async { replica.note_failure(replica.machine.damage.wait().await) };
            tokio::join!(
                catch_up,
                relay_damage,
                super::expiry::run(self.env, self.peers, self.metadata, &replica),
                lead::run(self.env, self.process, self.peers, self.metadata, &replica)
            );
        };
        let damage = tokio::select! {
            why = replica.group().halted() => why,
            why = self.repairable_damage(&replica, repair_from) => Some(why),
            _ = replica.machine.shortage.wait() => None,
            () = self.unwanted(replica.id) => None,
            () = duties => None,
        };
        self.show(Slot::Changing);
        self.peers.host.stop_group(self.group).await;
        let shortage = replica.machine.shortage.get().map(StorageError::to_string);
        self.env.blocking(move || replica.shard().close()).await.ok();
        if let Some(why) = shortage {
            self.wait(why).await;
            return None;
        }
        damage
    }

    /// Waits for damage, and for a peer that could mend it. Until then reads of sound pages go on.
    async fn repairable_damage(&self, replica: &Replica, not_before: Instant) -> String {
        let why = replica.damage.wait().await.clone();
        while self.env.now() < not_before || self.peers_up().is_empty() {
            self.env.sleep(RECHECK).await;
        }
        why
    }

    async fn unwanted(&self, id: ReplicaId) {
        let mut changes = self.metadata.changes();
        let is_wanted = |at: &Placement| replica_on(at, id.node) == id && !self.replicas.disks.must_sit_out(at);
        while self.placement(&self.metadata.catalog()).is_some_and(is_wanted) {
            self.env.timeout(2 * RECHECK, changes.changed()).await.ok();
        }
    }

    async fn repair(&self) -> bool {
        for peer in self.peers_up() {
            match self.copy_from(peer).await {
                Ok(()) => {
                    metrics::counter!("lockstep_replica_repairs_total").increment(1);
                    tracing::info!(table = %self.table, shard = %self.shard, "a replica was rebuilt from a peer");
                    return true;
                }
                Err(error) => tracing::warn!(table = %self.table, shard = %self.shard, %error, "a peer gave no copy"),
            }
        }
        false
    }

    /// The replica's own files go only once the peer's have been verified.
    async fn copy_from(&self, peer: NodeId) -> Result<()> {
        let (fetched, mark) = self.peers.host.fetch_checkpoint(self.group, peer).await?;
        let fetched = self.process.dir.adopt(fetched);
        let (dir, resources, group) = (self.process.dir.clone(), self.replicas.resources.clone(), self.group);
        // With a peer's files and no log, a replica that has never started would look as if it had lost its vote.
        // So it starts empty, now that the group is known to have a copy, and its leader fills it.
        if !self.has_log() {
            return blocking(self.env, move || dir.discard(&dir.shard(group))).await;
        }
        blocking(self.env, move || {
            let fresh = dir.scratch()?;
            let shard = Shard::open(fresh.path(), resources)?;
            let installed = shard.install(fetched.path());
            shard.close();
            installed?;
            dir.replace_shard(group, fresh)
        })
        .await?;
        Ok(self.peers.host.purge_log(group, &mark).await?)
    }

    fn peers_up(&self) -> Vec<NodeId> {
        let catalog = self.metadata.catalog();
        let peers = self.placement(&catalog).into_iter().flat_map(|placement| placement.nodes.iter().copied());
        peers.filter(|&peer| peer != self.peers.own_id() && self.peers.is_up(peer)).collect()
    }

    /// `None` if the replica does not belong on this node.
    fn placement<'a>(&self, catalog: &'a Catalog) -> Option<&'a Placement> {
        catalog.placement(self.table, self.shard).filter(|placement| placement.is_held_by(self.peers.own_id()))
    }

    fn show(&self, slot: Slot) {
        self.replicas.slots.write().insert((self.table, self.shard), slot);
    }
}
