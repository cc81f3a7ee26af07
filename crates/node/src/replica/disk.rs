//! Keeps disks from filling up.
//!
//! A disk is *full* while less than its reserve is free. A shard refuses writes that add data once a
//! majority of its replicas no longer has space; the reserve is left for deletes, drops and compaction.
//! A full node whose shards go on without it uses up half its reserve, and then stops following them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use lockstep_catalog::{Placement, has_majority};
use lockstep_env::Env;
use lockstep_model::{Error, NodeId, Result, ShardId, TableId};

use super::notices::{NOTICE_LASTS, Notices, POLL};
use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::Peers;

const LARGEST_DEFAULT_RESERVE: u64 = 512 << 20;

pub struct Disks {
    env: Env,
    process: Arc<Process>,
    peers: Arc<Peers>,
    metadata: Arc<Metadata>,
    /// This node included.
    full: Notices,
    nearly_exhausted: AtomicBool,
}

impl Disks {
    pub fn new(env: Env, process: Arc<Process>, peers: Arc<Peers>, metadata: Arc<Metadata>) -> Self {
        Self {
            full: Notices::new(env.clone()),
            env,
            process,
            peers,
            metadata,
            nearly_exhausted: AtomicBool::new(false),
        }
    }

    pub fn note(&self, node: NodeId, full: bool) {
        self.full.note(node, full);
    }

    pub fn is_full(&self, node: NodeId) -> bool {
        self.full.is_short(node)
    }

    pub fn check_space(&self, table: TableId, shard: ShardId) -> Result<()> {
        if self.full.is_empty() {
            return Ok(());
        }
        let catalog = self.metadata.catalog();
        let Some(placement) = catalog.placement(table, shard) else { return Ok(()) };
        let full = placement.nodes.iter().filter(|&&node| self.is_full(node));
        let full: Vec<&str> = full.map(|&node| catalog.node_name(node)).collect();
        if full.is_empty() || self.majority_has_space(placement) {
            return Ok(());
        }
        Err(Error::disk_full(format!(
            "shard {shard} is short of disk space on {}; deletes, drops and compaction still work",
            full.join(", ")
        )))
    }

    /// Whether this node should stop its replica, because the others would go on writing until its disk ran out.
    pub fn must_sit_out(&self, placement: &Placement) -> bool {
        self.nearly_exhausted.load(Ordering::Relaxed) && self.majority_has_space(placement)
    }

    /// A leader that cannot store the catalog would hold up every change to it, drops included.
    async fn pass_on_the_catalog(&self) {
        let Some(group) = self.metadata.led_group() else { return };
        if let Some(heir) = group.status().voters.iter().map(|voter| voter.node).find(|&node| self.has_space(node)) {
            self.env.timeout(NOTICE_LASTS / 2, group.transfer_leader(heir)).await.ok();
        }
    }

    fn has_space(&self, node: NodeId) -> bool {
        self.peers.is_up(node) && !self.is_full(node)
    }

    fn majority_has_space(&self, placement: &Placement) -> bool {
        has_majority(&placement.nodes, |node| self.has_space(node))
    }

    /// Measures this node's disk for ever, and tells the others while it is full.
    pub async fn watch(&self) {
        let mut was_full = false;
        loop {
            let dir = self.process.dir.clone();
            if let Ok(Ok(disk)) = self.env.blocking(move || dir.files().space(dir.root())).await {
                let (free, size) = (disk.free, disk.total);
                let reserve = self.process.config.disk_reserve_bytes.unwrap_or(LARGEST_DEFAULT_RESERVE.min(size / 10));
                let full = free < reserve;
                self.note(self.peers.own_id(), full);
                self.nearly_exhausted.store(free < reserve / 2, Ordering::Relaxed);
                metrics::gauge!("lockstep_disk_free_bytes").set(free as f64);
                metrics::gauge!("lockstep_disk_full").set(u8::from(full));
                if full != was_full {
                    tracing::warn!(free, reserve, "the disk {}", if full { "is full" } else { "has space again" });
                }
                if full || was_full {
                    let catalog = self.metadata.catalog();
                    let notices = catalog.members.keys().map(|&peer| self.peers.tell_disk_is_full(peer, full));
                    self.env.timeout(POLL, join_all(notices)).await.ok();
                }
                if full {
                    self.pass_on_the_catalog().await;
                }
                was_full = full;
            }
            self.env.sleep(POLL).await;
        }
    }
}
