//! What a group replicates: the owner's state machine.
//!
//! Invariant: the log is purged only up to the machine's durable mark, so that mark and the log together
//! always hold every committed entry.

use std::any::Any;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use lockstep_model::NodeId;
use serde::{Deserialize, Serialize};

use crate::raft;

/// A local failure of a machine. It halts that group on this node, and no other.
pub type MachineError = Box<dyn std::error::Error + Send + Sync>;

/// A committed entry. Indexes start at 1 and have no gaps.
#[derive(Clone, Debug)]
pub struct Entry {
    pub index: u64,
    /// What was proposed, or `None` for Raft's own entries, which only advance the index.
    pub payload: Option<Bytes>,
    /// It was proposed to this replica, which has led ever since. It may differ between replicas.
    pub is_own: bool,
}

/// A place in the log, which a machine stores along with the state that it had there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub index: u64,
    /// Opaque: that entry's term, and the membership as of it.
    pub bytes: Bytes,
}

impl Mark {
    pub(crate) const SEEDED_INDEX: u64 = 1;

    /// The mark for a new group whose machines do not start empty, as after a restore. Every founder makes
    /// the same state durable under it before it starts. Later members then get a checkpoint, where the
    /// log alone would leave that state out.
    pub fn seeded(voters: &[NodeId]) -> Self {
        let id = raft::founding_id(Self::SEEDED_INDEX);
        raft::wire::put_mark(id, &raft::StoredMembership::new(Some(id), raft::founding_membership(voters)))
    }
}

/// A machine's durable state as a set of files, which do not change while the guard lives.
pub struct Checkpoint {
    pub mark: Mark,
    /// Each file's name in the directory that `install` gets (relative, `/` allowed), and its path here.
    pub files: Vec<(String, PathBuf)>,
    pub guard: Box<dyn Any + Send + Sync>,
}

/// How an entry bears on reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    Ordinary,
    /// It may take much time or memory. It is applied in a batch of its own, and reads need not wait for it.
    Long,
    /// It has effects outside the group as soon as any replica applies it, so reads wait for it and for all before it.
    Urgent,
}

/// Every method but `durable`, `is_quick`, `kind` and `request_flush` may block, and runs off the async threads. `apply`
/// and `install` never overlap; the others may be called at any time.
pub trait StateMachine: Send + Sync + 'static {
    /// The mark of the state that would survive a power loss, if any. Polled, so it must be cheap.
    /// When a group starts, its machine must be in exactly this state: replay begins after it.
    fn durable(&self) -> Option<Mark>;

    /// Applies entries in order, and gives one reply for each. `mark` is that of the last.
    fn apply(&self, entries: &[Entry], mark: &Mark) -> Result<Vec<Bytes>, MachineError>;

    /// Whether applying these costs less than a hand-over to another thread, so that an async thread should do it.
    fn is_quick(&self, _entries: &[Entry]) -> bool {
        false
    }

    /// Every replica must give the same answer for a payload.
    fn kind(&self, _payload: &Bytes) -> EntryKind {
        EntryKind::Ordinary
    }

    /// Asks that what has been applied become durable soon, even if no payload came since the last flush.
    fn request_flush(&self);

    /// Flushes, and gives the durable state: at or past everything applied before the call.
    fn checkpoint(&self) -> Result<Checkpoint, MachineError>;

    /// Replaces the whole state by a peer's checkpoint, whose files are in `dir`, synced, and may be moved
    /// away. It must be atomic under a crash, and `durable` must give `mark` afterwards.
    fn install(&self, dir: &Path, mark: &Mark) -> Result<(), MachineError>;
}
