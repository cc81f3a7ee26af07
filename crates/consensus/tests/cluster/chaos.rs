//! Seeded faults under concurrent writes and reads. `LOCKSTEP_CHAOS_SEEDS` runs more than the one seed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use lockstep_consensus::{Group, ProposeError, StateMachine};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::harness::{Cluster, GROUP, List, id, until};

#[derive(Default)]
struct History {
    proposed: usize,
    /// Each item, and the length of the list that its reply gave.
    acknowledged: Vec<(usize, usize)>,
    refused: Vec<usize>,
    /// The longest list that a reply or a read has shown.
    seen: usize,
}

fn item(number: usize) -> Bytes {
    format!("{} {number}", if number.is_multiple_of(3) { "long" } else { "item" }).into()
}

/// Writes and reads through one replica for ever.
async fn client(group: Group, list: Arc<List>, history: Arc<Mutex<History>>) {
    loop {
        let number = {
            let mut history = history.lock();
            history.proposed += 1;
            history.proposed
        };
        match group.propose(item(number)).await {
            Ok(applied) => {
                let length = std::str::from_utf8(&applied.reply).unwrap().parse().unwrap();
                let mut history = history.lock();
                history.acknowledged.push((number, length));
                history.seen = history.seen.max(length);
            }
            Err(ProposeError::Unknown) => {}
            Err(_) => history.lock().refused.push(number),
        }
        let before = history.lock().seen;
        if let Ok(length) = list.read(&group).await.map(|items| items.len()) {
            assert!(length >= before, "a read saw {length} items after {before} were seen");
            let mut history = history.lock();
            history.seen = history.seen.max(length);
        }
        sleep(Duration::from_millis(3)).await;
    }
}

fn start_clients(cluster: &Cluster, node: usize, history: &Arc<Mutex<History>>) -> JoinSet<()> {
    (0..2).map(|_| client(cluster.group(node), cluster.list(node), history.clone())).collect()
}

async fn stop_clients(clients: &mut JoinSet<()>, seed: u64) {
    clients.abort_all();
    while let Some(ended) = clients.join_next().await {
        assert!(ended.unwrap_err().is_cancelled(), "seed {seed}: a client panicked");
    }
}

async fn run(seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut cluster = Cluster::new(3, |config| {
        config.heartbeat = Duration::from_millis(15);
        (config.election_timeout, config.peer_timeout) = (8 * config.heartbeat, 12 * config.heartbeat);
        (config.log_slack_entries, config.log_cache_bytes) = (seed % 3 * 5, (seed as usize % 2) << 20);
    })
    .await;
    cluster.found(GROUP, &[0, 1, 2]).await;
    let history = Arc::new(Mutex::new(History::default()));
    let mut clients = [0, 1, 2].map(|node| start_clients(&cluster, node, &history));
    for _ in 0..30 {
        let (node, pause) = (rng.random_range(0..3), Duration::from_millis(rng.random_range(0..250)));
        let other = (node + rng.random_range(1..3)) % 3;
        match rng.random_range(0..9) {
            fault @ (0 | 1) => {
                if fault == 1 {
                    cluster.host(node).shutdown().await;
                }
                cluster.kill(node).await;
                // Their handles would keep the log open, which no client of a killed process can.
                stop_clients(&mut clients[node], seed).await;
                sleep(pause / 2).await;
                cluster.list(other).request_flush();
                sleep(pause).await;
                cluster.boot(node).await;
                clients[node] = start_clients(&cluster, node, &history);
            }
            2 => {
                let _frozen = cluster.freeze(node).await;
                sleep(2 * pause).await;
            }
            3 | 4 => cluster.cut(node, other),
            5 => cluster.heal(),
            6 => drop(cluster.group(node).transfer_leader(id(other)).await),
            _ => cluster.list(node).request_flush(),
        }
        sleep(pause / 2).await;
    }
    cluster.heal();
    let before = history.lock().acknowledged.len();
    until("writes to resume", || (history.lock().acknowledged.len() > before + 20).then_some(())).await;
    for of_node in &mut clients {
        stop_clients(of_node, seed).await;
    }

    let lists = [cluster.read(0).await, cluster.read(1).await, cluster.read(2).await];
    let history = history.lock();
    for list in &lists {
        assert!(list.starts_with(&lists[0]), "seed {seed}: replicas differ");
        let held: BTreeSet<_> = list.iter().collect();
        assert_eq!(held.len(), list.len(), "seed {seed}: an entry applied twice");
        assert!(
            history.refused.iter().all(|&number| !held.contains(&item(number))),
            "seed {seed}: a refused write applied"
        );
        for &(number, length) in &history.acknowledged {
            assert_eq!(list.get(length - 1), Some(&item(number)), "seed {seed}: an acknowledged write moved");
        }
    }
}

#[tokio::test]
async fn no_fault_loses_an_acknowledged_write_applies_a_refused_one_or_stales_a_read() {
    for seed in 0..std::env::var("LOCKSTEP_CHAOS_SEEDS").map_or(1, |seeds| seeds.parse().unwrap()) {
        run(seed).await;
    }
}
