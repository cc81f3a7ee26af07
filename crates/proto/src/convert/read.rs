//! Reads and their replies.

use std::collections::BTreeMap;

use lockstep_model::{
    AggregateReply, AggregateRequest, ContainsRequest, Error, FacetCounts, FacetQuery, Fusion, GetReply, GetRequest,
    Highlight, QueryBatch, QueryReply, QueryRequest, RangeCount, ReadOptions, Result, ScanChunk, ScanRequest, ShardId,
    ShardPlan, TextQuery, Value, VectorQuery, Work, ipc, quoted,
};

use super::write::{model_params, wire_params};
use super::{all, enum_pair, struct_pair, try_all};
use crate::v1;

enum_pair!(Consistency, Linearizable, Local);
enum_pair!(Operator, Or, And);
enum_pair!(FusionMethod, Rrf, Linear);
enum_pair!(TextMode, Bm25, Search);
struct_pair!(OrderBy, OrderBy, column, descending);
struct_pair!(Collapse, Collapse, column, rows);

fn wire_names(names: Option<Vec<String>>) -> Option<v1::ColumnNames> {
    names.map(|names| v1::ColumnNames { names })
}

fn model_names(names: Option<v1::ColumnNames>) -> Option<Vec<String>> {
    names.map(|list| list.names)
}

fn wire_options(options: ReadOptions) -> Option<v1::ReadOptions> {
    let ReadOptions { consistency, after, snapshot, replica } = options;
    Some(v1::ReadOptions { consistency: v1::Consistency::from(consistency).into(), after, snapshot, replica })
}

fn model_options(options: Option<v1::ReadOptions>) -> Result<ReadOptions> {
    let v1::ReadOptions { consistency, after, snapshot, replica } = options.unwrap_or_default();
    let consistency = v1::Consistency::stated("consistency", consistency)?.unwrap_or_default();
    Ok(ReadOptions { consistency, after, snapshot, replica })
}

impl v1::GetRequest {
    pub fn new(table: &str, request: GetRequest) -> Result<Self> {
        Ok(Self {
            table: table.to_owned(),
            keys: ipc::encode(&request.keys)?,
            select: wire_names(request.select),
            options: wire_options(request.options),
        })
    }
}

impl TryFrom<v1::GetRequest> for GetRequest {
    type Error = Error;

    fn try_from(request: v1::GetRequest) -> Result<Self> {
        let options = model_options(request.options)?;
        Ok(Self { keys: ipc::decode(request.keys)?, select: model_names(request.select), options })
    }
}

impl TryFrom<GetReply> for v1::GetResponse {
    type Error = Error;

    fn try_from(reply: GetReply) -> Result<Self> {
        Ok(Self { rows: ipc::encode(&reply.rows)?, found: reply.found })
    }
}

impl TryFrom<v1::GetResponse> for GetReply {
    type Error = Error;

    fn try_from(reply: v1::GetResponse) -> Result<Self> {
        Ok(Self { rows: ipc::decode(reply.rows)?, found: reply.found })
    }
}

impl v1::ContainsRequest {
    pub fn new(table: &str, request: ContainsRequest) -> Result<Self> {
        let (keys, options) = (ipc::encode(&request.keys)?, wire_options(request.options));
        Ok(Self { table: table.to_owned(), keys, since: request.since, options })
    }
}

impl TryFrom<v1::ContainsRequest> for ContainsRequest {
    type Error = Error;

    fn try_from(request: v1::ContainsRequest) -> Result<Self> {
        Ok(Self { keys: ipc::decode(request.keys)?, since: request.since, options: model_options(request.options)? })
    }
}

impl From<TextQuery> for v1::TextQuery {
    fn from(text: TextQuery) -> Self {
        Self {
            query: text.query,
            columns: text.columns,
            operator: v1::Operator::from(text.operator).into(),
            weights: text.weights,
            prefix: text.prefix,
            mode: v1::TextMode::from(text.mode).into(),
            typos: text.typos,
            must: all(text.must),
            should: all(text.should),
            must_not: all(text.must_not),
            minimum_should_match: text.minimum_should_match,
            boost: text.boost,
            statistics: text.statistics,
        }
    }
}

impl TryFrom<v1::TextQuery> for TextQuery {
    type Error = Error;

    fn try_from(text: v1::TextQuery) -> Result<Self> {
        Ok(Self {
            query: text.query,
            columns: text.columns,
            operator: v1::Operator::stated("operator", text.operator)?.unwrap_or_default(),
            weights: text.weights,
            prefix: text.prefix,
            mode: v1::TextMode::stated("mode", text.mode)?.unwrap_or_default(),
            typos: text.typos,
            must: try_all(text.must)?,
            should: try_all(text.should)?,
            must_not: try_all(text.must_not)?,
            minimum_should_match: text.minimum_should_match,
            boost: text.boost,
            statistics: text.statistics,
        })
    }
}

impl From<VectorQuery> for v1::VectorQuery {
    fn from(VectorQuery { column, near, k, exact, effort, overfetch, like, max_distance }: VectorQuery) -> Self {
        Self { column, near, k, exact, effort, overfetch, like: wire_params(like.unwrap_or_default()), max_distance }
    }
}

impl TryFrom<v1::VectorQuery> for VectorQuery {
    type Error = Error;

    fn try_from(query: v1::VectorQuery) -> Result<Self> {
        let v1::VectorQuery { column, near, k, exact, effort, overfetch, like, max_distance } = query;
        let like = Some(model_params(like)?).filter(|key| !key.is_empty());
        Ok(Self { column, near, k, exact, effort, overfetch, like, max_distance })
    }
}

impl From<Fusion> for v1::Fusion {
    fn from(Fusion { method, text, vector }: Fusion) -> Self {
        Self { method: v1::FusionMethod::from(method).into(), text, vector }
    }
}

impl TryFrom<v1::Fusion> for Fusion {
    type Error = Error;

    fn try_from(v1::Fusion { method, text, vector }: v1::Fusion) -> Result<Self> {
        Ok(Self { method: v1::FusionMethod::stated("fusion method", method)?.unwrap_or_default(), text, vector })
    }
}

impl From<FacetQuery> for v1::Facet {
    fn from(FacetQuery { column, name, filter, bounds, limit }: FacetQuery) -> Self {
        Self { column, name, filter, bounds: all(bounds), limit }
    }
}

impl TryFrom<v1::Facet> for FacetQuery {
    type Error = Error;

    fn try_from(v1::Facet { column, name, filter, bounds, limit }: v1::Facet) -> Result<Self> {
        Ok(Self { column, name, filter, bounds: try_all(bounds)?, limit })
    }
}

impl v1::QueriesRequest {
    pub fn new(table: &str, batch: QueryBatch) -> Self {
        let queries = batch.queries.into_iter().map(|query| v1::QueryRequest::new("", query)).collect();
        Self { table: table.to_owned(), queries, options: wire_options(batch.options) }
    }
}

impl TryFrom<v1::QueriesRequest> for QueryBatch {
    type Error = Error;

    fn try_from(request: v1::QueriesRequest) -> Result<Self> {
        if let Some(table) = request.queries.iter().map(|query| &query.table).find(|table| !table.is_empty()) {
            let cause = format!("a query names the table {}; name it once, beside the queries", quoted(table));
            return Err(Error::invalid_argument(cause));
        }
        Ok(Self { queries: try_all(request.queries)?, options: model_options(request.options)? })
    }
}

impl TryFrom<Vec<QueryReply>> for v1::QueriesResponse {
    type Error = Error;

    fn try_from(replies: Vec<QueryReply>) -> Result<Self> {
        Ok(Self { results: try_all(replies)? })
    }
}

impl v1::QueryRequest {
    pub fn new(table: &str, request: QueryRequest) -> Self {
        Self {
            table: table.to_owned(),
            text: request.text.map(Into::into),
            vector: request.vector.map(Into::into),
            filter: request.filter,
            params: wire_params(request.params),
            score: request.score,
            fusion: request.fusion.map(Into::into),
            order_by: all(request.order_by),
            collapse: request.collapse.map(Into::into),
            count: request.count,
            facets: request
                .facets
                .into_iter()
                .map(FacetQuery::from)
                .chain(request.facet_queries)
                .map(Into::into)
                .collect(),
            highlight: wire_names(request.highlight),
            select: wire_names(request.select),
            limit: request.limit,
            offset: request.offset,
            cursor: request.cursor,
            explain: request.explain,
            options: wire_options(request.options),
        }
    }
}

impl TryFrom<v1::QueryRequest> for QueryRequest {
    type Error = Error;

    fn try_from(request: v1::QueryRequest) -> Result<Self> {
        Ok(Self {
            text: request.text.map(TryInto::try_into).transpose()?,
            vector: request.vector.map(TryInto::try_into).transpose()?,
            filter: request.filter,
            params: model_params(request.params)?,
            score: request.score,
            fusion: request.fusion.map(TryInto::try_into).transpose()?,
            order_by: all(request.order_by),
            collapse: request.collapse.map(Into::into),
            count: request.count,
            facets: Vec::new(),
            facet_queries: try_all(request.facets)?,
            highlight: model_names(request.highlight),
            select: model_names(request.select),
            limit: request.limit,
            offset: request.offset,
            cursor: request.cursor,
            explain: request.explain,
            options: model_options(request.options)?,
        })
    }
}

impl TryFrom<QueryReply> for v1::QueryResponse {
    type Error = Error;

    fn try_from(reply: QueryReply) -> Result<Self> {
        Ok(Self {
            rows: ipc::encode(&reply.rows)?,
            snapshot: reply.snapshot,
            cursor: reply.cursor,
            total: reply.total,
            facets: all(reply.facets),
            highlights: reply.highlights.map(|rows| v1::Highlights { rows: all(rows) }),
            plan: reply.plan.map(|shards| v1::Plan { shards: all(shards) }),
        })
    }
}

impl TryFrom<v1::QueryResponse> for QueryReply {
    type Error = Error;

    fn try_from(reply: v1::QueryResponse) -> Result<Self> {
        Ok(Self {
            rows: ipc::decode(reply.rows)?,
            snapshot: reply.snapshot,
            cursor: reply.cursor,
            total: reply.total,
            facets: try_all(reply.facets)?,
            highlights: reply.highlights.map(|highlights| all(highlights.rows)),
            plan: reply.plan.map(|plan| all(plan.shards)),
        })
    }
}

impl From<FacetCounts> for v1::FacetCounts {
    fn from(facet: FacetCounts) -> Self {
        let counts = facet.counts.into_iter().map(|(value, count)| v1::FacetCount { value: Some(value.into()), count });
        let range =
            |RangeCount { from, to, count }| v1::RangeCount { from: Some(from.into()), to: Some(to.into()), count };
        let ranges = facet.ranges.into_iter().map(range).collect();
        Self { column: facet.column, counts: counts.collect(), name: facet.name, ranges }
    }
}

impl TryFrom<v1::FacetCounts> for FacetCounts {
    type Error = Error;

    fn try_from(facet: v1::FacetCounts) -> Result<Self> {
        let value = |value: Option<v1::Value>| Value::try_from(value.unwrap_or_default());
        let counts = facet.counts.into_iter().map(|one| Ok((value(one.value)?, one.count)));
        let range = |v1::RangeCount { from, to, count }| Ok(RangeCount { from: value(from)?, to: value(to)?, count });
        Ok(Self {
            // A server of the first release gives no name.
            name: if facet.name.is_empty() { facet.column.clone() } else { facet.name },
            column: facet.column,
            counts: counts.collect::<Result<_>>()?,
            ranges: facet.ranges.into_iter().map(range).collect::<Result<_>>()?,
        })
    }
}

impl From<BTreeMap<String, Highlight>> for v1::RowHighlights {
    fn from(row: BTreeMap<String, Highlight>) -> Self {
        let convert = |(column, Highlight { text, matches })| {
            let matches = matches.into_iter().map(|(start, end)| v1::Match { start, end }).collect();
            (column, v1::Highlight { text, matches })
        };
        Self { columns: row.into_iter().map(convert).collect() }
    }
}

impl From<v1::RowHighlights> for BTreeMap<String, Highlight> {
    fn from(row: v1::RowHighlights) -> Self {
        let convert = |(column, v1::Highlight { text, matches })| {
            (column, Highlight { text, matches: matches.iter().map(|range| (range.start, range.end)).collect() })
        };
        row.columns.into_iter().map(convert).collect()
    }
}

impl From<ShardPlan> for v1::ShardPlan {
    fn from(ShardPlan { shard, node, limit, work }: ShardPlan) -> Self {
        let Work { blocks, blocks_read, rows_read, indexes, cells_visited, rows_reranked } = work;
        Self { shard: shard.0, node, limit, blocks, blocks_read, rows_read, indexes, cells_visited, rows_reranked }
    }
}

impl From<v1::ShardPlan> for ShardPlan {
    fn from(
        v1::ShardPlan { shard, node, limit, blocks, blocks_read, rows_read, indexes, cells_visited, rows_reranked }: v1::ShardPlan,
    ) -> Self {
        Self {
            shard: ShardId(shard),
            node,
            limit,
            work: Work { blocks, blocks_read, rows_read, indexes, cells_visited, rows_reranked },
        }
    }
}

impl v1::AggregateRequest {
    pub fn new(table: &str, request: AggregateRequest) -> Self {
        Self {
            table: table.to_owned(),
            filter: request.filter,
            params: wire_params(request.params),
            text: request.text.map(Into::into),
            group_by: request.group_by,
            metrics: request.metrics,
            order_by: all(request.order_by),
            limit: request.limit,
            options: wire_options(request.options),
        }
    }
}

impl TryFrom<v1::AggregateRequest> for AggregateRequest {
    type Error = Error;

    fn try_from(request: v1::AggregateRequest) -> Result<Self> {
        Ok(Self {
            filter: request.filter,
            params: model_params(request.params)?,
            text: request.text.map(TryInto::try_into).transpose()?,
            group_by: request.group_by,
            metrics: request.metrics,
            order_by: all(request.order_by),
            limit: request.limit,
            options: model_options(request.options)?,
        })
    }
}

impl TryFrom<AggregateReply> for v1::AggregateResponse {
    type Error = Error;

    fn try_from(reply: AggregateReply) -> Result<Self> {
        Ok(Self { rows: ipc::encode(&reply.rows)?, snapshot: reply.snapshot })
    }
}

impl TryFrom<v1::AggregateResponse> for AggregateReply {
    type Error = Error;

    fn try_from(reply: v1::AggregateResponse) -> Result<Self> {
        Ok(Self { rows: ipc::decode(reply.rows)?, snapshot: reply.snapshot })
    }
}

impl v1::ScanRequest {
    pub fn new(table: &str, request: ScanRequest) -> Self {
        Self {
            table: table.to_owned(),
            filter: request.filter,
            params: wire_params(request.params),
            select: wire_names(request.select),
            cursor: request.cursor,
            options: wire_options(request.options),
        }
    }
}

impl TryFrom<v1::ScanRequest> for ScanRequest {
    type Error = Error;

    fn try_from(request: v1::ScanRequest) -> Result<Self> {
        Ok(Self {
            filter: request.filter,
            params: model_params(request.params)?,
            select: model_names(request.select),
            cursor: request.cursor,
            options: model_options(request.options)?,
        })
    }
}

impl TryFrom<ScanChunk> for v1::ScanResponse {
    type Error = Error;

    fn try_from(chunk: ScanChunk) -> Result<Self> {
        Ok(Self { rows: ipc::encode(&chunk.rows)?, snapshot: chunk.snapshot, cursor: chunk.cursor })
    }
}

impl TryFrom<v1::ScanResponse> for ScanChunk {
    type Error = Error;

    fn try_from(chunk: v1::ScanResponse) -> Result<Self> {
        Ok(Self { rows: ipc::decode(chunk.rows)?, snapshot: chunk.snapshot, cursor: chunk.cursor })
    }
}
