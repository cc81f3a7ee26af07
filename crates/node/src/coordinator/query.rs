//! Runs a query: ranks on every shard, merges by (rank, key), and fetches columns for the winners only.
//!
//! Invariant: ranks are values that no layout can change and ties go by key, so the merged page is the
//! one that a single shard holding every row would give.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{Float64Array, RecordBatch};
use arrow_schema::Schema;
use lockstep_model::{
    ColumnType, DISTANCE_COLUMN, Error, FacetCounts, Key, QueryReply, QueryRequest, Result, SCORE_COLUMN, ShardId,
    ShardPlan, TextQuery, Value, Work,
};
use lockstep_shard::query::{Hit, Hits, Ranking, Search, ShardRead, SortKey};

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::plan::{Plan, Sort};
use super::rerank;
use super::session::{Session, expecting};
use super::token::{Cursor, Resume};
use crate::peers::Step;

/// A query between its plan and its reply.
pub(super) struct Run<'a> {
    pub session: Session,
    pub plan: &'a Plan,
    /// The limit pushed into each shard that searched, and what it did.
    work: BTreeMap<ShardId, (usize, Work)>,
}

/// A table-wide ranking.
#[derive(Default)]
pub(super) struct Merged {
    pub hits: Vec<(ShardId, Hit)>,
    pub more: bool,
    pub total: u64,
    pub facets: Vec<BTreeMap<Value, u64>>,
}

/// The rows to return, before their columns are fetched.
pub(super) struct Page {
    pub rows: Vec<(ShardId, Key)>,
    pub scores: Vec<Option<f64>>,
    pub next: Option<Resume>,
    pub total: u64,
    pub facets: Vec<BTreeMap<Value, u64>>,
}

impl Coordinator {
    pub async fn query(self: &Arc<Self>, table: &str, request: QueryRequest) -> Result<QueryReply> {
        let aim = || (TableRef::Name(table), request.options.consistency);
        self.attempt(aim, |attempt| run(attempt, &request)).await
    }
}

async fn run(attempt: Attempt, request: &QueryRequest) -> Step<QueryReply> {
    let plan = Plan::new(attempt.env(), &attempt.table, request)?;
    attempt.check_text_level(request.text.as_ref())?;
    let synonyms = attempt.synonyms_revision(request.text.as_ref());
    let issuer = attempt.issuer();
    let mut session = Session::open(attempt, &request.options).await?;
    // A cursor already stands past the offset.
    let mut resume = Resume::Skip(plan.offset);
    if let Some(cursor) = &request.cursor {
        let cursor = issuer.read_cursor(cursor, plan.identity, &[])?;
        cursor.check_synonyms(synonyms)?;
        session.read_exactly(cursor.positions);
        resume = cursor.resume;
    }
    let mut run = Run { session, plan: &plan, work: BTreeMap::new() };
    let page = match (&plan.vector, resume) {
        (None, resume) => run.page_of_matches(resume, request.count).await?,
        (Some((nearest, k)), Resume::Skip(skip)) => rerank::page_of_nearest(&mut run, nearest, *k, skip).await?,
        (Some(_), Resume::After(_)) => return Err(Error::invalid_argument("the cursor is not a vector query's").into()),
    };
    let shard_plans = request.explain.then(|| run.shard_plans());
    let mut session = run.session;
    let fetched = session.fetch(page.rows, &plan.columns, plan.highlight.as_ref()).await?;
    let rows = match (&plan.text, &plan.vector) {
        (Some(_), _) => with_scores(&fetched.rows, SCORE_COLUMN, page.scores)?,
        (None, Some(_)) => with_scores(&fetched.rows, DISTANCE_COLUMN, page.scores)?,
        (None, None) => fetched.rows,
    };
    let facets = request.facets.iter().zip(&plan.facets).zip(page.facets);
    let facets = facets.map(|((facet, &(_, limit)), counts)| most_frequent(&facet.column, counts, limit));
    let cursor = page.next.map(|resume| Cursor {
        positions: session.positions(),
        query: plan.identity,
        resume,
        columns: Vec::new(),
        synonyms,
    });
    Ok(QueryReply {
        rows,
        highlights: plan.highlight.is_some().then_some(fetched.highlights),
        snapshot: session.token(),
        cursor: cursor.map(|cursor| issuer.cursor(&cursor)),
        total: request.count.then_some(page.total),
        facets: facets.collect(),
        plan: shard_plans,
    })
}

impl Run<'_> {
    /// A page of a scan or a text query, which shards can order by themselves.
    async fn page_of_matches(&mut self, resume: Resume, count: bool) -> Step<Page> {
        let plan = self.plan;
        let (skip, after) = match &resume {
            Resume::Skip(skip) => (*skip, None),
            Resume::After(hit) => (0, Some(hit.clone())),
        };
        let ranking = match &plan.text {
            Some(query) => self.text_ranking(query).await?,
            None => Ranking::None,
        };
        let order = plan.order.iter().map(Sort::key).collect();
        let facets = plan.facets.iter().map(|(target, _)| target.clone()).collect();
        let search = Search { after, count, facets, ..self.top(ranking, order, skip.saturating_add(plan.limit)) };
        let Merged { hits, more, total, facets } = self.search(search).await?;
        let next = more.then(|| hits.last().map_or(resume, |(_, hit)| Resume::After(hit.clone())));
        let (rows, scores) = hits.into_iter().skip(skip).map(|(shard, hit)| ((shard, hit.key), hit.score)).unzip();
        Ok(Page { rows, scores, next, total, facets })
    }

    pub async fn text_ranking(&mut self, query: &TextQuery) -> Step<Ranking> {
        Ok(Ranking::Text {
            query: query.clone(),
            stats: self.session.text_stats(query, self.plan.statistics.as_ref()).await?,
        })
    }

    /// A search for the first `limit` rows that pass the filter, and nothing else.
    pub fn top(&self, ranking: Ranking, order: Vec<SortKey>, limit: usize) -> Search {
        let filter = self.plan.selection.filter.clone();
        Search { filter, ranking, order, after: None, limit, count: false, facets: Vec::new() }
    }

    pub async fn search(&mut self, search: Search) -> Step<Merged> {
        let (shards, order, limit) = (&self.plan.selection.shards, search.order.clone(), search.limit);
        let mut merged = Merged { facets: vec![BTreeMap::new(); search.facets.len()], ..Merged::default() };
        let replies = self.session.ask_all(shards, ShardRead::Search(Box::new(search)), expecting!(Hits)).await?;
        for (&shard, Hits { hits, more, total, facets, work }) in shards.iter().zip(replies) {
            merged.hits.extend(hits.into_iter().map(|hit| (shard, hit)));
            merged.more |= more;
            merged.total += total;
            for (counts, share) in merged.facets.iter_mut().zip(facets) {
                share.into_iter().for_each(|(value, count)| *counts.entry(value).or_default() += count);
            }
            self.record(shard, limit, work);
        }
        // The stable sort finds each shard's sorted run, and so is a k-way merge.
        merged.hits.sort_by(|(_, a), (_, b)| a.cmp_by(b, &order));
        merged.more |= merged.hits.len() > limit;
        merged.hits.truncate(limit);
        Ok(merged)
    }

    fn record(&mut self, shard: ShardId, limit: usize, mut work: Work) {
        // A hybrid query searches twice: the blocks held are the same, and the reading adds up.
        if let Some((_, earlier)) = self.work.remove(&shard) {
            work.blocks_read += earlier.blocks_read;
            work.rows_read += earlier.rows_read;
            work.indexes.extend(earlier.indexes);
            work.indexes.sort();
            work.indexes.dedup();
        }
        self.work.insert(shard, (limit, work));
    }

    fn shard_plans(&self) -> Vec<ShardPlan> {
        let plans = self.work.iter().map(|(&shard, (limit, work))| ShardPlan {
            shard,
            node: self.session.answered_by(shard),
            limit: Some(*limit as u64),
            work: work.clone(),
        });
        plans.collect()
    }
}

fn with_scores(rows: &RecordBatch, name: &str, scores: Vec<Option<f64>>) -> Result<RecordBatch> {
    let fields = rows.schema_ref().fields().iter().cloned().chain([Arc::new(ColumnType::Float64.field(name))]);
    let mut columns = rows.columns().to_vec();
    columns.push(Arc::new(Float64Array::from(scores)));
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns)?)
}

fn most_frequent(column: &str, counts: BTreeMap<Value, u64>, limit: usize) -> FacetCounts {
    let mut counts: Vec<(Value, u64)> = counts.into_iter().collect();
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    counts.truncate(limit);
    FacetCounts { column: column.to_owned(), counts }
}
