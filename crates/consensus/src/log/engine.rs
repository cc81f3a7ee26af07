//! What the log needs from the storage under it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::LogMeta;
use crate::raft::Entry;
use crate::{Error, GroupId};

/// What an engine holds when it opens.
pub type StoredGroups = BTreeMap<GroupId, LogMeta>;

/// A change to one group's log.
pub struct Change {
    pub group: GroupId,
    /// They replace any entries at or after the first one's index.
    pub entries: Vec<Entry>,
    pub purge_before: Option<u64>,
    /// `None` erases the group.
    pub state: Option<LogMeta>,
}

pub enum WriteError {
    /// Nothing was lost, as on a full disk, and it is safe to try again.
    Transient(Error),
    /// What the disk holds is unknown.
    Fatal(Error),
}

/// Its methods may block. One thread commits, while another reads and reclaims.
pub trait Engine: Send + Sync + 'static {
    /// Writes and syncs a batch. A crash in the middle leaves all of it or none.
    fn commit(&self, changes: &[Change]) -> impl Future<Output = Result<(), WriteError>> + Send;

    /// Reads a prefix of the range: at least one entry, and no more once it has `max_bytes`.
    fn read(&self, group: GroupId, range: Range<u64>, max_bytes: usize) -> Result<Vec<Entry>, Error>;

    /// Frees space if the log is over its size, and names the groups whose entries keep it there.
    fn reclaim(&self) -> Result<Vec<GroupId>, WriteError>;
}
