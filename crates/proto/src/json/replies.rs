//! The bodies of the replies to reads.

use std::collections::BTreeMap;

use lockstep_model as model;
use schemars::JsonSchema;
use serde::Serialize;

use super::{JsonValue, Row, Rows};

#[derive(Serialize, JsonSchema)]
pub struct GetReply<'a> {
    /// One for each key; null if it is absent.
    rows: Vec<Option<Row<'a>>>,
}

impl<'a> GetReply<'a> {
    /// `rows` wraps `reply.rows`.
    pub fn new(reply: &model::GetReply, rows: &'a Rows) -> Self {
        let mut rows = rows.iter();
        Self { rows: reply.found.iter().map(|&found| if found { rows.next() } else { None }).collect() }
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct ContainsReply {
    /// One for each key.
    contains: Vec<bool>,
}

impl From<Vec<bool>> for ContainsReply {
    fn from(contains: Vec<bool>) -> Self {
        Self { contains }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct QueryReply<'a> {
    rows: Vec<Row<'a>>,
    /// A token for the state that was read.
    snapshot: &'a str,
    /// Null once nothing is left.
    cursor: Option<&'a str>,
    /// The exact number of matches, if `count` was set.
    #[serde(skip_serializing_if = "Option::is_none")]
    total: Option<u64>,
    /// By name: values with the most frequent first, or ranges in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    facets: Option<BTreeMap<&'a str, Vec<FacetCount<'a>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<Plan<'a>>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum FacetCount<'a> {
    Value {
        value: JsonValue<'a>,
        count: u64,
    },
    /// The rows with `from ≤ value < to`. The last range's `to` is null.
    Range {
        from: JsonValue<'a>,
        to: JsonValue<'a>,
        count: u64,
    },
}

impl<'a> FacetCount<'a> {
    pub fn all(facet: &'a model::FacetCounts) -> Vec<Self> {
        let values = facet.counts.iter().map(|(value, count)| Self::Value { value: JsonValue(value), count: *count });
        let range = |range: &'a model::RangeCount| Self::Range {
            from: JsonValue(&range.from),
            to: JsonValue(&range.to),
            count: range.count,
        };
        values.chain(facet.ranges.iter().map(range)).collect()
    }
}

#[derive(Serialize, JsonSchema)]
struct Plan<'a> {
    /// The shards that were asked.
    shards: Vec<ShardPlan<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct ShardPlan<'a> {
    shard: u32,
    node: &'a str,
    /// The limit that was pushed into the shard.
    limit: Option<u64>,
    /// A block is the unit of pruning.
    blocks: u64,
    blocks_read: u64,
    rows_read: u64,
    /// The cells of its codebook that an approximate vector search visited.
    cells_visited: u64,
    /// The rows that such a search then measured at full precision.
    rows_reranked: u64,
    /// The names of the indexes that were used.
    indexes: &'a [String],
}

impl<'a> QueryReply<'a> {
    /// `rows` wraps `reply.rows`.
    pub fn new(reply: &'a model::QueryReply, rows: &'a Rows) -> Self {
        let mut highlights = reply.highlights.iter().flatten();
        let facet = |facet: &'a model::FacetCounts| (facet.name.as_str(), FacetCount::all(facet));
        let shard = |plan: &'a model::ShardPlan| ShardPlan {
            shard: plan.shard.0,
            node: &plan.node,
            limit: plan.limit,
            blocks: plan.work.blocks,
            blocks_read: plan.work.blocks_read,
            rows_read: plan.work.rows_read,
            cells_visited: plan.work.cells_visited,
            rows_reranked: plan.work.rows_reranked,
            indexes: &plan.work.indexes,
        };
        Self {
            rows: rows.iter().map(|row| row.with_highlights(highlights.next())).collect(),
            snapshot: &reply.snapshot,
            cursor: reply.cursor.as_deref(),
            total: reply.total,
            facets: (!reply.facets.is_empty()).then(|| reply.facets.iter().map(facet).collect()),
            plan: reply.plan.as_ref().map(|shards| Plan { shards: shards.iter().map(shard).collect() }),
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct QueriesReply<'a> {
    /// One for each query.
    results: Vec<QueryReply<'a>>,
}

impl<'a> QueriesReply<'a> {
    /// `rows` wraps the rows of each of `replies`.
    pub fn new(replies: &'a [model::QueryReply], rows: &'a [Rows]) -> Self {
        Self { results: replies.iter().zip(rows).map(|(reply, rows)| QueryReply::new(reply, rows)).collect() }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct AggregateReply<'a> {
    /// The groups and their metrics. Without `order_by`, in group order with NULL last.
    rows: Vec<Row<'a>>,
    /// A token for the state that was read.
    snapshot: &'a str,
}

impl<'a> AggregateReply<'a> {
    /// `rows` wraps `reply.rows`.
    pub fn new(reply: &'a model::AggregateReply, rows: &'a Rows) -> Self {
        Self { rows: rows.iter().collect(), snapshot: &reply.snapshot }
    }
}
