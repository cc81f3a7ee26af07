//! Which shard owns which hashes, and which shards came from which.
//!
//! A table begins with equal ranges. A split replaces one shard by several with new ids, so an id always stands for the
//! same range. The map keeps every split, because a token may name a shard that has long been replaced.

use std::collections::BTreeMap;
use std::iter::{once, successors};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, ShardId, limits};

/// Hashes of the encoded `shard_by` columns.
pub type HashRange = RangeInclusive<u64>;

/// Cheap to clone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct ShardMap(Arc<Shards>);

#[derive(Clone, Debug, PartialEq)]
struct Shards {
    first_count: u32,
    splits: Vec<Split>,
    /// Every shard that there has ever been, by id: its range and its parent.
    all: Vec<(HashRange, Option<ShardId>)>,
    /// Those that have not been split, by id.
    current: Vec<ShardId>,
    /// The same, by the first hash of each.
    by_hash: Vec<(u64, ShardId)>,
}

/// A shard, and the first hash of each of its children but the first.
type Split = (ShardId, Vec<u64>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    /// The first release stored only this.
    Count(u32),
    Split {
        first_count: u32,
        splits: Vec<Split>,
    },
}

impl ShardMap {
    /// `count` shards with equal ranges.
    pub fn even(count: u32) -> Result<Self> {
        check_count(count)?;
        let first = |shard: u32| (u128::from(shard) << 64).div_ceil(count.into());
        let range = |shard| first(shard) as u64..=(first(shard + 1) - 1) as u64;
        Ok(Self(Arc::new(Shards {
            first_count: count,
            splits: Vec::new(),
            all: (0..count).map(|shard| (range(shard), None)).collect(),
            current: (0..count).map(ShardId).collect(),
            by_hash: (0..count).map(|shard| (*range(shard).start(), ShardId(shard))).collect(),
        })))
    }

    /// Replaces `parent` by one more child than there are `cuts`, and gives their ids. A child begins at each cut.
    pub fn split(&mut self, parent: ShardId, cuts: &[u64]) -> Result<Vec<ShardId>> {
        let place = self.place_of(parent).ok_or_else(|| Error::not_found(format!("there is no shard {parent}")))?;
        let (first, last) = self.range(parent).into_inner();
        let starts = Vec::from_iter(once(first).chain(cuts.iter().copied()));
        if !starts.is_sorted_by(|a, b| a < b) || cuts.last().is_none_or(|&cut| cut > last) {
            return Err(Error::invalid_argument(format!("the cuts do not divide the range of shard {parent}")));
        }
        check_count(self.count().saturating_add(cuts.len() as u32))?;
        let shards = Arc::make_mut(&mut self.0);
        let children = Vec::from_iter((shards.all.len() as u32..).take(starts.len()).map(ShardId));
        let ends = cuts.iter().map(|cut| cut - 1).chain([last]);
        shards.all.extend(starts.iter().zip(ends).map(|(&start, end)| (start..=end, Some(parent))));
        shards.current.remove(place);
        shards.current.extend(&children);
        let place = shards.by_hash.partition_point(|&(start, _)| start < first);
        shards.by_hash.splice(place..=place, starts.into_iter().zip(children.iter().copied()));
        shards.splits.push((parent, cuts.to_vec()));
        Ok(children)
    }

    pub fn count(&self) -> u32 {
        self.0.current.len() as u32
    }

    /// How many shards the table was created with.
    pub fn first_count(&self) -> u32 {
        self.0.first_count
    }

    pub fn has_grown(&self) -> bool {
        self.count() > self.first_count()
    }

    /// The current shards, in ascending order.
    pub fn ids(&self) -> &[ShardId] {
        &self.0.current
    }

    /// Where a shard stands in [`Self::ids`]. `None` if it has been split, or is newer than this map.
    pub fn place_of(&self, shard: ShardId) -> Option<usize> {
        self.0.current.binary_search(&shard).ok()
    }

    pub fn is_split(&self, shard: ShardId) -> bool {
        self.knows(shard) && self.place_of(shard).is_none()
    }

    pub fn owner(&self, hash: u64) -> ShardId {
        self.0.by_hash[self.0.by_hash.partition_point(|&(start, _)| start <= hash) - 1].1
    }

    /// `shard` must be or have been one of the table's.
    pub fn range(&self, shard: ShardId) -> HashRange {
        self.0.all[shard.0 as usize].0.clone()
    }

    pub fn parent(&self, shard: ShardId) -> Option<ShardId> {
        self.0.all.get(shard.0 as usize)?.1
    }

    /// The shard, then its parent, and so on.
    pub fn lineage(&self, shard: ShardId) -> impl Iterator<Item = ShardId> {
        successors(Some(shard), |&shard| self.parent(shard))
    }

    /// The current shards that hold the range of `shard`: itself, unless it has been split.
    pub fn heirs(&self, shard: ShardId) -> Vec<ShardId> {
        self.ids().iter().copied().filter(|&heir| self.lineage(heir).any(|other| other == shard)).collect()
    }

    /// Passes what is known of shards that have been split on to their heirs. A child's positions continue its
    /// parent's, so a parent's position names the same moment in each. `None` if a shard is newer than this map.
    pub fn inherit<T: Clone>(&self, by_shard: &BTreeMap<ShardId, T>) -> Option<BTreeMap<ShardId, T>> {
        if by_shard.keys().all(|&shard| self.place_of(shard).is_some()) {
            return Some(by_shard.clone());
        }
        let inherited = |&heir| Some((heir, self.lineage(heir).find_map(|shard| by_shard.get(&shard))?.clone()));
        by_shard.keys().all(|&shard| self.knows(shard)).then(|| self.ids().iter().filter_map(inherited).collect())
    }

    fn knows(&self, shard: ShardId) -> bool {
        (shard.0 as usize) < self.0.all.len()
    }
}

pub(crate) fn check_count(shards: u32) -> Result<()> {
    if !(1..=limits::SHARDS).contains(&shards) {
        return Err(Error::invalid_argument(format!("shards must be 1 to {}, not {shards}", limits::SHARDS)));
    }
    Ok(())
}

impl TryFrom<Stored> for ShardMap {
    type Error = Error;

    fn try_from(stored: Stored) -> Result<Self> {
        match stored {
            Stored::Count(count) => Self::even(count),
            Stored::Split { first_count, splits } => {
                let mut map = Self::even(first_count)?;
                splits.iter().try_for_each(|(parent, cuts)| map.split(*parent, cuts).map(drop))?;
                Ok(map)
            }
        }
    }
}

impl From<ShardMap> for Stored {
    fn from(ShardMap(shards): ShardMap) -> Self {
        match shards.splits.is_empty() {
            true => Self::Count(shards.first_count),
            false => Self::Split { first_count: shards.first_count, splits: shards.splits.clone() },
        }
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;
    use crate::codec;

    #[test]
    fn an_unsplit_map_is_the_first_releases_count_and_formula() {
        for count in [1, 2, 3, 7, 1000, 1024] {
            let map = ShardMap::even(count).unwrap();
            assert_eq!(codec::encode(&map), codec::encode(&count));
            for hash in map.ids().iter().flat_map(|&shard| <[u64; 2]>::from(map.range(shard).into_inner())) {
                assert_eq!(map.owner(hash).0, ((u128::from(hash) * u128::from(count)) >> 64) as u32);
            }
        }
    }

    #[test]
    fn every_hash_has_one_owner_and_an_old_position_reaches_it() {
        let first = ShardMap::even(3).unwrap();
        let positions = BTreeMap::from([(ShardId(0), 10), (ShardId(2), 30)]);
        let (mut map, hashes) = (first.clone(), (0u32..60).map(|seed| xxh3_64(&seed.to_le_bytes())));
        for cut in hashes.clone() {
            map.split(map.owner(cut), &[cut, cut + 1]).unwrap();
            let inherited = map.inherit(&positions).unwrap();
            for hash in hashes.clone().flat_map(|hash| [hash - 1, hash, hash + 1]).chain([0, u64::MAX]) {
                let owners = Vec::from_iter(map.ids().iter().copied().filter(|&id| map.range(id).contains(&hash)));
                assert_eq!(owners, [map.owner(hash)]);
                assert_eq!(inherited.get(&owners[0]), positions.get(&first.owner(hash)));
            }
        }
        assert_eq!(codec::decode::<ShardMap>(&codec::encode(&map)).unwrap(), map);
        assert_eq!(first.inherit(&BTreeMap::from([(ShardId(3), 1)])), None);
    }

    #[test]
    fn cuts_must_lie_in_order_inside_a_current_shard() {
        let mut map = ShardMap::even(2).unwrap();
        for cuts in [&[][..], &[0], &[5, 5], &[6, 5], &[1 << 63]] {
            assert!(map.split(ShardId(0), cuts).is_err(), "{cuts:?}");
        }
        assert_eq!(map.split(ShardId(0), &[5]).unwrap(), [ShardId(2), ShardId(3)]);
        assert!(map.split(ShardId(0), &[3]).is_err());
    }
}
