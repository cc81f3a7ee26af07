//! Changes who belongs to a group, and who leads it.
//!
//! Invariant: a hand-over that fails leaves the leader as it was, taking writes again.

use std::collections::BTreeSet;

use lockstep_model::{NodeId, ReplicaId};
use lockstep_proto::peer::{self as pb, request::Kind};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ChangeMembershipError, ClientWriteError, RaftError};
use openraft::{ChangeMembers, EmptyNode, LogIdOptionExt};

use super::{Group, RaftReplica};
use crate::raft::{Membership, MembershipEdit, Vote, wire};
use crate::transport::Lane;
use crate::{CallError, Error};

impl Group {
    /// Hands leadership to the voter on a node, and waits a bounded time for it to lead. Leader only.
    pub async fn transfer_leader(&self, to: NodeId) -> Result<(), Error> {
        let (replica, membership) = (&self.0, self.0.membership_as_leader()?);
        let on_node = membership.voter_ids().filter(|voter| voter.node == to);
        match on_node.max_by_key(|&voter| replica.is_running(&replica.contact.lock(), voter)) {
            None => Err(Error::Invalid(format!("node {to} is not a voter of group {}", replica.id))),
            Some(voter) if voter == replica.member => Ok(()),
            Some(voter) => replica.transfer(voter).await,
        }
    }

    /// Starts replicating to a replica; `Status::matched` shows it catch up. Idempotent. Leader only.
    pub async fn add_learner(&self, learner: ReplicaId) -> Result<(), Error> {
        if self.0.settled_membership().await?.get_node(&learner).is_some() {
            return Ok(());
        }
        self.0.purge_first_entries().await;
        self.0.change(ChangeMembers::AddNodes([(learner, EmptyNode {})].into())).await
    }

    /// Idempotent. Leader only.
    pub async fn remove_learner(&self, learner: ReplicaId) -> Result<(), Error> {
        if self.0.settled_membership().await?.get_node(&learner).is_none() {
            return Ok(());
        }
        self.0.change(ChangeMembers::RemoveNodes([learner].into())).await
    }

    /// Makes exactly these members the voters; former voters leave the group. It takes one entry if every old
    /// majority meets every new one, and joint consensus if not.
    /// Calling it again finishes a change that was interrupted. Leader only.
    pub async fn set_voters(&self, voters: &[ReplicaId]) -> Result<(), Error> {
        let voters: BTreeSet<ReplicaId> = voters.iter().copied().collect();
        if self.0.settled_membership().await?.get_joint_config()[..] == *std::slice::from_ref(&voters) {
            return Ok(());
        }
        self.0.change(ChangeMembers::ReplaceAllVoters(voters)).await
    }
}

impl RaftReplica {
    fn not_leader(&self) -> Error {
        if self.has_ended() { Error::Stopped } else { Error::NotLeader { hint: self.hint() } }
    }

    fn membership_as_leader(&self) -> Result<Membership, Error> {
        let membership = self.led_membership().filter(|_| self.is_leader()).ok_or_else(|| self.not_leader())?;
        Ok(membership.membership().clone())
    }

    /// Waits until this leader has committed an entry of its own and its latest membership: only then may
    /// it change that membership, or report it.
    async fn settled_membership(&self) -> Result<Membership, Error> {
        let mut applied = self.machine.applied.subscribe();
        loop {
            self.membership_as_leader()?;
            if let Some((_, committed, membership)) = self.commit_as_leader()
                && membership.log_id().index() <= Some(committed)
            {
                return Ok(membership.membership().clone());
            }
            self.env().timeout(self.context.config.heartbeat, applied.changed()).await.ok();
        }
    }

    async fn change(&self, change: MembershipEdit) -> Result<(), Error> {
        let (group, changing) = (self.id, self.raft.change_membership(change, false));
        let mut changing = std::pin::pin!(changing);
        let changed = tokio::select! {
            changed = &mut changing => changed,
            // A leader that removes itself steps down just before it applies the change.
            () = self.deposed() => {
                self.env().timeout(self.context.config.election_timeout, changing).await.map_err(|_| self.not_leader())?
            }
        };
        changed.map(drop).map_err(|error| match error {
            RaftError::Fatal(_) => Error::Stopped,
            RaftError::APIError(ClientWriteError::ChangeMembershipError(error)) => match error {
                ChangeMembershipError::EmptyMembership(_) | ChangeMembershipError::LearnerNotFound(_) => {
                    Error::Invalid(format!("group {group}: {error}"))
                }
                _ => Error::Unavailable(format!("group {group}: {error}")),
            },
            RaftError::APIError(_) => self.not_leader(),
        })
    }

    /// Holds back proposals, lets the successor catch up, and asks it to campaign.
    async fn transfer(&self, to: ReplicaId) -> Result<(), Error> {
        let Self { id, context, .. } = self;
        let node = to.node;
        if !self.is_running(&self.contact.lock(), to) {
            return Err(Error::Unavailable(format!("node {node} is down, or does not run group {id}")));
        }
        let vote = self.vote();
        let transferring = async {
            let _closed = self.gate.write().await;
            let mut progress = self.raft.data_metrics();
            loop {
                let matched = match &progress.borrow_watched().replication {
                    Some(replication) => replication.get(&to).copied().flatten(),
                    None => return Err(self.not_leader()),
                };
                if matched == self.log.state().last {
                    break;
                }
                progress.changed().await.map_err(|_| Error::Stopped)?;
            }
            let _: pb::Done =
                context.transport.ask(self.route(to), Lane::Control, Kind::TakeOver(wire::put_vote(vote))).await?;
            if !self.leads_after_removal() {
                self.leadership.subscribe().wait_for(|leadership| leadership.leader == Some(node)).await.ok();
            }
            Ok(())
        };
        let too_slow = |_| Error::Unavailable(format!("node {node} did not take over group {id} in time"));
        self.env().timeout(2 * context.config.election_timeout, transferring).await.map_err(too_slow)?
    }

    /// The successor's half of [`Self::transfer`].
    pub async fn take_over(&self, from: Vote) -> Result<(), CallError> {
        if self.context.is_leaving() || self.vote() != from {
            return Err(CallError::NotDelivered(format!("this node cannot take over group {} now", self.id)));
        }
        self.raft.trigger().elect(false).await.map_err(|fatal| CallError::Unknown(fatal.to_string()))
    }

    /// If this replica leads, tries to make another do so, the best placed first.
    pub async fn hand_over(&self) {
        let Ok(membership) = self.membership_as_leader() else { return };
        let matched = self.raft.data_metrics().borrow_watched().replication.clone().unwrap_or_default();
        let committed = self.log.committed();
        let mut successors: Vec<ReplicaId> = membership.voter_ids().filter(|&voter| voter != self.member).collect();
        successors.sort_by_key(|voter| {
            let lags = matched.get(voter).copied().flatten() < committed;
            (!self.is_running(&self.contact.lock(), *voter), lags, self.rank(*voter))
        });
        for successor in successors.into_iter().take(2) {
            if !self.is_leader() || self.transfer(successor).await.is_ok() {
                return;
            }
        }
    }

    pub(super) fn leads_after_removal(&self) -> bool {
        self.led_membership().is_some_and(|membership| {
            membership.membership().get_node(&self.member).is_none() && *membership.log_id() <= self.log.committed()
        })
    }

    /// Nobody will tell a removed leader of its successor, so it steps down by itself.
    pub(super) async fn abdicate(&self) {
        self.hand_over().await;
        self.raft.trigger().refresh_server_state(None, None).await.ok();
    }
}
