//! Publishes this node's condition as metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lockstep_catalog::Catalog;
use lockstep_consensus::Group;
use lockstep_env::Env;
use lockstep_shard::query::FeedLag;
use metrics::{counter, gauge};

use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::Peers;
use crate::replica::{Replica, Replicas, Slot};

const ROUND: Duration = Duration::from_secs(1);

/// By the names of the table and the feed.
type FeedLags = BTreeMap<(String, String), FeedLag>;

pub async fn run(env: Env, process: Arc<Process>, peers: Arc<Peers>, metadata: Arc<Metadata>, held: Arc<Replicas>) {
    // So that a rate sees their first step.
    counter!("lockstep_raft_elections_total").increment(0);
    counter!("lockstep_replica_repairs_total").increment(0);
    // The series without names is 0, so that the metrics exist before any feed does.
    let mut feeds = FeedLags::from([Default::default()]);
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
        gauge!("lockstep_query_bytes").set(held.resources.query_bytes() as f64);
        feeds = publish_feeds(&catalog, &replicas, feeds);
        env.sleep(ROUND).await;
    }
}

/// Sets each feed's lag in the shard here that it is furthest behind. A series cannot be removed, so those of the
/// `last` round that have no feed any more become 0.
fn publish_feeds(catalog: &Catalog, replicas: &[Arc<Replica>], last: FeedLags) -> FeedLags {
    let mut feeds = FeedLags::new();
    for replica in replicas {
        let Some(record) = catalog.live_table(replica.table) else { continue };
        for (feed, lag) in replica.feed_lags() {
            let most = feeds.entry((record.table.name.clone(), feed)).or_default();
            *most = FeedLag { entries: most.entries.max(lag.entries), time: most.time.max(lag.time) };
        }
    }
    let gone = last.into_keys().filter(|names| !feeds.contains_key(names)).map(|names| (names, FeedLag::default()));
    for ((table, feed), lag) in gone.chain(feeds.clone()) {
        let labels = [("table", table), ("feed", feed)];
        gauge!("lockstep_feed_lag_entries", &labels).set(lag.entries as f64);
        gauge!("lockstep_feed_lag_seconds", &labels).set(lag.time);
    }
    feeds
}
