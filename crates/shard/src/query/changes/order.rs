//! A shard's visible rows and tombstones by version and then by key, from a mark on.
//!
//! It costs a binary search in each source that has something after the mark, and a step for each row written since.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use lockstep_model::{Blob, ChangeMark, Corrupt, IndexId, Position};

use crate::source::Family;
use crate::source::keys::partition_point;
use crate::{ReadError, Reader, SideIndex, SideKey, SideKind, Source};

const FORMAT: u64 = 1;

/// The side index that lists a source's rows by version and then by key, as little-endian `u32`s. It is empty if they
/// have one version, and so are in that order already. Generations of rows store it; others build it at first use.
pub struct VersionOrder;

impl SideIndex for VersionOrder {
    type Open = Blob;

    fn key(&self) -> SideKey {
        SideKey { kind: SideKind::Versions, index: IndexId::default(), variant: FORMAT }
    }

    fn build(&self, source: &Source) -> Result<Vec<u8>, ReadError> {
        let rows = if has_one_version(source) { Vec::new() } else { source.keys.rows_by_version()? };
        Ok(rows.into_iter().flat_map(u32::to_le_bytes).collect())
    }

    fn open(&self, blob: Blob) -> Result<Blob, Corrupt> {
        Ok(blob)
    }
}

fn has_one_version(source: &Source) -> bool {
    source.keys.versions().start() == source.keys.versions().end()
}

#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub version: Position,
    pub key: &'a [u8],
    pub source: &'a Source,
    pub row: u32,
}

/// One source in the order of its changes.
struct Listing<'a> {
    source: &'a Source,
    order: Option<Arc<Blob>>,
}

/// A listing's next row: its version and key, then the listing's number and the row's rank in it.
type Head<'a> = Reverse<(Position, &'a [u8], usize, u32)>;

pub struct ChangeOrder<'a> {
    reader: &'a Reader,
    listings: Vec<Listing<'a>>,
    /// Hidden rows take their turn too. To skip them ahead of it would repeat that work for every page.
    heads: BinaryHeap<Head<'a>>,
}

impl<'a> Listing<'a> {
    fn new(source: &'a Source) -> Result<Self, ReadError> {
        let order = (!has_one_version(source)).then(|| source.side(&VersionOrder)).transpose()?;
        Ok(Self { source, order })
    }

    fn get(&self, rank: u32) -> Result<Change<'a>, Corrupt> {
        let Self { source, order } = self;
        let mut row = rank;
        if let Some(order) = order {
            let start = 4 * rank as usize;
            row = u32::from_le_bytes(order.read(start..start + 4)?.as_chunks().0[0]);
            if row as usize >= source.rows() {
                return Err(order.corrupt(format!("it lists row {row} of {}", source.rows())));
            }
        }
        Ok(Change { version: source.version(row)?, key: source.key(row)?, source, row })
    }
}

impl<'a> ChangeOrder<'a> {
    pub fn new(reader: &'a Reader, families: &[Family], after: &ChangeMark) -> Result<Self, ReadError> {
        let mut order = Self { reader, listings: Vec::new(), heads: BinaryHeap::new() };
        for source in reader.view().sources.iter().filter(|source| families.contains(&source.family)) {
            if *source.keys.versions().end() <= after.passed()
                || source.hides.counts(reader.position()).hidden == source.rows()
            {
                continue;
            }
            #[cfg(feature = "planted-bugs")]
            if crate::planted("feed-skips-deletes") && source.family == Family::Tombstones && !source.is_run() {
                continue;
            }
            let listing = Listing::new(source)?;
            let is_given = |rank| listing.get(rank).map(|change| after.covers(change.version, change.key));
            let first = partition_point(0..source.rows() as u32, is_given)?;
            order.listings.push(listing);
            order.push(order.listings.len() - 1, first)?;
        }
        Ok(order)
    }

    pub fn next(&mut self) -> Result<Option<Change<'a>>, ReadError> {
        while let Some(Reverse((_, _, listing, rank))) = self.heads.pop() {
            self.reader.check_cancelled()?;
            self.push(listing, rank + 1)?;
            let change = self.listings[listing].get(rank)?;
            if !change.source.hides.is_hidden(change.row, self.reader.position()) {
                return Ok(Some(change));
            }
        }
        Ok(None)
    }

    fn push(&mut self, listing: usize, rank: u32) -> Result<(), Corrupt> {
        if (rank as usize) < self.listings[listing].source.rows() {
            let Change { version, key, .. } = self.listings[listing].get(rank)?;
            if version <= self.reader.position() {
                self.heads.push(Reverse((version, key, listing, rank)));
            }
        }
        Ok(())
    }
}
