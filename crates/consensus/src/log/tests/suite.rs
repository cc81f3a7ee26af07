//! `openraft`'s own storage suite, on our log store and the least state machine that it accepts.

use std::io;
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use openraft::entry::RaftPayload;
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{LogState, RaftSnapshotBuilder, StorageError};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::GroupId;
use crate::log::GroupLog;
use crate::raft::{Entry, LogId, Snapshot, SnapshotData, SnapshotMeta, StoredMembership, Types, Vote};

/// The log, without its assertion that an append goes on from the last entry. Raft keeps to that, but the suite
/// starts its logs at any index.
struct Unchecked(GroupLog);

impl RaftLogStorage<Types> for Unchecked {
    type LogReader = GroupLog;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.0.get_log_state().await
    }

    async fn get_log_reader(&mut self) -> GroupLog {
        self.0.get_log_reader().await
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.0.save_vote(vote).await
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.0.save_committed(committed).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        self.0.read_committed().await
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        self.0.submit(entries.into_iter().collect(), |_| {}, |outcome| callback.io_completed(outcome));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.0.truncate_after(last).await
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        self.0.purge(through).await
    }
}

#[derive(Clone, Default)]
struct Bare {
    applied: SnapshotMeta,
    snapshot: Arc<Mutex<Option<SnapshotMeta>>>,
}

impl RaftStateMachine<Types> for Bare {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, _)) = entries.try_next().await? {
            self.applied.last_log_id = Some(entry.log_id);
            if let Some(membership) = entry.payload.get_membership() {
                self.applied.last_membership = StoredMembership::new(Some(entry.log_id), membership);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, _: SnapshotData) -> io::Result<()> {
        self.applied = meta.clone();
        self.build_snapshot().await.map(drop)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.snapshot.lock().clone().map(|meta| Snapshot { meta, snapshot: None }))
    }
}

impl RaftSnapshotBuilder<Types> for Bare {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        *self.snapshot.lock() = Some(self.applied.clone());
        Ok(Snapshot { meta: self.applied.clone(), snapshot: None })
    }
}

struct Stores {
    cache_bytes: usize,
}

impl StoreBuilder<Types, Unchecked, Bare, TempDir> for Stores {
    async fn build(&self) -> Result<(TempDir, Unchecked, Bare), StorageError<Types>> {
        let dir = tempfile::tempdir().unwrap();
        let log = super::open(dir.path(), self.cache_bytes).get_or_create(GroupId(1));
        Ok((dir, Unchecked(log), Bare::default()))
    }
}

#[tokio::test]
async fn passes_from_memory() {
    Suite::test_all(Stores { cache_bytes: 1 << 20 }).await.unwrap();
}

#[tokio::test]
async fn passes_from_disk() {
    Suite::test_all(Stores { cache_bytes: 0 }).await.unwrap();
}
