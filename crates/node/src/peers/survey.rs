//! What each node reports about its replicas, and the reports of several nodes taken together.

use std::collections::BTreeMap;

use lockstep_catalog::Placement;
use lockstep_model::{NodeId, SchemaVersion, ShardId, TableId};
use lockstep_shard::Stats;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct NodeReport {
    pub version: String,
    pub ready: bool,
    pub replicas: BTreeMap<(TableId, ShardId), ReplicaReport>,
}

#[derive(Serialize, Deserialize)]
pub struct ReplicaReport {
    /// Its term, if it takes itself for the leader.
    pub leads: Option<u64>,
    pub applied: u64,
    pub caught_up: bool,
    pub schema: SchemaVersion,
    pub stats: Stats,
}

/// The reports of the nodes that answered.
pub struct Survey(BTreeMap<NodeId, NodeReport>);

/// The reports on one shard.
pub struct ShardSurvey<'a>(Vec<(NodeId, &'a ReplicaReport)>);

impl Survey {
    pub fn new(reports: BTreeMap<NodeId, NodeReport>) -> Self {
        Self(reports)
    }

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
