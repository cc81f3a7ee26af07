//! Our side of `openraft`: its types and settings, and the network and state machine that it drives.
//!
//! `openraft` replicates, counts votes and changes membership. When to campaign, and whether a read is safe, are
//! decided in [`crate::group`], so that an idle group does no work.
//!
//! # Where we depart from its documentation, and why that is safe
//!
//! **No timers.** It sends no heartbeats and starts no elections, and a restarted or removed leader does nothing by
//! itself. We trigger each of these. Raft's safety depends on none of their times.
//!
//! **No leases.** Its lease lasts ten years, so that a quiet leader still takes writes, and every vote request is passed
//! off as a transfer from the current leader, so that the lease refuses none. A lease protects lease reads, which we do
//! not use, and keeps out disruptive candidates, which our pre-vote does.
//!
//! **Our own ReadIndex, on votes that are read from memory.** A vote shows in memory before it is synced, and is acted on
//! only afterwards. So a replica reports a vote at least as high as any that it has granted, and one that a crash loses
//! was never granted. A vote that is too high only fails a read.
//!
//! **Our own hand-over**, since a transfer that fails cannot be taken back without timers. It is an ordinary election.
//!
//! **The founding entry is written by hand**, not by `initialize`, which campaigns at once and puts each founder's own id
//! in the entry. It has term 0, so it is below all that a leader writes, and goes only into a log with no entry and no
//! vote. Every founder must give the same voters, as with `initialize`.
//!
//! **A seeded group starts from a snapshot that no leader made**, at index 1 of term 0. Every founder has the same state
//! there, which is all that a snapshot promises. The log counts as purged through it, so later members get a checkpoint.
//!
//! **A snapshot is only the machine's durable mark.** Files are listed when a follower asks for them, so it may install a
//! later checkpoint than it was offered. The leader then knows less of the follower than is true, and sends entries that
//! the follower skips as committed. A checkpoint from a later term than its offer is refused.
//!
//! **Replies do not wait for the machine to be durable.** It is what the documentation calls a transient state machine:
//! its durable mark and the log after it hold every entry.
//!
//! **`save_committed` does not wait for the disk**, and rides on the next write. An older commit index only makes a
//! restart replay less before it hears from a leader; every linearizable read waits for its read index anyway.
//!
//! **`purge` does not wait for the disk** if the log held those entries as committed. Writes stay in order, so a crash
//! only brings them back. The purge after a checkpoint does wait, since the leader is about to count on it.
//!
//! **Repair replaces the machine while Raft is stopped**, by any peer's checkpoint at or past the purge point. A
//! checkpoint holds only what is committed, and the vote and the log stay, so the member forgets nothing that it has
//! promised. Entries that the checkpoint covers are purged only if the log is known to agree with it. If the log is
//! shorter than the machine, or holds another entry at its mark, the next start empties the log and goes on from the
//! mark, as `install_full_snapshot` would: each entry that goes is covered, or conflicts with a committed one. The vote
//! then rises to the leader of that mark, as in the documentation's recipe for a restore.
//!
//! **The network ignores `RPCOption`'s deadlines.** Every call to a peer fails once its pings go unanswered.
//!
//! **Below feature level 2 an id can be reused**, since every incarnation is 0 there. That is not safe, and lasts only
//! until every node of a cluster is upgraded.

mod applier;
mod network;
mod stalls;
pub mod wire;

use std::collections::BTreeSet;
use std::fmt;

use bytes::Bytes;
use lockstep_model::{NodeId, ReplicaId};
use openraft::type_config::alias;
use openraft::{EmptyNode, EntryPayload, OptionalSend, SnapshotPolicy, StepDownPolicy, impls};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

pub use applier::{Applier, MachineHandle};
pub use network::GroupNetwork;
pub use stalls::Stalls;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Types;

impl openraft::RaftTypeConfig for Types {
    type D = Payload;
    type R = Bytes;
    type NodeId = ReplicaId;
    type Node = EmptyNode;
    type Term = u64;
    type LeaderId = LeaderId;
    type Vote = Vote;
    type Membership = Membership;
    type MembershipEdit = MembershipEdit;
    type Payload = EntryPayload<Payload, Membership>;
    type Entry = Entry;
    type Responder<T: OptionalSend + 'static> = Proposer<T>;
    type Batch<T: OptionalSend + 'static> = impls::InlineBatch<T>;
    type AsyncRuntime = impls::TokioRuntime;
    type ErrorSource = impls::BoxedErrorSource;
}

pub type Raft = openraft::Raft<Types, Applier>;
pub type Entry = openraft::Entry<LeaderId, EntryPayload<Payload, Membership>>;
pub type LogId = openraft::LogId<LeaderId>;
/// Two candidates of one term are ordered by their ids, so no election is split.
pub type LeaderId = impls::leader_id_adv::LeaderId<u64, ReplicaId>;
pub type Vote = impls::Vote<LeaderId>;
pub type Membership = openraft::Membership<ReplicaId, EmptyNode>;
pub type MembershipEdit = openraft::ChangeMembers<ReplicaId, EmptyNode>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;
/// A leader's snapshot is only a promise: files exist once a follower has fetched them.
pub type SnapshotData = Option<crate::checkpoint::Staged>;
pub type Snapshot = alias::SnapshotOf<Types, SnapshotData>;

/// The most entries, and about the most bytes, in one append or one batch to apply.
pub const BATCH_ENTRIES: u64 = 4096;
pub const BATCH_BYTES: usize = 2 << 20;

/// What was proposed. It prints as its size, so that no row reaches a log message.
#[derive(Clone, PartialEq, Eq)]
pub struct Payload(pub Bytes);

impl fmt::Display for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Waits for an entry's outcome. It holds the entry's share of the budget even if the caller has left.
pub struct Proposer<T> {
    pub outcome: oneshot::Sender<T>,
    pub budget: OwnedSemaphorePermit,
}

impl<T: Send + 'static> openraft::raft::responder::Responder<Types, T> for Proposer<T> {
    fn on_complete(self, result: T) {
        // Freed first, so that the caller's next proposal finds the room.
        drop(self.budget);
        self.outcome.send(result).ok();
    }
}

pub fn settings() -> openraft::Config {
    const TEN_YEARS_MS: u64 = 10 * 365 * 24 * 3600 * 1000;
    openraft::Config {
        enable_tick: false,
        enable_elect: false,
        enable_leader_restore: Some(false),
        removed_leader_step_down: StepDownPolicy::Never,
        // With no timers, these two are only the deadlines of a heartbeat and of a vote.
        heartbeat_interval: 2_000,
        election_timeout_min: 5_000,
        // The lease, which would otherwise refuse writes after a quiet spell. No read relies on it.
        election_timeout_max: TEN_YEARS_MS,
        max_payload_entries: BATCH_ENTRIES,
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // A replica that is destroyed comes back as another member, so no member's log ever goes back.
        allow_log_reversion: Some(false),
        ..Default::default()
    }
}

/// The id of what every founder writes for itself, before there is a leader.
pub fn founding_id(index: u64) -> LogId {
    LogId::new(LeaderId { term: 0, node_id: ReplicaId::default() }, index)
}

pub fn founding_membership(voters: &[NodeId]) -> Membership {
    Membership::new_with_defaults(vec![voters.iter().copied().map(ReplicaId::first).collect()], [])
}

/// Whether the members that pass the test are a majority of each set of voters.
pub fn is_quorum(membership: &Membership, mut agrees: impl FnMut(ReplicaId) -> bool) -> bool {
    let sets = membership.get_joint_config();
    let majority = |set: &BTreeSet<ReplicaId>| set.iter().filter(|&&voter| agrees(voter)).count() * 2 > set.len();
    !sets.is_empty() && sets.iter().all(majority)
}

/// About what an entry takes in memory.
pub fn weight(entry: &Entry) -> usize {
    let payload = match &entry.payload {
        EntryPayload::Normal(payload) => payload.0.len(),
        _ => 0,
    };
    size_of::<Entry>() + payload
}

pub fn for_machine(entry: Entry) -> crate::Entry {
    let payload = match entry.payload {
        EntryPayload::Normal(payload) => Some(payload.0),
        EntryPayload::Blank | EntryPayload::Membership(_) => None,
    };
    crate::Entry { index: entry.log_id.index, payload, is_own: false }
}
