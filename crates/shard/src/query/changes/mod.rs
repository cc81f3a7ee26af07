//! One shard's part of the change feed.
//!
//! The changes after a place are the rows and tombstones that are visible now and were written after it. No log is
//! kept, and a key that was written many times shows once. `order` finds them by version, and `tombstone` gives a
//! delete its key's columns.
//!
//! Invariant: a write moves its key to the end of the order, past every place that was given out. So pages need no
//! common snapshot, and the last one leaves the copy equal to the shard. But none may be read at an earlier position
//! than the page before, which passed over the rows that were hidden by then.

mod order;
mod tombstone;

use lockstep_model::vectors::Form;
use lockstep_model::{ChangeMark, FeedPlace, Key};

pub use self::order::VersionOrder;
use self::order::{Change, ChangeOrder};
use super::{ChangePage, ChangesRead, Feeds};
use crate::reader::reply_rows;
use crate::source::Family;
use crate::source::gather::{Gather, Origin};
use crate::{ReadError, Reader};

pub fn page(reader: &Reader, request: &ChangesRead) -> Result<ChangePage, ReadError> {
    let mut next = request.since.clone().unwrap_or_else(|| FeedPlace::empty_at(reader.position()));
    reader.view().state.check_followable(&next)?;
    let gather = Gather::new(reader.table().columns.clone(), Form::Padded);
    let mut page = Page { reader, request, gather, changes: Vec::new(), bytes: 0 };
    let is_complete = match &mut next.deletes {
        Some(deletes) => page.fill(&[Family::Tombstones], deletes)? && page.fill(&[Family::Rows], &mut next.given)?,
        None => page.fill(&[Family::Rows, Family::Tombstones], &mut next.given)?,
    };
    page.finish(if is_complete { FeedPlace::at(reader.position()) } else { next }, !is_complete)
}

pub fn feeds(reader: &Reader, proposed: Option<&(String, FeedPlace)>) -> Result<Feeds, ReadError> {
    let view = reader.view();
    proposed.map_or(Ok(()), |(name, place)| view.state.check_feed(name, place))?;
    let places = view.state.retention.feeds.iter().map(|(name, feed)| (name.clone(), feed.place.clone())).collect();
    Ok(Feeds { places, newest_change: view.newest_change() })
}

struct Page<'a> {
    reader: &'a Reader,
    request: &'a ChangesRead,
    gather: Gather,
    /// Each with its row's cells, or `None` for a delete.
    changes: Vec<(Change<'a>, Option<Origin>)>,
    bytes: usize,
}

impl Page<'_> {
    /// Adds the changes after `mark` that fit, and moves it past them. Tells whether those were all.
    fn fill(&mut self, families: &[Family], mark: &mut ChangeMark) -> Result<bool, ReadError> {
        let mut order = ChangeOrder::new(self.reader, families, mark)?;
        let (earlier, fixed_bytes) = (self.changes.len(), self.gather.fixed_bytes());
        while let Some(change) = order.next()? {
            let is_row = change.source.family == Family::Rows;
            let cells = is_row.then(|| self.gather.stored(change.source, change.row)).transpose()?;
            let bytes = fixed_bytes + cells.map_or(change.key.len(), |cells| self.gather.variable_bytes(|_| cells));
            if !self.has_room_for(bytes) {
                if let Some((last, _)) = self.changes[earlier..].last() {
                    *mark = ChangeMark { version: last.version, key: Some(Key(last.key.to_vec())) };
                }
                return Ok(false);
            }
            self.bytes += bytes;
            self.changes.push((change, cells));
        }
        *mark = ChangeMark::after(self.reader.position());
        Ok(true)
    }

    fn has_room_for(&self, bytes: usize) -> bool {
        let ChangesRead { limit, max_bytes, at_least_one, .. } = *self.request;
        self.changes.len() < limit && (self.bytes + bytes <= max_bytes || at_least_one && self.changes.is_empty())
    }

    fn finish(mut self, next: FeedPlace, more: bool) -> Result<ChangePage, ReadError> {
        let (table, changes) = (self.reader.table(), &self.changes);
        let keys = changes.iter().filter(|(_, cells)| cells.is_none()).map(|(change, _)| change.key);
        let chunk = self.gather.add(tombstone::cells(table, keys)?);
        let mut deletes = (0..).map(|row| Origin { chunk, row });
        let cells = Vec::from_iter(changes.iter().filter_map(|(_, cells)| cells.or_else(|| deletes.next())));
        let versions = changes.iter().map(|(change, _)| change.version.0 as i64).collect();
        let rows = reply_rows(&self.gather, &table.columns, &cells, versions)?;
        let deleted = changes.iter().map(|(_, cells)| cells.is_none()).collect();
        Ok(ChangePage { rows, deleted, bytes: self.bytes, next, more })
    }
}
