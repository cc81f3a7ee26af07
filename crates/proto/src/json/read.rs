//! The bodies of reads and of their replies.

use std::collections::BTreeMap;

use arrow_array::RecordBatch;
use lockstep_model::{self as model, Error, ReadOptions, Result, Table};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::write::{RawRow, bound};
use super::{JsonValue, List, Object, Param, Row, RowReader, Rows, Small, Text};

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Consistency {
    Linearizable,
    Local,
}

/// Declares a request with the fields that every read has. `flatten` cannot, while unknown fields are refused.
macro_rules! read_request {
    ($(#[$meta:meta])* $name:ident $(<$life:lifetime>)? { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Debug, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name $(<$life>)? {
            $($fields)*
            /// `local` may lag, and needs no quorum. Default: `linearizable`.
            consistency: Option<Consistency>,
            /// A token: read something at least as new as that write or query.
            after: Option<String>,
            /// A token or a snapshot's name: read exactly then.
            snapshot: Option<String>,
            /// A node's name: read there, for the shards that it holds.
            replica: Option<String>,
        }

        impl $(<$life>)? $name $(<$life>)? {
            fn options(&self) -> ReadOptions {
                let consistency = match self.consistency {
                    Some(Consistency::Local) => model::Consistency::Local,
                    Some(Consistency::Linearizable) | None => model::Consistency::Linearizable,
                };
                let (after, snapshot, replica) = (self.after.clone(), self.snapshot.clone(), self.replica.clone());
                ReadOptions { consistency, after, snapshot, replica }
            }
        }
    };
}

read_request!(GetRequest<'a> {
    #[serde(borrow)]
    keys: List<RawRow<'a>>,
    /// Default: every column.
    #[serde(default)]
    select: Small<Option<Vec<String>>>,
});

read_request!(ContainsRequest<'a> {
    #[serde(borrow)]
    keys: List<RawRow<'a>>,
    /// A token or a snapshot's name: ask whether each key was written or deleted after it.
    since: Option<String>,
});

fn key_batch(keys: &List<RawRow>, table: &Table) -> Result<RecordBatch> {
    let mut reader = RowReader::new(&table.columns);
    for (index, key) in keys.items("keys")?.iter().enumerate() {
        let pushed = reader.push(key.text()).and_then(|()| {
            let stray = reader.last_columns().find(|column| !table.key.contains(&column.id));
            let refuse =
                |name| Error::invalid_argument(format!("column {} is not part of the key", model::quoted(name)));
            stray.map_or(Ok(()), |column| Err(refuse(&column.name)))
        });
        pushed.map_err(|error| error.at(format_args!("key {index}")))?;
    }
    reader.finish()
}

impl GetRequest<'_> {
    pub fn to_model(&self, table: &Table) -> Result<model::GetRequest> {
        let keys = key_batch(&self.keys, table)?;
        Ok(model::GetRequest { keys, select: self.select.0.clone(), options: self.options() })
    }
}

impl ContainsRequest<'_> {
    pub fn to_model(&self, table: &Table) -> Result<model::ContainsRequest> {
        let keys = key_batch(&self.keys, table)?;
        Ok(model::ContainsRequest { keys, since: self.since.clone(), options: self.options() })
    }
}

read_request!(
    /// With both `text` and `vector`, the two rankings are fused by reciprocal rank. Ties always go by key.
    QueryRequest {
        text: Option<Text>,
        vector: Option<Object<VectorQuery>>,
        /// A SQL boolean expression.
        filter: Option<String>,
        #[serde(default)]
        params: BTreeMap<String, Param>,
        #[serde(default)]
        order_by: Vec<Object<OrderBy>>,
        /// Also count the matches.
        #[serde(default)]
        count: bool,
        #[serde(default)]
        facets: Vec<Object<Facet>>,
        highlight: Option<Object<HighlightRequest>>,
        /// Default: every column but vectors.
        select: Option<Vec<String>>,
        /// Default: 10.
        limit: Option<u64>,
        #[serde(default)]
        offset: u64,
        /// The previous page's cursor. The rest of the request must be the same.
        cursor: Option<String>,
        /// Also report the work done in each shard.
        #[serde(default)]
        explain: bool,
    }
);

/// Finds the `k` nearest rows that pass the filter.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct VectorQuery {
    /// May be left out if the table has one vector index.
    column: Option<String>,
    near: Vec<f32>,
    /// Default: the limit, or 100 in a hybrid search.
    k: Option<u64>,
    /// Compare with every row.
    #[serde(default)]
    exact: bool,
    /// Scales the approximate search's candidates. Default: 1.0.
    effort: Option<f64>,
    /// Scales the shortlist that is re-ranked at full precision.
    overfetch: Option<f64>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OrderBy {
    /// A column, a JSON path, `_score` or `_distance`. NULLs are last.
    column: String,
    #[serde(default)]
    descending: bool,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Facet {
    /// A column or a JSON path.
    column: String,
    limit: Option<u64>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HighlightRequest {
    /// Default: those that are searched.
    #[serde(default)]
    columns: Vec<String>,
}

impl From<QueryRequest> for model::QueryRequest {
    fn from(request: QueryRequest) -> Self {
        let vector = |Object(VectorQuery { column, near, k, exact, effort, overfetch })| model::VectorQuery {
            column,
            near,
            k,
            exact,
            effort,
            overfetch,
        };
        let order = |Object(OrderBy { column, descending })| model::OrderBy { column, descending };
        let facet = |Object(Facet { column, limit })| model::Facet { column, limit };
        Self {
            options: request.options(),
            text: request.text.map(|Text(text)| text),
            vector: request.vector.map(vector),
            filter: request.filter,
            params: bound(request.params),
            order_by: request.order_by.into_iter().map(order).collect(),
            count: request.count,
            facets: request.facets.into_iter().map(facet).collect(),
            highlight: request.highlight.map(|Object(highlight)| highlight.columns),
            select: request.select,
            limit: request.limit,
            offset: request.offset,
            cursor: request.cursor,
            explain: request.explain,
        }
    }
}

read_request!(AggregateRequest {
    /// A SQL boolean expression.
    filter: Option<String>,
    #[serde(default)]
    params: BTreeMap<String, Param>,
    /// Aggregate only the rows that match.
    text: Option<Text>,
    #[serde(default)]
    group_by: Vec<String>,
    /// `count(*)`, or `count`, `sum`, `min`, `max` or `avg` of a column, as in `sum(price)`.
    #[serde(default)]
    metrics: Vec<String>,
});

impl From<AggregateRequest> for model::AggregateRequest {
    fn from(request: AggregateRequest) -> Self {
        Self {
            options: request.options(),
            filter: request.filter,
            params: bound(request.params),
            text: request.text.map(|Text(text)| text),
            group_by: request.group_by,
            metrics: request.metrics,
        }
    }
}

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
    /// By column, most frequent first.
    #[serde(skip_serializing_if = "Option::is_none")]
    facets: Option<BTreeMap<&'a str, Vec<FacetCount<'a>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<Plan<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct FacetCount<'a> {
    value: JsonValue<'a>,
    count: u64,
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
    /// The names of the indexes that were used.
    indexes: &'a [String],
}

impl<'a> QueryReply<'a> {
    /// `rows` wraps `reply.rows`.
    pub fn new(reply: &'a model::QueryReply, rows: &'a Rows) -> Self {
        let mut highlights = reply.highlights.iter().flatten();
        let facet = |facet: &'a model::FacetCounts| {
            let counts =
                facet.counts.iter().map(|(value, count)| FacetCount { value: JsonValue(value), count: *count });
            (facet.column.as_str(), counts.collect())
        };
        let shard = |plan: &'a model::ShardPlan| ShardPlan {
            shard: plan.shard.0,
            node: &plan.node,
            limit: plan.limit,
            blocks: plan.work.blocks,
            blocks_read: plan.work.blocks_read,
            rows_read: plan.work.rows_read,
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
pub struct AggregateReply<'a> {
    /// The groups and their metrics, in group order with NULL last.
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
