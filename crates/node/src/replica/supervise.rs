//! One replica's life on this node, from when the catalog puts it here until it takes it away.
//!
//! Raft will not repair a damaged replica, since its log still matches, and wiping it would forget its vote.
//! So the replica stops, keeps its log, takes a peer's files in place of its own, and starts again.
//!
//! Invariant: a vote and a log are deleted only after a refreshed catalog has shown that they are not needed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use lockstep_consensus::{GroupId, Start};
use lockstep_model::{Error, NodeId, Result, ShardId, TableId};
use lockstep_shard::{Shard, StorageError};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout};

use super::machine::ShardMachine;
use super::{Replica, Slot, lead};
use crate::Node;
use crate::catalog::{Catalog, Placement};
use crate::data_dir::Scratch;
use crate::node::blocking;

const RECHECK: Duration = Duration::from_millis(500);
/// How long a replica that could not be rebuilt goes on with its own files before it tries again.
const REPAIR_PAUSE: Duration = Duration::from_secs(5);
/// About how long a flush and the compaction after it take.
const FLUSH_TURN: Duration = Duration::from_secs(3);

struct Supervisor {
    node: Node,
    table: TableId,
    shard: ShardId,
    group: GroupId,
}

pub(super) async fn run(node: Node, table: TableId, shard: ShardId, group: GroupId) {
    let supervisor = Supervisor { node, table, shard, group };
    supervisor.supervise().await;
    supervisor.node.inner.replicas.slots.write().remove(&(table, shard));
}

/// The files go first: a log without files is repaired, but files without their log would have lost a vote.
pub(super) async fn delete(node: &Node, group: GroupId) -> Result<()> {
    let dir = node.dir().clone();
    blocking(move || dir.discard(&dir.shard(group))).await?;
    Ok(node.host().destroy_group(group).await?)
}

impl Supervisor {
    async fn supervise(&self) {
        let mut unrepaired = None;
        loop {
            let catalog = self.node.catalog();
            let Some(placement) = self.placement(&catalog) else {
                match self.retire().await {
                    Ok(()) => return,
                    Err(_) => sleep(RECHECK).await,
                }
                continue;
            };
            if self.node.must_sit_out(placement) {
                self.show(Slot::SittingOut);
                sleep(RECHECK).await;
                continue;
            }
            let seeded = catalog.tables[&self.table].seeded;
            let damage = match self.start(placement, seeded).await {
                Ok(replica) => self.serve(replica, unrepaired.take()).await,
                Err(error @ StorageError::NewerFormat { .. }) => return self.node.fail(error.into()),
                Err(error) => Some(error.to_string()),
            };
            let Some(why) = damage else { continue };
            tracing::error!(table = %self.table, shard = %self.shard, why, "a replica is set aside");
            self.show(Slot::Damaged(why.clone()));
            if self.repair().await {
                unrepaired = None;
            } else {
                // The peers may all be waiting for this replica, and much of it may be sound.
                unrepaired = Some(why);
                sleep(2 * RECHECK).await;
            }
        }
    }

    async fn retire(&self) -> Result<()> {
        if self.placement(&*self.node.refresh_catalog().await?).is_some() {
            return Err(Error::unavailable("the replica is needed again"));
        }
        delete(&self.node, self.group).await
    }

    async fn start(&self, placement: &Placement, seeded: bool) -> Result<Arc<Replica>, StorageError> {
        let (path, resources) = (self.node.dir().shard(self.group), self.node.inner.resources.clone());
        let shard = blocking(move || Ok(Shard::open(&path, resources))).await.map_err(StorageError::Internal)??;
        let turn = placement.goal.iter().position(|&node| node == self.node.id()).unwrap_or(0);
        shard.delay_flushes(FLUSH_TURN * turn as u32);
        // A founder that missed the seeding of its group gets the files from the leader.
        let founds = placement.founders.contains(&self.node.id()) && (!seeded || shard.durable().is_some());
        let voters = placement.first_voters.clone();
        let leader = if voters.contains(&placement.leader) { placement.leader } else { self.node.id() };
        let start = if founds { Start::Found { voters, leader } } else { Start::Join };
        let machine = Arc::new(ShardMachine::new(shard));
        let group =
            self.node.host().start_group(self.group, Default::default(), start, machine.clone()).await.map_err(
                |error| {
                    machine.shard.close();
                    StorageError::Io {
                        file: self.node.dir().shard(self.group).display().to_string(),
                        reason: error.to_string(),
                    }
                },
            )?;
        let (table, shard_id) = (self.table, self.shard);
        Ok(Arc::new(Replica {
            table,
            shard_id,
            machine,
            group,
            caught_up: AtomicBool::new(false),
            stamping_in: AtomicU64::new(0),
            damage: SetOnce::new(),
        }))
    }

    /// Runs the replica until it has to stop, and gives the damage if that was why.
    async fn serve(&self, replica: Arc<Replica>, unrepaired: Option<String>) -> Option<String> {
        let repair_from = Instant::now() + if unrepaired.is_some() { REPAIR_PAUSE } else { Duration::ZERO };
        unrepaired.into_iter().for_each(|why| replica.set_damage(why));
        self.show(Slot::Running(replica.clone()));
        let duties = async {
            let catch_up = async {
                while replica.read_barrier().await.is_err() {
                    sleep(RECHECK / 10).await;
                }
                replica.caught_up.store(true, Ordering::Relaxed);
            };
            let relay_damage = async { replica.note_failure(replica.machine.damage.wait().await) };
            tokio::join!(catch_up, relay_damage, lead::run(&self.node, &replica));
        };
        let damage = tokio::select! {
            why = replica.group.halted() => why,
            why = self.repairable_damage(&replica, repair_from) => Some(why),
            () = self.unwanted() => None,
            () = duties => None,
        };
        self.show(Slot::Changing);
        self.node.host().stop_group(self.group).await;
        let close = move || {
            replica.shard().close();
            Ok(())
        };
        blocking(close).await.ok();
        damage
    }

    /// Waits for damage, and for a peer that could mend it. Until then reads of sound pages go on.
    async fn repairable_damage(&self, replica: &Replica, not_before: Instant) -> String {
        let why = replica.damage.wait().await.clone();
        while Instant::now() < not_before || self.peers_up().is_empty() {
            sleep(RECHECK).await;
        }
        why
    }

    async fn unwanted(&self) {
        let mut changes = self.node.inner.catalog.changes();
        while self.placement(&self.node.catalog()).is_some_and(|placement| !self.node.must_sit_out(placement)) {
            timeout(2 * RECHECK, changes.changed()).await.ok();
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
        let (fetched, mark) = self.node.host().fetch_checkpoint(self.group, peer).await?;
        let fetched = Scratch::adopt(fetched);
        let (dir, resources, group) = (self.node.dir().clone(), self.node.inner.resources.clone(), self.group);
        blocking(move || {
            let fresh = dir.scratch()?;
            let shard = Shard::open(fresh.path(), resources)?;
            let installed = shard.install(fetched.path());
            shard.close();
            installed?;
            dir.replace_shard(group, fresh)
        })
        .await?;
        Ok(self.node.host().purge_log(group, &mark).await?)
    }

    fn peers_up(&self) -> Vec<NodeId> {
        let catalog = self.node.catalog();
        let peers = self.placement(&catalog).into_iter().flat_map(|placement| placement.nodes.iter().copied());
        peers.filter(|&peer| peer != self.node.id() && self.node.is_up(peer)).collect()
    }

    /// `None` if the replica does not belong on this node.
    fn placement<'a>(&self, catalog: &'a Catalog) -> Option<&'a Placement> {
        Some(catalog.tables.get(&self.table)?.placement(self.shard))
            .filter(|placement| placement.is_held_by(self.node.id()))
    }

    fn show(&self, slot: Slot) {
        self.node.inner.replicas.slots.write().insert((self.table, self.shard), slot);
    }
}
