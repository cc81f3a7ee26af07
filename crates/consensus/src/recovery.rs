//! Reads a stopped node's log, for the way back from the loss of a majority.
//!
//! The owner replays what is left into its machines, and founds new groups on them with
//! [`Mark::seeded`](crate::Mark::seeded). Invariant: no entry and no vote is changed here.

use std::path::Path;

use lockstep_env::Env;
use openraft::LogIdOptionExt;
use raft_engine::env::DefaultFileSystem;

use crate::error::storage;
use crate::log::{FileEngine, LogMeta, StoredGroups};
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

/// The log of a node that is not running, which must be on files. Its methods block.
pub struct OfflineLog {
    engine: FileEngine,
    states: StoredGroups,
}

impl OfflineLog {
    /// `dir` is the host's [`Config::dir`](crate::Config::dir).
    pub fn open(dir: &Path, env: Env) -> Result<Self, Error> {
        if !env.files().exists(dir) {
            return Err(storage(dir, "there is no Raft log here"));
        }
        let (engine, states) = FileEngine::open(DefaultFileSystem, dir, u64::from(u32::MAX))?;
        Ok(Self { engine, states })
    }

    pub fn groups(&self) -> Vec<GroupId> {
        self.states.keys().copied().collect()
    }

    fn state(&self, group: GroupId) -> Result<&LogMeta, Error> {
        self.states.get(&group).ok_or_else(|| Error::Invalid(format!("this node has no log of group {group}")))
    }

    pub fn summary(&self, group: GroupId) -> Result<LogSummary, Error> {
        let state = self.state(group)?;
        let [purged, committed, last_index] =
            [state.purged, state.committed.max(state.purged), state.last].map(|id| id.index().unwrap_or(0));
        let (term, last_term) =
            (state.vote.map_or(0, |vote| vote.leader_id.term), state.last.map_or(0, |last| last.leader_id.term));
        Ok(LogSummary { term, purged, committed, last_index, last_term })
    }

    /// The next entries after an index, committed or not: about `max_bytes` of them, and none only at the end.
    pub fn entries(&self, group: GroupId, after: u64, max_bytes: usize) -> Result<Vec<Entry>, Error> {
        let (held, purged) = (self.state(group)?.indexes(), self.summary(group)?.purged);
        if after < purged {
            return Err(Error::Storage(format!("the log of group {group} starts after entry {purged}, not {after}")));
        }
        let start = after.saturating_add(1);
        if !held.contains(&start) {
            return Ok(Vec::new());
        }
        let entries =
            self.engine.read_on_new_thread(group, start..held.end.min(start + raft::BATCH_ENTRIES), max_bytes)?;
        Ok(entries.into_iter().map(raft::for_machine).collect())
    }
}
