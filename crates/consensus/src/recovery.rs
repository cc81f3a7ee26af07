//! Reads a stopped node's log, for the way back from the loss of a majority.
//!
//! The owner replays what is left into its machines, and founds new groups on them with
//! [`Mark::seeded`](crate::Mark::seeded). Invariant: no entry and no vote is changed here.

use std::io;
use std::path::Path;

use openraft::LogIdOptionExt;

use crate::error::storage;
use crate::log::{GroupLog, LogStore};
use crate::{Entry, Error, GroupId, raft};

/// What a stopped node's log holds for one group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogSummary {
    pub term: u64,
    pub purged: u64,
    /// Known to be committed. Later entries may be, too.
    pub committed: u64,
    pub last_index: u64,
    pub last_term: u64,
}

/// The log of a node that is not running. Its methods block.
pub struct OfflineLog(LogStore);

impl OfflineLog {
    /// `dir` is the host's [`Config::dir`](crate::Config::dir).
    pub fn open(dir: &Path) -> Result<Self, Error> {
        if !dir.is_dir() {
            return Err(storage(dir, "there is no Raft log here"));
        }
        LogStore::open(dir, u64::from(u32::MAX), 0).map(Self)
    }

    pub fn groups(&self) -> Vec<GroupId> {
        self.0.groups()
    }

    fn log(&self, group: GroupId) -> Result<GroupLog, Error> {
        self.0.get(group).ok_or_else(|| Error::Invalid(format!("this node has no log of group {group}")))
    }

    pub fn summary(&self, group: GroupId) -> Result<LogSummary, Error> {
        let log = self.log(group)?;
        let state = log.state();
        let [purged, committed, last_index] =
            [state.purged, log.committed(), state.last].map(|id| id.index().unwrap_or(0));
        let (term, last_term) =
            (state.vote.map_or(0, |vote| vote.leader_id.term), state.last.map_or(0, |last| last.leader_id.term));
        Ok(LogSummary { term, purged, committed, last_index, last_term })
    }

    /// The next entries after an index, committed or not: about `max_bytes` of them, and none only at the end.
    pub fn entries(&self, group: GroupId, after: u64, max_bytes: usize) -> Result<Vec<Entry>, Error> {
        let (log, purged) = (self.log(group)?, self.summary(group)?.purged);
        if after < purged {
            return Err(Error::Storage(format!("the log of group {group} starts after entry {purged}, not {after}")));
        }
        let entries = wait(log.read_batch(after.saturating_add(1)..u64::MAX, max_bytes))??;
        Ok(entries.into_iter().map(raft::for_machine).collect())
    }
}

impl Drop for OfflineLog {
    fn drop(&mut self) {
        wait(self.0.close()).ok();
    }
}

/// Blocks on a thread of its own, so that it works inside and outside an async runtime.
fn wait<T: Send>(future: impl Future<Output = T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| Ok(tokio::runtime::Builder::new_current_thread().build()?.block_on(future)));
        waiting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
