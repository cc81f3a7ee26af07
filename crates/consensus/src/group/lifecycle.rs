//! Starts and stops a replica.
//!
//! Invariant: Raft starts only on a log that continues the machine's durable state.

use std::sync::Arc;

use lockstep_model::{Incarnation, ReplicaId};
use openraft::async_runtime::WatchReceiver;
use openraft::metrics::RaftServerMetrics;
use openraft::{EntryPayload, LogIdOptionExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::election::Contact;
use super::{HostContext, RaftReplica, Start, read};
use crate::log::{GroupLog, LogStore};
use crate::raft::{self, Applier, Entry, GroupNetwork, LogId, MachineHandle, Raft, SnapshotMeta, Vote, wire};
use crate::{Error, GroupId, Mark, StateMachine};

impl RaftReplica {
    pub async fn start(
        context: Arc<HostContext>,
        store: &LogStore,
        id: GroupId,
        incarnation: Incarnation,
        start: Start,
        machine: Arc<dyn StateMachine>,
    ) -> Result<Arc<Self>, Error> {
        let member = ReplicaId { node: context.config.node, incarnation };
        let durable = match machine.durable() {
            Some(mark) => wire::get_mark(mark.bytes).map_err(|error| Error::Storage(format!("group {id}: {error}")))?,
            None => SnapshotMeta::default(),
        };
        let log = open_log(store, id, member, &start, durable.last_log_id).await?;
        let machine = MachineHandle::new(
            context.env.clone(),
            context.stalls.clone(),
            machine,
            durable.last_log_id.index().unwrap_or(0),
        );
        log.attach(&machine);
        let awaited = watch::Sender::new(0);
        let network = GroupNetwork {
            transport: context.transport.clone(),
            group: id,
            incarnation,
            log: log.clone(),
            awaited: awaited.clone(),
        };
        let applier = Applier::new(machine.clone(), durable);
        let raft = Raft::new(member, Arc::new(raft::settings()), network, log.clone(), applier).await;
        let raft = raft.map_err(|fatal| {
            Error::Storage(machine.failure.get().cloned().unwrap_or_else(|| format!("group {id}: {fatal}")))
        })?;
        // Its first answer comes after it has published its role and membership.
        raft.is_initialized().await.map_err(|fatal| Error::Storage(format!("group {id}: {fatal}")))?;

        let preferred = match start {
            Start::Found { leader, .. } => Some(ReplicaId::first(leader)),
            Start::Join => None,
        };
        let (readers, waiting) = mpsc::channel(read::MAX_READERS);
        let replica = Arc::new(Self {
            id,
            member,
            role: raft.server_metrics(),
            contact: Mutex::new(Contact::new(log.state().vote, preferred)),
            leadership: watch::Sender::default(),
            context,
            raft,
            log,
            machine,
            readers,
            awaited,
            unsettled: Default::default(),
            loans: Default::default(),
            copiers: Default::default(),
            gate: Default::default(),
            is_pinning: Default::default(),
            ended: Default::default(),
        });
        replica.review();
        replica.env().spawn(replica.clone().follow_role());
        replica.env().spawn(replica.clone().serve_readers(waiting));
        Ok(replica)
    }

    async fn follow_role(self: Arc<Self>) {
        let mut role = self.role.clone();
        let mut reviewed = None;
        while role.changed().await.is_ok() {
            // The time of the last contact changes with every append, and bears on nothing here.
            let now = Some(RaftServerMetrics { last_leader_contact: None, ..role.borrow_watched().clone() });
            if now != reviewed {
                reviewed = now;
                self.review();
            }
        }
        self.ended.cancel();
        self.review();
        if let Some(why) = self.failure() {
            tracing::error!(group = %self.id, why, "replica halted");
        }
    }

    pub async fn stop(&self) {
        self.raft.shutdown().await.ok();
        self.ended.cancelled().await;
        self.machine.release().await;
        self.loans.clear();
        // The commit index is only a hint for the next start, so a failure here loses nothing.
        self.log.write(Vec::new(), |_| {}).await.ok();
        self.log.evict_through(u64::MAX);
    }
}

async fn open_log(
    store: &LogStore,
    id: GroupId,
    member: ReplicaId,
    start: &Start,
    durable: Option<LogId>,
) -> Result<GroupLog, Error> {
    let stored = store.get(id).map(|log| log.state());
    if stored.is_none() && durable.index() > Some(Mark::SEEDED_INDEX) {
        return Err(Error::Storage(format!("group {id} has data here, but its Raft log and vote are gone")));
    }
    let is_new = stored.is_none_or(|state| state.vote.is_none() && state.last.is_none());
    let mut founding = Vec::new();
    if let (true, Start::Found { voters, .. }) = (is_new, start) {
        if !voters.iter().any(|&voter| ReplicaId::first(voter) == member) {
            return Err(Error::Invalid(format!("replica {member} is not among the founders of group {id}")));
        }
        let payload = EntryPayload::Membership(raft::founding_membership(voters));
        founding.push(Entry { log_id: raft::founding_id(0), payload });
    }
    let log = store.claim(id, member.incarnation)?;
    if is_new {
        log.write(founding, |_| {}).await?;
    }
    let purged = log.state().purged;
    if durable < purged {
        let (durable, purged) = (durable.index().unwrap_or(0), purged.index().unwrap_or(0));
        return Err(Error::Storage(format!(
            "group {id} has data up to entry {durable}, but its log starts after {purged}"
        )));
    }
    if let Some(durable) = durable.filter(|&durable| Some(durable) > purged) {
        continue_from(&log, id, durable).await?;
    }
    Ok(log)
}

/// A checkpoint from a peer may be of a later term than this log and its vote, or hold another entry at its
/// index. The checkpoint is committed, so in that case nothing that the log holds from there on can be.
async fn continue_from(log: &GroupLog, id: GroupId, durable: LogId) -> Result<(), Error> {
    let held = log.read_batch(durable.index..durable.index + 1, 0).await?.first().map(|entry| entry.log_id);
    if held == Some(durable) {
        return Ok(());
    }
    if log.state().committed.is_some_and(|committed| committed.index >= durable.index) {
        return Err(Error::Storage(format!("group {id}: its data and its log disagree on entry {}", durable.index)));
    }
    let restart = log.write(Vec::new(), |state| {
        (state.purged, state.last, state.committed) = (Some(durable), Some(durable), Some(durable));
        if durable.leader_id.term > 0 && state.vote.is_none_or(|vote| vote.leader_id < durable.leader_id) {
            state.vote = Some(Vote { leader_id: durable.leader_id, committed: true });
        }
    });
    Ok(restart.await?)
}
