//! Checks a query against a table and resolves its names and defaults. Nothing here asks a shard.

use lockstep_env::{Cost, Env};
use lockstep_filter::Filter;
use lockstep_model::rows::check_vector;
use lockstep_model::{
    Column, ColumnId, ColumnType, DISTANCE_COLUMN, Error, Facet, Index, IndexId, IndexKind, OrderBy, Params,
    QueryRequest, Result, SCORE_COLUMN, ShardId, Table, Target, TextQuery, VERSION_COLUMN, VectorQuery, codec, limits,
    quoted,
};
use lockstep_shard::query::{FilterText, HighlightSpec, Nearest, SortKey, check_facet, check_sortable};
use lockstep_shard::search::text;
use xxhash_rust::xxh3::xxh3_64;

const DEFAULT_LIMIT: u64 = 10;
const DEFAULT_HYBRID_K: u64 = 100;
const DEFAULT_FACET_LIMIT: u64 = 10;
const MAX_SORT_KEYS: usize = 64;
const MAX_FACETS: usize = 64;

/// The rows that a filter can match.
pub(super) struct Selection {
    pub filter: Option<FilterText>,
    pub shards: Vec<ShardId>,
    /// What the names in the filter stand for. A name that is dropped and added again is another column.
    pub columns: Vec<ColumnId>,
}

pub(super) struct Plan {
    pub selection: Selection,
    pub text: Option<TextQuery>,
    /// The rows of `text.statistics`. `selection` lies within them.
    pub statistics: Option<Selection>,
    pub vector: Option<(Nearest, usize)>,
    pub order: Vec<Sort>,
    /// Each facet's target, and how many of its values to give.
    pub facets: Vec<(Target, usize)>,
    pub columns: Vec<Column>,
    pub highlight: Option<HighlightSpec>,
    pub limit: usize,
    pub offset: usize,
    /// A hash of all that decides the rows and their order, which a cursor must match.
    pub identity: u64,
}

#[derive(Clone, serde::Serialize)]
pub(super) struct Sort {
    pub by: SortBy,
    pub descending: bool,
}

#[derive(Clone, serde::Serialize)]
pub(super) enum SortBy {
    Value(Target),
    Score,
    Distance,
}

impl Selection {
    pub fn new(env: &Env, table: &Table, sql: Option<&str>, params: &Params) -> Result<Self> {
        let compiled =
            sql.map(|sql| env.compute(Cost::Filter(sql.len()), || Filter::compile(table, sql, params))).transpose()?;
        Ok(Self {
            filter: sql.map(|sql| FilterText { sql: sql.to_owned(), params: params.clone() }),
            columns: compiled.iter().flat_map(Filter::columns).map(|column| column.id).collect(),
            shards: compiled.and_then(|filter| filter.shards(table)).unwrap_or_else(|| table.shard_ids().collect()),
        })
    }
}

impl Sort {
    pub fn key(&self) -> SortKey {
        let target = match &self.by {
            SortBy::Value(target) => Some(target.clone()),
            SortBy::Score | SortBy::Distance => None,
        };
        SortKey { target, descending: self.descending }
    }
}

impl Plan {
    pub fn new(env: &Env, table: &Table, request: &QueryRequest) -> Result<Self> {
        let limit = request.limit.unwrap_or(DEFAULT_LIMIT);
        at_most_result_rows("limit + offset", limit.saturating_add(request.offset))?;
        if request.order_by.len() > MAX_SORT_KEYS || request.facets.len() > MAX_FACETS {
            return refuse(format!("a query has at most {MAX_SORT_KEYS} order_by columns and {MAX_FACETS} facets"));
        }
        if let Some(query) = &request.text {
            text::check(table, query)?;
        }
        let selection = Selection::new(env, table, request.filter.as_deref(), &request.params)?;
        let statistics = Selection::of_statistics(env, table, request.text.as_ref(), &request.params)?;
        let selection = selection.within(statistics.as_ref());
        let vector = request.vector.as_ref().map(|query| nearest(table, query, request, limit));
        let vector = vector.transpose().map_err(|error| error.at("vector"))?;
        let order = order(table, request).map_err(|error| error.at("order_by"))?;
        let facets = request.facets.iter().map(|one| facet(table, one).map_err(|error| error.at("facets")));
        let searched =
            request.text.as_ref().map(|query| text_indexes(table, &text::searched_columns(query))).transpose()?;
        let highlight = request.highlight.as_ref().map(|columns| highlight(table, columns, request.text.as_ref()));
        let identity = (&selection.filter, &selection.columns, &request.text, searched, &vector, &order);
        Ok(Self {
            identity: xxh3_64(&codec::encode(&identity)),
            selection,
            text: request.text.clone(),
            statistics,
            vector,
            order,
            facets: facets.collect::<Result<_>>()?,
            columns: select(table, request.select.as_deref(), |column| column.ty.dimensions().is_none())?,
            highlight: highlight.transpose().map_err(|error| error.at("highlight"))?,
            limit: limit as usize,
            offset: request.offset as usize,
        })
    }
}

/// The columns that `names` lists, once each, or else those that pass `by_default`.
pub(super) fn select(table: &Table, names: Option<&[String]>, by_default: fn(&Column) -> bool) -> Result<Vec<Column>> {
    let Some(names) = names else {
        return Ok(table.columns.iter().filter(|column| by_default(column)).cloned().collect());
    };
    let mut columns = Vec::new();
    // These three come with a row whenever it has them, so naming them is harmless.
    for name in names.iter().filter(|name| ![VERSION_COLUMN, SCORE_COLUMN, DISTANCE_COLUMN].contains(&name.as_str())) {
        let column = table.column(name).map_err(|error| error.at("select"))?;
        if !columns.contains(column) {
            columns.push(column.clone());
        }
    }
    Ok(columns)
}

fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::invalid_argument(message))
}

fn at_most_result_rows(what: &str, rows: u64) -> Result<usize> {
    if rows > limits::RESULT_ROWS as u64 {
        return refuse(format!("{what} is {rows}, and the most is {}", limits::RESULT_ROWS));
    }
    Ok(rows as usize)
}

fn nearest(table: &Table, query: &VectorQuery, request: &QueryRequest, limit: u64) -> Result<(Nearest, usize)> {
    let index = vector_index(table, query.column.as_deref())?;
    let column = table.column_by_id(index.target.column);
    let (Some(Column { name, ty: ColumnType::Vector { dimensions }, .. }), IndexKind::Vector { metric, .. }) =
        (column, &index.kind)
    else {
        return Err(Error::internal(format!("index {} is not on a vector", quoted(&index.name))));
    };
    if query.near.len() != *dimensions as usize {
        return refuse(format!("near has {} dimensions, and {} has {dimensions}", query.near.len(), quoted(name)));
    }
    check_vector(&query.near, Some(*metric)).map_err(|error| error.at(format_args!("near {}", quoted(name))))?;
    let k = match query.k {
        Some(k) => k,
        None if request.text.is_some() => DEFAULT_HYBRID_K,
        None if request.offset > 0 => return refuse("an offset pages within the k nearest rows, so it needs \"k\""),
        None => limit,
    };
    let factor = |name: &str, value: Option<f64>| match value.unwrap_or(1.0) {
        value if value.is_finite() && value > 0.0 => Ok(value),
        value => refuse(format!("{name} must be above 0, not {value}")),
    };
    let (effort, overfetch) = (factor("effort", query.effort)?, factor("overfetch", query.overfetch)?);
    let nearest = Nearest { index: index.id, near: query.near.clone(), exact: query.exact, effort, overfetch };
    Ok((nearest, at_most_result_rows("k", k)?))
}

fn vector_index<'a>(table: &'a Table, column: Option<&str>) -> Result<&'a Index> {
    let mut indexes = table.indexes.iter().filter(|index| matches!(index.kind, IndexKind::Vector { .. }));
    let Some(name) = column else {
        return match (indexes.next(), indexes.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => refuse("the table has no vector index; add one to search by vector"),
            _ => refuse("the table has several vector indexes; say which \"column\" to search"),
        };
    };
    let id = table.column(name)?.id;
    let found = indexes.find(|index| index.target.column == id);
    found.ok_or_else(|| {
        Error::invalid_argument(format!("column {} has no vector index; add one to search it", quoted(name)))
    })
}

fn order(table: &Table, request: &QueryRequest) -> Result<Vec<Sort>> {
    let (text, vector) = (request.text.is_some(), request.vector.is_some());
    if request.order_by.is_empty() {
        return Ok(match (text, vector) {
            (true, _) => vec![Sort { by: SortBy::Score, descending: true }],
            (false, true) => vec![Sort { by: SortBy::Distance, descending: false }],
            (false, false) => Vec::new(),
        });
    }
    let sorts = request.order_by.iter().map(|OrderBy { column, descending }| {
        let by = match column.as_str() {
            SCORE_COLUMN if text => SortBy::Score,
            SCORE_COLUMN => return refuse("only a text query has a _score"),
            DISTANCE_COLUMN if vector => SortBy::Distance,
            DISTANCE_COLUMN => return refuse("only a vector query has a _distance"),
            name => {
                let target = table.target(name)?;
                check_sortable(table, &target)?;
                SortBy::Value(target)
            }
        };
        Ok(Sort { by, descending: *descending })
    });
    sorts.collect()
}

fn facet(table: &Table, facet: &Facet) -> Result<(Target, usize)> {
    let target = table.target(&facet.column)?;
    check_facet(table, &target)?;
    Ok((target, at_most_result_rows("limit", facet.limit.unwrap_or(DEFAULT_FACET_LIMIT))?))
}

fn highlight(table: &Table, columns: &[String], text: Option<&TextQuery>) -> Result<HighlightSpec> {
    let Some(text) = text else { return refuse("only a text query has matches to highlight") };
    let searched = text::searched_columns(text);
    let indexes = text_indexes(table, if columns.is_empty() { &searched } else { columns })?;
    Ok(HighlightSpec { text: text.clone(), indexes })
}

/// The text indexes of `columns`, or all of them if none is named.
fn text_indexes(table: &Table, columns: &[String]) -> Result<Vec<IndexId>> {
    let all = || table.indexes.iter().filter(|index| matches!(index.kind, IndexKind::Text { .. }));
    let mut targets = Vec::new();
    for name in columns {
        let target = table.target(name)?;
        if all().all(|index| index.target != target) {
            return refuse(format!("{} has no text index", quoted(name)));
        }
        if !targets.contains(&target) {
            targets.push(target);
        }
    }
    Ok(all().filter(|index| targets.is_empty() || targets.contains(&index.target)).map(|index| index.id).collect())
}
