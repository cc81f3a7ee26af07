//! Reads as a user sends them, and what comes back. Rows are Arrow batches whose fields are made by
//! [`ColumnType::field`](crate::ColumnType::field), so a reply describes itself.

use std::collections::BTreeMap;

use arrow_array::RecordBatch;
use serde::{Deserialize, Serialize};

use crate::{Params, ShardId, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Consistency {
    #[default]
    Linearizable,
    /// May lag, and needs no quorum.
    Local,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReadOptions {
    pub consistency: Consistency,
    /// A token: read something at least as new.
    pub after: Option<String>,
    /// A token or a snapshot's name: read exactly then.
    pub snapshot: Option<String>,
    /// A node's name: read there, for the shards that it holds.
    pub replica: Option<String>,
}

#[derive(Clone, Debug)]
pub struct GetRequest {
    /// The key columns, by name.
    pub keys: RecordBatch,
    /// Default: every column.
    pub select: Option<Vec<String>>,
    pub options: ReadOptions,
}

#[derive(Clone, Debug)]
pub struct GetReply {
    /// One for each key.
    pub found: Vec<bool>,
    /// One row for each key that was found, in order: the columns, then `_version`.
    pub rows: RecordBatch,
}

#[derive(Clone, Debug)]
pub struct ContainsRequest {
    pub keys: RecordBatch,
    /// A token or a snapshot's name: ask whether each key was written or deleted after it.
    pub since: Option<String>,
    pub options: ReadOptions,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueryRequest {
    pub text: Option<TextQuery>,
    pub vector: Option<VectorQuery>,
    pub filter: Option<String>,
    pub params: Params,
    /// An expression over columns, `_score` and `_distance`. It becomes `_score`.
    pub score: Option<String>,
    pub fusion: Option<Fusion>,
    pub order_by: Vec<OrderBy>,
    pub collapse: Option<Collapse>,
    pub count: bool,
    pub facets: Vec<Facet>,
    /// Facets with more to say than a column and a limit. In the reply they follow `facets`.
    pub facet_queries: Vec<FacetQuery>,
    /// The columns to highlight; an empty list means those that are searched.
    pub highlight: Option<Vec<String>>,
    /// Default: every column but vectors.
    pub select: Option<Vec<String>>,
    pub limit: Option<u64>,
    pub offset: u64,
    pub cursor: Option<String>,
    pub explain: bool,
    pub options: ReadOptions,
}

/// Either a `query` with its options, or the lists `must`, `should` and `must_not`.
// A field that the first release lacked is left out when it has its default, so that cursors and peers see the same bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TextQuery {
    pub query: String,
    /// Columns or JSON paths; empty means all that have a text index.
    pub columns: Vec<String>,
    pub operator: Operator,
    pub weights: BTreeMap<String, f64>,
    pub prefix: bool,
    #[serde(default, skip_serializing_if = "TextMode::is_default")]
    pub mode: TextMode,
    /// Whether words may have typos, or be run together or apart. Default: in [`TextMode::Search`] they may.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub typos: Option<bool>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub must: Vec<TextQuery>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub should: Vec<TextQuery>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub must_not: Vec<TextQuery>,
    /// Default: 0 if there is a `must`, else 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub minimum_should_match: Option<u32>,
    /// Multiplies the score.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boost: Option<f64>,
    /// A filter, with the request's `params`. Only its rows match, and they are scored as if there were no others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub statistics: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TextMode {
    /// The words as they are, ranked by BM25.
    #[default]
    Bm25,
    /// For what a person types into a box: exact matches first, typos, `-word` and `+word`.
    Search,
}

impl TextMode {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operator {
    #[default]
    Or,
    And,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct VectorQuery {
    /// May be left out when the table has one vector index.
    pub column: Option<String>,
    pub near: Vec<f32>,
    pub k: Option<u64>,
    pub exact: bool,
    pub effort: Option<f64>,
    pub overfetch: Option<f64>,
    /// In place of `near`: the key of the row whose vector is the query. That row is left out.
    pub like: Option<BTreeMap<String, Value>>,
    /// Drops rows that are further away.
    pub max_distance: Option<f64>,
}

/// How a hybrid search weighs its two lists. Each weight is 1 by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Fusion {
    pub method: FusionMethod,
    pub text: Option<f64>,
    pub vector: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum FusionMethod {
    /// Reciprocal rank fusion: 1 / (60 + rank).
    #[default]
    Rrf,
    /// Each list is scaled from its worst row, 0, to its best, 1.
    Linear,
}

/// Keeps the best rows of each value, in their places in the order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Collapse {
    /// A column, a JSON path or an expression.
    pub column: String,
    /// Default: 1.
    pub rows: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct OrderBy {
    /// A column, a JSON path, `_score`, `_distance` or an expression.
    pub column: String,
    pub descending: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Facet {
    pub column: String,
    pub limit: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FacetQuery {
    /// A column, a JSON path or an expression.
    pub column: String,
    /// Its name in the reply. Default: `column`.
    pub name: Option<String>,
    /// Replaces the request's filter for this facet.
    pub filter: Option<String>,
    /// Ascending. If there are any, rows are counted from each up to the next.
    pub bounds: Vec<Value>,
    pub limit: Option<u64>,
}

impl From<Facet> for FacetQuery {
    fn from(Facet { column, limit }: Facet) -> Self {
        Self { column, limit, ..Self::default() }
    }
}

/// Queries that are answered from one snapshot.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueryBatch {
    /// None has a cursor, or options that differ from another's.
    pub queries: Vec<QueryRequest>,
    pub options: ReadOptions,
}

#[derive(Clone, Debug)]
pub struct QueryReply {
    /// The selected columns, `_version` (int64), then those of `_score`, `_text_score` and `_distance` (float64)
    /// that the query gives.
    pub rows: RecordBatch,
    /// If asked for, one for each row: column name to snippet.
    pub highlights: Option<Vec<BTreeMap<String, Highlight>>>,
    pub snapshot: String,
    pub cursor: Option<String>,
    pub total: Option<u64>,
    /// In the order that they were asked for.
    pub facets: Vec<FacetCounts>,
    pub plan: Option<Vec<ShardPlan>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Highlight {
    pub text: String,
    /// `[start, end)` in code points of `text`.
    pub matches: Vec<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FacetCounts {
    pub column: String,
    /// Most frequent first; ties by value. NULL is not counted.
    pub counts: Vec<(Value, u64)>,
    /// The facet's name, which is its column unless it was given one.
    pub name: String,
    /// In place of `counts`, one for each of a facet's bounds.
    pub ranges: Vec<RangeCount>,
}

/// The rows with `from ≤ value < to`.
#[derive(Clone, Debug, PartialEq)]
pub struct RangeCount {
    pub from: Value,
    /// NULL for the last range.
    pub to: Value,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ShardPlan {
    pub shard: ShardId,
    pub node: String,
    pub limit: Option<u64>,
    pub work: Work,
}

/// What one shard did for a read. Counted, never estimated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub blocks: u64,
    pub blocks_read: u64,
    pub rows_read: u64,
    /// The names of the indexes that were used.
    pub indexes: Vec<String>,
    /// The cells of its codebook that an approximate vector search visited.
    #[serde(default)]
    pub cells_visited: u64,
    /// The rows that such a search then measured at full precision.
    #[serde(default)]
    pub rows_reranked: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AggregateRequest {
    pub filter: Option<String>,
    pub params: Params,
    pub text: Option<TextQuery>,
    pub group_by: Vec<String>,
    /// Such as `count(*)`, `count(distinct brand)` or `sum(price * stock)`.
    pub metrics: Vec<String>,
    /// Each names one of `group_by` or `metrics`. Ties go by group.
    pub order_by: Vec<OrderBy>,
    /// The most groups to give.
    pub limit: Option<u64>,
    pub options: ReadOptions,
}

#[derive(Clone, Debug)]
pub struct AggregateReply {
    /// The groups, then the metrics, named as in the request.
    pub rows: RecordBatch,
    pub snapshot: String,
}

/// Every matching row of one snapshot, in key order, as a stream.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScanRequest {
    pub filter: Option<String>,
    pub params: Params,
    /// Default: every column.
    pub select: Option<Vec<String>>,
    /// A chunk's `cursor`: go on after that chunk, in its snapshot, through any node.
    pub cursor: Option<String>,
    pub options: ReadOptions,
}

/// A scan gives at least one chunk, so that its schema is known.
#[derive(Clone, Debug)]
pub struct ScanChunk {
    /// The selected columns, then `_version`.
    pub rows: RecordBatch,
    pub snapshot: String,
    /// `None` in the last chunk.
    pub cursor: Option<String>,
}
