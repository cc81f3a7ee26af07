//! Watches this node's own condition: its readiness, and its record in the catalog.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::Node;
use crate::catalog::{Catalog, Change};

const ROUND: Duration = Duration::from_secs(1);
const ROUND_WHILE_UNREADY: Duration = Duration::from_millis(25);
/// A node that cannot read the catalog for this long is not ready.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn run(node: Node) {
    tokio::join!(watch_readiness(&node), stay_in_touch(&node));
}

async fn watch_readiness(node: &Node) {
    // A replica that starts later, for a new table or a move, does not take the node out of service.
    let mut caught_up = false;
    loop {
        let catalog = timeout(PROBE_TIMEOUT, node.refresh_catalog()).await.ok().and_then(Result::ok);
        caught_up = caught_up || catalog.as_ref().is_some_and(|catalog| has_caught_up(node, catalog));
        let ready = caught_up && catalog.is_some();
        if node.inner.ready.send_replace(ready) != ready {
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
