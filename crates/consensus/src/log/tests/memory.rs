//! The log in memory, on a simulated machine that crashes.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::FutureExt;
use lockstep_env::Env;
use lockstep_env::files::RealFiles;
use openraft::RaftLogReader;

use super::{LEADER, entry};
use crate::log::LogStore;
use crate::{Config, GroupId, LogBackend, MemoryLogs};

const GROUPS: [GroupId; 2] = [GroupId(1), GroupId(2)];

/// Opens the log, does some work, and crashes.
fn live<T>(config: &Config, seed: u64, work: impl AsyncFnOnce(&LogStore) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        work(&LogStore::open(config, &Env::simulated(seed, Arc::new(RealFiles), || 0)).unwrap()).await
    })
}

async fn lengths(store: &LogStore) -> [usize; 2] {
    let length = async |group| store.get_or_create(group).try_get_log_entries(..).await.unwrap().len();
    [length(GROUPS[0]).await, length(GROUPS[1]).await]
}

fn config(dir: &tempfile::TempDir) -> Config {
    Config { log: LogBackend::Memory(MemoryLogs::default()), ..Config::new(LEADER.node, dir.path().join("raft")) }
}

#[test]
fn a_crash_during_a_commit_leaves_its_batch_whole_or_absent() {
    let mut outcomes = BTreeSet::new();
    for seed in 0..16 {
        let dir = tempfile::tempdir().unwrap();
        let config = config(&dir);
        live(&config, seed, async |store| {
            store.get_or_create(GROUPS[0]).write(vec![entry(1, 0, 10)], |_| {}).await.unwrap();
            for log in GROUPS.map(|group| store.get_or_create(group)) {
                let next = entry(1, log.state().indexes().end, 10);
                assert!(log.write(vec![next], |_| {}).now_or_never().is_none());
            }
            // The writer takes both, and begins to sync.
            tokio::task::yield_now().await;
        });
        outcomes.insert(live(&config, seed, lengths));
    }
    assert_eq!(outcomes, [[1, 0], [2, 1]].into());
}

#[test]
fn the_log_is_locked_while_open_and_goes_with_its_directory() {
    let dir = tempfile::tempdir().unwrap();
    let config = config(&dir);
    live(&config, 0, async |store| {
        store.get_or_create(GROUPS[0]).write(vec![entry(1, 0, 10)], |_| {}).await.unwrap();
        assert!(LogStore::open(&config, &Env::real()).is_err());
    });
    assert_eq!(live(&Config { dir: dir.path().join("scratch"), ..config.clone() }, 0, lengths), [0, 0]);
    assert_eq!(live(&config, 0, lengths), [1, 0]);
    std::fs::remove_dir_all(&config.dir).unwrap();
    assert_eq!(live(&config, 0, lengths), [0, 0]);
}
