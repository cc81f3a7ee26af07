//! Checks a query against a table and resolves its names and defaults. Nothing here asks a shard.

use lockstep_env::Cost;
use lockstep_filter::Rank;
use lockstep_model::{
    Column, DISTANCE_COLUMN, Error, FeatureLevel, Fusion, IndexId, IndexKind, OrderBy, QueryRequest, Result,
    SCORE_COLUMN, Table, TextQuery, VERSION_COLUMN, codec, limits,
};
use lockstep_shard::query::{Collapse, HighlightSpec, Operand, Scope, SortKey};
use lockstep_shard::search::text;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::attempt::Attempt;
use super::facets::FacetPlan;
use super::nearest::{VectorPlan, check_fusion};
use super::selection::Selection;

const DEFAULT_LIMIT: u64 = 10;
const MAX_SORT_KEYS: usize = 64;
const MAX_FACETS: usize = 64;

pub(super) struct Plan {
    pub selection: Selection,
    pub text: Option<TextQuery>,
    /// The rows of `text.statistics`. `selection` lies within them.
    pub statistics: Option<Selection>,
    pub vector: Option<VectorPlan>,
    pub fusion: Option<Fusion>,
    pub score: Option<Operand>,
    pub order: Vec<Sort>,
    pub collapse: Option<Collapse>,
    pub facets: Vec<FacetPlan>,
    pub columns: Vec<Column>,
    /// The columns that follow `_version` in the reply.
    pub ranks: Vec<Rank>,
    pub highlight: Option<HighlightSpec>,
    pub limit: usize,
    pub offset: usize,
    /// What `now()` stands for, if the request uses it.
    pub now: Option<i64>,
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
    Value(Operand),
    Score,
    Distance,
}

impl Sort {
    pub const BY_SCORE: Self = Self { by: SortBy::Score, descending: true };
    pub const BY_DISTANCE: Self = Self { by: SortBy::Distance, descending: false };

    pub fn key(&self) -> SortKey {
        let target = match &self.by {
            SortBy::Value(target) => Some(target.clone()),
            SortBy::Score | SortBy::Distance => None,
        };
        SortKey { target, descending: self.descending }
    }
}

impl Plan {
    pub fn new(attempt: &Attempt, request: &QueryRequest, now: i64) -> Result<Self> {
        let QueryRequest { text, filter, score, order_by, collapse, facets, facet_queries, .. } = request;
        let texts = (filter.iter().chain(score).chain(collapse.iter().map(|collapse| &collapse.column)))
            .chain(text.iter().flat_map(|text| &text.statistics))
            .chain(order_by.iter().map(|by| &by.column).chain(facets.iter().map(|facet| &facet.column)))
            .chain(facet_queries.iter().flat_map(|facet| facet.filter.iter().chain([&facet.column])));
        let cost = Cost::Filter(texts.map(String::len).sum());
        attempt.env().compute(cost, || Self::in_scope(&mut attempt.scope(&request.params, now), request))
    }

    fn in_scope(scope: &mut Scope<'_>, request: &QueryRequest) -> Result<Self> {
        let (table, limit) = (scope.table, request.limit.unwrap_or(DEFAULT_LIMIT));
        at_most_result_rows("limit + offset", limit.saturating_add(request.offset))?;
        if request.order_by.len() > MAX_SORT_KEYS || request.facets.len() + request.facet_queries.len() > MAX_FACETS {
            return refuse(format!("a query has at most {MAX_SORT_KEYS} order_by columns and {MAX_FACETS} facets"));
        }
        if let Some(query) = &request.text {
            text::check(table, query)?;
        }
        let selection = Selection::new(scope, request.filter.as_deref())?;
        let statistics = Selection::of_statistics(scope, request.text.as_ref())?;
        let selection = selection.within(statistics.as_ref());
        let vector = request.vector.as_ref().map(|query| VectorPlan::new(table, query, request, limit));
        let vector = vector.transpose().map_err(|error| error.at("vector"))?;
        request
            .fusion
            .iter()
            .try_for_each(|fusion| check_fusion(fusion, request))
            .map_err(|error| error.at("fusion"))?;
        let score = request.score.as_ref().map(|sql| scope.expression(sql, &searched_ranks(request))?.numeric());
        let score = score.transpose().map_err(|error| error.at("score"))?.map(|score| score.operand);
        let order = order(scope, request).map_err(|error| error.at("order_by"))?;
        let collapse = request.collapse.as_ref().map(|asked| collapse(scope, asked));
        let collapse = collapse.transpose().map_err(|error| error.at("collapse"))?;
        let searched =
            request.text.as_ref().map(|query| text_indexes(table, &text::searched_columns(query))).transpose()?;
        let highlight = request.highlight.as_ref().map(|columns| highlight(table, columns, request.text.as_ref()));
        let nearest = vector.as_ref().map(|vector| (&vector.nearest, vector.k));
        let identity = (&selection.filter, &selection.columns, &request.text, searched, nearest, &order);
        let mut identity = xxh3_64(&codec::encode(&identity));
        // Hashed apart, so that a request which the first release knows keeps the hash that its cursors have.
        let (like, max_distance) =
            vector.as_ref().map_or((None, None), |vector| (vector.like.as_ref(), vector.max_distance));
        let newer = (like, max_distance, request.fusion, &score, &collapse, &scope.columns[..]);
        if !matches!(newer, (None, None, None, None, None, [])) {
            identity = xxh3_64_with_seed(&codec::encode(&newer), identity);
        }
        Ok(Self {
            identity,
            selection,
            text: request.text.clone(),
            vector,
            fusion: request.fusion,
            score,
            order,
            collapse,
            facets: FacetPlan::all(scope, request, statistics.as_ref()).map_err(|error| error.at("facets"))?,
            statistics,
            now: scope.now,
            ranks: replied_ranks(request),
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
    // These come with a row whenever it has them, so naming them is harmless.
    let is_given = |name: &str| name == VERSION_COLUMN || Rank::ALL.iter().any(|rank| rank.name() == name);
    for name in names.iter().filter(|name| !is_given(name)) {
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

/// What the search gives each row, before any `score`.
fn searched_ranks(request: &QueryRequest) -> Vec<Rank> {
    match (&request.text, &request.vector) {
        (Some(_), Some(_)) => Rank::ALL.into(),
        (Some(_), None) => vec![Rank::Score],
        (None, Some(_)) => vec![Rank::Distance],
        (None, None) => Vec::new(),
    }
}

fn replied_ranks(request: &QueryRequest) -> Vec<Rank> {
    let is_replied = |rank: &Rank| match rank {
        Rank::Score => request.text.is_some() || request.score.is_some(),
        Rank::TextScore => request.fusion.is_some(),
        Rank::Distance => request.vector.is_some() && (request.text.is_none() || request.fusion.is_some()),
    };
    Rank::ALL.into_iter().filter(is_replied).collect()
}

fn order(scope: &mut Scope<'_>, request: &QueryRequest) -> Result<Vec<Sort>> {
    let mut ranks = searched_ranks(request);
    ranks.extend(request.score.as_ref().map(|_| Rank::Score));
    let (scored, vector) = (ranks.contains(&Rank::Score), request.vector.is_some());
    if request.order_by.is_empty() {
        return Ok(match (scored, vector) {
            (true, _) => vec![Sort::BY_SCORE],
            (false, true) => vec![Sort::BY_DISTANCE],
            (false, false) => Vec::new(),
        });
    }
    let sorts = request.order_by.iter().map(|OrderBy { column, descending }| {
        let by = match column.as_str() {
            SCORE_COLUMN if scored => SortBy::Score,
            SCORE_COLUMN => return refuse("only a text query, or one with a \"score\", has a _score"),
            DISTANCE_COLUMN if vector => SortBy::Distance,
            DISTANCE_COLUMN => return refuse("only a vector query has a _distance"),
            text => SortBy::Value(scope.operand(text, &ranks)?.sortable()?.operand),
        };
        Ok(Sort { by, descending: *descending })
    });
    sorts.collect()
}

fn collapse(scope: &mut Scope<'_>, asked: &lockstep_model::Collapse) -> Result<Collapse> {
    scope.table.level.allow(FeatureLevel::SECOND, "it")?;
    match at_most_result_rows("rows", asked.rows.unwrap_or(1))? {
        0 => refuse("rows must be at least 1"),
        rows => Ok(Collapse { by: scope.operand(&asked.column, &[])?.sortable()?.operand, rows }),
    }
}

fn highlight(table: &Table, columns: &[String], text: Option<&TextQuery>) -> Result<HighlightSpec> {
    let Some(text) = text else { return refuse("only a text query has matches to highlight") };
    let searched = text::searched_columns(text);
    let indexes = text_indexes(table, if columns.is_empty() { &searched } else { columns })?;
    Ok(HighlightSpec { text: text.clone(), indexes })
}

/// The text indexes of `columns`, or all of them if none is named.
fn text_indexes(table: &Table, columns: &[String]) -> Result<Vec<IndexId>> {
    let named = columns.iter().map(|name| Ok(table.text_index(name)?.id)).collect::<Result<Vec<_>>>()?;
    let all = table.indexes.iter().filter(|index| matches!(index.kind, IndexKind::Text { .. }));
    Ok(all.map(|index| index.id).filter(|id| named.is_empty() || named.contains(id)).collect())
}
