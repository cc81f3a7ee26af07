//! A shard as a Raft state machine.

use std::path::Path;

use bytes::Bytes;
use lockstep_consensus::{Checkpoint, Entry, MachineError, Mark, StateMachine};
use lockstep_env::{Cost, Env};
use lockstep_model::{Command, NodeId, Op, Stamp, codec};
use lockstep_shard::{Shard, StorageError};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::clock::Clock;

/// A short `update_where` can fill the memtable, and a replica that catches up meets no back-pressure. So one waits
/// for a flush while the memtable is larger than this.
const MEMTABLE_BYTES_BEFORE_AN_UPDATE: u64 = 256 << 20;

pub(super) struct ShardMachine {
    env: Env,
    pub shard: Shard,
    clock: Mutex<Clock>,
    /// Damage that was found while a checkpoint was made for a peer.
    pub damage: SetOnce<StorageError>,
}

/// The mark under which a new group's founders store the files that it begins with.
pub fn seeded_mark(voters: &[NodeId]) -> lockstep_shard::Mark {
    stored(&Mark::seeded(voters))
}

fn updates_by_filter(entry: &Entry) -> bool {
    let ops = entry.payload.as_deref().and_then(Command::ops_of);
    ops.is_some_and(|ops| ops.iter().any(|op| matches!(op, Op::UpdateWhere { .. })))
}

fn stored(mark: &Mark) -> lockstep_shard::Mark {
    lockstep_shard::Mark { index: mark.index, bytes: mark.bytes.clone() }
}

fn loaded(mark: lockstep_shard::Mark) -> Mark {
    Mark { index: mark.index, bytes: mark.bytes }
}

impl ShardMachine {
    pub fn new(env: Env, shard: Shard) -> Self {
        Self { clock: Mutex::new(Clock::starting_at(&env, &shard.view())), env, shard, damage: SetOnce::new() }
    }

    pub fn stamp(&self) -> Stamp {
        self.clock.lock().stamp()
    }

    fn make_room_for(&self, entries: &[Entry]) -> Result<(), StorageError> {
        if self.shard.memtable_bytes() <= MEMTABLE_BYTES_BEFORE_AN_UPDATE || !entries.iter().any(updates_by_filter) {
            return Ok(());
        }
        // A committed entry must be applied even while the disk is full.
        self.shard.flush().or_else(|error| if error.is_retryable() { Ok(()) } else { Err(error) })
    }
}

impl StateMachine for ShardMachine {
    fn durable(&self) -> Option<Mark> {
        self.shard.durable().map(loaded)
    }

    fn apply(&self, entries: &[Entry], mark: &Mark) -> Result<Vec<Bytes>, MachineError> {
        self.make_room_for(entries)?;
        let applied =
            self.shard.apply(entries.iter().map(|entry| (entry.index, entry.payload.clone())), stored(mark))?;
        match entries.iter().all(|entry| entry.is_own || entry.payload.is_none()) {
            true => self.clock.lock().note_applied(&self.shard.view()),
            false => *self.clock.lock() = Clock::starting_at(&self.env, &self.shard.view()),
        }
        Ok(applied
            .iter()
            .map(|reply| reply.as_ref().map_or_else(Bytes::new, |reply| codec::encode(reply).into()))
            .collect())
    }

    fn is_quick(&self, entries: &[Entry]) -> bool {
        // A patch or an update copies the stored row, and an op with a filter scans. So may a command that is no write.
        let is_bounded = |op: &Op| matches!(op, Op::Upsert { .. } | Op::Delete { .. });
        let payloads = || entries.iter().filter_map(|entry| entry.payload.as_ref());
        let largest_bytes = payloads().map(Bytes::len).max().unwrap_or(0);
        !Cost::Apply { entries: entries.len(), largest_bytes }.is_heavy()
            && payloads().all(|entry| Command::ops_of(entry).is_some_and(|ops| ops.iter().all(is_bounded)))
    }

    fn ends_batch(&self, entry: &Entry) -> bool {
        updates_by_filter(entry)
    }

    fn request_flush(&self) {
        self.shard.request_flush();
    }

    fn checkpoint(&self) -> Result<Checkpoint, MachineError> {
        // A peer refuses damaged files, and would ask for them again for as long as they went unnoticed here.
        let checkpoint = self.shard.scrub().and_then(|()| self.shard.checkpoint()).inspect_err(|error| {
            if !error.is_retryable() {
                self.damage.set(error.clone()).ok();
            }
        })?;
        let mark = checkpoint.mark.clone().map(loaded).ok_or("the replica has applied nothing yet")?;
        let files = checkpoint.files.iter().map(|file| (file.name.clone(), file.path.clone())).collect();
        Ok(Checkpoint { mark, files, guard: Box::new(checkpoint) })
    }

    fn install(&self, dir: &Path, _: &Mark) -> Result<(), MachineError> {
        self.shard.install(dir)?;
        *self.clock.lock() = Clock::starting_at(&self.env, &self.shard.view());
        Ok(())
    }
}
