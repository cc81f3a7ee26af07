//! Answers a [`ShardRead`] from a [`Reader`].
//!
//! Every read starts from a `selector`, which finds the visible rows that pass the filter with the help of
//! `zones` and of `lookup`s in the keys and in each `value_index`. From those rows `key_order` and `top` make
//! pages, `facets` and `aggregate` count, and [`search`](crate::search) ranks. What they sort and count by is a
//! `field`, which a coordinator names with the help of a [`Scope`]. `changes` reads in the order of writing
//! instead, for the change feed.
//!
//! Invariant: zone maps and indexes change what a read costs, never what it answers.

mod aggregate;
mod best;
mod brief;
mod buckets;
mod changes;
mod counts;
mod digest;
mod exact_sum;
mod facets;
mod field;
mod key_order;
mod lookup;
mod matched;
mod metric;
mod places;
mod protocol;
mod rows;
mod scope;
mod search;
mod selector;
#[cfg(test)]
mod tests;
mod top;
mod value_index;
mod zones;

use std::sync::Arc;

use lockstep_filter::Filter;
use lockstep_model::{Error, Key, RowMask};

pub use self::aggregate::{Aggregation, Groups};
use self::changes::VersionOrder;
pub use self::counts::Counts;
pub(crate) use self::matched::Matched;
pub use self::protocol::*;
pub use self::scope::{Resolved, Scope, bind_params};
use self::selector::{Selector, Shortcuts};
use self::value_index::ValueIndex;
use self::zones::ZoneMaps;
use crate::search::text::TextSearch;
use crate::{AnySideIndex, Charge, ReadError, Reader, Reservation, View};

impl Reader {
    pub fn read(&self, read: &ShardRead) -> Result<ShardReply, ReadError> {
        self.read_with(read, Shortcuts::All)
    }

    fn compiled(&self, text: &FilterText) -> Result<Arc<Filter>, Error> {
        self.view().resources.filter(self.table(), &text.sql, &text.params)
    }

    fn read_with(&self, read: &ShardRead, shortcuts: Shortcuts) -> Result<ShardReply, ReadError> {
        let filter = read.filter().map(|text| self.compiled(text)).transpose()?;
        let selector = || Selector::new(self, filter.as_deref(), shortcuts);
        Ok(match read {
            ShardRead::Fetch { keys, columns, highlight, max_bytes } => {
                rows::fetch(self, keys, columns, highlight.as_ref(), *max_bytes)?
            }
            ShardRead::Contains { keys, since } => ShardReply::Flags(rows::contains(self, keys, *since)?),
            ShardRead::Values { keys, targets, ranks } => ShardReply::Values(rows::values(self, keys, targets, ranks)?),
            ShardRead::TextStats(query) => ShardReply::TextStats(TextSearch::new(self, query)?.stats()?),
            ShardRead::FilteredTextStats { text, .. } => {
                ShardReply::TextStats(TextSearch::new(self, text)?.stats_of(&selector()?.resolve()?)?)
            }
            ShardRead::Search(request) => {
                ShardReply::Hits(search::search(self, filter.as_deref(), shortcuts, request)?)
            }
            ShardRead::Aggregate { text, text_stats, aggregation, .. } => {
                let mut selector = selector()?;
                if let Some(query) = text {
                    search::keep_matches_of(&mut selector, query, text_stats.as_ref())?;
                }
                ShardReply::Groups(aggregation.run(&mut selector)?)
            }
            ShardRead::Scan { columns, after, max_bytes, .. } => {
                ShardReply::Chunk(rows::chunk(selector()?, columns, after.as_ref(), *max_bytes)?)
            }
            ShardRead::Census(target) => ShardReply::Census(facets::census(selector()?, target)?),
            ShardRead::Digest => ShardReply::Digest(digest::digest(self)?),
            ShardRead::Changes(request) => ShardReply::Changes(changes::page(self, request)?),
            ShardRead::Feeds { proposed } => ShardReply::Feeds(changes::feeds(self, proposed.as_ref())?),
        })
    }
}

impl ShardRead {
    /// Those of the rows that it names.
    pub fn keys(&self) -> &[Key] {
        match self {
            Self::Fetch { keys, .. } | Self::Contains { keys, .. } | Self::Values { keys, .. } => keys,
            _ => &[],
        }
    }

    /// How its reply is counted, wherever it waits. The other kinds are small, or tell their size first.
    pub fn reply_charge(&self) -> Option<Charge> {
        match self {
            Self::Search(_) | Self::Aggregate { .. } | Self::Values { .. } => Some(Charge::Whole),
            Self::Scan { .. } | Self::Changes(_) => Some(Charge::Capped),
            _ => None,
        }
    }

    fn filter(&self) -> Option<&FilterText> {
        match self {
            Self::Search(search) => search.filter.as_ref(),
            Self::Aggregate { filter, .. } | Self::Scan { filter, .. } => filter.as_ref(),
            Self::FilteredTextStats { filter, .. } => Some(filter),
            _ => None,
        }
    }
}

/// The zone maps, value indexes and order by version that every source of rows should have.
pub(crate) fn side_indexes(view: &View) -> Vec<Box<dyn AnySideIndex>> {
    let Some(table) = view.table() else { return Vec::new() };
    let values = table.indexes.iter().filter_map(|index| ValueIndex::of(table, index));
    let values = values.map(|index| Box::new(index) as Box<dyn AnySideIndex>);
    let order = (!table.level.is_first()).then(|| Box::new(VersionOrder) as _);
    values.chain([Box::new(ZoneMaps) as _]).chain(order).collect()
}

/// For each of the reader's parts, its visible rows that pass `filter`. Builds no index, so that apply may call it.
pub(crate) fn matching_rows(reader: &Reader, filter: &Filter) -> Result<Vec<RowMask>, ReadError> {
    Selector::new(reader, Some(filter), Shortcuts::Built)?.take_matches()
}

/// Counts the bytes that a reply will hold, and refuses to go past the limit or past the query's memory.
struct ReplyBytes {
    bytes: usize,
    /// `None` while replies are merged, which have theirs already.
    reservation: Option<Reservation>,
}

impl ReplyBytes {
    fn of(reader: &Reader) -> Self {
        Self { bytes: 0, reservation: Some(reader.reservation()) }
    }

    #[inline]
    fn add(&mut self, bytes: usize, what: &str) -> Result<(), Error> {
        self.bytes += bytes;
        let most = lockstep_model::limits::REPLY_BYTES;
        if self.bytes > most {
            return Err(Error::too_large(format!("the {what} come to over {} MiB", most >> 20)));
        }
        self.reservation.as_mut().map_or(Ok(()), |reservation| reservation.cover(self.bytes))
    }

    fn remove(&mut self, bytes: usize) {
        self.bytes -= bytes;
    }
}
