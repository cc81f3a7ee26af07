//! What the loss of a node would cost.

use lockstep_model::{Error, NodeId, Result, quoted};

use crate::{Catalog, Member, Placement, has_majority};

impl Catalog {
    /// Whether the node at `member`'s name and address, whose log is damaged, may throw its files away and be rebuilt
    /// under a new id. No operator has asked for that, so it must cost no shard its majority.
    pub fn check_rebuild(&self, member: &Member, is_up: impl Fn(NodeId) -> bool) -> Result<()> {
        let is_its_place = |old: &Member| old.name == member.name && old.address == member.address && !old.draining;
        let Some((&old, _)) = self.members.iter().find(|(_, old)| is_its_place(old)) else {
            let (name, address) = (quoted(&member.name), &member.address);
            return Err(Error::invalid_argument(format!("the cluster keeps no node {name} at {address}")));
        };
        let stays = |other| other != old && self.members.contains_key(&other) && is_up(other);
        // While nodes are coming in, only the shard's own log tells which of them vote.
        let needs_it = |placement: &Placement| {
            let is_safe = placement.incoming.is_empty()
                && has_majority(&placement.nodes, stays)
                && has_majority(&placement.goal, stays);
            placement.is_held_by(old) && !is_safe
        };
        match self.live_tables().find(|record| record.shards.iter().any(needs_it)) {
            Some(record) => Err(Error::unavailable(format!(
                "a shard of table {} is moving, or has no majority without it",
                quoted(&record.table.name)
            ))),
            None => Ok(()),
        }
    }
}
