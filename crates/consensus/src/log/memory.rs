//! The log of a simulated node. It models `raft-engine`'s write and sync, and nothing else: no damage, no full disk.
//!
//! Invariant: a batch becomes durable at one instant, between the start of its commit and the end.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lockstep_env::Env;
use lockstep_env::files::FileSystem;
use parking_lot::Mutex;

use super::LogMeta;
use super::engine::{Change, Engine, StoredGroups, WriteError};
use crate::error::{damaged, storage};
use crate::raft::{Entry, weight};
use crate::{Error, GroupId};

/// The file in a host's directory that holds the number of its log. So the log goes where the directory goes.
const MARKER: &str = "memory-log";

/// The logs of simulated nodes, which outlive their crashes. A handle, cheap to clone.
#[derive(Clone, Default)]
pub struct MemoryLogs(Arc<Mutex<Vec<Arc<Mutex<StoredLog>>>>>);

impl std::fmt::Debug for MemoryLogs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} logs in memory", self.0.lock().len())
    }
}

#[derive(Default)]
struct StoredLog {
    groups: BTreeMap<GroupId, StoredGroup>,
    /// Stands for the lock on the directory.
    is_open: bool,
}

#[derive(Default)]
struct StoredGroup {
    state: LogMeta,
    /// Consecutive. As in `raft-engine`, truncated entries stay until others replace them.
    entries: VecDeque<Entry>,
    bytes: usize,
}

pub struct MemoryEngine {
    env: Env,
    dir: PathBuf,
    log: Arc<Mutex<StoredLog>>,
    log_bytes: u64,
}

impl MemoryLogs {
    fn find_or_create(&self, files: &dyn FileSystem, dir: &Path) -> Result<Arc<Mutex<StoredLog>>, Error> {
        let (marker, mut logs) = (dir.join(MARKER), self.0.lock());
        if !files.exists(&marker) {
            write_marker(files, dir, logs.len()).map_err(|error| storage(&marker, error))?;
            logs.push(Arc::default());
        }
        let text = files.read(&marker).map_err(|error| storage(&marker, error))?;
        let log = String::from_utf8_lossy(&text).parse().ok().and_then(|number: usize| logs.get(number));
        log.cloned().ok_or_else(|| damaged(&marker, "this file names no log"))
    }
}

fn write_marker(files: &dyn FileSystem, dir: &Path, number: usize) -> io::Result<()> {
    let temporary = dir.join(MARKER).with_extension("new");
    files.create_dir(dir)?;
    let mut file = files.create(&temporary)?;
    file.write_all(number.to_string().as_bytes())?;
    file.sync()?;
    drop(file);
    files.rename(&temporary, &dir.join(MARKER))?;
    files.sync_dir(dir)
}

impl MemoryEngine {
    pub fn open(logs: &MemoryLogs, env: &Env, dir: &Path, log_bytes: u64) -> Result<(Self, StoredGroups), Error> {
        let log = logs.find_or_create(&**env.files(), dir)?;
        if std::mem::replace(&mut log.lock().is_open, true) {
            return Err(storage(dir, "another host has locked the log"));
        }
        let states = log.lock().groups.iter().map(|(&id, group)| (id, group.state)).collect();
        Ok((Self { env: env.clone(), dir: dir.into(), log, log_bytes }, states))
    }

    /// A disk is mostly quick, and now and then stalls for longer than an election takes.
    fn sync_time(&self) -> Duration {
        let longest_ms = match self.env.random::<u16>() % 4096 {
            0 => 3000,
            1..32 => 200,
            32..512 => 10,
            _ => 1,
        };
        Duration::from_millis(1 + self.env.random::<u64>() % longest_ms)
    }

    fn store(&self, changes: &[Change]) {
        let groups = &mut self.log.lock().groups;
        for change in changes {
            match change.state {
                Some(state) => groups.entry(change.group).or_default().change(change, state),
                None => drop(groups.remove(&change.group)),
            }
        }
    }
}

impl StoredGroup {
    fn change(&mut self, Change { entries, purge_before, .. }: &Change, state: LogMeta) {
        self.state = state;
        if let Some(first) = entries.first().map(|entry| entry.log_id.index) {
            while let Some(replaced) = self.entries.pop_back_if(|entry| entry.log_id.index >= first) {
                self.bytes -= weight(&replaced);
            }
            let next = self.entries.back().map_or(first, |last| last.log_id.index + 1);
            assert_eq!(first, next, "an append leaves a hole, on which raft-engine panics");
            self.bytes += entries.iter().map(weight).sum::<usize>();
            self.entries.extend(entries.iter().cloned());
        }
        while let Some(purged) = self.entries.pop_front_if(|entry| Some(entry.log_id.index) < *purge_before) {
            self.bytes -= weight(&purged);
        }
    }
}

impl Drop for MemoryEngine {
    fn drop(&mut self) {
        self.log.lock().is_open = false;
    }
}

impl Engine for MemoryEngine {
    async fn commit(&self, changes: &[Change]) -> Result<(), WriteError> {
        // A crash drops this future while it sleeps. The write may have reached the disk by then, or not.
        let lands_early: bool = self.env.random();
        if lands_early {
            self.store(changes);
        }
        self.env.sleep(self.sync_time()).await;
        if !lands_early {
            self.store(changes);
        }
        Ok(())
    }

    fn read(&self, group: GroupId, range: Range<u64>, max_bytes: usize) -> Result<Vec<Entry>, Error> {
        let log = self.log.lock();
        let held = log.groups.get(&group).and_then(|StoredGroup { entries, .. }| {
            let start = entries.binary_search_by_key(&range.start, |entry| entry.log_id.index).ok()?;
            Some(entries.range(start..))
        });
        let missing = || damaged(&self.dir, format!("entry {} of group {group} is missing", range.start));
        Ok(super::take_batch(held.ok_or_else(missing)?, range.end, max_bytes))
    }

    fn reclaim(&self) -> Result<Vec<GroupId>, WriteError> {
        let groups = &self.log.lock().groups;
        let is_over = groups.values().map(|group| group.bytes as u64).sum::<u64>() > self.log_bytes;
        Ok(groups.iter().filter(|(_, group)| is_over && group.bytes > 0).map(|(&id, _)| id).collect())
    }
}
