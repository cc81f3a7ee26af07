//! The bodies of reads.

use std::collections::BTreeMap;

use arrow_array::RecordBatch;
use lockstep_model::{self as model, Error, ReadOptions, Result, Table};
use schemars::JsonSchema;
use serde::Deserialize;

use super::near::Near;
use super::write::{RawRow, bound};
use super::{List, Object, Param, RowReader, Small, Text};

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
    /// With both `text` and `vector`, the two rankings are fused. Ties always go by key.
    QueryRequest {
        text: Option<Text>,
        vector: Option<Object<VectorQuery>>,
        /// A SQL boolean expression.
        filter: Option<String>,
        #[serde(default)]
        params: BTreeMap<String, Param>,
        /// An expression over columns, `_score` and `_distance`. It becomes `_score`.
        score: Option<String>,
        fusion: Option<Object<Fusion>>,
        #[serde(default)]
        order_by: Vec<Object<OrderBy>>,
        collapse: Option<Object<Collapse>>,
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
    #[serde(default)]
    near: Near,
    /// In place of `near`: the key of the row whose vector is the query. That row is left out.
    like: Option<BTreeMap<String, Param>>,
    /// Default: the limit, or 100 in a hybrid search.
    k: Option<u64>,
    /// Compare with every row.
    #[serde(default)]
    exact: bool,
    /// Scales the approximate search's candidates. Default: 1.0.
    effort: Option<f64>,
    /// Scales the shortlist that is re-ranked at full precision.
    overfetch: Option<f64>,
    /// Drops rows that are further away.
    max_distance: Option<f64>,
}

/// How a hybrid search weighs its two lists. Each weight is 1 by default.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Fusion {
    /// `rrf` adds 1 / (60 + rank), and is the default. `linear` scales each list from its worst row, 0, to its best, 1.
    method: Option<FusionMethod>,
    text: Option<f64>,
    vector: Option<f64>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum FusionMethod {
    Rrf,
    Linear,
}

/// Keeps the best rows of each value, in their places in the order.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Collapse {
    /// A column, a JSON path or an expression.
    column: String,
    /// Default: 1.
    rows: Option<u64>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OrderBy {
    /// A column, a JSON path, `_score`, `_distance` or an expression. NULLs are last.
    column: String,
    #[serde(default)]
    descending: bool,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Facet {
    /// A column, a JSON path or an expression.
    column: String,
    /// Its key in the reply. Default: its column.
    name: Option<String>,
    /// Replaces the request's filter for this facet.
    filter: Option<String>,
    /// Ascending numbers or timestamps. Rows are counted from each up to the next.
    #[serde(default)]
    bounds: Vec<Param>,
    limit: Option<u64>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HighlightRequest {
    /// Default: those that are searched.
    #[serde(default)]
    columns: Vec<String>,
}

fn order(order_by: Vec<Object<OrderBy>>) -> Vec<model::OrderBy> {
    order_by.into_iter().map(|Object(OrderBy { column, descending })| model::OrderBy { column, descending }).collect()
}

impl From<QueryRequest> for model::QueryRequest {
    fn from(request: QueryRequest) -> Self {
        let vector = |Object(VectorQuery { column, near, like, k, exact, effort, overfetch, max_distance })| {
            model::VectorQuery {
                column,
                near: near.0,
                like: like.map(bound),
                k,
                exact,
                effort,
                overfetch,
                max_distance,
            }
        };
        let fusion = |Object(Fusion { method, text, vector })| {
            let method = match method {
                Some(FusionMethod::Linear) => model::FusionMethod::Linear,
                Some(FusionMethod::Rrf) | None => model::FusionMethod::Rrf,
            };
            model::Fusion { method, text, vector }
        };
        let facet = |Object(Facet { column, name, filter, bounds, limit })| {
            let bounds = bounds.into_iter().map(|Param(value)| value).collect();
            model::FacetQuery { column, name, filter, bounds, limit }
        };
        Self {
            options: request.options(),
            text: request.text.map(|Text(text)| text),
            vector: request.vector.map(vector),
            filter: request.filter,
            params: bound(request.params),
            score: request.score,
            fusion: request.fusion.map(fusion),
            order_by: order(request.order_by),
            collapse: request.collapse.map(|Object(Collapse { column, rows })| model::Collapse { column, rows }),
            count: request.count,
            facets: Vec::new(),
            facet_queries: request.facets.into_iter().map(facet).collect(),
            highlight: request.highlight.map(|Object(highlight)| highlight.columns),
            select: request.select,
            limit: request.limit,
            offset: request.offset,
            cursor: request.cursor,
            explain: request.explain,
        }
    }
}

read_request!(QueriesRequest {
    /// At most 64, all answered from one snapshot. None has a cursor.
    queries: Vec<Object<QueryRequest>>,
});

impl From<QueriesRequest> for model::QueryBatch {
    fn from(request: QueriesRequest) -> Self {
        Self { options: request.options(), queries: request.queries.into_iter().map(|query| query.0.into()).collect() }
    }
}

read_request!(AggregateRequest {
    /// A SQL boolean expression.
    filter: Option<String>,
    #[serde(default)]
    params: BTreeMap<String, Param>,
    /// Aggregate only the rows that match.
    text: Option<Text>,
    /// Columns, JSON paths or expressions.
    #[serde(default)]
    group_by: Vec<String>,
    /// `count(*)`, or `count`, `sum`, `min`, `max` or `avg` of a column or expression, as in `count(distinct brand)`.
    #[serde(default)]
    metrics: Vec<String>,
    /// Each names one of `group_by` or `metrics`. Ties go by group.
    #[serde(default)]
    order_by: Vec<Object<OrderBy>>,
    /// The most groups to give.
    limit: Option<u64>,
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
            order_by: order(request.order_by),
            limit: request.limit,
        }
    }
}
