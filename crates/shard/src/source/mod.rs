//! A source: immutable rows in key order, in blocks of Arrow arrays, held in memory or mapped from disk.
//!
//! Invariant: rows are sorted by key, then by version descending. A key may repeat, within a source and across
//! sources, but at any readable position at most one of its rows in the whole shard is visible.

pub mod arrow_file;
pub mod gather;
pub mod hides;
pub mod keys;
pub mod merge;
pub mod side;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow_array::{Array, ArrayRef, new_null_array};
use arrow_buffer::{Buffer, MutableBuffer};
use bytes::Bytes;
use lockstep_env::give_way;
use lockstep_model::vectors::{self, Form, Vector};
use lockstep_model::{Column, ColumnId, Corrupt, PAGE_BYTES, Position};
use serde::{Deserialize, Serialize};

use self::arrow_file::ArrowFile;
use self::hides::Hides;
use self::keys::{HashedKey, Keys};
use self::side::Sides;

/// Unique within the process, so it can key a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceId(u64);

impl SourceId {
    /// For what is cached of no source.
    pub(crate) const NONE: Self = Self(u64::MAX);
}

/// Tombstones are stored, hidden and merged as rows are, in sources of their own. Their only column is the
/// table's sequence, if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Family {
    Rows,
    Tombstones,
}

pub struct Source {
    id: SourceId,
    pub family: Family,
    columns: Vec<Column>,
    /// The first row of each block, then the number of rows.
    starts: Vec<u32>,
    blocks: Blocks,
    bytes: usize,
    pub keys: Keys,
    pub hides: Hides,
    pub sides: Sides,
}

pub enum Blocks {
    /// By block, then by column.
    Memory(Vec<gather::Chunk>),
    Mapped(ArrowFile),
}

impl Source {
    pub fn new(family: Family, columns: Vec<Column>, starts: Vec<u32>, blocks: Blocks, keys: Keys) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = SourceId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let cell_bytes = match &blocks {
            Blocks::Memory(blocks) => {
                blocks.iter().flatten().flatten().map(|array| array.get_array_memory_size()).sum()
            }
            Blocks::Mapped(file) => file.blob().len(),
        };
        let (bytes, hides) = (cell_bytes + keys.blob().len(), Hides::new(keys.rows()));
        Self { id, family, columns, starts, blocks, bytes, keys, hides, sides: Sides::default() }
    }

    pub fn id(&self) -> SourceId {
        self.id
    }

    /// The number of stored rows, visible or not. Never 0.
    pub fn rows(&self) -> usize {
        self.keys.rows()
    }

    /// The size of its rows and keys.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether it is part of the memtable.
    pub fn is_run(&self) -> bool {
        matches!(self.blocks, Blocks::Memory(_))
    }

    pub fn blocks(&self) -> usize {
        self.starts.len() - 1
    }

    /// At most 4,096 rows, and never none.
    pub fn block_rows(&self, block: usize) -> Range<u32> {
        self.starts[block]..self.starts[block + 1]
    }

    /// The block that holds `row`, and the row's place in it.
    #[inline]
    pub fn locate(&self, row: u32) -> (usize, usize) {
        let block = self.starts[1..self.blocks()].partition_point(|&start| start <= row);
        (block, (row - self.starts[block]) as usize)
    }

    /// The columns that it may store. Any other is all NULL.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// They are in the table's order, and so ascend by id.
    #[inline]
    fn place_of(&self, column: ColumnId) -> Option<usize> {
        self.columns.binary_search_by_key(&column, |stored| stored.id).ok()
    }

    /// Whether some block stores the column.
    pub fn stores(&self, column: ColumnId) -> bool {
        self.place_of(column).is_some_and(|place| match &self.blocks {
            Blocks::Memory(blocks) => blocks.iter().any(|block| block[place].is_some()),
            Blocks::Mapped(_) => true,
        })
    }

    /// One block of one column, without a copy; `None` if it is not stored, and so all NULL.
    #[inline]
    pub fn stored_column(&self, block: usize, column: ColumnId) -> Result<Option<&ArrayRef>, Corrupt> {
        let Some(place) = self.place_of(column) else { return Ok(None) };
        match &self.blocks {
            Blocks::Memory(blocks) => Ok(blocks[block][place].as_ref()),
            Blocks::Mapped(file) => file.column(block, place, self.block_rows(block).len()).map(Some),
        }
    }

    /// Like [`Source::stored_column`], with the NULLs filled in.
    pub fn column(&self, block: usize, column: &Column) -> Result<ArrayRef, Corrupt> {
        let stored = self.stored_column(block, column.id)?.cloned();
        Ok(stored.unwrap_or_else(|| new_null_array(&Form::Packed.data_type(column.ty), self.block_rows(block).len())))
    }

    /// One row's vector, without a copy; `None` if it is NULL.
    #[inline]
    pub fn vector(&self, column: ColumnId, row: u32) -> Result<Option<Vector<'_>>, Corrupt> {
        let (block, place) = self.locate(row);
        Ok(self.stored_column(block, column)?.and_then(|array| vectors::cell(array, place)))
    }

    /// The encoded key of a row.
    #[inline]
    pub fn key(&self, row: u32) -> Result<&[u8], Corrupt> {
        self.keys.key(row)
    }

    #[inline]
    pub fn version(&self, row: u32) -> Result<Position, Corrupt> {
        self.keys.version(row)
    }

    /// The first row whose key fails `is_before`, which must hold for some leading rows and no others.
    pub fn partition_point(&self, is_before: impl Fn(&[u8]) -> bool) -> Result<u32, Corrupt> {
        keys::partition_point(0..self.rows() as u32, |row| Ok(is_before(self.key(row)?)))
    }

    /// The row of `key` that is visible at `position`.
    pub fn find(&self, key: HashedKey<'_>, position: Position) -> Result<Option<u32>, Corrupt> {
        Ok(self.keys.newest(key, position)?.filter(|&row| !self.hides.is_hidden(row, position)))
    }

    /// Checks every page of its files again.
    pub fn scrub(&self) -> Result<(), Corrupt> {
        if let Blocks::Mapped(file) = &self.blocks {
            file.blob().scrub(give_way)?;
        }
        self.keys.blob().scrub(give_way)?;
        self.sides.blobs().iter().try_for_each(|blob| blob.scrub(give_way))
    }
}

/// A copy that starts at a multiple of 64, as a mapped file does.
pub fn aligned(bytes: &[u8]) -> Bytes {
    struct Owner(Buffer);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let mut buffer = MutableBuffer::with_capacity(bytes.len());
    for piece in bytes.chunks(PAGE_BYTES) {
        give_way();
        buffer.extend_from_slice(piece);
    }
    Bytes::from_owner(Owner(buffer.into()))
}
