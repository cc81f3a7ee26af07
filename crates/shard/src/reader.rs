//! A shard at one position: each source, masked down to the rows visible there.
//!
//! Invariant: what a reader shows never changes, whatever is applied, flushed or compacted while it lives.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use arrow_array::{ArrayRef, Int64Array, RecordBatch, new_null_array};
use arrow_schema::{DataType, Field, Schema};
use lockstep_model::vectors::Form;
use lockstep_model::{Column, Corrupt, Error, IndexId, Position, RowMask, Table, VERSION_COLUMN, limits};

use crate::parsed_text::LastParsed;
use crate::resources::Cache;
use crate::source::Family;
use crate::source::gather::{Gather, Origin};
use crate::source::keys::HashedKey;
use crate::{CacheKey, QueryMemory, ReadError, Reservation, Source, StoredCodebook, View};

/// Undoing more hides than this for a mask of the past is worth a place in the cache.
const CACHED_CORRECTION: usize = 1024;

/// Stops a read from another thread.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Clone)]
pub struct Reader {
    view: Arc<View>,
    table: Arc<Table>,
    position: Position,
    parts: Arc<[Part]>,
    cancel: Cancel,
    memory: Option<QueryMemory>,
    hurried: bool,
    pub(crate) last_parsed: LastParsed,
}

/// A row among a reader's parts. Replicas differ, so it never leaves the reader and never breaks a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowAddress {
    pub part: u32,
    pub row: u32,
}

/// One source at one position.
pub struct Part {
    source: Arc<Source>,
    position: Position,
    /// How many of the source's recent hides have happened by `position`.
    hides: usize,
    visible: usize,
    mask: OnceLock<Arc<RowMask>>,
}

/// How the visible rows of a source differ between two positions. In no order.
#[derive(Debug, Default)]
pub struct Changes {
    pub appeared: Vec<u32>,
    pub vanished: Vec<u32>,
}

impl Reader {
    pub(crate) fn new(view: Arc<View>, table: Arc<Table>, position: Position) -> Result<Self, Corrupt> {
        let parts = Part::all(&view, Family::Rows, position)?.into();
        Ok(Self {
            view,
            table,
            position,
            parts,
            cancel: Cancel::default(),
            memory: None,
            hurried: false,
            last_parsed: LastParsed::default(),
        })
    }

    #[must_use]
    pub fn with_cancel(mut self, cancel: Cancel) -> Self {
        self.cancel = cancel;
        self
    }

    /// Without this, each read counts as a query of its own.
    #[must_use]
    pub fn with_memory(mut self, memory: QueryMemory) -> Self {
        self.memory = Some(memory);
        self
    }

    pub(crate) fn reservation(&self) -> Reservation {
        self.memory.as_ref().map_or_else(|| self.view.resources.query_memory().reservation(), QueryMemory::reservation)
    }

    /// A reader that gives up, as if cancelled, where a read would begin long work.
    #[must_use]
    pub(crate) fn hurried(mut self) -> Self {
        self.hurried = true;
        self
    }

    pub fn position(&self) -> Position {
        self.position
    }

    /// The current schema, whatever the position.
    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// The number of visible rows.
    pub fn rows(&self) -> u64 {
        self.parts.iter().map(|part| part.visible as u64).sum()
    }

    /// The codebook that was active at this position.
    pub fn codebook(&self, index: IndexId) -> Option<&Arc<StoredCodebook>> {
        self.view.state.codebooks.active_at(index, self.position)
    }

    /// The sources that have a visible row, in no order.
    pub(crate) fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// The blocks of rows that the replica holds, visible or not.
    pub(crate) fn stored_blocks(&self) -> u64 {
        self.view
            .sources
            .iter()
            .filter(|source| source.family == Family::Rows)
            .map(|source| source.blocks() as u64)
            .sum()
    }

    /// Long loops call this once for each block or so.
    pub(crate) fn check_cancelled(&self) -> Result<(), ReadError> {
        if self.cancel.is_cancelled() { Err(ReadError::Cancelled) } else { Ok(()) }
    }

    /// Comes before work that may take more than about a millisecond.
    pub(crate) fn check_unhurried(&self) -> Result<(), ReadError> {
        if self.hurried { Err(ReadError::Cancelled) } else { Ok(()) }
    }

    /// The view that it was opened from, which may be later than its position.
    pub(crate) fn view(&self) -> &View {
        &self.view
    }

    /// The node's cache.
    pub(crate) fn cache(&self) -> &Cache {
        &self.view.resources.cache
    }

    pub(crate) fn source(&self, address: RowAddress) -> &Source {
        &self.parts[address.part as usize].source
    }

    pub(crate) fn key(&self, address: RowAddress) -> Result<&[u8], Corrupt> {
        self.source(address).key(address.row)
    }

    /// The visible row of an encoded key.
    pub(crate) fn find(&self, key: &[u8]) -> Result<Option<RowAddress>, Corrupt> {
        let key = HashedKey::new(key);
        for (number, part) in self.parts.iter().enumerate().rev() {
            if let Some(row) = part.source.find(key, self.position)? {
                return Ok(Some(RowAddress { part: number as u32, row }));
            }
        }
        Ok(None)
    }

    /// Whether `key` was written or deleted after `since`, and by this position.
    pub(crate) fn changed_since(&self, key: &[u8], since: Position) -> Result<bool, ReadError> {
        self.view.check_readable(since)?;
        let key = HashedKey::new(key);
        // Any row or tombstone from that stretch proves a change, and the last of them is still stored.
        for source in self.view.sources.iter().filter(|source| *source.keys.versions().end() > since) {
            if let Some(row) = source.keys.newest(key, self.position)?
                && source.version(row)? > since
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The tombstones that stay for good, each with a key, a version and the sequence column. None without one.
    pub(crate) fn lasting_tombstones(&self) -> Result<Vec<Part>, Corrupt> {
        match self.table.sequence {
            Some(_) => Part::all(&self.view, Family::Tombstones, self.position),
            None => Ok(Vec::new()),
        }
    }

    /// These rows in this order: `columns` as [`Column::field`] makes them, then `_version` as `Int64`.
    /// More than [`limits::REPLY_BYTES`] is `too_large`.
    pub(crate) fn gather(&self, rows: &[RowAddress], columns: &[Column]) -> Result<RecordBatch, ReadError> {
        self.locate(rows, columns.to_vec())?.copy()
    }

    /// The first half of [`Self::gather`], which tells the rows' size without reading their cells.
    pub(crate) fn locate(&self, rows: &[RowAddress], columns: Vec<Column>) -> Result<Located, ReadError> {
        let mut gather = Gather::new(columns.clone(), Form::Padded);
        let (mut cells, mut versions, mut bytes) = (Vec::with_capacity(rows.len()), Vec::with_capacity(rows.len()), 0);
        let fixed_bytes = gather.fixed_bytes();
        for &address in rows {
            self.check_cancelled()?;
            let cell = gather.stored(self.source(address), address.row)?;
            bytes += fixed_bytes + gather.variable_bytes(|_| cell);
            if bytes > limits::REPLY_BYTES {
                let most = limits::REPLY_BYTES >> 20;
                let message = format!("the rows come to over {most} MiB; ask for fewer rows or columns");
                return Err(Error::too_large(message).into());
            }
            cells.push(cell);
            versions.push(self.source(address).version(address.row)?.0 as i64);
        }
        Ok(Located { gather, columns, cells, versions, bytes })
    }
}

pub(crate) struct Located {
    gather: Gather,
    columns: Vec<Column>,
    cells: Vec<Origin>,
    versions: Vec<i64>,
    pub bytes: usize,
}

impl Located {
    pub fn copy(self) -> Result<RecordBatch, ReadError> {
        reply_rows(&self.gather, &self.columns, &self.cells, self.versions)
    }
}

/// Rows as [`Reader::gather`] lays them out, from a `gather` of these columns.
pub(crate) fn reply_rows(
    gather: &Gather,
    columns: &[Column],
    cells: &[Origin],
    versions: Vec<i64>,
) -> Result<RecordBatch, ReadError> {
    let mut arrays = Vec::<ArrayRef>::with_capacity(columns.len() + 1);
    for (place, column) in columns.iter().enumerate() {
        let array = gather.column(place, cells.iter().copied())?;
        arrays.push(array.unwrap_or_else(|| new_null_array(&column.ty.data_type(), cells.len())));
    }
    arrays.push(Arc::new(Int64Array::from(versions)));
    let fields = columns.iter().map(Column::field).chain([Field::new(VERSION_COLUMN, DataType::Int64, false)]);
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), arrays)?)
}

impl Part {
    fn all(view: &View, family: Family, position: Position) -> Result<Vec<Self>, Corrupt> {
        let mut parts = Vec::with_capacity(view.sources.len());
        for source in &view.sources {
            if source.family == family && *source.keys.versions().start() <= position {
                parts.extend(Self::new(source, position, &view.resources.cache)?);
            }
        }
        Ok(parts)
    }

    /// `None` if no row is visible, as in a history generation at the present.
    fn new(source: &Arc<Source>, position: Position, cache: &Cache) -> Result<Option<Self>, Corrupt> {
        let counts = source.hides.counts(position);
        let mut visible = source.rows() - counts.hidden;
        if visible == 0 {
            return Ok(None);
        }
        let mask = OnceLock::new();
        let newest = *source.keys.versions().end();
        if newest > position || counts.later > CACHED_CORRECTION {
            let detail = [position.min(newest).0, counts.recent as u64].map(u64::to_le_bytes).concat();
            let key = CacheKey { source: source.id(), kind: "mask", detail };
            let past = match cache.get::<(Arc<RowMask>, usize)>(&key) {
                Some(past) => past,
                None => {
                    let mut past = source.hides.mask(counts.recent);
                    for row in source.keys.written_in(position, newest)? {
                        Arc::make_mut(&mut past).remove(row);
                    }
                    let count = past.count();
                    let past = Arc::new((past, count));
                    cache.insert(key, past.clone(), source.rows() / 8);
                    past
                }
            };
            visible = past.1;
            mask.get_or_init(|| past.0.clone());
        }
        Ok((visible > 0).then(|| Self { source: source.clone(), position, hides: counts.recent, visible, mask }))
    }

    /// Names something of this source, for one index, in the node's cache.
    pub fn cache_key(&self, kind: &'static str, index: IndexId, name: &[u8]) -> CacheKey {
        CacheKey { source: self.source.id(), kind, detail: [&index.0.to_le_bytes(), name].concat() }
    }

    /// Whether a copy of the rows that are visible here would serve every later position too: no other is yet to appear.
    pub fn can_be_thinned(&self) -> bool {
        *self.source.keys.versions().end() <= self.position
    }

    /// Whether such a copy, made at `since`, has every row that is visible here.
    pub fn is_served_by_copy_from(&self, since: Position) -> bool {
        since <= self.position
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// The number of visible rows. Never 0.
    pub fn visible(&self) -> usize {
        self.visible
    }

    /// The visible rows. Cached in the source, and advanced by the rows hidden since it was last asked for.
    pub fn mask(&self) -> &Arc<RowMask> {
        self.mask.get_or_init(|| self.source.hides.mask(self.hides))
    }

    /// What to correct in a statistic that a reader at `other`, earlier or later, took of this same source.
    /// It costs only the hides in between, unless the source has rows newer than one of the two positions.
    pub fn changes_from(&self, other: Position) -> Result<Changes, Corrupt> {
        let (early, late) = (other.min(self.position), other.max(self.position));
        let mut vanished: Vec<u32> = self.source.hides.between(early, late).iter().map(|hide| hide.row).collect();
        let mut appeared = self.source.keys.written_in(early, late)?;
        if !appeared.is_empty() {
            let written = RowMask::from_rows(self.source.rows(), appeared.iter().copied());
            vanished.retain(|&row| !written.contains(row));
            let unhidden = self.source.hides.mask(self.source.hides.counts(late).recent);
            appeared.retain(|&row| unhidden.contains(row));
        }
        Ok(match other <= self.position {
            true => Changes { appeared, vanished },
            false => Changes { appeared: vanished, vanished: appeared },
        })
    }
}
