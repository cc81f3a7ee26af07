//! Brings a Raft group to the members that it should have, one step at a time: a shard's group and the catalog's alike.
//!
//! A new member joins as a learner, and votes only once it has caught up, so that no commit waits for a copy. Each step
//! is chosen from the group's own state, so a new leader carries on where the last one stopped.

use lockstep_model::{NodeId, ReplicaId};

use crate::has_majority;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub voters: Vec<ReplicaId>,
    pub learners: Vec<ReplicaId>,
}

/// A group as its leader sees it.
#[derive(Clone, Debug)]
pub struct GroupState {
    pub leader: ReplicaId,
    /// During a change of voters, it has the old and the new together.
    pub members: Membership,
    /// The membership is joint, or not yet committed.
    pub is_changing: bool,
    /// The followers that are up and close behind the leader.
    pub caught_up: Vec<ReplicaId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MembershipStep {
    AddLearner(ReplicaId),
    RemoveLearner(ReplicaId),
    /// The voters that are left out leave the group.
    SetVoters(Vec<ReplicaId>),
    TransferLeader(NodeId),
    /// Too few of the goal's voters have caught up.
    Wait,
    Done,
}

impl Membership {
    fn all(&self) -> impl Iterator<Item = ReplicaId> {
        self.voters.iter().chain(&self.learners).copied()
    }

    fn contains(&self, replica: ReplicaId) -> bool {
        self.all().any(|member| member == replica)
    }
}

impl GroupState {
    /// `preferred` takes over if the leader has to leave.
    pub fn next_step(&self, goal: &Membership, preferred: NodeId) -> MembershipStep {
        let Membership { voters, learners } = &self.members;
        if let Some(&unwanted) = learners.iter().find(|&&learner| !goal.contains(learner)) {
            return MembershipStep::RemoveLearner(unwanted);
        }
        if let Some(missing) = goal.all().find(|&wanted| !self.members.contains(wanted)) {
            return MembershipStep::AddLearner(missing);
        }
        let mut newcomers = goal.voters.iter().copied().filter(|wanted| !voters.contains(wanted)).peekable();
        if !self.is_changing && voters.len() == goal.voters.len() && newcomers.peek().is_none() {
            return MembershipStep::Done;
        }
        let is_able = |replica| replica == self.leader || self.caught_up.contains(&replica);
        if !newcomers.all(is_able) || !has_majority(&goal.voters, is_able) {
            return MembershipStep::Wait;
        }
        if goal.voters.contains(&self.leader) {
            return MembershipStep::SetVoters(goal.voters.clone());
        }
        // A leader that removed itself would leave the group to wait out an election.
        let successors = goal.voters.iter().filter(|&&wanted| voters.contains(&wanted) && is_able(wanted));
        match successors.max_by_key(|successor| successor.node == preferred) {
            Some(successor) => MembershipStep::TransferLeader(successor.node),
            None => MembershipStep::SetVoters([&goal.voters[..], &[self.leader]].concat()),
        }
    }
}
