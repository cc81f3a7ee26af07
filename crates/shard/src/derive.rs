//! Makes a new shard from this one's files: a child of a split, or a shard of a clone.
//!
//! The new shard links to the generations, and hides at every position the rows that are not its own. So making it
//! costs a bit for each row, and no copy.
//!
//! Invariant: every replica makes the same rows, history and state, whatever its own layout.

use std::path::Path;
use std::sync::Arc;

use lockstep_model::{Corrupt, Error, HashRange, Position, ShardId, ShardTime, Table};
use roaring::RoaringBitmap;

use crate::state::State;
use crate::store::dir::Dir;
use crate::store::offspring::Offspring;
use crate::{CacheKey, Mark, Shard, Source, StorageError};

/// About how many rows decide where a shard is halved.
const SAMPLED_ROWS: usize = 4096;

impl Shard {
    /// Does beforehand what would otherwise keep writes waiting during a split into these ranges.
    pub fn prepare_split(&self, table: &Table, ranges: &[HashRange]) -> Result<(), StorageError> {
        // The second round has only what was written during the first.
        for _ in 0..2 {
            self.flush()?;
            for generation in &self.durable.load_full().generations {
                self.proceed()?;
                ranges.iter().try_for_each(|range| self.rows_outside(&generation.source, table, range).map(drop))?;
            }
        }
        Ok(())
    }

    /// A hash that has about half of the rows before it. `None` if nearly all have the same `shard_by` values.
    pub fn middle_hash(&self, table: &Table) -> Result<Option<u64>, StorageError> {
        let (reader, hash) = (self.view().latest()?, table.key_hasher());
        let rows = reader.parts().iter().flat_map(|part| part.mask().rows().map(move |row| (part.source(), row)));
        let sample =
            rows.step_by(reader.rows() as usize / SAMPLED_ROWS + 1).map(|(source, row)| source.key(row).map(&hash));
        let mut hashes = sample.collect::<Result<Vec<u64>, Corrupt>>()?;
        hashes.sort_unstable();
        let borders = (1..hashes.len()).filter(|&place| hashes[place - 1] != hashes[place]);
        Ok(borders.min_by_key(|place| place.abs_diff(hashes.len() / 2)).map(|place| hashes[place]))
    }

    /// Writes a child of this shard, which has been split, into the empty directory `dir`. `table` has the child. Its
    /// positions go on from this shard's last, which becomes that of `mark`.
    pub fn write_child(&self, dir: &Path, table: &Table, child: ShardId, mark: Mark) -> Result<(), StorageError> {
        if !self.durable.load().state.is_split {
            self.flush()?;
        }
        let (durable, _lease) = self.lease_durable();
        let Some(parent) = table.shards.parent(child).filter(|_| durable.state.is_split) else {
            return Err(StorageError::Internal(Error::internal(format!("shard {child} has no parent that is split"))));
        };
        let (mut state, range) = (durable.state.clone(), table.shards.range(child));
        state.is_split = false;
        state.ancestors = state.ancestors.iter().copied().chain([(parent, state.position)]).collect();
        (state.base, state.extra_positions) = (state.position.0 - mark.index, 0);
        state.rows_written = share_of(state.rows_written, &table.shards.range(parent), &range);
        let left_out = |source: &Source| self.rows_outside(source, table, &range);
        #[cfg(feature = "planted-bugs")]
        let left_out = |source: &Source| match source.family {
            crate::source::Family::Tombstones if crate::planted("split-drops-tombstones") => {
                Ok((0..source.rows() as u32).collect())
            }
            _ => left_out(source),
        };
        durable.write_offspring(&self.dir, &self.dir_at(dir), Offspring::Child, state, mark, left_out)
    }

    /// Writes the rows that this shard had at `position` into the empty directory `dir`, as the start of a new log of
    /// `table`. As in a restore, history, snapshots and remembered requests stay behind.
    ///
    /// Gives false if the position has expired, or if this shard no longer has the definition that `table` copies.
    pub fn write_clone(&self, dir: &Path, table: &Table, position: Position, mark: Mark) -> Result<bool, StorageError> {
        self.flush()?;
        let (durable, _lease) = self.lease_durable();
        let State { table: defined, position: latest, retention, .. } = &durable.state;
        let is_as_defined = defined.as_ref().is_some_and(|defined| defined.version == table.version);
        if !is_as_defined || position > *latest || !retention.is_readable(position) {
            return Ok(false);
        }
        // Each replica has gone on to another place, so nothing that came after `position` may stay.
        let mut state = durable.state.clone();
        (state.position, state.clock, state.rows_written) = (position, ShardTime(0), 0);
        state.table = Some(Arc::new(table.clone()));
        state.codebooks.rewind(position);
        state.rebase(0, mark.index);
        let left_out = |source: &Source| {
            let mut rows = source.hides.bitmap(position);
            rows.extend(source.keys.written_in(position, *latest)?);
            Ok(rows)
        };
        durable.write_offspring(&self.dir, &self.dir_at(dir), Offspring::Clone, state, mark, left_out)?;

        // The clone gives out those later versions again, and a lookup by key stops at the newest version that it finds.
        let clone = Self::open(dir, self.resources.clone())?;
        for source in clone.view().sources.iter().filter(|source| *source.keys.versions().end() > position) {
            clone.merge_generations(std::slice::from_ref(source))?;
        }
        Ok(true)
    }

    fn dir_at(&self, path: &Path) -> Arc<Dir> {
        Dir::new(self.resources.env.clone(), path)
    }

    fn rows_outside(&self, source: &Source, table: &Table, range: &HashRange) -> Result<RoaringBitmap, Corrupt> {
        let detail = [*range.start(), *range.end()].map(u64::to_le_bytes).concat();
        let key = CacheKey { source: source.id(), kind: "rows outside a range", detail };
        if let Some(known) = self.resources.cache.get::<RoaringBitmap>(&key) {
            return Ok(RoaringBitmap::clone(&known));
        }
        let (hash, mut rows) = (table.key_hasher(), RoaringBitmap::new());
        for row in 0..source.rows() as u32 {
            if !range.contains(&hash(source.key(row)?)) {
                rows.insert(row);
            }
        }
        self.resources.cache.insert(key, Arc::new(rows.clone()), rows.serialized_size());
        Ok(rows)
    }
}

/// The part of `count` that falls to `part` of a range. The parts of one range add up to `count`.
fn share_of(count: u64, whole: &HashRange, part: &HashRange) -> u64 {
    let offset = |hash: &u64| u128::from(hash - whole.start());
    let before = |offset_in_whole: u128| u128::from(count) * offset_in_whole / (offset(whole.end()) + 1);
    (before(offset(part.end()) + 1) - before(offset(part.start()))) as u64
}
