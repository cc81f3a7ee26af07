//! Numbers that mean different things, each with a type of its own. No id is ever reused.

use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A node, drawn at its first start. A wiped node comes back with a new one.
    NodeId(u64)
}
number! {
    /// A Raft group: the catalog's, or one shard's.
    GroupId(u64)
}
number! {
    /// Tells apart the replicas of one group that a node has held over time. It is 0 for a group's first members, for
    /// every replica of the catalog, and for replicas that were placed below [`FeatureLevel::SECOND`](crate::FeatureLevel).
    Incarnation(u64)
}
number! {
    /// A table of one cluster. A name that is dropped and created again gets a new one.
    TableId(u64)
}
number! {
    /// A shard of one table, from 0.
    ShardId(u32)
}
number! {
    /// A column of one table.
    ColumnId(u32)
}
number! {
    /// An index of one table.
    IndexId(u32)
}
number! {
    /// A named snapshot of one table.
    SnapshotId(u64)
}
number! {
    /// Grows with each change to a table's definition, from 1.
    SchemaVersion(u64)
}
number! {
    /// A place in one shard's history: its log index plus a base that a restore raises.
    /// A row's `_version` is the position that wrote it. Positions of different shards are unrelated.
    Position(u64)
}
number! {
    /// A shard's clock, in milliseconds. Its leader stamps each entry from a monotonic clock, so it
    /// never runs ahead of real time and no jump of a wall clock can expire anything early.
    ShardTime(u64)
}

/// A member of a Raft group. Raft is safe only if a member never forgets its vote or its log, so a replica that is
/// deleted and later placed on the same node again is another member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReplicaId {
    pub node: NodeId,
    pub incarnation: Incarnation,
}

impl ReplicaId {
    /// The first replica of a group that `node` holds.
    pub const fn first(node: NodeId) -> Self {
        Self { node, incarnation: Incarnation(0) }
    }
}

impl From<u64> for ReplicaId {
    fn from(node: u64) -> Self {
        Self::first(NodeId(node))
    }
}

impl std::fmt::Display for ReplicaId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.node, self.incarnation)
    }
}

impl Position {
    /// The version of a row that does not exist.
    pub const ABSENT: Self = Self(0);
}
