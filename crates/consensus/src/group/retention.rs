//! Decides how much of a group's log stays in memory, and how much on disk.
//!
//! Invariant: nothing after the machine's durable mark is purged.

use std::sync::atomic::Ordering;

use lockstep_model::NodeId;
use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;

use super::Replica;

impl Replica {
    /// Frees the entries that are applied here and, on the leader, held by every member that is up.
    pub fn trim_cache(&self) {
        let mut through = *self.machine.applied.borrow();
        for (&member, matched) in self.raft.data_metrics().borrow_watched().replication.iter().flatten() {
            if self.context.transport.is_up(NodeId(member)) {
                through = through.min(matched.index().unwrap_or(0));
            }
        }
        self.log.evict_through(through);
    }

    /// The log is over its size, and this group's entries keep its oldest files alive.
    pub fn unpin(&self) {
        self.is_pinning.store(true, Ordering::Relaxed);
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
}
