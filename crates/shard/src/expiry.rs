//! Finds the rows whose time has passed, at a cost that follows their number and not the table's size.
//!
//! Each source keeps a queue of the rows that expire next: a sixteenth of its rows, by time and then by key. One pass
//! over the column fills it when it is first asked for, and again once most of it has been hidden.
//!
//! Invariant: a queue has every row of its source that is not hidden and comes before its last. A hidden row never
//! returns, so it can leave the queue for good. Queues therefore serve only the newest position, never a past one.

use std::collections::VecDeque;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::TimestampMicrosecondType;
use lockstep_model::{ColumnId, Corrupt, Position};
use parking_lot::Mutex;

use crate::source::Family;
use crate::{Source, View};

/// A queue holds one in this many of its source's rows, and at least `SHORTEST_QUEUE` of them.
const QUEUED_SHARE: usize = 16;
const SHORTEST_QUEUE: usize = if cfg!(test) { 2 } else { 1024 };
/// A position by which every hide so far has happened.
const NEWEST: Position = Position(u64::MAX);

/// A row's time, and the row. A source is sorted by key, so these sort by time and then by key.
type Due = (i64, u32);

#[derive(Default)]
pub struct ExpiryQueue(Mutex<Option<Queue>>);

struct Queue {
    column: ColumnId,
    rows: VecDeque<Due>,
    /// Whether the source has no other rows that expire.
    is_complete: bool,
}

impl View {
    /// The earliest time at which a row expires. It may already leave out rows that a later entry has replaced.
    pub fn next_expiry(&self) -> Result<Option<i64>, Corrupt> {
        let column = self.table().and_then(|table| table.expires);
        let Some(column) = column.filter(|_| !self.is_dropped() && !self.is_split()) else { return Ok(None) };
        let mut firsts = Vec::with_capacity(self.sources.len());
        for source in &self.sources {
            firsts.extend(source.due(column, i64::MAX, 1)?);
        }
        Ok(firsts.into_iter().map(|(time, _)| time).min())
    }
}

impl Source {
    /// The first `most` rows that are not hidden, and whose time in `column` is at or before `before`.
    pub(crate) fn due(&self, column: ColumnId, before: i64, most: usize) -> Result<Vec<Due>, Corrupt> {
        if self.family == Family::Tombstones || self.hides.counts(NEWEST).hidden == self.rows() {
            return Ok(Vec::new());
        }
        let mut queue = self.sides.expiry.0.lock();
        loop {
            let known = queue.as_mut().filter(|queue| queue.column == column);
            if let Some(due) = known.and_then(|queue| queue.due(self, before, most)) {
                return Ok(due);
            }
            let length = (self.rows() / QUEUED_SHARE).max(SHORTEST_QUEUE).max(2 * most);
            *queue = Some(Queue::fill(self, column, length)?);
        }
    }
}

impl Queue {
    /// The first `length` rows that are not hidden. It never holds more than twice as many.
    fn fill(source: &Source, column: ColumnId, length: usize) -> Result<Self, Corrupt> {
        let visible = source.hides.mask(source.hides.counts(NEWEST).recent);
        let (mut rows, mut first_left_out) = (Vec::<Due>::new(), None);
        let shorten = |rows: &mut Vec<Due>, first_left_out: &mut Option<Due>| {
            if rows.len() > length {
                *first_left_out = Some(*rows.select_nth_unstable(length).1);
                rows.truncate(length);
            }
        };
        for block in 0..source.blocks() {
            let stored = source.stored_column(block, column)?;
            let Some(times) = stored.and_then(|array| array.as_primitive_opt::<TimestampMicrosecondType>()) else {
                continue;
            };
            let span = source.block_rows(block);
            for row in visible.rows_in(span.clone()) {
                let place = (row - span.start) as usize;
                let due = (times.value(place), row);
                if times.is_valid(place) && first_left_out.is_none_or(|left_out| due < left_out) {
                    rows.push(due);
                    if rows.len() == 2 * length {
                        shorten(&mut rows, &mut first_left_out);
                    }
                }
            }
        }
        shorten(&mut rows, &mut first_left_out);
        rows.sort_unstable();
        rows.shrink_to_fit();
        Ok(Self { column, rows: rows.into(), is_complete: first_left_out.is_none() })
    }

    /// As [`Source::due`]; `None` if the answer reaches past the end of the queue.
    fn due(&mut self, source: &Source, before: i64, most: usize) -> Option<Vec<Due>> {
        let mut due = Vec::new();
        while due.len() < most
            && let Some(next) = self.rows.pop_front_if(|(time, _)| *time <= before)
        {
            if !source.hides.is_hidden(next.1, NEWEST) {
                due.push(next);
            }
        }
        let is_whole = due.len() == most || self.is_complete || !self.rows.is_empty();
        // They stay until they are hidden, since the caller may only be looking.
        due.iter().rev().for_each(|&row| self.rows.push_front(row));
        is_whole.then_some(due)
    }
}
