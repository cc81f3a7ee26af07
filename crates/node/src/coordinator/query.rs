//! Runs a query: ranks on every shard, merges by (rank, key), and fetches columns for the winners only.
//!
//! Invariant: ranks are values that no layout can change and ties go by key, so the merged page is the
//! one that a single shard holding every row would give.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{Float64Array, RecordBatch};
use arrow_schema::Schema;
use lockstep_env::Cost;
use lockstep_filter::{Rank, Ranks};
use lockstep_model::{ColumnType, Error, Key, QueryReply, QueryRequest, Result, ShardId, ShardPlan, TextQuery, Work};
use lockstep_shard::query::{
    Counts, Hit, Hits, Nearest, Operand, PageFetch, Ranking, Rows, Search, ShardRead, SortKey, row_bytes,
};

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::fetch::unannounced_bytes;
use super::plan::{Plan, Sort};
use super::rerank;
use super::selection::Selection;
use super::session::{Session, expecting};
use super::token::{Cursor, Resume};
use crate::peers::Step;

/// A query between its plan and its reply.
pub(super) struct Run<'a> {
    pub session: &'a mut Session,
    pub plan: &'a Plan,
    /// The text query with its statistics, or [`Ranking::None`].
    pub ranking: Ranking,
    /// Each shard that was asked: the largest limit pushed into it, if it searched, and what it did.
    work: BTreeMap<ShardId, (Option<usize>, Work)>,
    /// Rows that came along with the hits of a search, and their keys.
    fetched: Option<(Vec<Key>, Rows)>,
}

/// A table-wide ranking.
#[derive(Default)]
pub(super) struct Merged {
    pub hits: Vec<(ShardId, Hit)>,
    pub more: bool,
    pub total: u64,
    pub facets: Vec<Counts>,
}

impl Merged {
    fn of(
        replies: impl Iterator<Item = (ShardId, Hits)>,
        order: &[SortKey],
        limit: usize,
        per_value: Option<usize>,
        facets: usize,
    ) -> Result<Self> {
        let (mut merged, mut groups) =
            (Self { facets: vec![Counts::default(); facets], ..Self::default() }, Counts::default());
        for (shard, Hits { hits, more, total, facets, groups: share, .. }) in replies {
            merged.hits.extend(hits.into_iter().map(|hit| (shard, hit)));
            merged.more |= more;
            merged.total += total;
            merged.facets.iter_mut().zip(facets).try_for_each(|(counts, share)| counts.merge(share))?;
            groups.merge(share)?;
        }
        // The stable sort finds each shard's sorted run, and so is a k-way merge.
        merged.hits.sort_by(|(_, a), (_, b)| a.cmp_by(b, order));
        // A row that the table keeps is kept by its shard too, and no further down there, so none is missing.
        if let Some(rows) = per_value {
            merged.hits.retain(keep_first(rows));
            merged.total = groups.total_capped_at(rows as u64);
        }
        merged.more |= merged.hits.len() > limit;
        merged.hits.truncate(limit);
        Ok(merged)
    }
}

/// The rows to return, before their columns are fetched.
pub(super) struct Page {
    pub rows: Vec<(ShardId, Key)>,
    pub ranks: Vec<Ranks>,
    pub next: Option<Resume>,
    pub total: u64,
    /// For the facets that have no filter of their own.
    pub facets: Vec<Counts>,
}

impl Coordinator {
    pub async fn query(self: &Arc<Self>, table: &str, request: QueryRequest) -> Result<QueryReply> {
        let aim = || (TableRef::Name(table), request.options.consistency);
        self.attempt(aim, |attempt| run(attempt, &request)).await
    }
}

async fn run(attempt: Attempt, request: &QueryRequest) -> Step<QueryReply> {
    let plan = Plan::new(&attempt, request, attempt.now(request.cursor.as_deref()))?;
    answer(&mut Session::open(attempt, &request.options).await?, &plan, request).await
}

pub(super) async fn answer(session: &mut Session, plan: &Plan, request: &QueryRequest) -> Step<QueryReply> {
    let issuer = session.attempt.issuer();
    session.attempt.check_text_level(request.text.as_ref())?;
    let synonyms = session.attempt.synonyms_revision(request.text.as_ref());
    // A cursor already stands past the offset.
    let mut resume = Resume::Skip(plan.offset);
    if let Some(cursor) = &request.cursor {
        let cursor = issuer.read_cursor(cursor, plan.identity, &[])?;
        cursor.check_synonyms(synonyms)?;
        // Each shard decides how far an approximate search looks, so other shards may find other rows.
        let is_approximate = request.vector.as_ref().is_some_and(|vector| !vector.exact);
        if is_approximate && cursor.positions.keys().any(|&shard| session.table().shards.is_split(shard)) {
            return Err(Error::snapshot_expired("the table has been split; start from the first page").into());
        }
        session.read_exactly(&cursor.positions)?;
        resume = cursor.resume;
    }
    let mut run = Run { session, plan, ranking: Ranking::None, work: BTreeMap::new(), fetched: None };
    if let Some(query) = &plan.text {
        run.ranking = run.text_ranking(query).await?;
    }
    let nearest = rerank::nearest(&mut run).await?;
    let page = match (&nearest, resume) {
        (Some(nearest), Resume::Skip(skip)) => rerank::page_of_nearest(&mut run, nearest, skip).await?,
        (None, resume @ Resume::Skip(_)) => run.page_of_matches(resume, request.count).await?,
        (None, resume) if plan.collapse.is_none() => run.page_of_matches(resume, request.count).await?,
        _ => return Err(Error::invalid_argument("the cursor is not one of this kind of query").into()),
    };
    let counts = run.all_facets(page.facets, nearest.as_ref()).await?;
    let cost = Cost::Bytes(counts.iter().map(Counts::bytes).sum());
    let finish = || plan.facets.iter().zip(counts).map(|(facet, counts)| facet.finish(&counts)).collect();
    let facets = run.session.attempt.env().compute(cost, finish);
    let shard_plans = request.explain.then(|| run.shard_plans());
    let fetched = run.fetch(page.rows).await?;
    let cursor = page.next.map(|resume| Cursor {
        positions: session.positions(),
        query: plan.identity,
        resume,
        columns: Vec::new(),
        now: plan.now,
        synonyms,
    });
    Ok(QueryReply {
        rows: with_ranks(fetched.rows, &plan.ranks, &page.ranks)?,
        highlights: plan.highlight.is_some().then_some(fetched.highlights),
        snapshot: session.token(),
        cursor: cursor.map(|cursor| issuer.cursor(&cursor)),
        total: request.count.then_some(page.total),
        facets,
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
        let end = skip.saturating_add(plan.limit);
        let search = Search {
            ranking: self.ranking.clone(),
            order: plan.order.iter().map(Sort::key).collect(),
            after,
            limit: end,
            count,
            facets: self.facets_under(None),
            score: plan.score.clone(),
            collapse: plan.collapse.clone(),
            page: self.page_fetch(skip..end),
            ..Search::default()
        };
        let Merged { hits, more, total, facets } = self.search(&plan.selection, search).await?;
        let next = more.then(|| match hits.last() {
            // Whether a row is kept depends on rows of other shards before it, so no shard can seek past those.
            _ if plan.collapse.is_some() => Resume::Skip(end),
            Some((_, hit)) => Resume::After(hit.clone()),
            None => resume,
        });
        let page = hits.into_iter().skip(skip);
        let (rows, ranks) =
            page.map(|(shard, hit)| ((shard, hit.key), Ranks::NONE.with(Rank::Score, hit.score))).unzip();
        Ok(Page { rows, ranks, next, total, facets })
    }

    /// What to ask along with a search whose hits at `places` will be the page, if that saves a round trip.
    pub fn page_fetch(&self, places: Range<usize>) -> Option<PageFetch> {
        let Plan { selection, columns, highlight, .. } = self.plan;
        matches!(selection.shards[..], [only] if self.session.is_remote(only)).then(|| PageFetch {
            max_bytes: unannounced_bytes(places.len()),
            places,
            columns: columns.iter().map(|column| column.id).collect(),
            highlight: highlight.clone(),
        })
    }

    async fn fetch(&mut self, page: Vec<(ShardId, Key)>) -> Step<Rows> {
        match self.fetched.take() {
            Some((keys, fetched)) if keys.iter().eq(page.iter().map(|(_, key)| key)) => {
                self.session.reserve_rows(row_bytes(&fetched.rows))?;
                Ok(fetched)
            }
            _ => self.session.fetch(page, &self.plan.columns, self.plan.highlight.as_ref()).await,
        }
    }

    /// What the facets count whose own filter is `filter`.
    pub fn facets_under(&self, filter: Option<&str>) -> Vec<Operand> {
        self.plan.facets.iter().filter(|facet| facet.filter() == filter).map(|facet| facet.operand.clone()).collect()
    }

    /// The counts of every facet, given those that came with the page. It searches once more for each other filter.
    async fn all_facets(&mut self, of_page: Vec<Counts>, nearest: Option<&Nearest>) -> Step<Vec<Counts>> {
        let (plan, mut all) = (self.plan, Vec::new());
        let mut counted = BTreeMap::from([(None, of_page.into_iter())]);
        for facet in &plan.facets {
            if let Some(selection) = facet.selection.as_ref().filter(|_| !counted.contains_key(&facet.filter())) {
                let facets = self.facets_under(facet.filter());
                let counts = match nearest {
                    Some(nearest) => rerank::facets_of_nearest(self, selection, nearest, facets).await?,
                    None => {
                        let order = plan.text.iter().map(|_| Sort::BY_SCORE.key()).collect();
                        let search = Search { ranking: self.ranking.clone(), order, facets, ..Search::default() };
                        self.search(selection, search).await?.facets
                    }
                };
                counted.insert(facet.filter(), counts.into_iter());
            }
            all.push(counted.get_mut(&facet.filter()).and_then(Iterator::next).unwrap_or_default());
        }
        Ok(all)
    }

    async fn text_ranking(&mut self, query: &TextQuery) -> Step<Ranking> {
        let rows = self.plan.statistics.as_ref();
        let stats = self.session.text_stats(query, rows).await?;
        let asked = rows.map_or_else(|| self.session.table().shard_ids().collect(), |rows| rows.shards.clone());
        asked.into_iter().for_each(|shard| self.record(shard, None, Work::default()));
        Ok(Ranking::Text { query: query.clone(), stats })
    }

    /// Asks the shards of `selection`, under its filter.
    pub async fn search(&mut self, selection: &Selection, search: Search) -> Step<Merged> {
        let (shards, order, limit) = (&selection.shards, search.order.clone(), search.limit);
        let (per_value, facets) = (search.collapse.as_ref().map(|collapse| collapse.rows), search.facets.len());
        let places = search.page.as_ref().map(|page| page.places.clone());
        let read = ShardRead::Search(Box::new(Search { filter: selection.filter.clone(), ..search }));
        let mut replies = self.session.ask_all(shards, read, expecting!(Hits)).await?;
        for (&shard, reply) in shards.iter().zip(&mut replies) {
            self.record(shard, Some(limit), std::mem::take(&mut reply.work));
            if let Some((places, rows)) = places.clone().zip(reply.page.take()) {
                self.fetched = Some((PageFetch::keys(places, &reply.hits), *rows));
            }
        }
        let cost = Cost::Bytes(replies.iter().map(Hits::bytes).sum());
        let merge = || Merged::of(shards.iter().copied().zip(replies), &order, limit, per_value, facets);
        Ok(self.session.attempt.env().compute(cost, merge)?)
    }

    pub fn record(&mut self, shard: ShardId, mut limit: Option<usize>, mut work: Work) {
        // A query may search more than once: the blocks held are the same, and the reading adds up.
        if let Some((earlier_limit, earlier)) = self.work.remove(&shard) {
            limit = limit.max(earlier_limit);
            work.blocks = work.blocks.max(earlier.blocks);
            work.blocks_read += earlier.blocks_read;
            work.rows_read += earlier.rows_read;
            work.cells_visited += earlier.cells_visited;
            work.rows_reranked += earlier.rows_reranked;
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
            limit: limit.map(|limit| limit as u64),
            work: work.clone(),
        });
        plans.collect()
    }
}

/// Passes the first `rows` hits of each value, which ends a hit's rank.
pub(super) fn keep_first<T>(rows: usize) -> impl FnMut(&(T, Hit)) -> bool {
    let mut seen = BTreeMap::new();
    move |(_, hit)| *seen.entry(hit.rank.last().cloned()).and_modify(|count| *count += 1).or_insert(1) <= rows
}

fn with_ranks(rows: RecordBatch, given: &[Rank], ranks: &[Ranks]) -> Result<RecordBatch> {
    if given.is_empty() {
        return Ok(rows);
    }
    let (mut fields, mut columns) = (rows.schema_ref().fields().to_vec(), rows.columns().to_vec());
    for &rank in given {
        fields.push(Arc::new(ColumnType::Float64.field(rank.name())));
        columns.push(Arc::new(Float64Array::from_iter(ranks.iter().map(|ranks| ranks.get(rank)))));
    }
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
}
