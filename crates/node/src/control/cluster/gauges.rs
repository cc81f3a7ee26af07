//! Publishes this node's condition as metrics.

use std::sync::Arc;
use std::time::Duration;

use lockstep_consensus::Group;
use lockstep_env::Env;
use metrics::{counter, gauge};

use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::Peers;
use crate::replica::{Replicas, Slot};

const ROUND: Duration = Duration::from_secs(1);

pub async fn run(env: Env, process: Arc<Process>, peers: Arc<Peers>, metadata: Arc<Metadata>, held: Arc<Replicas>) {
    // So that a rate sees their first step.
    counter!("lockstep_raft_elections_total").increment(0);
    counter!("lockstep_replica_repairs_total").increment(0);
    loop {
        let (catalog, replicas) = (metadata.catalog(), held.running());
        let stats: Vec<_> = replicas.iter().map(|replica| replica.shard().stats()).collect();
        let groups = replicas.iter().map(|replica| replica.group()).chain(metadata.group());
        let groups: Vec<_> = groups.map(Group::status).collect();

        let lags = groups.iter().map(|status| {
            let followers = status.voters.iter().filter_map(|voter| status.matched.get(voter));
            status.committed.saturating_sub(followers.fold(status.applied, |least, &matched| least.min(matched)))
        });
        let damaged = held.slots().into_iter().filter(|slot| match slot {
            Slot::Running(replica) => replica.is_damaged(),
            other => matches!(other, Slot::Damaged(_)),
        });
        let moves = catalog.live_tables().flat_map(|record| &record.shards).filter(|placement| placement.is_moving());
        let recalls = catalog.live_tables().flat_map(|record| record.last_recalls());
        let lowest_recall = recalls.map(|recall| recall.all.min(recall.recent)).fold(1.0, f64::min);

        gauge!("lockstep_ready").set(u8::from(process.is_ready()));
        gauge!("lockstep_raft_lag_entries").set(lags.max().unwrap_or(0) as f64);
        gauge!("lockstep_replicas").set(replicas.len() as f64);
        gauge!("lockstep_leaders").set(replicas.iter().filter(|replica| replica.is_leader()).count() as f64);
        gauge!("lockstep_leaderless_replicas")
            .set(groups.iter().filter(|status| status.leader.is_none()).count() as f64);
        gauge!("lockstep_damaged_replicas").set(damaged.count() as f64);
        gauge!("lockstep_nodes_down").set(catalog.members.keys().filter(|&&peer| !peers.is_up(peer)).count() as f64);
        gauge!("lockstep_moves").set(moves.count() as f64);
        gauge!("lockstep_vector_recall").set(lowest_recall);
        gauge!("lockstep_hidden_rows").set(stats.iter().map(|stats| stats.hidden_rows).sum::<u64>() as f64);
        gauge!("lockstep_compaction_debt_bytes")
            .set(stats.iter().map(|stats| stats.compaction_debt).sum::<u64>() as f64);
        gauge!("lockstep_stored_bytes").set(stats.iter().map(|stats| stats.bytes).sum::<u64>() as f64);
        gauge!("lockstep_memtable_bytes").set(held.resources.memtable_bytes() as f64);
        env.sleep(ROUND).await;
    }
}
