//! Keeps a scan's rows readable on a replica for as long as the scan goes on, past the history horizon.
//!
//! A lease is only a convenience: without one a scan reads the same position from history, or expires.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use lockstep_model::ShardId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::serve::Opened;

/// A lease keeps files and memtables alive, so an abandoned one must not last.
const IDLE_LIMIT: Duration = Duration::from_secs(60);
const MAX_LEASES: usize = 4096;

/// Drawn at random for each scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct LeaseId(pub u64);

#[derive(Default)]
pub(super) struct Leases(Mutex<HashMap<(LeaseId, ShardId), (Opened, Instant)>>);

impl Leases {
    pub fn hold(&self, lease: LeaseId, shard: ShardId, opened: Opened) {
        let mut held = self.0.lock();
        if held.len() < MAX_LEASES {
            held.insert((lease, shard), (opened, Instant::now()));
        }
    }

    pub fn renew(&self, lease: LeaseId, shard: ShardId) -> Option<Opened> {
        let mut held = self.0.lock();
        let (opened, used) = held.get_mut(&(lease, shard))?;
        *used = Instant::now();
        Some(opened.clone())
    }

    pub fn release(&self, lease: LeaseId, shard: ShardId) {
        self.0.lock().remove(&(lease, shard));
    }

    pub fn expire(&self) {
        self.0.lock().retain(|_, (_, used)| used.elapsed() < IDLE_LIMIT);
    }
}
