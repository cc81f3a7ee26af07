//! Keeps disks from filling up.
//!
//! A disk is *full* while less than its reserve is free. A shard refuses writes that add data once a
//! majority of its replicas no longer has space; the reserve is left for deletes, drops and compaction.
//! A full node whose shards go on without it uses up half its reserve, and then stops following them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::future::join_all;
use lockstep_model::{Error, NodeId, Result, ShardId, TableId};
use parking_lot::RwLock;
use tokio::time::{sleep, timeout};

use crate::Node;
use crate::catalog::Placement;
use crate::node::blocking;
use crate::peer::Request;

const POLL: Duration = Duration::from_millis(250);
/// A full node repeats that it is at every poll, so one that has not for this long is taken to have space.
const NOTICE_LASTS: Duration = Duration::from_secs(3);
const LARGEST_DEFAULT_RESERVE: u64 = 512 << 20;

#[derive(Default)]
pub(crate) struct Disks {
    /// When each full node, this one included, last said so.
    full: RwLock<HashMap<NodeId, Instant>>,
    nearly_exhausted: AtomicBool,
}

impl Disks {
    pub fn note(&self, node: NodeId, full: bool) {
        let mut notices = self.full.write();
        notices.retain(|&other, since| other != node && since.elapsed() < NOTICE_LASTS);
        notices.extend(full.then(|| (node, Instant::now())));
    }

    pub fn is_full(&self, node: NodeId) -> bool {
        self.full.read().get(&node).is_some_and(|since| since.elapsed() < NOTICE_LASTS)
    }
}

impl Node {
    pub(crate) fn check_space(&self, table: TableId, shard: ShardId) -> Result<()> {
        if self.inner.disks.full.read().is_empty() {
            return Ok(());
        }
        let catalog = self.catalog();
        let Some(placement) = catalog.tables.get(&table).map(|record| record.placement(shard)) else { return Ok(()) };
        let full = placement.nodes.iter().filter(|&&node| self.inner.disks.is_full(node));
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
    pub(crate) fn must_sit_out(&self, placement: &Placement) -> bool {
        self.inner.disks.nearly_exhausted.load(Ordering::Relaxed) && self.majority_has_space(placement)
    }

    /// A leader that cannot store the catalog would hold up every change to it, drops included.
    async fn pass_on_the_catalog(&self) {
        let Some(group) = self.catalog_group().filter(|group| group.is_leader()) else { return };
        if let Some(heir) = group.status().voters.into_iter().map(|voter| voter.node).find(|&node| self.has_space(node))
        {
            timeout(NOTICE_LASTS / 2, group.transfer_leader(heir)).await.ok();
        }
    }

    fn has_space(&self, node: NodeId) -> bool {
        self.is_up(node) && !self.inner.disks.is_full(node)
    }

    fn majority_has_space(&self, placement: &Placement) -> bool {
        placement.nodes.iter().filter(|&&node| self.has_space(node)).count() > placement.nodes.len() / 2
    }
}

pub(crate) async fn watch(node: Node) {
    let mut was_full = false;
    loop {
        let dir = node.dir().clone();
        let measure = move || rustix::fs::statvfs(dir.root()).map_err(|error| Error::internal(error.to_string()));
        if let Ok(disk) = blocking(measure).await {
            let (free, size) = (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize);
            let reserve = node.config().disk_reserve_bytes.unwrap_or(LARGEST_DEFAULT_RESERVE.min(size / 10));
            let full = free < reserve;
            node.inner.disks.note(node.id(), full);
            node.inner.disks.nearly_exhausted.store(free < reserve / 2, Ordering::Relaxed);
            metrics::gauge!("lockstep_disk_free_bytes").set(free as f64);
            metrics::gauge!("lockstep_disk_full").set(u8::from(full));
            if full != was_full {
                tracing::warn!(free, reserve, "the disk {}", if full { "is full" } else { "has space again" });
            }
            if full || was_full {
                let catalog = node.catalog();
                let notices = catalog.members.keys().map(|&peer| node.ask::<()>(peer, Request::DiskFull(full)));
                timeout(POLL, join_all(notices)).await.ok();
            }
            if full {
                node.pass_on_the_catalog().await;
            }
            was_full = full;
        }
        sleep(POLL).await;
    }
}
