//! Decides how much of a group's log stays in memory, and how much on disk.
//!
//! Invariant: nothing after the machine's durable mark is purged.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use lockstep_env::Instant;
use lockstep_model::ReplicaId;
use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;

use super::RaftReplica;

/// How long a member has, after the last chunk of a checkpoint, to install it and catch up.
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(300);
const PURGE_POLL: Duration = Duration::from_millis(5);

/// The members that are copying a checkpoint, each with the index after which it will need the log, and the time
/// of its last chunk. Were those entries purged, a copy that takes long would begin again for ever.
#[derive(Default)]
pub struct Copiers(Mutex<BTreeMap<ReplicaId, (u64, Instant)>>);

impl Copiers {
    pub fn begin(&self, member: ReplicaId, index: u64, now: Instant) {
        self.0.lock().insert(member, (index, now));
    }

    pub fn progress(&self, member: ReplicaId, now: Instant) {
        self.0.lock().entry(member).and_modify(|(_, last_chunk)| *last_chunk = now);
    }
}

impl RaftReplica {
    /// Frees the entries that are applied here and, on the leader, held by every member that runs.
    pub fn trim_cache(&self) {
        let mut through = *self.machine.applied.borrow();
        let contact = self.contact.lock();
        for (&member, matched) in self.raft.data_metrics().borrow_watched().replication.iter().flatten() {
            if self.is_running(&contact, member) {
                through = through.min(matched.index().unwrap_or(0));
            }
        }
        drop(contact);
        self.log.evict_through(through);
    }

    /// The log is over its size, and this group's entries keep its oldest files alive.
    pub fn unpin(&self) {
        self.is_pinning.store(true, Ordering::Relaxed);
        // A flush would free nothing.
        if !self.copiers.0.lock().is_empty() {
            return;
        }
        let applied = *self.machine.applied.borrow();
        self.machine.peek(|machine| {
            if machine.durable().is_none_or(|mark| mark.index < applied) {
                machine.request_flush();
            }
        });
    }

    pub async fn trim_log(&self) {
        self.log.save_commit_soon();
        let Some(Some(durable)) = self.machine.peek(|machine| machine.durable()) else { return };
        let slack = if self.is_pinning.load(Ordering::Relaxed) { 0 } else { self.context.config.log_slack_entries };
        // The first entries always go, so that a new member copies files, at the capped rate, and replays no long log.
        let through = durable.index.saturating_sub(slack).max(durable.index.min(1));
        let through = self.spare_copiers(through);
        if through <= self.log.state().purged.index().unwrap_or(0) {
            return;
        }
        // Raft purges only what its snapshot covers, and takes the snapshot in the background.
        let snapshot = self.raft.data_metrics().borrow_watched().snapshot.index();
        if snapshot < Some(through) {
            self.raft.trigger().snapshot().await.ok();
            let covered = |metrics: &openraft::RaftMetrics<_>| metrics.snapshot.index() >= Some(through);
            self.raft.wait(Some(self.context.config.heartbeat)).metrics(covered, "snapshot").await.ok();
        }
        self.raft.trigger().purge_log(through).await.ok();
        self.is_pinning.store(false, Ordering::Relaxed);
    }

    /// Makes sure that a new member finds the first entries gone, even if the timer has not come round since the flush.
    pub async fn purge_first_entries(&self) {
        let is_flushed = || self.machine.peek(|machine| machine.durable()).flatten().is_some_and(|mark| mark.index > 0);
        let deadline = self.env().now() + self.context.config.election_timeout;
        while is_flushed() && self.log.state().purged.index().unwrap_or(0) == 0 && self.env().now() < deadline {
            self.trim_log().await;
            self.env().sleep(PURGE_POLL).await;
        }
    }

    /// Lowers a purge point to what the copiers still need, and forgets those that are past it or gone.
    fn spare_copiers(&self, through: u64) -> u64 {
        let (mut copiers, mut spared) = (self.copiers.0.lock(), through);
        copiers.retain(|&member, &mut (index, last_chunk)| {
            let metrics = self.raft.data_metrics();
            let matched = metrics.borrow_watched().replication.as_ref().and_then(|all| all.get(&member).copied());
            let Some(matched) = matched.map(|matched| matched.index().unwrap_or(0)) else { return false };
            let is_behind = matched < through
                && self.context.transport.is_up(member.node)
                && self.env().elapsed(last_chunk) < CATCH_UP_PATIENCE;
            if is_behind {
                spared = spared.min(index.max(matched));
            }
            is_behind
        });
        spared
    }
}
