//! The replicas that this node holds: each is a shard's storage joined to its Raft group.
//!
//! | module | its job |
//! |---|---|
//! | `reconcile` | starts a supervisor for each replica that the catalog puts here |
//! | `supervise` | one replica's life: open, run, repair, delete |
//! | `lead` | what a shard's leader owes it: schema, ticks, moves |
//! | `machine` | a shard as a Raft state machine |
//! | `clock` | the time that its leader stamps on entries |
//! | `maintenance` | the threads that flush, compact and scrub |
//! | `survey` | reports on replicas, here and across the cluster |

mod clock;
mod lead;
mod machine;
pub(crate) mod maintenance;
pub(crate) mod reconcile;
mod supervise;
pub(crate) mod survey;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use lockstep_consensus::{Group, ProposeError};
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Command, Corrupt, Error, Position, Result, ShardId, TableId};
use lockstep_shard::{Shard, StorageError};
use parking_lot::{Mutex, RwLock};
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use self::machine::ShardMachine;
pub(crate) use self::machine::seeded_mark;
use crate::Node;
use crate::node::blocking;

/// A running replica.
pub(crate) struct Replica {
    table: TableId,
    shard_id: ShardId,
    machine: Arc<ShardMachine>,
    group: Group,
    /// It has passed a read barrier since it started.
    caught_up: AtomicBool,
    /// The last term in which it has passed one before it stamped an entry.
    stamping_in: AtomicU64,
    /// What was first found wrong with its files.
    damage: SetOnce<String>,
}

/// A slot for each replica that has a supervisor.
#[derive(Default)]
pub(crate) struct Replicas {
    slots: RwLock<BTreeMap<(TableId, ShardId), Slot>>,
    threads: Mutex<Vec<std::thread::JoinHandle<()>>>,
}

#[derive(Clone)]
pub(crate) enum Slot {
    /// Starting or stopping.
    Changing,
    Running(Arc<Replica>),
    /// Stopped, for this reason, until it is rebuilt.
    Damaged(String),
    /// Stopped until the disk has space.
    SittingOut,
}

impl Replica {
    pub fn shard(&self) -> &Shard {
        &self.machine.shard
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    pub fn is_leader(&self) -> bool {
        self.group.is_leader()
    }

    pub fn has_caught_up(&self) -> bool {
        self.caught_up.load(Ordering::Relaxed)
    }

    pub fn is_damaged(&self) -> bool {
        self.damage.initialized()
    }

    /// Afterwards the shard's view has every write that was acknowledged before the call.
    pub async fn read_barrier(&self) -> Result<()> {
        self.group.read_barrier().await?;
        Ok(())
    }

    /// Has no deadline, but fails once the replica stops.
    pub async fn wait_position(&self, position: Position) -> Result<()> {
        loop {
            let view = self.shard().view();
            if view.position() >= position {
                return Ok(());
            }
            // A replica with no schema may yet be given a checkpoint that numbers its positions otherwise.
            let index = if view.table().is_some() { view.index_of(position) } else { view.index() + 1 };
            drop(view);
            self.group.wait_applied(index).await?;
        }
    }

    /// Has the replica set aside and rebuilt, as soon as a peer can give it a copy.
    pub fn report_damage(&self, corrupt: &Corrupt) {
        self.set_damage(corrupt.to_string());
    }

    /// Stamps an encoded command and commits it. Leader only.
    pub async fn propose(&self, mut entry: Vec<u8>) -> Result<Bytes, ProposeError> {
        // The clock must have seen the entries of every earlier leader.
        while let term = self.group.term()
            && term != self.stamping_in.load(Ordering::Acquire)
        {
            self.group.read_barrier().await.map_err(|_| ProposeError::NotLeader { hint: None })?;
            self.stamping_in.store(term, Ordering::Release);
        }
        Command::stamp(&mut entry, self.machine.stamp());
        Ok(self.group.propose(entry.into()).await?.reply)
    }

    /// Runs storage work off the async threads, and acts on any damage that it finds.
    pub async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Shard) -> Result<T, StorageError> + Send + 'static,
    ) -> Result<T> {
        let replica = self.clone();
        blocking(move || Ok(work(replica.shard()).inspect_err(|error| replica.note_failure(error))?)).await
    }

    fn note_failure(&self, error: &StorageError) {
        if !error.is_retryable() {
            self.set_damage(error.to_string());
        }
    }

    fn set_damage(&self, why: String) {
        if self.damage.set(why.clone()).is_ok() {
            tracing::error!(table = %self.table, shard = %self.shard_id, why, "a replica is damaged");
        }
    }
}

impl Replicas {
    pub fn slots(&self) -> Vec<((TableId, ShardId), Slot)> {
        self.slots.read().iter().map(|(&key, slot)| (key, slot.clone())).collect()
    }

    pub fn running(&self) -> Vec<Arc<Replica>> {
        self.slots.read().values().filter_map(Slot::running).collect()
    }

    /// Closes every shard and waits for the threads. The groups must have been stopped.
    pub async fn close(&self) {
        let (replicas, threads) = (self.running(), std::mem::take(&mut *self.threads.lock()));
        self.slots.write().clear();
        let close = move || {
            replicas.iter().for_each(|replica| replica.shard().close());
            threads.iter().for_each(|thread| thread.thread().unpark());
            threads.into_iter().try_for_each(|thread| thread.join()).map_err(|_| Error::internal("a thread panicked"))
        };
        if let Err(error) = blocking(close).await {
            tracing::error!(%error, "the replicas did not close cleanly");
        }
    }
}

impl Slot {
    fn running(&self) -> Option<Arc<Replica>> {
        match self {
            Self::Running(replica) => Some(replica.clone()),
            _ => None,
        }
    }
}

impl Node {
    /// `None` if the replica is not held here, has not started, or is set aside.
    pub(crate) fn replica(&self, table: TableId, shard: ShardId) -> Option<Arc<Replica>> {
        self.inner.replicas.slots.read().get(&(table, shard))?.running()
    }

    /// Why a replica that is held here is set aside.
    pub(crate) fn outage(&self, table: TableId, shard: ShardId) -> Option<String> {
        match self.inner.replicas.slots.read().get(&(table, shard))? {
            Slot::Damaged(why) => Some(format!("its replica on {} is set aside: {why}", self.name())),
            Slot::SittingOut => Some(format!("its replica on {} is waiting for disk space", self.name())),
            Slot::Changing | Slot::Running(_) => None,
        }
    }

    /// The local replica, once it has every write that was acknowledged before the call.
    pub(crate) async fn current_replica(&self, table: TableId, shard: ShardId) -> Result<Arc<Replica>> {
        let wait = async {
            loop {
                if let Some(replica) = self.replica(table, shard)
                    && replica.read_barrier().await.is_ok()
                {
                    return replica;
                }
                sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(PATIENCE, wait).await.map_err(|_| {
            let why = self.outage(table, shard).unwrap_or_else(|| "its replica here cannot catch up".into());
            Error::unavailable(format!("shard {shard}: {why}"))
        })
    }

    pub(crate) fn can_lead(&self, table: TableId, shard: ShardId) -> bool {
        let fit = self.replica(table, shard).is_some_and(|replica| replica.has_caught_up() && !replica.is_damaged());
        fit && !self.is_leaving() && !self.inner.disks.is_full(self.id())
    }
}
