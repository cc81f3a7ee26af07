//! The log store against a plain list, and on files that are damaged or fail.

mod faults;
mod memory;
mod power;
mod suite;

use std::path::Path;

use bytes::Bytes;
use lockstep_env::Env;
use lockstep_model::{Incarnation, NodeId, ReplicaId};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, RaftLogReader};
use raft_engine::env::{DefaultFileSystem, FileSystem};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{FileEngine, GroupLog, LogStore};
use crate::raft::{Entry, LeaderId, LogId, Payload};
use crate::{Config, Error, GroupId, LogBackend, MemoryLogs};

const LOG_BYTES: u64 = 64 << 10;
const LEADER: ReplicaId = ReplicaId::first(NodeId(1));

impl LogStore {
    fn open_on(
        files: impl FileSystem + 'static,
        dir: &Path,
        log_bytes: u64,
        cache_bytes: usize,
    ) -> Result<Self, Error> {
        Self::start(&Env::real(), FileEngine::open(files, dir, log_bytes)?, cache_bytes)
    }

    fn get_or_create(&self, id: GroupId) -> GroupLog {
        self.claim(id, Incarnation(0)).unwrap()
    }
}

fn entry(term: u64, index: u64, size: usize) -> Entry {
    let payload = Payload(Bytes::from(vec![(term * 31 + index) as u8; size]));
    Entry { log_id: LogId::new(LeaderId { term, node_id: LEADER }, index), payload: EntryPayload::Normal(payload) }
}

fn open(dir: &Path, cache_bytes: usize) -> LogStore {
    LogStore::open_on(DefaultFileSystem, dir, LOG_BYTES, cache_bytes).unwrap()
}

#[derive(Default)]
struct Model {
    purged: Option<LogId>,
    entries: Vec<Entry>,
    term: u64,
}

#[tokio::test]
async fn the_log_equals_a_list_whatever_is_cached_rewritten_or_reopened() {
    for seed in 0..9 {
        let mut rng = StdRng::seed_from_u64(seed);
        let dir = tempfile::tempdir().unwrap();
        let cache_bytes = [0, 4 << 10, 1 << 20][seed as usize % 3];
        let log = if seed < 6 { LogBackend::Files } else { LogBackend::Memory(MemoryLogs::default()) };
        let config =
            Config { log, log_bytes: LOG_BYTES, log_cache_bytes: cache_bytes, ..Config::new(LEADER.node, dir.path()) };
        let mut store = LogStore::open(&config, &Env::real()).unwrap();
        let mut models: [Model; 3] = Default::default();
        for step in 0..200 {
            let group = rng.random_range(0..models.len());
            let (model, id) = (&mut models[group], GroupId(group as u64));
            let mut log = store.get_or_create(id);
            let next = model.entries.last().map(|entry| entry.log_id).or(model.purged).map_or(0, |id| id.index + 1);
            let cut = rng.random_range(0..=model.entries.len());
            let before_cut = model.entries[..cut].last().map(|entry| entry.log_id).or(model.purged);
            match rng.random_range(0..40) {
                0..24 => {
                    let indexes = next..next + rng.random_range(1..5);
                    let entries: Vec<_> = indexes.map(|at| entry(model.term, at, rng.random_range(0..2000))).collect();
                    model.entries.extend(entries.clone());
                    log.append(entries, IOFlushed::noop()).await.unwrap();
                }
                24..28 => {
                    log.truncate_after(before_cut).await.unwrap();
                    model.entries.truncate(cut);
                    model.term += 1;
                }
                28..32 if cut > 0 => {
                    log.purge(before_cut.unwrap()).await.unwrap();
                    model.entries.drain(..cut);
                    model.purged = before_cut;
                }
                32 => {
                    model.purged = Some(entry(model.term, next + 3, 0).log_id);
                    model.entries.clear();
                    log.purge(model.purged.unwrap()).await.unwrap();
                }
                33 => {
                    store.remove(id).await.unwrap();
                    *model = Model::default();
                }
                34 => {
                    store.close().await;
                    store = LogStore::open(&config, &Env::real()).unwrap();
                }
                35..38 => drop(store.reclaim().await.unwrap()),
                _ => log.evict_through(rng.random_range(0..=next)),
            }
            let mut log = store.get_or_create(id);
            assert!(log.try_get_log_entries(..).await.unwrap() == model.entries, "seed {seed}, step {step}");
            assert_eq!(log.state().purged, model.purged, "seed {seed}, step {step}");
        }
        store.close().await;
    }
}

#[tokio::test]
async fn a_log_over_its_size_names_the_groups_that_pin_it_and_stays_bounded_if_they_purge() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path(), 0);
    let mut log = store.get_or_create(GroupId(7));
    for index in 0..10 * LOG_BYTES / 1000 {
        let written = entry(1, index, 1000);
        log.write(vec![written.clone()], |_| {}).await.unwrap();
        let pinning = store.reclaim().await.unwrap();
        if !pinning.is_empty() {
            assert_eq!(pinning, [GroupId(7)]);
            log.purge(written.log_id).await.unwrap();
        }
    }
    let files = std::fs::read_dir(dir.path().join("log")).unwrap();
    let bytes: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!(bytes < 2 * LOG_BYTES, "{bytes} bytes are left");
}

#[tokio::test]
async fn a_log_belongs_to_one_incarnation_and_an_erased_one_cannot_touch_the_next() {
    let (dir, id) = (tempfile::tempdir().unwrap(), GroupId(7));
    let store = open(dir.path(), 0);
    let mut erased = store.claim(id, Incarnation(3)).unwrap();
    erased.write(vec![entry(1, 0, 10)], |_| {}).await.unwrap();
    assert!(store.claim(id, Incarnation(4)).is_err());
    store.remove(id).await.unwrap();
    store.claim(id, Incarnation(4)).unwrap().write(vec![entry(2, 0, 10)], |_| {}).await.unwrap();
    assert!(erased.write(Vec::new(), |_| {}).await.is_err());
    assert_eq!(erased.try_get_log_entries(..).await.unwrap(), []);
    store.close().await;

    let store = open(dir.path(), 0);
    assert!(store.claim(id, Incarnation(3)).is_err());
    assert_eq!(store.claim(id, Incarnation(4)).unwrap().try_get_log_entries(..).await.unwrap(), [entry(2, 0, 10)]);
}
