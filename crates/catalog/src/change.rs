//! The entries of the catalog's log.
//!
//! Every choice that is a matter of policy, such as placement, is made by the proposer and carried in the entry,
//! so that builds with different policies can share a log.

use lockstep_model::{
    CodebookInfo, FeatureLevel, IndexId, NodeId, Position, SchemaVersion, ShardId, SnapshotId, Table, TableChange,
    TableId, ValueType,
};
use serde::{Deserialize, Serialize};

use crate::{MeasuredRecall, Member};

/// A change, under an id that its proposer keeps across retries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub id: u128,
    pub change: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    /// With `replace`, the member that has the same name leaves at once.
    Admit {
        node: NodeId,
        member: Member,
        replace: bool,
    },
    Relocate {
        node: NodeId,
        address: String,
        zone: Option<String>,
    },
    Drain(NodeId),
    /// Takes effect only if the node is draining and holds nothing.
    Dismiss(NodeId),
    /// The proposer has seen each of `members` run a build that has `level`. Takes effect only if there is no other.
    RaiseLevel {
        level: FeatureLevel,
        members: Vec<NodeId>,
    },
    CreateTable(Box<NewTable>),
    FinishRestore(TableId),
    /// Takes effect only if the table is still being restored.
    AbortRestore(TableId),
    AlterTable {
        table: TableId,
        change: TableChange,
    },
    DropTable(TableId),
    /// Ends a drop.
    ForgetTable(TableId),
    SetAlias {
        alias: String,
        table: TableId,
    },
    DropAlias(String),
    /// No node can still reach the table by an alias that had left it by `version`. Needs the second feature level.
    ForgetAliases {
        table: TableId,
        version: SchemaVersion,
    },
    /// Takes effect only if the index has no type yet.
    RecordValueType {
        table: TableId,
        index: IndexId,
        value_type: ValueType,
    },
    /// Takes effect only if it is newer than the index's.
    RecordCodebook {
        table: TableId,
        index: IndexId,
        codebook: CodebookInfo,
    },
    /// Leaves the table's version as it is. Needs the second feature level.
    RecordRecall {
        table: TableId,
        index: IndexId,
        measured: MeasuredRecall,
    },
    /// Does nothing if the name is taken.
    BeginSnapshot {
        table: TableId,
        name: String,
        created_at: i64,
    },
    FinishSnapshot {
        table: TableId,
        snapshot: SnapshotId,
        positions: Vec<Position>,
        /// Whose positions they are. Empty if they are those of the table's first shards.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        shards: Vec<ShardId>,
    },
    DropSnapshot {
        table: TableId,
        name: String,
    },
    SetGoals(Vec<Goal>),
    /// The shard's Raft group consists of exactly the goal that it had at `epoch`.
    FinishMove {
        table: TableId,
        shard: ShardId,
        epoch: u64,
    },
    /// A child begins at each of `cuts`. This and those that follow need the second feature level.
    BeginSplit {
        table: TableId,
        shard: ShardId,
        cuts: Vec<u64>,
        leader: NodeId,
    },
    /// Each child of the shard has its rows on a majority.
    FinishSplit {
        table: TableId,
        shard: ShardId,
    },
    RecordSizes(Vec<(TableId, ShardId, u64)>),
    RenameTable {
        table: TableId,
        from: String,
        to: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewTable {
    /// Its id is given when this is applied.
    pub table: Table,
    pub token_salt: u64,
    pub era: u64,
    /// In the order of the table's shard ids.
    #[serde(rename = "seats")]
    pub assignments: Vec<Assignment>,
    pub restored_by: Option<NodeId>,
}

/// The nodes that should hold a shard, sorted, and the one of them that should lead it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub nodes: Vec<NodeId>,
    pub leader: NodeId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Goal {
    pub table: TableId,
    pub shard: ShardId,
    /// The goal is ignored unless the placement is still at this epoch.
    pub epoch: u64,
    #[serde(rename = "seats")]
    pub assignment: Assignment,
}
