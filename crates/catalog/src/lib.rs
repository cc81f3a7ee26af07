//! The catalog: a cluster's record of its members, its tables and where their replicas belong.
//!
//! This crate has the record and its rules, and does no I/O. A node keeps a [`Catalog`] as the state machine of one
//! Raft group, and changes it only by applying the [`Proposal`]s of that group's log, so every node has the same one
//! at each index. The other modules decide what to propose next, as pure functions of the catalog and of who is up.
//!
//! | module | its job |
//! |---|---|
//! | `change`, `apply` | the entries of the log, and what each does |
//! | `placement` | where one shard lives, and how a move changes that |
//! | `split` | how one shard becomes several, and where to cut |
//! | `plan` | where replicas and leaders should be |
//! | `throttle` | which of those moves may start now |
//! | `membership` | the next step that brings a Raft group to its goal |
//! | `voters` | which members vote in the catalog's own group |
//! | `safety` | what the loss of a node would cost |
//!
//! `tests/scripts/` shows the rules at work, as commands and their output.

mod apply;
mod change;
mod membership;
mod placement;
mod plan;
mod safety;
mod split;
mod throttle;
mod voters;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use lockstep_model::{
    Error, FeatureLevel, GroupId, IndexId, IndexKind, NodeId, Position, Recall, Result, SchemaVersion, ShardId,
    SnapshotId, Table, TableId, nearest_hint, quoted,
};
use serde::{Deserialize, Serialize};

pub use change::{Assignment, Change, Goal, NewTable, Proposal};
pub use membership::{GroupState, Membership, MembershipStep};
pub use placement::{Placement, has_majority};
pub use plan::Planner;
pub use split::wanted_splits;
pub use throttle::throttle;
pub use voters::{VoterCandidate, voter_count};

pub const CATALOG_GROUP: GroupId = GroupId(0);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    /// The last log entry applied.
    pub index: u64,
    #[serde(default, skip_serializing_if = "FeatureLevel::is_first")]
    pub level: FeatureLevel,
    pub members: BTreeMap<NodeId, Member>,
    /// In every phase. Requests see only the live ones, through [`Catalog::resolve`] and [`Catalog::live_tables`].
    pub tables: BTreeMap<TableId, Arc<TableRecord>>,
    /// Tables that are live or being restored.
    names: BTreeMap<String, TableId>,
    pub aliases: BTreeMap<String, TableId>,
    /// The last id given to a table, group or snapshot.
    pub last_id: u64,
    /// The outcomes of the latest proposals, so that a retry changes nothing.
    outcomes: VecDeque<(u128, Result<()>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub address: String,
    pub zone: Option<String>,
    /// Its replicas are moving away, and then it leaves.
    pub draining: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableRecord {
    pub table: Arc<Table>,
    /// Part of every token. A restore or a forced recovery draws a new one, so older tokens are refused.
    pub token_salt: u64,
    /// How many forced recoveries its rows have been through, here or before they were backed up.
    pub era: u64,
    pub phase: Phase,
    /// Its first groups began with the files of a backup, a recovery or another table, not empty.
    pub seeded: bool,
    /// In the order of the table's shard ids.
    pub shards: Vec<Placement>,
    /// Shards that have been split, while their replicas make their children's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub splitting: BTreeMap<ShardId, Placement>,
    pub snapshots: BTreeMap<String, NamedSnapshot>,
    /// The aliases and names that have left it, while a node with an older catalog might still reach it by one. Each has the
    /// table's version from which its shards refuse such a node.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub former_aliases: BTreeMap<String, SchemaVersion>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    recalls: BTreeMap<IndexId, MeasuredRecall>,
}

/// The last measurement of a vector index.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MeasuredRecall {
    /// Of the codebook that was searched.
    pub epoch: u64,
    /// The rows that had ever been written to the table by then.
    pub rows_written: u64,
    pub recall: Recall,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The node `by` is filling its replicas from a backup, or from the table that it is a clone of.
    Restoring {
        by: NodeId,
    },
    Live,
    /// No name leads to it. It stays until nodes with an older catalog are fenced off from it.
    Dropping,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NamedSnapshot {
    pub id: SnapshotId,
    /// Microseconds since 1970.
    pub created_at: i64,
    /// In the order of the table's shard ids; `None` until every shard has pinned it.
    pub positions: Option<Vec<Position>>,
}

impl Catalog {
    /// The catalog with which a cluster begins.
    pub fn founded_by(members: BTreeMap<NodeId, Member>, level: FeatureLevel) -> Self {
        Self { members, level, ..Self::default() }
    }

    /// The live table with this name or alias, or `not_found`.
    pub fn resolve(&self, name: &str) -> Result<&Arc<TableRecord>> {
        let id = self.names.get(name).or_else(|| self.aliases.get(name));
        id.and_then(|&id| self.live_table(id)).ok_or_else(|| {
            let known = self.live_tables().map(|record| record.table.name.as_str());
            let hint = nearest_hint(name, known.chain(self.aliases.keys().map(String::as_str)));
            Error::not_found(format!("unknown table {}{hint}", quoted(name)))
        })
    }

    pub fn live_table(&self, id: TableId) -> Option<&Arc<TableRecord>> {
        self.tables.get(&id).filter(|record| record.phase == Phase::Live)
    }

    /// In name order.
    pub fn live_tables(&self) -> impl Iterator<Item = &Arc<TableRecord>> {
        self.names.values().filter_map(|&id| self.live_table(id))
    }

    /// The tables that `name` has left, and that a node with an older catalog might still reach by it.
    pub fn left_by(&self, name: &str) -> impl Iterator<Item = &Arc<TableRecord>> {
        self.tables.values().filter(move |record| {
            record.former_aliases.contains_key(name) || record.phase == Phase::Dropping && record.table.name == name
        })
    }

    /// The member with this name, or `not_found`.
    pub fn node_named(&self, name: &str) -> Result<NodeId> {
        self.members.iter().find(|(_, member)| member.name == name).map(|(&id, _)| id).ok_or_else(|| {
            let hint = nearest_hint(name, self.members.values().map(|member| member.name.as_str()));
            Error::not_found(format!("unknown node {}{hint}", quoted(name)))
        })
    }

    /// A placement can name a node that was replaced, until its replicas have been rebuilt.
    pub fn node_name(&self, node: NodeId) -> &str {
        self.members.get(&node).map_or("(replaced)", |member| &member.name)
    }

    pub fn holds_anything(&self, node: NodeId) -> bool {
        self.tables.values().flat_map(|record| record.groups()).any(|(_, placement)| placement.is_held_by(node))
    }

    /// Where a shard lives, unless it is gone or this catalog has yet to hear of it.
    pub fn placement(&self, table: TableId, shard: ShardId) -> Option<&Placement> {
        let record = self.tables.get(&table)?;
        record.table.shards.place_of(shard).map(|place| &record.shards[place]).or(record.splitting.get(&shard))
    }

    /// Whether other shards have taken this one's place, or are about to.
    pub fn is_split(&self, table: TableId, shard: ShardId) -> bool {
        self.tables.get(&table).is_some_and(|record| record.table.shards.is_split(shard))
    }

    /// As in `shard 0 of table "notes"`, for messages.
    pub fn shard_name(&self, table: TableId, shard: ShardId) -> String {
        match self.tables.get(&table) {
            Some(record) => format!("shard {shard} of table {}", quoted(&record.table.name)),
            None => format!("shard {shard} of a dropped table"),
        }
    }

    /// As in `n1, n2`, for messages.
    pub fn node_names(&self, nodes: &[NodeId]) -> String {
        let mut names: Vec<&str> = nodes.iter().map(|&node| self.node_name(node)).collect();
        names.sort_unstable();
        names.join(", ")
    }

    /// The members that may be given replicas.
    pub fn staying(&self) -> impl Iterator<Item = NodeId> {
        self.members.iter().filter(|(_, member)| !member.draining).map(|(&id, _)| id)
    }
}

impl TableRecord {
    /// `shard` must be one that the table has in this record.
    pub fn placement(&self, shard: ShardId) -> &Placement {
        &self.shards[self.table.shards.place_of(shard).expect("the shard is one of the table's")]
    }

    pub fn placements(&self) -> impl Iterator<Item = (ShardId, &Placement)> {
        self.table.shard_ids().zip(&self.shards)
    }

    /// Every shard that has a Raft group: the table's, and those that are being split.
    pub fn groups(&self) -> impl Iterator<Item = (ShardId, &Placement)> {
        self.placements().chain(self.splitting.iter().map(|(&shard, placement)| (shard, placement)))
    }

    /// Whether the shard's group begins with files, not empty.
    pub fn is_seeded(&self, shard: ShardId) -> bool {
        self.seeded || self.table.shards.parent(shard).is_some()
    }

    /// The measurement of an index's newest codebook, if it has had one.
    pub fn recall(&self, index: IndexId) -> Option<&MeasuredRecall> {
        let IndexKind::Vector { codebook: Some(codebook), .. } = &self.table.index_by_id(index)?.kind else {
            return None;
        };
        self.recalls.get(&index).filter(|measured| measured.epoch == codebook.epoch)
    }

    /// The last measurement of each index, even if its codebook has been replaced since.
    pub fn last_recalls(&self) -> impl Iterator<Item = Recall> {
        let existing = self.recalls.iter().filter(|&(&index, _)| self.table.index_by_id(index).is_some());
        existing.map(|(_, measured)| measured.recall)
    }

    /// The positions of a named snapshot.
    pub fn snapshot(&self, name: &str) -> Option<BTreeMap<ShardId, Position>> {
        Some(self.table.shard_ids().zip(self.snapshots.get(name)?.positions.clone()?).collect())
    }
}

pub fn addresses_of(members: &BTreeMap<NodeId, Member>) -> BTreeMap<NodeId, String> {
    members.iter().map(|(&node, member)| (node, member.address.clone())).collect()
}
