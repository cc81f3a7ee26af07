//! Decides who leads as far as this replica can tell, and when to campaign.
//!
//! A leader sends no heartbeats of its own. Its node's pings carry a claim for each group that it leads. A
//! follower gives up on it when the claims stop, when they say that it reaches no majority, or at once when
//! its node cannot be dialled. It then asks for pre-votes, which a replica with a live leader refuses, so
//! one cut link deposes nobody.
//!
//! Invariant: nothing here bears on safety. A wrong guess costs an election, or delays one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use lockstep_model::ReplicaId;
use lockstep_proto::peer::ping::Claim;
use lockstep_proto::peer::{self as pb, request::Kind};
use openraft::async_runtime::WatchReceiver;
use openraft::{LogIdOptionExt, ServerState};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Leadership, RaftReplica};
use crate::raft::{LeaderId, LogId, Membership, StoredMembership, Vote, is_quorum, wire};
use crate::transport::Lane;

/// What this replica has heard from the rest of its group.
pub struct Contact {
    /// The vote that the other fields are about.
    vote: Option<Vote>,
    /// The vote at the start. Its node is not waiting for any election, so it may campaign at once.
    first_vote: Option<Vote>,
    /// Who should lead before anyone has voted.
    preferred: Option<ReplicaId>,
    /// Ticks since the vote changed, or its leader last claimed the group.
    silence: u32,
    /// On the leader, the members whose nodes say that they do not run them.
    absent: BTreeSet<ReplicaId>,
    /// A campaign or an abdication is under way.
    is_busy: bool,
    last_leader: Option<LeaderId>,
    pub elections: u64,
}

impl Contact {
    pub fn new(vote: Option<Vote>, preferred: Option<ReplicaId>) -> Self {
        let absent = BTreeSet::new();
        Self { vote, first_vote: vote, preferred, silence: 0, absent, is_busy: false, last_leader: None, elections: 0 }
    }

    /// The member that leads, or is about to.
    fn expected(&self) -> Option<ReplicaId> {
        self.vote.map(|vote| vote.leader_id.node_id).or(self.preferred)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// This replica or another leads, and reaches a majority.
    Led(ReplicaId),
    /// An election is under way, this leader is cut off, or this replica has no say.
    Waiting,
    Leaderless,
}

impl RaftReplica {
    /// The latest membership in the log, if this replica believes that it leads.
    pub(super) fn led_membership(&self) -> Option<Arc<StoredMembership>> {
        let role = self.role.borrow_watched();
        (role.state == ServerState::Leader).then(|| role.membership_config.clone())
    }

    /// Whether a member is known not to run on its node. A node runs one replica of a group at a time, so that goes
    /// for any other on this node.
    fn is_absent(&self, contact: &Contact, member: ReplicaId) -> bool {
        if member.node == self.member.node { member != self.member } else { contact.absent.contains(&member) }
    }

    /// Whether a member may be running. Its node may still be being dialled, or be too new to have an address here.
    fn may_be_running(&self, contact: &Contact, member: ReplicaId) -> bool {
        !self.context.transport.is_down(member.node) && !self.is_absent(contact, member)
    }

    /// Whether a leader can count on a member. A node that has left the cluster has no address, so no dial or ping
    /// would ever show that it is down.
    fn reaches(&self, contact: &Contact, member: ReplicaId) -> bool {
        self.context.transport.has_address(member.node) && self.may_be_running(contact, member)
    }

    /// Whether a member's node is up, and runs it as far as this replica knows.
    pub(super) fn is_running(&self, contact: &Contact, member: ReplicaId) -> bool {
        self.context.transport.is_up(member.node) && !self.is_absent(contact, member)
    }

    /// Orders the members differently in each group.
    pub(super) fn rank(&self, member: ReplicaId) -> u64 {
        xxh3_64_with_seed(&member.node.0.to_le_bytes(), self.id.0)
    }

    fn standing(&self, contact: &mut Contact) -> Standing {
        let vote = self.log.state().vote;
        if contact.vote != vote {
            (contact.vote, contact.silence) = (vote, 0);
            contact.absent.clear();
        }
        if self.has_ended() {
            return Standing::Waiting;
        }
        let (this, config) = (self.member, &self.context.config);
        let role = self.role.borrow_watched();
        let membership = role.membership_config.membership();
        if role.state != ServerState::Leader {
            // Only a leader keeps it up to date.
            contact.absent.clear();
        }
        let has_won = vote.is_some_and(|vote| vote.committed);
        let expected = contact.expected();
        if role.state == ServerState::Leader && expected == Some(this) {
            let is_quorate = is_quorum(membership, |voter| self.reaches(contact, voter));
            return if is_quorate { Standing::Led(this) } else { Standing::Waiting };
        }
        let is_gone = contact.silence > config.ticks(config.election_timeout)
            || expected.is_some_and(|expected| !self.may_be_running(contact, expected));
        if let Some(leader) = expected.filter(|&leader| leader != this && has_won && !is_gone) {
            return Standing::Led(leader);
        }
        // A voter that is being removed may hold the only log that can win.
        let memberships = [membership, role.committed_membership_config.membership()];
        let is_voter = memberships.iter().flat_map(|it| it.get_joint_config()).any(|voters| voters.contains(&this));
        let is_first_in_line = expected == Some(this) || is_quorum(membership, |voter| voter == this);
        let is_due = is_gone || (is_first_in_line && vote == contact.first_vote);
        if is_voter && is_due && !self.context.is_leaving() { Standing::Leaderless } else { Standing::Waiting }
    }

    /// Publishes who leads, and starts a campaign if nobody does.
    pub fn review(self: &Arc<Self>) {
        let mut contact = self.contact.lock();
        let standing = self.standing(&mut contact);
        let vote = contact.vote.map(|vote| vote.leader_id);
        let leader = if let Standing::Led(leader) = standing { Some(leader.node) } else { None };
        if leader.is_some() && std::mem::replace(&mut contact.last_leader, vote) != vote {
            contact.elections += 1;
            if leader == Some(self.context.config.node) {
                metrics::counter!("lockstep_raft_elections_total").increment(1);
                tracing::debug!(group = %self.id, term = vote.map(|vote| vote.term), "leading");
            }
        }
        let now = Leadership { leader, term: vote.map_or(0, |vote| vote.term) };
        self.leadership.send_if_modified(|before| std::mem::replace(before, now) != now);

        if !contact.is_busy && (standing == Standing::Leaderless || self.leads_after_removal()) {
            contact.is_busy = true;
            let replica = self.clone();
            self.env().spawn(async move {
                if standing == Standing::Leaderless {
                    replica.campaign().await
                } else {
                    replica.abdicate().await
                }
                replica.contact.lock().is_busy = false;
            });
        }
    }

    pub fn tick(self: &Arc<Self>) {
        let mut contact = self.contact.lock();
        contact.silence = contact.silence.saturating_add(1);
        drop(contact);
        self.review();
    }

    /// On the leader: its claim, which is not yet addressed, and the members that should hear it.
    pub fn claim(&self) -> Option<(Claim, Arc<StoredMembership>)> {
        let (membership, vote) = (self.led_membership()?, self.vote());
        let committed = self.log.committed().index().unwrap_or(0);
        let claim = Claim {
            group: self.id.0,
            term: vote.leader_id.term,
            committed,
            quorate: self.is_leader(),
            from_incarnation: self.member.incarnation.0,
            to_incarnation: 0,
        };
        (vote.leader_id.node_id == self.member && !self.has_ended()).then_some((claim, membership))
    }

    /// Takes note of a leader's claim, and says whether this replica needs a real heartbeat from it.
    pub fn hear_claim(&self, from: ReplicaId, claim: &Claim) -> bool {
        let (claimed, vote) = (Vote::new_committed(claim.term, from), self.vote());
        if claim.quorate && claimed.leader_id >= vote.leader_id {
            self.contact.lock().silence = 0;
        }
        vote != claimed || self.log.committed().index().unwrap_or(0) < claim.committed
    }

    pub fn note_presence(&self, member: ReplicaId, is_present: bool) {
        let absent = &mut self.contact.lock().absent;
        let _changed = if is_present { absent.remove(&member) } else { absent.insert(member) };
    }

    pub fn would_vote_for(&self, candidate: ReplicaId, last: Option<LogId>) -> bool {
        // A leader that campaigns has restarted, and leads no more.
        let has_other_leader = matches!(self.standing(&mut self.contact.lock()), Standing::Led(it) if it != candidate);
        !has_other_leader && last >= self.log.state().last
    }

    async fn campaign(&self) {
        let membership = self.role.borrow_watched().membership_config.clone();
        self.env().sleep(self.turn(membership.membership())).await;
        // The others may be a moment behind in starting the group, or in noticing that its leader is gone.
        for attempt in 1..=6 {
            let vote = self.vote();
            let is_leaderless = || self.standing(&mut self.contact.lock()) == Standing::Leaderless;
            if !is_leaderless() {
                return;
            }
            let canvassed =
                self.env().timeout(self.context.config.election_timeout, self.canvass(membership.membership()));
            if canvassed.await == Ok(true) && is_leaderless() && self.vote() == vote {
                self.raft.trigger().elect(false).await.ok();
                // Raft answers this after it has saved the new vote, which `review` must see first.
                self.raft.is_initialized().await.ok();
                return;
            }
            self.env().sleep(Duration::from_millis(1 << attempt)).await;
        }
    }

    /// Candidates wait their turn, in an order that differs by group, so that a dead node's groups spread.
    fn turn(&self, membership: &Membership) -> Duration {
        let contact = self.contact.lock();
        let expected = contact.expected();
        if expected == Some(self.member) {
            return Duration::ZERO;
        }
        let rivals = membership.voter_ids().filter(|&voter| Some(voter) != expected);
        let ahead =
            rivals.filter(|&voter| self.is_running(&contact, voter) && self.rank(voter) < self.rank(self.member));
        self.context.config.heartbeat * 3 / 2 * ahead.count() as u32
    }

    async fn canvass(&self, membership: &Membership) -> bool {
        let candidacy = pb::Candidacy { vote: None, last: self.log.state().last.map(wire::put_id) };
        let ask = |voter| async move {
            let asked = self.context.transport.ask(self.route(voter), Lane::Control, Kind::PreVote(candidacy));
            asked.await.ok().filter(|ballot: &pb::Ballot| ballot.granted).map(|_| voter)
        };
        let mut ballots: FuturesUnordered<_> =
            membership.voter_ids().filter(|&voter| voter != self.member).map(ask).collect();
        let mut granted = vec![self.member];
        while !is_quorum(membership, |voter| granted.contains(&voter)) {
            let Some(ballot) = ballots.next().await else { return false };
            granted.extend(ballot);
        }
        true
    }
}
