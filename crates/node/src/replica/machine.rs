//! A shard as a Raft state machine, and the clock with which its leader stamps entries.
//!
//! Invariant: the clock never runs ahead of real time. It is the stamp of some applied entry plus the
//! monotonic time since this replica applied it, which is no longer than the time since it was stamped.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Instant;

use bytes::Bytes;
use lockstep_consensus::{Checkpoint, Entry, Group, Leadership, MachineError, Mark, StateMachine};
use lockstep_model::{Command, NodeId, Op, ShardTime, codec};
use lockstep_shard::{Shard, StorageError};
use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};

/// Applying this little takes less time than handing it to another thread.
const QUICK_ENTRIES: usize = 2;
const QUICK_BYTES: usize = 8 << 10;

pub(super) struct ShardMachine {
    pub shard: Shard,
    node: NodeId,
    leadership: OnceLock<watch::Receiver<Leadership>>,
    anchor: Mutex<(ShardTime, Instant)>,
    /// Damage that was found while a checkpoint was made for a peer.
    pub damage: SetOnce<StorageError>,
}

/// The mark under which a new group's founders store the files that it begins with.
pub(crate) fn seeded_mark(voters: &[NodeId]) -> lockstep_shard::Mark {
    stored(&Mark::seeded(voters))
}

fn stored(mark: &Mark) -> lockstep_shard::Mark {
    lockstep_shard::Mark { index: mark.index, bytes: mark.bytes.clone() }
}

fn loaded(mark: lockstep_shard::Mark) -> Mark {
    Mark { index: mark.index, bytes: mark.bytes }
}

impl ShardMachine {
    pub fn new(shard: Shard, node: NodeId) -> Self {
        let anchor = Mutex::new((shard.view().clock(), Instant::now()));
        Self { shard, node, leadership: OnceLock::new(), anchor, damage: SetOnce::new() }
    }

    pub fn follow(&self, group: &Group) {
        self.leadership.get_or_init(|| group.watch_leader());
    }

    pub fn now(&self) -> ShardTime {
        let (time, at) = *self.anchor.lock();
        ShardTime(time.0 + at.elapsed().as_millis() as u64)
    }

    /// A leader keeps its anchor, since each new one would lose the time that an entry takes to commit.
    fn anchor_clock(&self) {
        let leads = self.leadership.get().is_some_and(|leadership| leadership.borrow().leader == Some(self.node));
        let applied = self.shard.view().clock();
        if !leads || applied > self.now() {
            *self.anchor.lock() = (applied, Instant::now());
        }
    }
}

impl StateMachine for ShardMachine {
    fn durable(&self) -> Option<Mark> {
        self.shard.durable().map(loaded)
    }

    fn apply(&self, entries: &[Entry], mark: &Mark) -> Result<Vec<Bytes>, MachineError> {
        let applied =
            self.shard.apply(entries.iter().map(|entry| (entry.index, entry.payload.clone())), stored(mark))?;
        self.anchor_clock();
        Ok(applied
            .iter()
            .map(|reply| reply.as_ref().map_or_else(Bytes::new, |reply| codec::encode(reply).into()))
            .collect())
    }

    fn is_quick(&self, entries: &[Entry]) -> bool {
        // A patch copies the stored row, and a `delete_where` scans.
        let is_bounded = |op: &Op| matches!(op, Op::Upsert { .. } | Op::Delete { .. });
        let is_quick = |entry: &Bytes| {
            entry.len() <= QUICK_BYTES
                && matches!(Command::decode(entry), Ok((_, Command::Write(write))) if write.ops.iter().all(is_bounded))
        };
        entries.len() <= QUICK_ENTRIES && entries.iter().filter_map(|entry| entry.payload.as_ref()).all(is_quick)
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
        self.anchor_clock();
        Ok(())
    }
}
