//! Our side of `openraft`: its types and settings, and the network and state machine that it drives.
//!
//! Its timers are off. `openraft` replicates, counts votes and changes membership; when to campaign, and
//! whether a read is safe, are decided in [`crate::group`], so that an idle group does no work.

mod applier;
mod network;
pub mod wire;

use std::collections::BTreeSet;
use std::fmt;

use bytes::Bytes;
use lockstep_model::{NodeId, ReplicaId};
use openraft::type_config::alias;
use openraft::{EmptyNode, EntryPayload, OptionalSend, SnapshotPolicy, StepDownPolicy, impls};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

pub use applier::{Applier, Machine};
pub use network::Network;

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
