//! Copies scattered rows into new arrays: for a reply, for a run, and for the output of a merge.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, new_null_array};
use arrow_schema::ArrowError;
use arrow_select::interleave::interleave;
use foldhash::HashMap;
use lockstep_env::give_way_at;
use lockstep_model::vectors::{self, Form};
use lockstep_model::{Blob, Column, ColumnType, Corrupt};

use super::{Blocks, Family, Keys, Source, SourceId};
use crate::StorageError;

/// A block is closed once it has this much.
const BLOCK_BYTES: usize = 16 << 20;

/// An array for each column, or `None` where it is all NULL.
pub type Chunk = Vec<Option<ArrayRef>>;

/// A row of one of a [`Gather`]'s chunks.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub chunk: u32,
    pub row: u32,
}

/// Where the cells of a new row come from.
#[derive(Clone, Debug)]
pub enum Cells {
    Whole(Origin),
    /// One for each column.
    Patched(Arc<[Origin]>),
}

impl Cells {
    pub fn origin(&self, column: usize) -> Origin {
        match self {
            Self::Whole(origin) => *origin,
            Self::Patched(origins) => origins[column],
        }
    }
}

pub struct Gather {
    columns: Vec<Column>,
    /// Of the vectors that it gives. It takes either.
    form: Form,
    chunks: Vec<Chunk>,
    blocks: HashMap<(SourceId, usize), u32>,
}

impl Gather {
    pub fn new(columns: Vec<Column>, form: Form) -> Self {
        Self { columns, form, chunks: Vec::new(), blocks: HashMap::default() }
    }

    /// Its arrays must have the columns' types.
    pub fn add(&mut self, chunk: Chunk) -> u32 {
        self.chunks.push(chunk);
        self.chunks.len() as u32 - 1
    }

    /// Makes a stored row available.
    pub fn stored(&mut self, source: &Source, row: u32) -> Result<Origin, Corrupt> {
        let (block, place) = source.locate(row);
        let chunk = match self.blocks.get(&(source.id(), block)) {
            Some(&chunk) => chunk,
            None => {
                let arrays = self.columns.iter().map(|column| Ok(source.stored_column(block, column.id)?.cloned()));
                let chunk = self.add(arrays.collect::<Result<_, Corrupt>>()?);
                self.blocks.insert((source.id(), block), chunk);
                chunk
            }
        };
        Ok(Origin { chunk, row: place as u32 })
    }

    pub fn array(&self, origin: Origin, column: usize) -> Option<&ArrayRef> {
        self.chunks[origin.chunk as usize][column].as_ref()
    }

    /// What every row takes in Arrow, NULL or not.
    pub fn fixed_bytes(&self) -> usize {
        let padded = |column: &Column| column.ty.vector_bytes().filter(|_| self.form == Form::Padded);
        self.columns.iter().map(|column| padded(column).unwrap_or(8)).sum()
    }

    /// What a row takes beyond [`Gather::fixed_bytes`].
    pub fn variable_bytes(&self, origin_of: impl Fn(usize) -> Origin) -> usize {
        let span = |offsets: &[i32], rows: Range<usize>| offsets[rows.start] as usize..offsets[rows.end] as usize;
        let cell_bytes = |(place, column): (usize, &Column)| {
            let origin = origin_of(place);
            let (array, row) = (self.array(origin, place)?, origin.row as usize..origin.row as usize + 1);
            Some(match column.ty {
                ColumnType::String | ColumnType::Json => span(array.as_string().value_offsets(), row).len(),
                ColumnType::Binary => span(array.as_binary().value_offsets(), row).len(),
                ColumnType::StringList => {
                    let lists = array.as_list();
                    let elements = span(lists.value_offsets(), row);
                    4 * elements.len() + span(lists.values().as_string().value_offsets(), elements).len()
                }
                ty if self.form == Form::Packed => ty.vector_bytes().filter(|_| array.is_valid(row.start))?,
                _ => 0,
            })
        };
        self.columns.iter().enumerate().filter_map(cell_bytes).sum()
    }

    /// One column of these rows; `None` stands for all NULL.
    pub fn column(&self, column: usize, origins: impl Iterator<Item = Origin>) -> Result<Option<ArrayRef>, ArrowError> {
        let ty = self.columns[column].ty;
        if ty.dimensions().is_some() {
            let cells = Vec::from_iter(origins.map(|at| vectors::cell(self.array(at, column)?, at.row as usize)));
            return cells.iter().any(Option::is_some).then(|| vectors::collect(ty, self.form, &cells)).transpose();
        }
        const UNSEEN: usize = usize::MAX;
        // Each op of a request may add a chunk and ask for a row, which a slot for every chunk would make quadratic.
        let slots = self.chunks.len().min(1024 + 4 * origins.size_hint().0);
        let (mut arrays, mut numbers, mut further) =
            (Vec::<&dyn Array>::new(), vec![UNSEEN; slots], HashMap::default());
        let pick = |origin: Origin| {
            let Some(array) = self.array(origin, column) else { return (UNSEEN, 0) };
            let number =
                numbers.get_mut(origin.chunk as usize).unwrap_or_else(|| further.entry(origin.chunk).or_insert(UNSEEN));
            if *number == UNSEEN {
                *number = arrays.len();
                arrays.push(array.as_ref());
            }
            (*number, origin.row as usize)
        };
        let mut picks: Vec<(usize, usize)> = origins.map(pick).collect();
        let Some(first) = arrays.first() else { return Ok(None) };
        let null;
        if picks.iter().any(|pick| pick.0 == UNSEEN) {
            null = new_null_array(first.data_type(), 1);
            picks.iter_mut().for_each(|pick| pick.0 = pick.0.min(arrays.len()));
            arrays.push(null.as_ref());
        }
        interleave(&arrays, &picks).map(Some)
    }

    /// Cuts `rows` rows into blocks, and hands each to `emit` before it reads the next. Gives the first row of
    /// each block, then `rows`.
    pub fn cut_blocks(
        &mut self,
        rows: usize,
        block_rows: usize,
        mut cells_of: impl FnMut(&mut Self, usize) -> Result<Cells, Corrupt>,
        mut emit: impl FnMut(Range<usize>, Chunk) -> Result<(), StorageError>,
    ) -> Result<Vec<u32>, StorageError> {
        let (mut starts, mut block, mut bytes) = (vec![0], Vec::with_capacity(rows.min(block_rows)), 0);
        let fixed_bytes = self.fixed_bytes();
        for row in 0..rows {
            give_way_at(row);
            let cells = cells_of(self, row)?;
            bytes += fixed_bytes + self.variable_bytes(|column| cells.origin(column));
            block.push(cells);
            if block.len() == block_rows || bytes >= BLOCK_BYTES || row + 1 == rows {
                let column = |column| self.column(column, block.iter().map(|cells| cells.origin(column)));
                emit(row + 1 - block.len()..row + 1, (0..self.columns.len()).map(column).collect::<Result<_, _>>()?)?;
                starts.push(row as u32 + 1);
                block.clear();
                bytes = 0;
            }
        }
        Ok(starts)
    }

    /// A run of the rows, at least one, that have these encoded [`Keys`].
    pub fn run(
        &mut self,
        family: Family,
        keys: Blob,
        block_rows: usize,
        cells_of: impl FnMut(&mut Self, usize) -> Result<Cells, Corrupt>,
    ) -> Result<Source, StorageError> {
        let keys = Keys::open(keys)?;
        let mut blocks = Vec::new();
        let starts = self.cut_blocks(keys.rows(), block_rows, cells_of, |_, block| {
            blocks.push(block);
            Ok(())
        })?;
        Ok(Source::new(family, self.columns.clone(), starts, Blocks::Memory(blocks), keys))
    }
}
