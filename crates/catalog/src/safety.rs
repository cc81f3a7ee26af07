//! What the loss of a node would cost.

use lockstep_model::{Error, NodeId, Result, TableWarning, quoted};

use crate::{Catalog, Member, Placement, TableRecord, has_majority};

/// The fewest replicas of which a majority is left after the loss of one.
const SAFE_REPLICAS: usize = 3;

impl Catalog {
    /// One for each table that would not survive the loss of one node, although the cluster is large enough.
    pub fn warnings(&self) -> Vec<TableWarning> {
        if self.staying().count() < SAFE_REPLICAS {
            return Vec::new();
        }
        let warning = |record: &TableRecord| {
            let is_member = |node| self.members.contains_key(&node);
            let survives = |nodes: &[NodeId], lost| has_majority(nodes, |node| node != lost && is_member(node));
            let is_safe = |at: &Placement| at.nodes.iter().all(|&lost| survives(&at.nodes, lost));
            let (name, replicas) = (quoted(&record.table.name), record.table.replicas);
            let remedy = match replicas as usize {
                _ if record.shards.iter().all(is_safe) => return None,
                _ if record.shards.iter().any(|at| !has_majority(&at.nodes, is_member)) => {
                    "a shard has already lost its majority to replaced nodes; restore a backup".to_owned()
                }
                SAFE_REPLICAS.. => "its replicas are still being copied".to_owned(),
                _ => format!("\"replicas\" is {replicas}; set it to {SAFE_REPLICAS}"),
            };
            let message = format!("table {name} would not survive the loss of one node: {remedy}");
            Some(TableWarning { table: record.table.name.clone(), message })
        };
        self.live_tables().filter_map(|record| warning(record)).collect()
    }

    /// Whether the node at `member`'s name and address, whose log is damaged, may throw its files away and be rebuilt
    /// under a new id. No operator has asked for that, so it must cost no shard its majority.
    pub fn check_rebuild(&self, member: &Member, is_up: impl Fn(NodeId) -> bool) -> Result<()> {
        let is_its_place = |old: &Member| old.name == member.name && old.address == member.address && !old.draining;
        let Some((&old, _)) = self.members.iter().find(|(_, old)| is_its_place(old)) else {
            let (name, address) = (quoted(&member.name), &member.address);
            return Err(Error::invalid_argument(format!("the cluster keeps no node {name} at {address}")));
        };
        let stays = |other| other != old && self.members.contains_key(&other) && is_up(other);
        // While nodes are coming in, or after a move has changed its goal, only the shard's own log tells who votes.
        let needs_it = |placement: &Placement| {
            let is_safe = placement.incoming.is_empty()
                && !placement.redirected
                && has_majority(&placement.nodes, stays)
                && has_majority(&placement.goal, stays);
            placement.is_held_by(old) && !is_safe
        };
        match self.live_tables().find(|record| record.groups().any(|(_, placement)| needs_it(placement))) {
            Some(record) => Err(Error::unavailable(format!(
                "a shard of table {} is moving, or has no majority without it",
                quoted(&record.table.name)
            ))),
            None => Ok(()),
        }
    }
}
