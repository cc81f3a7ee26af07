//! Splits a shard in the catalog, and chooses where to cut.
//!
//! One entry makes the children the table's shards, on their parent's nodes. The parent stays on the record, since each
//! of its replicas must still make the children from its own files. A second entry lets it go, once they have.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use lockstep_model::{Error, GroupId, HashRange, NodeId, Result, ShardId, Table};

use crate::{Assignment, Placement, TableRecord};

/// Writes wait while a replica makes the children, so a shard that needs more gets them in several splits.
const MOST_CHILDREN: u32 = 4;

impl TableRecord {
    /// The children's groups get the ids after `last_id`. A refusal changes nothing.
    pub(crate) fn split(&mut self, parent: ShardId, cuts: &[u64], leader: NodeId, last_id: u64) -> Result<()> {
        let place = self.table.shards.place_of(parent).filter(|_| self.can_split(parent));
        let place = place.ok_or_else(|| Error::unavailable(format!("shard {parent} is moving or being split")))?;
        let children = Arc::make_mut(&mut self.table).shards.split(parent, cuts)?.len();
        let placement = self.shards.remove(place);
        let leader = if placement.nodes.contains(&leader) { leader } else { placement.leader };
        let assignment = Assignment { nodes: placement.nodes.clone(), leader };
        self.shards.extend((last_id + 1..).take(children).map(|group| Placement::new(GroupId(group), &assignment)));
        for positions in self.snapshots.values_mut().filter_map(|snapshot| snapshot.positions.as_mut()) {
            let position = positions.remove(place);
            positions.extend(std::iter::repeat_n(position, children));
        }
        self.splitting.insert(parent, placement);
        Ok(())
    }

    /// A shard's members must stand still, since they found its children's groups.
    pub fn can_split(&self, shard: ShardId) -> bool {
        !self.placement(shard).is_moving() && self.unfinished_parent(shard).is_none()
    }

    /// The shard from which this one's replicas are still being made.
    pub fn unfinished_parent(&self, shard: ShardId) -> Option<ShardId> {
        self.table.shards.parent(shard).filter(|parent| self.splitting.contains_key(parent))
    }

    /// The splits under way, and the shards that have been asked for and are still to come.
    pub fn unfinished_splits(&self) -> u64 {
        self.splitting.len() as u64 + u64::from(self.table.shard_goal() - self.table.shards.count())
    }
}

/// The splits that bring a table towards the count that was asked for, with ranges as equal as cutting can make them.
pub fn wanted_splits(table: &Table) -> Vec<(ShardId, Vec<u64>)> {
    let width = |shard| width(&table.shards.range(shard));
    let mut widest = BinaryHeap::from_iter(table.shard_ids().map(|shard| (width(shard), Reverse(shard), 1)));
    for _ in table.shards.count()..table.shard_goal() {
        let Some((_, Reverse(shard), pieces)) = widest.pop() else { break };
        widest.push((width(shard) / u128::from(pieces + 1), Reverse(shard), pieces + 1));
    }
    let divided = widest.into_iter().filter(|&(_, _, pieces)| pieces > 1);
    let mut splits =
        Vec::from_iter(divided.map(|(_, Reverse(shard), pieces)| (shard, cuts(table.shards.range(shard), pieces))));
    splits.sort();
    splits
}

/// Cuts on the borders of `pieces` equal parts.
fn cuts(range: HashRange, pieces: u32) -> Vec<u64> {
    let children = pieces.min(MOST_CHILDREN);
    let border = |piece: u32| range.start() + (width(&range) * u128::from(piece) / u128::from(pieces)) as u64;
    (1..children).map(|child| border(child * pieces / children)).collect()
}

fn width(range: &HashRange) -> u128 {
    u128::from(range.end() - range.start()) + 1
}

#[cfg(test)]
mod tests {
    use lockstep_model::{ColumnSpec, ColumnType, TableId, TableSpec};

    use super::*;

    #[test]
    fn splits_reach_the_count_with_ranges_as_equal_as_they_can_be() {
        for (from, to) in [(1, 2), (1, 6), (2, 5), (2, 8), (3, 4), (5, 97), (1, 1024), (1000, 1024)] {
            let columns = vec![ColumnSpec { name: "id".into(), ty: ColumnType::Int64 }];
            let spec = TableSpec { columns, key: vec!["id".into()], shards: Some(from), ..TableSpec::default() };
            let mut table = Table::create(TableId(1), "t", &spec, 1).unwrap();
            table.wanted_shards = Some(to);
            while let Some((shard, cuts)) = wanted_splits(&table).pop() {
                assert!(cuts.len() < MOST_CHILDREN as usize);
                table.shards.split(shard, &cuts).unwrap();
            }
            assert_eq!(table.shards.count(), to);
            let widest = table.shard_ids().map(|shard| width(&table.shards.range(shard))).max().unwrap();
            assert!(widest <= (1 << 64) / u128::from(to / from * from) + 4, "{from} to {to}");
        }
    }
}
