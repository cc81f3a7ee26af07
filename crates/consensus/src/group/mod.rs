//! One replica of one Raft group.
//!
//! `openraft` keeps the logs equal. The modules here decide when to campaign (`election`), when a read is
//! safe (`read`, `settling`), how members and leaders change (`membership`) and how much log to keep (`retention`).

mod election;
mod lifecycle;
mod membership;
mod read;
mod retention;
mod settling;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use lockstep_env::Env;
use lockstep_model::{NodeId, ReplicaId};
use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, ForwardReason};
use openraft::metrics::RaftServerMetrics;
use openraft::type_config::alias;
use parking_lot::Mutex;
use tokio::sync::{RwLock, Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use self::read::ReadIndex;
use crate::checkpoint::{Loans, Throttle};
use crate::log::GroupLog;
use crate::raft::{MachineHandle, Payload, Proposer, Raft, Stalls, Types, Vote};
use crate::transport::{Route, Transport};
use crate::{Config, Error, GroupId, ProposeError};

/// What a proposal counts for in the budget beside its payload.
const PROPOSAL_BYTES: usize = 1024;
/// How long a proposal waits for room. One write's shares may come to more than the budget, and must take turns.
const BUDGET_PATIENCE: Duration = Duration::from_secs(2);
/// Between a follower's questions whether the leader has caught up with it.
const SETTLING_PAUSE: Duration = Duration::from_millis(2);

/// How a group begins on a node that has no log for it. With a log, it resumes and this is ignored.
#[derive(Clone, Debug)]
pub enum Start {
    /// As a founder, which has incarnation 0. Every founder gives the same `voters`. `leader` campaigns at once, and the others
    /// do if it does not.
    Found { voters: Vec<NodeId>, leader: NodeId },
    /// Empty, until the leader adds this replica as a learner.
    Join,
}

/// A proposal that was committed and applied.
#[derive(Clone, Debug)]
pub struct ProposeReply {
    pub index: u64,
    pub reply: Bytes,
}

/// A read between [`Group::begin_read`] and [`Group::finish_read`].
#[must_use]
pub struct OpenRead {
    settled: u64,
}

/// Who leads a group, as far as this replica knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    pub leader: Option<NodeId>,
    pub term: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub leader: Option<NodeId>,
    pub term: u64,
    /// During a change of voters, the old and the new together.
    pub voters: Vec<ReplicaId>,
    pub learners: Vec<ReplicaId>,
    /// The membership is joint, or not yet committed.
    pub changing: bool,
    pub purged: u64,
    pub applied: u64,
    pub committed: u64,
    pub last_index: u64,
    /// On the leader, the last index that each member is known to hold.
    pub matched: BTreeMap<ReplicaId, u64>,
    /// Leaders that this replica has seen since it started.
    pub elections: u64,
    /// Why the replica halted, if it did.
    pub halted: Option<String>,
}

/// What all of a node's replicas share.
pub(crate) struct HostContext {
    pub config: Config,
    pub env: Env,
    pub transport: Arc<Transport>,
    /// One permit for each byte of `proposal_bytes`.
    pub budget: Arc<Semaphore>,
    pub throttle: Throttle,
    pub stalls: Arc<Stalls>,
    /// The node is shutting down, and takes on no leadership.
    pub is_leaving: AtomicBool,
}

impl HostContext {
    pub fn new(config: Config, env: Env, transport: Arc<Transport>) -> Self {
        let budget = Arc::new(Semaphore::new(config.proposal_bytes));
        let throttle = Throttle::new(env.clone(), config.checkpoint_bytes_per_second);
        Self { config, env, transport, budget, throttle, stalls: Arc::default(), is_leaving: AtomicBool::new(false) }
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Ordering::Relaxed)
    }
}

pub(crate) struct RaftReplica {
    pub id: GroupId,
    /// Who this replica is to the rest of its group.
    pub member: ReplicaId,
    pub context: Arc<HostContext>,
    pub raft: Raft,
    pub log: GroupLog,
    pub machine: Arc<MachineHandle>,
    pub loans: Loans,
    pub copiers: retention::Copiers,
    role: alias::WatchReceiverOf<Types, RaftServerMetrics<Types>>,
    contact: Mutex<election::Contact>,
    leadership: watch::Sender<Leadership>,
    /// Proposals share it. A hand-over takes it whole, so that the successor can catch up.
    gate: RwLock<()>,
    readers: mpsc::Sender<read::Reader>,
    unsettled: Mutex<settling::Unsettled>,
    /// On the leader, the commits that followers are told of at once, because they serve reads.
    awaited: watch::Sender<u64>,
    /// The log is over its size and this group pins its oldest files.
    is_pinning: AtomicBool,
    /// Cancelled when Raft stops, for any reason.
    ended: CancellationToken,
}

impl RaftReplica {
    pub fn env(&self) -> &Env {
        &self.context.env
    }

    pub fn route(&self, to: ReplicaId) -> Route {
        Route { group: self.id, from: self.member.incarnation, to }
    }

    /// The latest vote, which may not be on disk yet.
    pub fn vote(&self) -> Vote {
        self.log.state().vote.unwrap_or(Vote::new(0, ReplicaId::default()))
    }

    fn hint(&self) -> Option<NodeId> {
        self.leadership.borrow().leader.filter(|&leader| leader != self.member.node)
    }

    fn is_leader(&self) -> bool {
        self.leadership.borrow().leader == Some(self.context.config.node)
    }

    /// Waits until this replica no longer leads, or cannot tell.
    async fn deposed(&self) {
        let node = Some(self.context.config.node);
        self.leadership.subscribe().wait_for(|leadership| leadership.leader != node).await.ok();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    fn failure(&self) -> Option<String> {
        let fatal = self.raft.metrics().borrow_watched().running_state.clone().err();
        let fatal = match fatal {
            Some(openraft::errors::Fatal::Stopped) => return None,
            Some(fatal) => fatal.to_string(),
            None if self.has_ended() => "its Raft task panicked".into(),
            None => return None,
        };
        Some(self.machine.failure.get().cloned().unwrap_or(fatal))
    }
}

/// A handle, cheap to clone. No method has a deadline of its own unless it says so; all may be dropped.
#[derive(Clone)]
pub struct Group(pub(crate) Arc<RaftReplica>);

impl Group {
    pub fn id(&self) -> GroupId {
        self.0.id
    }

    /// Appends an entry, and waits until it is on a majority's disks and applied here. Leader only.
    pub async fn propose(&self, payload: Bytes) -> Result<ProposeReply, ProposeError> {
        let replica = &self.0;
        let HostContext { config, budget, .. } = &*replica.context;
        // One that is larger than the whole budget gets in when it is alone.
        let cost = (payload.len() + PROPOSAL_BYTES).min(config.proposal_bytes).try_into().unwrap_or(u32::MAX);
        let _open = replica.gate.read().await;
        while replica.is_leader() {
            let budget = replica.env().timeout(BUDGET_PATIENCE, budget.clone().acquire_many_owned(cost)).await;
            let budget = budget.ok().and_then(Result::ok).ok_or(ProposeError::Overloaded)?;
            let (outcome, written) = oneshot::channel();
            if replica.raft.client_write_ff(Payload(payload.clone()), Some(Proposer { outcome, budget })).await.is_err()
            {
                break;
            }
            let written = tokio::select! {
                biased;
                written = written => written.map_err(|_| ProposeError::Unknown)?,
                () = replica.deposed() => return Err(ProposeError::Unknown),
            };
            match written {
                Ok(written) => return Ok(ProposeReply { index: written.log_id.index, reply: written.data }),
                // A new leader takes no entry before a majority has answered it once.
                Err(ClientWriteError::ForwardToLeader(to)) if to.reason == ForwardReason::LeaseExpired => {
                    replica.env().sleep(Duration::from_millis(1)).await;
                }
                Err(ClientWriteError::ForwardToLeader(_)) => break,
                Err(_) => return Err(ProposeError::Unknown),
            }
        }
        Err(ProposeError::NotLeader { hint: replica.hint() })
    }

    /// Waits until this replica has applied every entry committed before the call, and gives that index.
    /// Works on any replica. It rides out an election, and is `Unavailable` after a few seconds with no leader.
    pub async fn read_barrier(&self) -> Result<u64, Error> {
        let index = self.0.read_index().await?.committed;
        self.wait_applied(index).await?;
        Ok(index)
    }

    /// As [`Self::read_barrier`], but with `passes_long` it does not wait for a long entry that the leader is still
    /// applying. That is safe only once every member ends its reads with [`Self::finish_read`].
    pub async fn begin_read(&self, passes_long: bool) -> Result<OpenRead, Error> {
        let ReadIndex { committed, settled } = self.0.read_index().await?;
        self.wait_applied(if passes_long { settled } else { committed }).await?;
        Ok(OpenRead { settled })
    }

    /// Waits until no later read could show less than this one, which has seen the entries up to `seen`.
    pub async fn finish_read(&self, read: OpenRead, seen: u64) -> Result<(), Error> {
        let long = self.0.machine.last_long_entry(seen);
        if read.settled < long {
            while self.0.read_index().await?.settled < long {
                self.0.env().sleep(SETTLING_PAUSE).await;
            }
        }
        Ok(())
    }

    pub async fn wait_applied(&self, index: u64) -> Result<(), Error> {
        let mut applied = self.0.machine.applied.subscribe();
        tokio::select! {
            biased;
            Ok(_) = applied.wait_for(|&applied| applied >= index) => Ok(()),
            () = self.0.ended.cancelled() => Err(Error::Stopped),
        }
    }

    pub fn status(&self) -> Status {
        let replica = &self.0;
        let metrics = replica.raft.metrics().borrow_watched().clone();
        let membership = metrics.membership_config.membership();
        let Leadership { leader, term } = *replica.leadership.borrow();
        let matched = metrics.replication.iter().flatten();
        let applied = *replica.machine.applied.borrow();
        let committed = replica.log.committed().index().unwrap_or(0).max(applied);
        let log = replica.log.state();
        Status {
            leader,
            term,
            voters: membership.voter_ids().collect(),
            learners: membership.non_write_voter_ids().collect(),
            changing: membership.get_joint_config().len() > 1
                || metrics.membership_config.log_id().index().is_some_and(|index| index > committed),
            purged: log.purged.index().unwrap_or(0),
            applied,
            committed,
            last_index: log.last.index().unwrap_or(0).max(applied),
            matched: matched.map(|(&member, id)| (member, id.index().unwrap_or(0))).collect(),
            elections: replica.contact.lock().elections,
            halted: replica.failure(),
        }
    }

    /// `None` during an election, and while the leader is unreachable or reaches no majority.
    pub fn leader(&self) -> Option<NodeId> {
        self.0.leadership.borrow().leader
    }

    pub fn is_leader(&self) -> bool {
        self.0.is_leader()
    }

    pub fn term(&self) -> u64 {
        self.0.leadership.borrow().term
    }

    pub fn watch_leader(&self) -> watch::Receiver<Leadership> {
        self.0.leadership.subscribe()
    }

    /// Waits until the replica ends: `Some(why)` if its machine or log failed, `None` if it was stopped.
    pub async fn halted(&self) -> Option<String> {
        self.0.ended.cancelled().await;
        self.0.failure()
    }
}
