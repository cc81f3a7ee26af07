//! Reports about replicas, nodes, snapshots and backups.

use lockstep_model::{
    ClusterStatus, Error, FeatureLevel, NodeStatus, Position, Result, ShardId, ShardVerdict, VerifyReport,
};

use super::{all, enum_pair, missing, struct_pair, try_all};
use crate::v1;

enum_pair!(Verdict, Identical, Incomplete, Diverged);
enum_pair!(NodeState, Up, Down, Draining);
struct_pair!(ReplicaDigest, ReplicaDigest, node, rows, hash, error);
struct_pair!(TableWarning, TableWarning, table, message);
struct_pair!(Event, Event, at, node, kind, message);
struct_pair!(SnapshotInfo, Snapshot, name, token, created_at);
struct_pair!(BackupInfo, Backup, backup, table, created_at, rows, bytes, bytes_uploaded);

impl From<VerifyReport> for v1::VerifyResponse {
    fn from(report: VerifyReport) -> Self {
        Self { status: v1::Verdict::from(report.status).into(), shards: all(report.shards) }
    }
}

impl TryFrom<v1::VerifyResponse> for VerifyReport {
    type Error = Error;

    fn try_from(report: v1::VerifyResponse) -> Result<Self> {
        let status = v1::Verdict::stated("status", report.status)?.ok_or_else(|| missing("status"))?;
        Ok(Self { status, shards: try_all(report.shards)? })
    }
}

impl From<ShardVerdict> for v1::ShardVerdict {
    fn from(ShardVerdict { shard, status, position, replicas }: ShardVerdict) -> Self {
        Self { shard: shard.0, status: v1::Verdict::from(status).into(), position: position.0, replicas: all(replicas) }
    }
}

impl TryFrom<v1::ShardVerdict> for ShardVerdict {
    type Error = Error;

    fn try_from(v1::ShardVerdict { shard, status, position, replicas }: v1::ShardVerdict) -> Result<Self> {
        let status = v1::Verdict::stated("status", status)?.ok_or_else(|| missing("status"))?;
        Ok(Self { shard: ShardId(shard), status, position: Position(position), replicas: all(replicas) })
    }
}

impl From<ClusterStatus> for v1::DescribeClusterResponse {
    fn from(ClusterStatus { nodes, moves, feature_level, warnings }: ClusterStatus) -> Self {
        Self { nodes: all(nodes), moves, feature_level, warnings: all(warnings) }
    }
}

impl TryFrom<v1::DescribeClusterResponse> for ClusterStatus {
    type Error = Error;

    fn try_from(cluster: v1::DescribeClusterResponse) -> Result<Self> {
        Ok(Self {
            nodes: try_all(cluster.nodes)?,
            moves: cluster.moves,
            // A server of the first level names none.
            feature_level: cluster.feature_level.max(FeatureLevel::FIRST.0),
            warnings: all(cluster.warnings),
        })
    }
}

impl From<NodeStatus> for v1::NodeStatus {
    fn from(node: NodeStatus) -> Self {
        Self {
            name: node.name,
            state: v1::NodeState::from(node.state).into(),
            peer_address: node.peer_address,
            zone: node.zone,
            version: node.version,
            catalog_voter: node.catalog_voter,
            replicas: node.replicas,
            leaders: node.leaders,
            lag: node.lag,
            safe_to_stop: node.safe_to_stop,
            feature_level: node.feature_level,
            needed_by: node.needed_by,
        }
    }
}

impl TryFrom<v1::NodeStatus> for NodeStatus {
    type Error = Error;

    fn try_from(node: v1::NodeStatus) -> Result<Self> {
        Ok(Self {
            name: node.name,
            state: v1::NodeState::stated("state", node.state)?.ok_or_else(|| missing("state"))?,
            peer_address: node.peer_address,
            zone: node.zone,
            version: node.version,
            catalog_voter: node.catalog_voter,
            replicas: node.replicas,
            leaders: node.leaders,
            lag: node.lag,
            safe_to_stop: node.safe_to_stop,
            feature_level: node.feature_level,
            needed_by: node.needed_by,
        })
    }
}
