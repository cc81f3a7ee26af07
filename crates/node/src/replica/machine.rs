//! A shard as a Raft state machine.

use std::path::Path;

use bytes::Bytes;
use lockstep_consensus::{Checkpoint, Entry, EntryKind, MachineError, Mark, StateMachine};
use lockstep_env::{Cost, Env};
use lockstep_model::{Command, NodeId, Reach, Stamp, codec};
use lockstep_shard::{Shard, StorageError};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::clock::Clock;

/// Applying this many bytes of rows takes about a millisecond.
const LONG_ENTRY_BYTES: usize = 256 << 10;

pub(super) struct ShardMachine {
    env: Env,
    pub shard: Shard,
    clock: Mutex<Clock>,
    /// Damage that was found while a checkpoint was made for a peer.
    pub damage: SetOnce<StorageError>,
    /// What the system had run out of, if that halted it. Its files are sound, so it only needs to start again.
    pub shortage: SetOnce<StorageError>,
}

/// The mark under which a new group's founders store the files that it begins with.
pub fn seeded_mark(voters: &[NodeId]) -> lockstep_shard::Mark {
    stored(&Mark::seeded(voters))
}

fn stored(mark: &Mark) -> lockstep_shard::Mark {
    lockstep_shard::Mark { index: mark.index, bytes: mark.bytes.clone() }
}

fn loaded(mark: lockstep_shard::Mark) -> Mark {
    Mark { index: mark.index, bytes: mark.bytes }
}

impl ShardMachine {
    pub fn new(env: Env, shard: Shard) -> Self {
        Self {
            clock: Mutex::new(Clock::starting_at(&env, &shard.view())),
            env,
            shard,
            damage: SetOnce::new(),
            shortage: SetOnce::new(),
        }
    }

    pub fn stamp(&self) -> Stamp {
        self.clock.lock().stamp()
    }

    /// A replica that follows or catches up cannot refuse an entry, so it waits for a flush instead.
    fn make_room(&self) -> Result<(), StorageError> {
        if !self.shard.needs_room() {
            return Ok(());
        }
        // A committed entry must be applied even while the disk is full.
        let made = self.env.compute(Cost::Unbounded, || self.shard.make_room());
        made.or_else(|error| if error.is_retryable() { Ok(()) } else { Err(error) })
    }

    pub fn note_halt(&self, cause: &StorageError) {
        if matches!(cause, StorageError::Exhausted { .. }) {
            self.shortage.set(cause.clone()).ok();
        }
    }
}

impl StateMachine for ShardMachine {
    fn durable(&self) -> Option<Mark> {
        self.shard.durable().map(loaded)
    }

    fn apply(&self, entries: &[Entry], mark: &Mark) -> Result<Vec<Bytes>, MachineError> {
        self.make_room()?;
        let applied = self.shard.apply(entries.iter().map(|entry| (entry.index, entry.payload.clone())), stored(mark));
        let applied = applied.inspect_err(|halt| self.note_halt(&halt.0))?;
        match entries.iter().all(|entry| entry.is_own || entry.payload.is_none()) {
            true => self.clock.lock().note_applied(&self.shard.view()),
            false => *self.clock.lock() = Clock::starting_at(&self.env, &self.shard.view()),
        }
        // Nobody waits here for the reply to another's entry.
        let replies = entries.iter().zip(applied).map(|(entry, reply)| reply.filter(|_| entry.is_own));
        Ok(replies.map(|reply| reply.map_or_else(Bytes::new, |reply| codec::encode(&reply).into())).collect())
    }

    fn is_quick(&self, entries: &[Entry]) -> bool {
        // A patch or an update copies the stored row, and an op with a filter scans. So may a command that is no write.
        let keys = |entry: &Bytes| if let Some(Reach::Keys(keys)) = Command::reach(entry) { Some(keys) } else { None };
        let payloads = || entries.iter().filter_map(|entry| entry.payload.as_ref());
        !Cost::Entries(payloads().map(Bytes::len).sum()).is_heavy()
            && !self.shard.needs_room()
            && payloads().map(keys).sum::<Option<usize>>().is_some_and(|keys| !Cost::Keys(keys).is_heavy())
    }

    /// Replicas must agree on this, so a change to it needs a new feature level.
    fn kind(&self, payload: &Bytes) -> EntryKind {
        if payload.len() > LONG_ENTRY_BYTES {
            return EntryKind::Long;
        }
        match Command::reach(payload) {
            Some(Reach::Table) => EntryKind::Long,
            // The children take writes once a majority has made them, whether or not the leader has.
            None if matches!(Command::decode(payload), Ok((_, Command::Split))) => EntryKind::Urgent,
            _ => EntryKind::Ordinary,
        }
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
        self.shard.install(dir).inspect_err(|error| self.note_halt(error))?;
        *self.clock.lock() = Clock::starting_at(&self.env, &self.shard.view());
        Ok(())
    }
}
