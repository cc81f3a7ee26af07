//! Watches this node's own condition: its readiness, its record in the catalog, and its gauges.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use lockstep_consensus::GroupId;
use metrics::{counter, gauge};
use tokio::time::{sleep, timeout};

use crate::Node;
use crate::catalog::{Catalog, Change};
use crate::replica::Slot;

const ROUND: Duration = Duration::from_secs(1);
const ROUND_WHILE_UNREADY: Duration = Duration::from_millis(25);
/// A node that cannot read the catalog for this long is not ready.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn run(node: Node) {
    tokio::join!(watch_readiness(&node), stay_in_touch(&node), publish_gauges(&node));
}

async fn watch_readiness(node: &Node) {
    // A replica that starts later, for a new table or a move, does not take the node out of service.
    let mut caught_up = false;
    loop {
        let catalog = timeout(PROBE_TIMEOUT, node.refresh_catalog()).await.ok().and_then(Result::ok);
        caught_up = caught_up || catalog.as_ref().is_some_and(|catalog| has_caught_up(node, catalog));
        let ready = caught_up && catalog.is_some();
        if node.inner.ready.swap(ready, Ordering::Relaxed) != ready {
            tracing::info!(
                node = node.name(),
                "{}",
                if ready { "ready" } else { "not ready: the catalog has no majority" }
            );
        }
        sleep(if ready { ROUND } else { ROUND_WHILE_UNREADY }).await;
    }
}

/// A replica that is set aside, or whose group has no majority, is not waited for: the node's others can serve.
fn has_caught_up(node: &Node, catalog: &Catalog) -> bool {
    catalog.members.contains_key(&node.id())
        && catalog.live_tables().all(|record| {
            record.placements().filter(|(_, placement)| placement.nodes.contains(&node.id())).all(
                |(shard, placement)| {
                    node.replica(record.table.id, shard).is_some_and(|replica| replica.has_caught_up())
                        || node.outage(record.table.id, shard).is_some()
                        || placement.nodes.iter().filter(|&&peer| node.is_up(peer)).count() <= placement.nodes.len() / 2
                },
            )
        })
}

/// Greets the members while something suggests that an address has changed, and records this node's own.
async fn stay_in_touch(node: &Node) {
    loop {
        let own = node.as_member();
        let recorded = node.catalog().members.get(&node.id()).cloned();
        let moved = recorded.is_some_and(|recorded| recorded.address != own.address || recorded.zone != own.zone);
        if (moved || !node.is_ready())
            && let Err(error) = node.greet_members().await
        {
            return node.fail(error);
        }
        if moved
            && let Err(error) =
                node.commit(Change::Relocate { node: node.id(), address: own.address, zone: own.zone }).await
        {
            tracing::warn!(%error, "cannot record this node's address yet");
        }
        sleep(ROUND).await;
    }
}

async fn publish_gauges(node: &Node) {
    let mut elections = HashMap::<GroupId, u64>::new();
    counter!("lockstep_replica_repairs_total").increment(0);
    loop {
        let (catalog, replicas) = (node.catalog(), node.inner.replicas.running());
        let stats: Vec<_> = replicas.iter().map(|replica| replica.shard().stats()).collect();
        let groups = replicas.iter().map(|replica| replica.group()).chain(node.catalog_group());
        let groups: Vec<_> = groups.map(|group| (group.id(), group.status())).collect();

        let seen = groups.iter().map(|(id, status)| status.elections.saturating_sub(*elections.get(id).unwrap_or(&0)));
        counter!("lockstep_raft_elections_total").increment(seen.sum());
        elections = groups.iter().map(|(id, status)| (*id, status.elections)).collect();
        let lags = groups.iter().map(|(_, status)| {
            let followers = status.voters.iter().filter_map(|voter| status.matched.get(voter));
            status.committed.saturating_sub(followers.fold(status.applied, |least, &matched| least.min(matched)))
        });
        let damaged = node.inner.replicas.slots().into_iter().filter(|(_, slot)| match slot {
            Slot::Running(replica) => replica.is_damaged(),
            other => matches!(other, Slot::Damaged(_)),
        });
        let moves = catalog.live_tables().flat_map(|record| &record.shards).filter(|placement| placement.is_moving());

        gauge!("lockstep_ready").set(u8::from(node.is_ready()));
        gauge!("lockstep_raft_lag_entries").set(lags.max().unwrap_or(0) as f64);
        gauge!("lockstep_replicas").set(replicas.len() as f64);
        gauge!("lockstep_leaders").set(replicas.iter().filter(|replica| replica.is_leader()).count() as f64);
        gauge!("lockstep_leaderless_replicas")
            .set(groups.iter().filter(|(_, status)| status.leader.is_none()).count() as f64);
        gauge!("lockstep_damaged_replicas").set(damaged.count() as f64);
        gauge!("lockstep_nodes_down").set(catalog.members.keys().filter(|&&peer| !node.is_up(peer)).count() as f64);
        gauge!("lockstep_moves").set(moves.count() as f64);
        gauge!("lockstep_hidden_rows").set(stats.iter().map(|stats| stats.hidden_rows).sum::<u64>() as f64);
        gauge!("lockstep_compaction_debt_bytes")
            .set(stats.iter().map(|stats| stats.compaction_debt).sum::<u64>() as f64);
        gauge!("lockstep_stored_bytes").set(stats.iter().map(|stats| stats.bytes).sum::<u64>() as f64);
        gauge!("lockstep_memtable_bytes").set(node.inner.resources.memtable_bytes() as f64);
        sleep(ROUND).await;
    }
}
