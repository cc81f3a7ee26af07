//! What each node reports about its replicas, and the reports of several nodes taken together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use lockstep_model::{NodeId, SchemaVersion, ShardId, TableId};
use lockstep_shard::Stats;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Replica;
use crate::Node;
use crate::catalog::Placement;
use crate::peer::Request;

/// How long a node lets its replicas catch up before it reports on them as they are.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(3);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub(crate) struct NodeReport {
    pub version: String,
    pub ready: bool,
    replicas: BTreeMap<(TableId, ShardId), ReplicaReport>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ReplicaReport {
    /// Its term, if it takes itself for the leader.
    leads: Option<u64>,
    applied: u64,
    pub caught_up: bool,
    pub schema: SchemaVersion,
    pub stats: Stats,
}

/// The reports of the nodes that answered.
pub(crate) struct Survey(BTreeMap<NodeId, NodeReport>);

/// The reports on one shard.
pub(crate) struct ShardSurvey<'a>(Vec<(NodeId, &'a ReplicaReport)>);

impl Node {
    /// With a table, each node first brings its catalog and its replicas of that table up to date.
    pub(crate) async fn survey(&self, nodes: impl Iterator<Item = NodeId>, table: Option<TableId>) -> Survey {
        let ask = |node| async move {
            Some((node, timeout(ANSWER_TIMEOUT, self.ask(node, Request::Survey(table))).await.ok()?.ok()?))
        };
        let nodes: BTreeSet<NodeId> = nodes.filter(|&node| self.is_up(node)).collect();
        Survey(join_all(nodes.into_iter().map(ask)).await.into_iter().flatten().collect())
    }

    pub(crate) async fn survey_here(&self, table: Option<TableId>) -> NodeReport {
        if let Some(table) = table {
            timeout(CATCH_UP_TIMEOUT, self.catch_up(table)).await.ok();
        }
        let replicas = self.inner.replicas.running();
        let replicas = replicas.iter().filter(|replica| table.is_none_or(|table| table == replica.table));
        NodeReport {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready: self.is_ready(),
            replicas: replicas.map(|replica| ((replica.table, replica.shard_id), report(replica))).collect(),
        }
    }

    async fn catch_up(&self, table: TableId) {
        let Ok(catalog) = self.refresh_catalog().await else { return };
        let placements = catalog.live_table(table).into_iter().flat_map(|record| record.placements());
        let own =
            placements.filter(|(shard, at)| at.nodes.contains(&self.id()) && self.outage(table, *shard).is_none());
        let shards: Vec<ShardId> = own.map(|(shard, _)| shard).collect();
        join_all(shards.into_iter().map(|shard| self.current_replica(table, shard))).await;
    }
}

fn report(replica: &Replica) -> ReplicaReport {
    let (status, view) = (replica.group.status(), replica.shard().view());
    ReplicaReport {
        leads: replica.is_leader().then_some(status.term),
        applied: view.index(),
        caught_up: replica.has_caught_up() && !replica.is_damaged(),
        schema: view.table().map(|table| table.version).unwrap_or_default(),
        stats: replica.shard().stats(),
    }
}

impl Survey {
    pub fn node(&self, node: NodeId) -> Option<&NodeReport> {
        self.0.get(&node)
    }

    pub fn shard(&self, table: TableId, shard: ShardId, placement: &Placement) -> ShardSurvey<'_> {
        let report = |node| Some((node, self.0.get(&node)?.replicas.get(&(table, shard))?));
        ShardSurvey(placement.holders().filter_map(report).collect())
    }
}

impl<'a> ShardSurvey<'a> {
    pub fn of(&self, node: NodeId) -> Option<&'a ReplicaReport> {
        self.0.iter().find(|(other, _)| *other == node).map(|&(_, report)| report)
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.0.iter().filter_map(|&(node, report)| Some((report.leads?, node))).max().map(|(_, node)| node)
    }

    pub fn furthest(&self) -> Option<&'a ReplicaReport> {
        self.0.iter().map(|&(_, report)| report).max_by_key(|report| report.applied)
    }

    pub fn lag(&self, report: &ReplicaReport) -> u64 {
        self.furthest().map_or(0, |furthest| furthest.applied.saturating_sub(report.applied))
    }
}
