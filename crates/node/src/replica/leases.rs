//! Keeps a scan's rows readable on a replica for as long as the scan goes on, past the history horizon.
//!
//! A lease is only a convenience: without one a scan reads the same position from history, or expires.

use std::collections::HashMap;
use std::time::Duration;

use lockstep_env::{Env, Instant};
use lockstep_model::ShardId;
use parking_lot::Mutex;

use crate::peers::LeaseId;

/// A lease keeps files and memtables alive, so an abandoned one must not last.
const IDLE_LIMIT: Duration = Duration::from_secs(60);
const MAX_LEASES: usize = 4096;

pub(super) struct Leases<T> {
    env: Env,
    /// Each with the time of its last use.
    held: Mutex<HashMap<(LeaseId, ShardId), (T, Instant)>>,
}

impl<T: Clone> Leases<T> {
    pub fn new(env: Env) -> Self {
        Self { env, held: Mutex::default() }
    }

    pub fn hold(&self, lease: LeaseId, shard: ShardId, rows: T) {
        let mut held = self.held.lock();
        if held.len() < MAX_LEASES {
            held.insert((lease, shard), (rows, self.env.now()));
        }
    }

    pub fn renew(&self, lease: LeaseId, shard: ShardId) -> Option<T> {
        let mut held = self.held.lock();
        let (rows, used) = held.get_mut(&(lease, shard))?;
        *used = self.env.now();
        Some(rows.clone())
    }

    pub fn release(&self, lease: LeaseId, shard: ShardId) {
        self.held.lock().remove(&(lease, shard));
    }

    pub fn expire(&self) {
        self.held.lock().retain(|_, (_, used)| self.env.elapsed(*used) < IDLE_LIMIT);
    }
}
