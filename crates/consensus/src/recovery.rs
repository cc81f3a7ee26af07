//! The way back from the loss of a majority, on a stopped node's log.
//!
//! Invariant: it only appends, in a term of its own, so no position that the node has served changes meaning.

use std::io;
use std::path::Path;

use bytes::Bytes;
use lockstep_model::NodeId;
use openraft::{EntryPayload, LogIdOptionExt};

use crate::error::storage;
use crate::log::{GroupLog, LogStore};
use crate::raft::{self, Entry, LogId, Payload, Vote};
use crate::{Error, GroupId};

/// Far enough that the lost nodes, should they return, have never reached the new term.
const TERM_LEAP: u64 = 1 << 20;

/// What a stopped node's log holds for one group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogSummary {
    pub term: u64,
    pub purged: u64,
    /// Known to be committed. Later entries may be, too.
    pub committed: u64,
    pub last_index: u64,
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
        Ok(LogSummary { term: state.vote.map_or(0, |vote| vote.leader_id.term), purged, committed, last_index })
    }

    /// Makes `node` the only voter, so that at its next start it commits all of its log. `payload`, if any,
    /// becomes an entry after all the others. Gives the log as it is afterwards.
    pub fn force_alone(&self, group: GroupId, node: NodeId, payload: Option<Bytes>) -> Result<LogSummary, Error> {
        let log = self.log(group)?;
        let vote = Vote::new_committed(self.summary(group)?.term + TERM_LEAP, node.0);
        let alone = EntryPayload::Membership(raft::membership_of(&[node]));
        let payloads = std::iter::once(alone).chain(payload.map(|bytes| EntryPayload::Normal(Payload(bytes))));
        let entries: Vec<Entry> = (log.state().last.next_index()..)
            .zip(payloads)
            .map(|(index, payload)| Entry { log_id: LogId::new(vote.leader_id, index), payload })
            .collect();
        let committed = entries.last().map(|entry| entry.log_id);
        wait(log.write(entries, |state| (state.vote, state.committed) = (Some(vote), committed)))??;
        self.summary(group)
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
