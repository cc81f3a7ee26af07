//! The cluster's record of its members, its tables and where their replicas belong.
//!
//! One Raft group holds it, and every member has a replica of that group. The data path reads the applied
//! copy, which may lag; shards refuse a stale schema version, which makes the reader refresh.
//!
//! Invariant: a published catalog is already on this node's disk, so what a node acts on never goes back.

mod apply;
mod change;
mod client;
mod load;
mod machine;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use lockstep_consensus::GroupId;
use lockstep_model::{Error, NodeId, Position, Result, ShardId, SnapshotId, Table, TableId, nearest_hint, quoted};
use serde::{Deserialize, Serialize};

pub(crate) use change::{Change, Goal, NewTable, Proposal, Seats};
pub(crate) use machine::CatalogMachine;

pub(crate) const CATALOG_GROUP: GroupId = GroupId(0);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Catalog {
    /// The last log entry applied.
    pub index: u64,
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
pub(crate) struct Member {
    pub name: String,
    pub address: String,
    pub zone: Option<String>,
    /// Its replicas are moving away, and then it leaves.
    pub draining: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TableRecord {
    pub table: Arc<Table>,
    /// Part of every token. A restore or a forced recovery draws a new one, so older tokens are refused.
    pub token_salt: u64,
    /// How many forced recoveries its rows have been through, here or before they were backed up.
    pub era: u64,
    pub phase: Phase,
    /// Its groups began with the files of a backup or a recovery, not empty.
    pub seeded: bool,
    /// By shard id.
    pub shards: Vec<Placement>,
    pub snapshots: BTreeMap<String, NamedSnapshot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    /// The node `by` is filling its replicas from a backup.
    Restoring {
        by: NodeId,
    },
    Live,
    /// Its name is free. Its replicas stay until its shards have been told.
    Dropping,
}

/// Where one shard lives. Its lists of nodes are sorted.
///
/// Invariant: every member of the shard's Raft group is in `nodes` or `incoming`. A node deletes its
/// replica only once it is in neither, so no voter ever loses its log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub group: GroupId,
    /// The voters as of the last finished move: the nodes to read from.
    pub nodes: Vec<NodeId>,
    /// What `nodes` will be when the move ends; the same nodes if there is none.
    pub goal: Vec<NodeId>,
    /// Nodes outside `nodes` that have been in `goal` since the last finished move.
    pub incoming: Vec<NodeId>,
    /// Grows with each change of `goal`.
    pub epoch: u64,
    /// Who should lead, so that leaders are spread. Raft decides who does.
    pub leader: NodeId,
    pub first_voters: Vec<NodeId>,
    /// Those of `first_voters` that have never left. Only they may start the group with an empty log.
    pub founders: Vec<NodeId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NamedSnapshot {
    pub id: SnapshotId,
    /// Microseconds since 1970.
    pub created_at: i64,
    /// By shard id; `None` until every shard has pinned it.
    pub positions: Option<Vec<Position>>,
}

impl Catalog {
    /// The catalog with which a cluster begins.
    pub fn founded_by(members: BTreeMap<NodeId, Member>) -> Self {
        Self { members, ..Self::default() }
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

    /// The members that may be given replicas.
    pub fn staying(&self) -> impl Iterator<Item = NodeId> {
        self.members.iter().filter(|(_, member)| !member.draining).map(|(&id, _)| id)
    }
}

impl TableRecord {
    /// `shard` must be one of the table's.
    pub fn placement(&self, shard: ShardId) -> &Placement {
        &self.shards[shard.0 as usize]
    }

    pub fn placements(&self) -> impl Iterator<Item = (ShardId, &Placement)> {
        self.table.shard_ids().zip(&self.shards)
    }

    /// The positions of a named snapshot, by shard id.
    pub fn snapshot(&self, name: &str) -> Option<&[Position]> {
        self.snapshots.get(name)?.positions.as_deref()
    }
}

impl Placement {
    fn new(group: GroupId, seat: &Seats) -> Self {
        Self {
            group,
            nodes: seat.nodes.clone(),
            goal: seat.nodes.clone(),
            incoming: Vec::new(),
            epoch: 0,
            leader: seat.leader,
            first_voters: seat.nodes.clone(),
            founders: seat.nodes.clone(),
        }
    }

    /// Every node that keeps a replica, caught up or not.
    pub fn holders(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.iter().chain(&self.incoming).copied()
    }

    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.holders().any(|holder| holder == node)
    }

    pub fn is_moving(&self) -> bool {
        self.goal != self.nodes || !self.incoming.is_empty()
    }
}

pub(crate) fn addresses_of(members: &BTreeMap<NodeId, Member>) -> BTreeMap<NodeId, String> {
    members.iter().map(|(&node, member)| (node, member.address.clone())).collect()
}
