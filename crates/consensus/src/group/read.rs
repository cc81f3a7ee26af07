//! Raft's ReadIndex: the index that a replica must apply before it answers a linearizable read.
//!
//! The leader takes its commit index, and learns from a majority that none of them has voted for a later
//! leader. Votes are read from memory, so no read waits for a disk. A follower that asks gives its own vote,
//! so with three voters a read costs one round trip on any replica. No clock is trusted.
//!
//! Invariant: the commit index and every vote that a read relies on were looked at after it arrived.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use lockstep_env::Instant;
use lockstep_model::ReplicaId;
use lockstep_proto::peer::{self as pb, request::Kind};
use tokio::sync::{mpsc, oneshot};

use super::RaftReplica;
use crate::Error;
use crate::raft::{LeaderId, StoredMembership, is_quorum, wire};
use crate::transport::Lane;

pub const MAX_READERS: usize = 1 << 16;
/// A leader asks a bare majority, and the other voters only if it has waited this long.
const HEDGE_AFTER: Duration = Duration::from_millis(10);
const RETRY_AFTER: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub struct ReadIndex {
    pub committed: u64,
    /// Lower while the leader applies a long entry: see [`settling`](super::settling).
    pub settled: u64,
}

impl From<ReadIndex> for pb::ReadIndex {
    fn from(ReadIndex { committed, settled }: ReadIndex) -> Self {
        Self { index: committed, unsettled: committed - settled }
    }
}

pub struct Reader {
    arrived: Instant,
    index: oneshot::Sender<Result<ReadIndex, Error>>,
}

impl RaftReplica {
    pub(super) async fn read_index(&self) -> Result<ReadIndex, Error> {
        #[cfg(feature = "planted-bugs")]
        if crate::planted("read-skips-read-index") {
            let applied = *self.machine.applied.borrow();
            return Ok(ReadIndex { committed: applied, settled: applied });
        }
        if let Some((_, index, membership)) = self.commit_as_leader()
            && is_quorum(membership.membership(), |voter| voter == self.member)
        {
            return Ok(self.read_index_at(index));
        }
        let (index, answer) = oneshot::channel();
        self.readers.send(Reader { arrived: self.env().now(), index }).await.map_err(|_| Error::Stopped)?;
        answer.await.map_err(|_| Error::Stopped)?
    }

    /// Runs one round at a time, for all who were waiting when it began.
    pub(super) async fn serve_readers(self: Arc<Self>, mut queue: mpsc::Receiver<Reader>) {
        let config = &self.context.config;
        let patience = 2 * (config.peer_timeout + config.election_timeout);
        let mut leadership = self.leadership.subscribe();
        let mut waiting: Vec<Reader> = Vec::new();
        let mut quickest = None;
        let serving = async {
            loop {
                if waiting.is_empty() {
                    queue.recv_many(&mut waiting, MAX_READERS).await;
                }
                let room = MAX_READERS - waiting.len();
                waiting.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(room));
                let has_leader = leadership.borrow_and_update().leader.is_some();
                let index = tokio::select! {
                    biased;
                    index = self.round(has_leader, &mut quickest) => index,
                    _ = leadership.changed() => continue,
                };
                if let Some(index) = index {
                    waiting.drain(..).for_each(|reader| drop(reader.index.send(Ok(index))));
                    continue;
                }
                let is_over =
                    |reader: &mut Reader| reader.index.is_closed() || self.env().elapsed(reader.arrived) > patience;
                for reader in waiting.extract_if(.., is_over) {
                    let why = format!("group {} has no leader that reaches a majority", self.id);
                    reader.index.send(Err(Error::Unavailable(why))).ok();
                }
                let pause = if has_leader { RETRY_AFTER } else { config.heartbeat };
                self.env().timeout(pause, leadership.changed()).await.ok();
            }
        };
        self.ended.run_until_cancelled(serving).await;
    }

    async fn round(&self, has_leader: bool, quickest: &mut Option<ReplicaId>) -> Option<ReadIndex> {
        let vote = has_leader.then(|| self.vote())?;
        let leader = vote.leader_id.node_id;
        if leader == self.member {
            return self.confirm_commit(None, quickest).await;
        }
        let request = Kind::ReadIndex(wire::put_vote(vote));
        let reply: pb::ReadIndex = self.context.transport.ask(self.route(leader), Lane::Control, request).await.ok()?;
        Some(ReadIndex { committed: reply.index, settled: reply.index.saturating_sub(reply.unsettled) })
    }

    fn read_index_at(&self, committed: u64) -> ReadIndex {
        let kinds = |range| Some(self.log.cached(range)?.iter().map(|entry| self.machine.kind(entry)).collect());
        let applied = *self.machine.applied.borrow();
        ReadIndex { committed, settled: self.unsettled.lock().settled(applied, committed, kinds) }
    }

    /// Only once a leader has committed an entry of its own does its commit index cover its predecessors'.
    pub(super) fn commit_as_leader(&self) -> Option<(LeaderId, u64, Arc<StoredMembership>)> {
        let (committed, leader) = (self.log.committed()?, self.vote().leader_id);
        let is_own = leader.node_id == self.member && committed.leader_id == leader && !self.has_ended();
        Some((leader, committed.index, self.led_membership().filter(|_| is_own)?))
    }

    /// The leader's half of a round. `witness` is the asking member, and whom it had voted for.
    pub async fn confirm_commit(
        &self,
        witness: Option<(ReplicaId, LeaderId)>,
        quickest: &mut Option<ReplicaId>,
    ) -> Option<ReadIndex> {
        let (leader, committed, membership) = self.commit_as_leader()?;
        let index = self.read_index_at(committed);
        if witness.is_some() {
            // More reads are likely to follow, and should find the next entry applied already.
            let next = committed + 1;
            self.awaited.send_if_modified(|awaited| std::mem::replace(awaited, next.max(*awaited)) < next);
        }
        let membership = membership.membership();
        let mut loyal = vec![self.member];
        loyal.extend(witness.filter(|&(_, voted_for)| voted_for <= leader).map(|(member, _)| member));
        if is_quorum(membership, |voter| loyal.contains(&voter)) {
            return Some(index);
        }

        let transport = &self.context.transport;
        let mut others: Vec<ReplicaId> = membership.voter_ids().filter(|voter| !loyal.contains(voter)).collect();
        others.sort_by_key(|&voter| (!self.is_running(&self.contact.lock(), voter), Some(voter) != *quickest));
        let ask = |(place, &voter): (usize, &ReplicaId)| {
            let is_spare = is_quorum(membership, |it| loyal.contains(&it) || others[..place].contains(&it));
            async move {
                if is_spare {
                    self.env().sleep(HEDGE_AFTER).await;
                }
                let vote = transport.ask(self.route(voter), Lane::Control, Kind::CurrentVote(pb::Done {})).await;
                (wire::get_vote(vote.ok()?).leader_id <= leader).then_some(voter)
            }
        };
        let mut answers: FuturesUnordered<_> = others.iter().enumerate().map(ask).collect();
        while !is_quorum(membership, |voter| loyal.contains(&voter)) {
            if let Some(voter) = answers.next().await? {
                loyal.push(voter);
                *quickest = Some(voter);
            }
        }
        Some(index)
    }
}
