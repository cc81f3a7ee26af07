//! Changes a Raft group's members, by the steps that `lockstep_catalog` chooses.

use lockstep_catalog::{GroupState, Membership, MembershipStep, Placement};
use lockstep_consensus::{Group, Status};
use lockstep_model::{NodeId, ReplicaId, Result};

use crate::peers::Peers;

/// A replica this few entries behind the leader would not hold up a commit for long.
pub const CLOSE_ENTRIES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    Waiting,
}

/// The member of a shard's group that one of its holders runs.
pub fn replica_on(placement: &Placement, node: NodeId) -> ReplicaId {
    #[cfg(feature = "planted-bugs")]
    if lockstep_consensus::planted("replica-id-reused") {
        return ReplicaId::first(node);
    }
    placement.replica_on(node)
}

/// Takes the steps toward `goal` that can be taken now. `leader` is this node's replica, which must lead.
pub async fn change_members(
    peers: &Peers,
    group: &Group,
    leader: ReplicaId,
    goal: &Membership,
    preferred: NodeId,
) -> Result<Progress> {
    let mut last = MembershipStep::Wait;
    loop {
        let step = group_state(peers, leader, group.status()).next_step(goal, preferred);
        match &step {
            MembershipStep::Done => return Ok(Progress::Done),
            // The status may not show the last step yet.
            _ if step == last => return Ok(Progress::Waiting),
            MembershipStep::Wait => return Ok(Progress::Waiting),
            MembershipStep::AddLearner(replica) => group.add_learner(*replica).await?,
            MembershipStep::RemoveLearner(replica) => group.remove_learner(*replica).await?,
            MembershipStep::SetVoters(voters) => group.set_voters(voters).await?,
            MembershipStep::TransferLeader(node) => {
                group.transfer_leader(*node).await?;
                return Ok(Progress::Waiting);
            }
        }
        last = step;
    }
}

/// `status` is the leader's.
pub fn group_state(peers: &Peers, leader: ReplicaId, status: Status) -> GroupState {
    let is_close =
        |matched: u64| matched > 0 && matched >= status.purged && matched + CLOSE_ENTRIES >= status.committed;
    let caught_up = status.matched.iter().filter(|&(replica, &matched)| peers.is_up(replica.node) && is_close(matched));
    GroupState {
        leader,
        caught_up: caught_up.map(|(&replica, _)| replica).collect(),
        is_changing: status.changing,
        members: Membership { voters: status.voters, learners: status.learners },
    }
}
