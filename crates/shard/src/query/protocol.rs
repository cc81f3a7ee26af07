//! What a coordinator may ask of one shard at one position, and what it gets back.
//!
//! Invariant: every reply but [`Work`] and [`Feeds`] depends only on the rows and tombstones visible at that position.
//! Rows are named by key, never by where a replica stores them, so each step of a query may go to another replica.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use arrow_array::RecordBatch;
use lockstep_model::{
    ColumnId, FeedPlace, Highlight, IndexId, Key, Params, Position, Target, TextQuery, Value, Work, ipc,
};
use serde::{Deserialize, Serialize};

use super::aggregate::{Aggregation, Groups};
use super::counts::Counts;
use crate::search::text::TextStats;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ShardRead {
    /// The rows of these keys. Gives [`ShardReply::Rows`].
    Fetch {
        keys: Vec<Key>,
        columns: Vec<ColumnId>,
        highlight: Option<HighlightSpec>,
        /// Rows that come to more give [`ShardReply::RowBytes`] instead. The first release ignores it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        max_bytes: Option<usize>,
    },
    /// Whether each key is visible or, with `since`, was written or deleted after it. Gives [`ShardReply::Flags`].
    Contains { keys: Vec<Key>, since: Option<Position> },
    /// For each key, which must be visible, its value at each target. Gives [`ShardReply::Values`].
    Values {
        keys: Vec<Key>,
        targets: Vec<Operand>,
        /// Each key's [`Ranks`](lockstep_filter::Ranks), if an expression may need them.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        ranks: Vec<[Option<f64>; 3]>,
    },
    /// This shard's share of BM25's statistics. Gives [`ShardReply::TextStats`].
    TextStats(TextQuery),
    /// The same, of the rows that pass a filter.
    FilteredTextStats { filter: FilterText, text: TextQuery },
    /// Gives [`ShardReply::Hits`].
    Search(Box<Search>),
    /// Gives [`ShardReply::Groups`].
    Aggregate {
        filter: Option<FilterText>,
        text: Option<TextQuery>,
        /// As in [`Ranking::Text`], but only if the statistics decide which rows match.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        text_stats: Option<TextStats>,
        aggregation: Aggregation,
    },
    /// The next matching rows in key order, about `max_bytes` of them but at least one. Gives [`ShardReply::Chunk`].
    Scan { filter: Option<FilterText>, columns: Vec<ColumnId>, after: Option<Key>, max_bytes: usize },
    /// How many visible rows hold each kind of value at a JSON path. Gives [`ShardReply::Census`].
    Census(Target),
    /// A hash of the visible rows, their versions and the lasting tombstones. Gives [`ShardReply::Digest`].
    Digest,
    /// The next changes for a consumer. Gives [`ShardReply::Changes`].
    Changes(ChangesRead),
    /// The named feeds, or the reason why a `proposed` one could not be recorded. Gives [`ShardReply::Feeds`].
    Feeds { proposed: Option<(String, FeedPlace)> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ShardReply {
    Rows(Rows),
    Flags(Vec<bool>),
    Values(Vec<Vec<Value>>),
    TextStats(TextStats),
    Hits(Hits),
    Groups(Groups),
    Chunk(Chunk),
    Census(Census),
    Digest(Digest),
    Changes(ChangePage),
    Feeds(Feeds),
    RowBytes(usize),
}

impl ShardReply {
    /// About what it takes in memory, if that can be much.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Rows(Rows { rows, .. }) | Self::Chunk(Chunk { rows, .. }) => row_bytes(rows),
            Self::Flags(flags) => flags.len(),
            Self::Values(rows) => rows.iter().flatten().map(Value::bytes).sum(),
            Self::Hits(hits) => hits.bytes(),
            Self::Groups(groups) => groups.bytes,
            Self::Changes(page) => page.bytes,
            Self::TextStats(_) | Self::Census(_) | Self::Digest(_) | Self::Feeds(_) | Self::RowBytes(_) => 0,
        }
    }
}

/// A filter or an expression as the user wrote it. Each shard compiles it against the coordinator's schema version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FilterText {
    pub sql: String,
    pub params: Params,
}

/// What rows are sorted, grouped or counted by. It has no tag, since the first release sends a bare [`Target`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Operand {
    Stored(Target),
    Computed(FilterText),
    /// The number of the last bound that each value reaches.
    Ranges {
        of: Box<Operand>,
        bounds: Vec<Value>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HighlightSpec {
    pub text: TextQuery,
    /// Text indexes; the reply names each as [`Table::target_name`](lockstep_model::Table::target_name) does.
    pub indexes: Vec<IndexId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rows {
    /// One for each key.
    pub found: Vec<bool>,
    /// A row for each key that was found, in order: the columns as `Column::field` makes them, then `_version`.
    #[serde(with = "ipc::field")]
    pub rows: RecordBatch,
    /// One for each of `rows`, if asked for.
    pub highlights: Vec<BTreeMap<String, Highlight>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Search {
    pub filter: Option<FilterText>,
    pub ranking: Ranking,
    /// The order of the hits, before the key. Empty for key order; by default `_score` descending for
    /// text; always the distance ascending for a vector.
    pub order: Vec<SortKey>,
    /// Only hits that come after this one.
    pub after: Option<Hit>,
    pub limit: usize,
    /// Count all the matches, whatever `after` and `limit` say. Never set for a vector.
    pub count: bool,
    /// Count the values of all the matches, a list under each distinct element. Never set for a vector.
    pub facets: Vec<Operand>,
    /// What each match scores, in place of what the ranking gives it. Never set for a vector.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score: Option<Operand>,
    /// Never set for a vector, nor with `after`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collapse: Option<Collapse>,
    /// A replica on another node may send these rows along, which saves a round trip.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub page: Option<PageFetch>,
}

/// A [`ShardRead::Fetch`] whose keys are yet to be found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PageFetch {
    /// Places among the hits.
    pub places: Range<usize>,
    pub columns: Vec<ColumnId>,
    pub highlight: Option<HighlightSpec>,
    pub max_bytes: usize,
}

impl PageFetch {
    pub fn keys(places: Range<usize>, hits: &[Hit]) -> Vec<Key> {
        hits.iter().take(places.end).skip(places.start).map(|hit| hit.key.clone()).collect()
    }

    /// `None` if the page is empty.
    pub fn fetch(&self, hits: &[Hit]) -> Option<ShardRead> {
        let Self { places, columns, highlight, max_bytes } = self.clone();
        let keys = Self::keys(places, hits);
        (!keys.is_empty()).then_some(ShardRead::Fetch { keys, columns, highlight, max_bytes: Some(max_bytes) })
    }
}

impl Search {
    /// One hit more than the page tells whether there is another page.
    pub(super) fn lookahead(&self) -> usize {
        self.limit.saturating_add(1)
    }

    /// Whether the hits are a text query's best by its own score, so that the rest need not be scored.
    pub(super) fn is_by_text_score(&self) -> bool {
        self.order == [SortKey { target: None, descending: true }] && self.score.is_none() && self.collapse.is_none()
    }
}

/// Only the first `rows` of each value are hits. Each hit's rank ends with its value, after those of the sort keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collapse {
    pub by: Operand,
    pub rows: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Ranking {
    #[default]
    None,
    /// `stats` is the sum over every shard of the table; `None` if this is its only shard.
    Text {
        query: TextQuery,
        stats: Option<TextStats>,
    },
    Vector(Nearest),
}

/// The `limit` nearest rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nearest {
    pub index: IndexId,
    pub near: Vec<f32>,
    pub exact: bool,
    pub effort: f64,
    pub overfetch: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SortKey {
    /// `None` for the score or distance.
    pub target: Option<Operand>,
    pub descending: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hit {
    pub key: Key,
    /// One for each sort key.
    pub rank: Vec<Value>,
    /// The score or distance, if ranked.
    pub score: Option<f64>,
}

impl Hit {
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + self.key.0.len() + self.rank.iter().map(Value::bytes).sum::<usize>()
    }

    /// The order of a page: by rank, NULLs last, then by key.
    pub fn cmp_by(&self, other: &Self, order: &[SortKey]) -> Ordering {
        let mut columns =
            self.rank.iter().zip(&other.rank).zip(order).map(|((a, b), by)| a.cmp_directed(b, by.descending));
        columns.find(|ordering| ordering.is_ne()).unwrap_or_else(|| self.key.cmp(&other.key))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hits {
    /// The first `limit`, in order.
    pub hits: Vec<Hit>,
    /// Whether a scan or text search has a match beyond `hits`.
    pub more: bool,
    pub total: u64,
    /// For each facet, every value but NULL with its count.
    pub facets: Vec<Counts>,
    /// If a collapsed search is counted: the matches of each value, NULL included.
    #[serde(default, skip_serializing_if = "Counts::is_empty")]
    pub groups: Counts,
    pub work: Work,
    /// The rows of [`Search::page`], if they were sent along.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub page: Option<Box<Rows>>,
}

impl Hits {
    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        let counts = self.facets.iter().chain([&self.groups]).map(Counts::bytes);
        let page = self.page.as_ref().map(|page| row_bytes(&page.rows));
        self.hits.iter().map(Hit::bytes).chain(counts).chain(page).sum()
    }
}

/// What `rows` take in memory, or a bound on that if it is little.
pub fn row_bytes(rows: &RecordBatch) -> usize {
    const LITTLE: usize = 128 << 10;
    // This is quick. But arrays that were decoded from one message each report all of it.
    match rows.get_array_memory_size() {
        bound @ ..=LITTLE => bound,
        bound => {
            let used = rows.columns().iter().map(|array| array.to_data().get_slice_memory_size());
            used.sum::<Result<_, _>>().unwrap_or(bound)
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    /// One for each of `rows`, ascending.
    pub keys: Vec<Key>,
    /// Laid out as [`Rows::rows`].
    #[serde(with = "ipc::field")]
    pub rows: RecordBatch,
    /// No matching row comes after these.
    pub last: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    pub bools: u64,
    pub ints: u64,
    pub floats: u64,
    pub strings: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub rows: u64,
    pub hash: u128,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangesRead {
    /// `None` for a copy that starts empty.
    pub since: Option<FeedPlace>,
    /// With 0, the reply only tells whether there is a change.
    pub limit: usize,
    pub max_bytes: usize,
    /// The first change is given even if it is larger than `max_bytes`.
    pub at_least_one: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangePage {
    /// One for each change, laid out as [`Rows::rows`] with every column. A delete is NULL outside its key.
    #[serde(with = "ipc::field")]
    pub rows: RecordBatch,
    pub deleted: Vec<bool>,
    /// What the changes count against `max_bytes`.
    pub bytes: usize,
    /// Unless there is `more`, this is the position that was read.
    pub next: FeedPlace,
    pub more: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Feeds {
    pub places: BTreeMap<String, FeedPlace>,
    /// The version of the shard's newest row or tombstone.
    pub newest_change: Position,
}

/// How far a named feed is behind one shard. Both are zero if it has every change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeedLag {
    pub entries: u64,
    /// About how old the first change is that it lacks.
    pub time: Duration,
}
