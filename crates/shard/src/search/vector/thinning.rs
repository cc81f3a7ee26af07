//! Keeps hidden rows out of the scan, through a cached copy of a source's codes without them.
//!
//! Invariant: a copy is used only at positions where every visible row is in it. Rows are still
//! masked, so it changes the cost of a search and nothing else.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lockstep_model::{Blob, Position};
use lockstep_vector::Codes;

use super::codes::CodesIndex;
use crate::source::aligned;
use crate::{Part, ReadError, Reader, SideIndex};

/// A copy is worth making once it saves one row in this many.
const WORTHWHILE_SAVING: usize = 16;
const FEWEST_SAVED_ROWS: usize = 256;
/// About as many as it takes to lose the time that a copy costs.
const SEARCHES_BEFORE_FIRST_COPY: u64 = if cfg!(test) { 32 } else { 2048 };

/// A source's codes, as they stay open.
pub(super) struct OpenCodes {
    pub all: Codes,
    /// The searches that would have gained from a fresh copy.
    slowed_searches: AtomicU64,
    /// How many of them make the next copy due.
    copy_at: AtomicU64,
}

/// Codes that hold every visible row, and how many rows they were made from.
#[derive(Clone)]
pub(super) struct Scannable {
    pub codes: Codes,
    pub rows: usize,
    /// The position from which no other row is visible.
    since: Position,
}

impl OpenCodes {
    pub fn new(all: Codes) -> Self {
        Self { all, slowed_searches: AtomicU64::new(0), copy_at: AtomicU64::new(SEARCHES_BEFORE_FIRST_COPY) }
    }

    /// Each copy waits twice as long as the last, so neither steady writes nor evictions make copying a burden.
    fn claims_a_copy(&self, reader: &Reader) -> Result<bool, ReadError> {
        let (slowed, due) = (self.slowed_searches.fetch_add(1, Relaxed) + 1, self.copy_at.load(Relaxed));
        if slowed < due {
            return Ok(false);
        }
        reader.check_unhurried()?;
        Ok(self.copy_at.compare_exchange(due, 2 * slowed, Relaxed, Relaxed).is_ok())
    }
}

/// The smallest codes at hand that serve `part`.
pub(super) fn scannable(reader: &Reader, part: &Part, index: &CodesIndex) -> Result<Scannable, ReadError> {
    let (source, position) = (part.source(), reader.position());
    if !source.sides.has(index.key()) {
        reader.check_unhurried()?;
    }
    let open = source.side(index)?;
    let all = Scannable { codes: open.all.clone(), rows: source.rows(), since: Position::ABSENT };
    let is_wasteful = |rows: usize| rows - part.visible() >= (rows / WORTHWHILE_SAVING).max(FEWEST_SAVED_ROWS);
    if !is_wasteful(all.rows) {
        return Ok(all);
    }
    let key = part.cache_key("thinned codes", index.key().index, &index.key().variant.to_le_bytes());
    let best = match reader.cache().get::<Scannable>(&key) {
        Some(copy) if part.is_served_by_copy_from(copy.since) => Scannable::clone(&copy),
        Some(_) => return Ok(all),
        None => all,
    };
    if !is_wasteful(best.rows) || !part.can_be_thinned() || !open.claims_a_copy(reader)? {
        return Ok(best);
    }
    let visible = part.mask();
    let bytes = Codes::merge(&[&best.codes], &|_, row| visible.contains(row).then_some(row))?;
    let codes = index.codebook()?.open_codes(Blob::in_memory(aligned(&bytes)))?;
    let copy = Scannable { codes, rows: part.visible(), since: position };
    reader.cache().insert(key, Arc::new(copy.clone()), bytes.len());
    Ok(copy)
}
