//! `openraft`'s own storage suite, on our log store and the least state machine that it accepts.

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use lockstep_model::{NodeId, ReplicaId};
use openraft::entry::RaftPayload;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::type_config::alias;
use openraft::{EmptyNode, EntryPayload, LogState, RaftLogReader, RaftSnapshotBuilder, StorageError};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::GroupId;
use crate::log::GroupLog;
use crate::raft::Payload;

// The suite makes its node ids from numbers, so it runs on types of its own, which `Numbered` converts.
openraft::declare_raft_types!(Types: D = Payload, R = Bytes, NodeId = u64, Node = EmptyNode);

type LogId = alias::LogIdOf<Types>;
type Vote = alias::VoteOf<Types>;
type Entry = alias::EntryOf<Types>;
type StoredMembership = alias::StoredMembershipOf<Types>;
type SnapshotMeta = alias::SnapshotMetaOf<Types>;
type SnapshotData = Option<()>;
type Snapshot = alias::SnapshotOf<Types, SnapshotData>;

/// Converts whatever holds a node id.
struct Convert<A, B>(fn(A) -> B);

const INWARD: Convert<u64, ReplicaId> = Convert(|node| ReplicaId::first(NodeId(node)));
const OUTWARD: Convert<ReplicaId, u64> = Convert(|member| member.node.0);

type EntryWith<N> = openraft::Entry<LeaderId<u64, N>, EntryPayload<Payload, openraft::Membership<N, EmptyNode>>>;

impl<A: openraft::NodeId, B: openraft::NodeId> Convert<A, B> {
    fn leader(&self, leader: LeaderId<u64, A>) -> LeaderId<u64, B> {
        LeaderId { term: leader.term, node_id: self.0(leader.node_id) }
    }

    fn id(&self, id: openraft::LogId<LeaderId<u64, A>>) -> openraft::LogId<LeaderId<u64, B>> {
        openraft::LogId::new(self.leader(id.leader_id), id.index)
    }

    fn vote(&self, vote: openraft::Vote<LeaderId<u64, A>>) -> openraft::Vote<LeaderId<u64, B>> {
        openraft::Vote { leader_id: self.leader(vote.leader_id), committed: vote.committed }
    }

    fn entry(&self, entry: EntryWith<A>) -> EntryWith<B> {
        let payload = match entry.payload {
            EntryPayload::Blank => EntryPayload::Blank,
            EntryPayload::Normal(payload) => EntryPayload::Normal(payload),
            EntryPayload::Membership(members) => {
                let sets = members.get_joint_config().iter().map(|set| set.iter().cloned().map(self.0).collect());
                let learners = members.non_write_voter_ids().map(self.0);
                EntryPayload::Membership(openraft::Membership::new_with_defaults(sets.collect(), learners))
            }
        };
        openraft::Entry { log_id: self.id(entry.log_id), payload }
    }

    fn entries(&self, entries: impl IntoIterator<Item = EntryWith<A>>) -> Vec<EntryWith<B>> {
        entries.into_iter().map(|entry| self.entry(entry)).collect()
    }
}

#[derive(Clone)]
struct Numbered(GroupLog);

impl RaftLogReader<Types> for Numbered {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        Ok(OUTWARD.entries(self.0.try_get_log_entries(range).await?))
    }

    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.0.entries_stream(range).await.map_ok(|entry| OUTWARD.entry(entry))
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        Ok(OUTWARD.entries(self.0.limited_get_log_entries(start, end).await?))
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.0.read_vote().await?.map(|vote| OUTWARD.vote(vote)))
    }
}

impl RaftLogStorage<Types> for Numbered {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.0.get_log_state().await?;
        let [last_purged_log_id, last_log_id] =
            [state.last_purged_log_id, state.last_log_id].map(|id| id.map(|id| OUTWARD.id(id)));
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.0.save_vote(&INWARD.vote(*vote)).await
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.0.save_committed(committed.map(|id| INWARD.id(id))).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.0.read_committed().await?.map(|id| OUTWARD.id(id)))
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        self.0.submit(INWARD.entries(entries), |_| {}, |outcome| callback.io_completed(outcome));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.0.truncate_after(last.map(|id| INWARD.id(id))).await
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        self.0.purge(INWARD.id(through)).await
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

impl StoreBuilder<Types, Numbered, Bare, TempDir> for Stores {
    async fn build(&self) -> Result<(TempDir, Numbered, Bare), StorageError<Types>> {
        let dir = tempfile::tempdir().unwrap();
        let log = super::open(dir.path(), self.cache_bytes).get_or_create(GroupId(1));
        Ok((dir, Numbered(log), Bare::default()))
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
