//! One replica that is running: a shard's storage, and its member of the shard's Raft group.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;
use lockstep_consensus::{Group, ProposeError};
use lockstep_env::Env;
use lockstep_model::{Command, Corrupt, Error, KeyEncoder, Position, ReplicaId, Result, ShardId, SmallWrite, TableId};
use lockstep_shard::{Shard, StorageError};
use tokio::sync::SetOnce;

use super::machine::ShardMachine;
use crate::env::blocking;
use crate::peers::ReplicaReport;

pub struct Replica {
    env: Env,
    pub table: TableId,
    pub shard_id: ShardId,
    pub id: ReplicaId,
    pub(super) machine: Arc<ShardMachine>,
    group: Group,
    /// It has passed a read barrier since it started.
    caught_up: AtomicBool,
    /// The last term in which it has passed a read barrier as the leader, and so may stamp entries.
    stamping_in: AtomicU64,
    /// What was first found wrong with its files.
    pub(super) damage: SetOnce<String>,
}

impl Replica {
    pub(super) fn new(
        env: Env,
        table: TableId,
        shard_id: ShardId,
        id: ReplicaId,
        machine: Arc<ShardMachine>,
        group: Group,
    ) -> Self {
        let (caught_up, stamping_in) = (AtomicBool::new(false), AtomicU64::new(0));
        Self { env, table, shard_id, id, machine, group, caught_up, stamping_in, damage: SetOnce::new() }
    }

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
        let mut index = 0;
        loop {
            let view = self.shard().view();
            if view.position() >= position {
                return Ok(());
            }
            // An entry may take many positions, so the very next one may reach it. After a split the view stands still.
            index = index.max(view.index()) + 1;
            drop(view);
            self.group.wait_applied(index).await?;
        }
    }

    /// Has the replica set aside and rebuilt, as soon as a peer can give it a copy.
    pub fn report_damage(&self, corrupt: &Corrupt) {
        self.set_damage(corrupt.to_string());
    }

    /// Waits, once in each term, until the entries of every earlier leader are applied. Leader only.
    pub(super) async fn take_over(&self) -> Result<(), ProposeError> {
        while let term = self.group.term()
            && term != self.stamping_in.load(Ordering::Acquire)
        {
            self.group.read_barrier().await.map_err(|_| ProposeError::NotLeader { hint: None })?;
            self.stamping_in.store(term, Ordering::Release);
        }
        Ok(())
    }

    /// Stamps an encoded command and commits it. Leader only.
    pub async fn propose(&self, mut entry: Vec<u8>) -> Result<Bytes, ProposeError> {
        // The clock must have seen the entries of every earlier leader.
        self.take_over().await?;
        Command::stamp(&mut entry, self.machine.stamp());
        Ok(self.group.propose(entry.into()).await?.reply)
    }

    /// For a command of the leader's own, which its next round tries again if this fails.
    pub(super) async fn commit(&self, command: &Command) -> Result<Bytes> {
        self.propose(command.encode()?).await.map_err(|error| Error::unavailable(error.to_string()))
    }

    /// Runs storage work off the async threads, and acts on any damage that it finds.
    pub async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Shard) -> Result<T, StorageError> + Send + 'static,
    ) -> Result<T> {
        let replica = self.clone();
        blocking(&self.env, move || {
            // The files of a replica that has stopped may be deleted under the work, which is no damage.
            let result = work(replica.shard()).or_else(|error| replica.shard().proceed().and(Err(error)));
            Ok(result.inspect_err(|error| replica.note_failure(error))?)
        })
        .await
    }

    /// Whether an entry is a write whose deletes would mostly leave lasting tombstones of keys that the shard never had.
    pub async fn adds_tombstones(self: &Arc<Self>, entry: Bytes) -> bool {
        let view = self.shard().view();
        let Some(table) = view.table().filter(|table| table.sequence.is_some()).cloned() else { return false };
        let count = move || {
            let rows = match Command::decode(&entry)?.1 {
                Command::Write(write) => write.rows,
                Command::SmallWrites(writes) => SmallWrite::rows(&table, &writes)?,
                _ => return Ok(false),
            };
            let (encoder, mut new) = (KeyEncoder::new(&table, &rows)?, 0);
            for row in 0..rows.num_rows() {
                new += usize::from(!view.has_stored(&encoder.key(row))?);
            }
            Ok(2 * new > rows.num_rows())
        };
        // One that has no keys, or is for another schema, adds none.
        blocking(&self.env, count).await.unwrap_or(false)
    }

    pub fn report(&self) -> ReplicaReport {
        let view = self.shard().view();
        ReplicaReport {
            leads: self.is_leader().then(|| self.group.term()),
            applied: view.index(),
            caught_up: self.has_caught_up() && !self.is_damaged(),
            schema: view.table().map(|table| table.version).unwrap_or_default(),
            stats: self.shard().stats(),
        }
    }

    pub(super) fn note_caught_up(&self) {
        self.caught_up.store(true, Ordering::Relaxed);
    }

    pub(super) fn note_failure(&self, error: &StorageError) {
        if !error.is_retryable() {
            self.set_damage(error.to_string());
        } else if self.shard().has_halted() {
            self.machine.note_halt(error);
        }
    }

    pub(super) fn set_damage(&self, why: String) {
        if self.damage.set(why.clone()).is_ok() {
            tracing::error!(table = %self.table, shard = %self.shard_id, why, "a replica is damaged");
        }
    }
}
