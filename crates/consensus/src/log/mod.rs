//! The Raft logs and votes of all of a node's groups, in one engine: `raft-engine`, or memory under simulation.
//!
//! One thread writes whatever all groups have queued as one batch, under one `fdatasync`. Each group keeps
//! the tail of its log in memory, so an entry is replicated while it is written, and applied without a read.
//!
//! Invariant: writes reach the disk in the order of submission, and none succeeds after one has failed.

mod disk;
mod engine;
mod files;
mod group;
mod memory;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lockstep_env::Env;
use lockstep_model::Incarnation;
use parking_lot::Mutex;
use raft_engine::env::DefaultFileSystem;

use crate::raft::{Entry, weight};
use crate::{Config, Error, GroupId, LogBackend};
use disk::Disk;
use engine::Engine;
pub use engine::StoredGroups;
pub use files::FileEngine;
pub use group::{GroupLog, LogMeta};
use memory::MemoryEngine;
pub use memory::MemoryLogs;

pub struct LogStore {
    shared: Arc<StoreCore>,
    groups: Mutex<BTreeMap<GroupId, GroupLog>>,
}

struct StoreCore {
    disk: Disk,
    cached_bytes: AtomicUsize,
    cache_limit: usize,
}

impl StoreCore {
    fn cache_is_full(&self) -> bool {
        self.cached_bytes.load(Ordering::Relaxed) > self.cache_limit
    }
}

impl LogStore {
    /// Blocks while it scans the files.
    pub fn open(config: &Config, env: &Env) -> Result<Self, Error> {
        let Config { dir, log_bytes, log_cache_bytes, .. } = config;
        match &config.log {
            LogBackend::Files => {
                Self::start(env, FileEngine::open(DefaultFileSystem, dir, *log_bytes)?, *log_cache_bytes)
            }
            LogBackend::Memory(logs) => {
                Self::start(env, MemoryEngine::open(logs, env, dir, *log_bytes)?, *log_cache_bytes)
            }
        }
    }

    fn start(env: &Env, (engine, states): (impl Engine, StoredGroups), cache_limit: usize) -> Result<Self, Error> {
        let disk =
            Disk::start(env, engine).map_err(|error| Error::Storage(format!("cannot start the log: {error}")))?;
        let shared = Arc::new(StoreCore { disk, cached_bytes: AtomicUsize::new(0), cache_limit });
        let groups = states.into_iter().map(|(id, state)| (id, GroupLog::new(id, shared.clone(), state))).collect();
        Ok(Self { shared, groups: Mutex::new(groups) })
    }

    pub fn groups(&self) -> Vec<GroupId> {
        self.groups.lock().keys().copied().collect()
    }

    pub fn get(&self, id: GroupId) -> Option<GroupLog> {
        self.groups.lock().get(&id).cloned()
    }

    /// A replica's log, which is empty if the group has none here. A log belongs to one incarnation for life.
    pub fn claim(&self, id: GroupId, incarnation: Incarnation) -> Result<GroupLog, Error> {
        let empty = || GroupLog::new(id, self.shared.clone(), LogMeta::empty(incarnation));
        let log = self.groups.lock().entry(id).or_insert_with(empty).clone();
        match log.state().incarnation {
            stored if stored == incarnation => Ok(log),
            stored => Err(Error::Invalid(format!(
                "the log of group {id} here belongs to incarnation {stored}, not to incarnation {incarnation}"
            ))),
        }
    }

    pub async fn remove(&self, id: GroupId) -> Result<(), Error> {
        let Some(log) = self.get(id) else { return Ok(()) };
        log.erase().await?;
        self.groups.lock().remove(&id);
        Ok(())
    }

    /// Frees old files if the log is over its size, and names the groups whose entries still pin some.
    pub async fn reclaim(&self) -> Result<Vec<GroupId>, Error> {
        Ok(self.shared.disk.reclaim().await?)
    }

    /// Waits until a write has failed.
    pub async fn failure(&self) -> Error {
        self.shared.disk.failure.wait().await.clone()
    }

    /// Finishes the queued writes, and unlocks the directory.
    pub async fn close(&self) {
        self.shared.disk.close().await;
    }
}

/// The leading entries before `end`: at least one, and no more once they hold `max_bytes`.
fn take_batch<'a>(entries: impl Iterator<Item = &'a Entry>, end: u64, max_bytes: usize) -> Vec<Entry> {
    let mut bytes = 0;
    let fits = |entry: &&Entry| {
        let had_room = bytes <= max_bytes;
        bytes += weight(entry);
        had_room && entry.log_id.index < end
    };
    entries.take_while(fits).cloned().collect()
}
