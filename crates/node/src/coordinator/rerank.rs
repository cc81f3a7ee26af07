//! Vector and hybrid queries, whose matches are a table-wide top `k` that only the coordinator knows.
//!
//! So fusing, re-sorting, counting and paging happen here, over those few rows. Every page finds the
//! same `k` again at its cursor's snapshot.

use std::collections::BTreeMap;

use lockstep_filter::{Rank, Ranks, Scalar};
use lockstep_model::rows::check_vector;
use lockstep_model::{Error, FusionMethod, Key, ShardId, Value, Work, quoted, vectors};
use lockstep_shard::query::{Counts, Hit, Nearest, Operand, PageFetch, Ranking, Search, ShardRead, SortKey};

use super::plan::{Sort, SortBy};
use super::query::{Page, Run, keep_first};
use super::selection::Selection;
use super::session::expecting;
use super::token::Resume;
use crate::peers::Step;

/// The constant of reciprocal rank fusion.
const RANK_OFFSET: f64 = 60.0;

type Candidates = BTreeMap<Key, (ShardId, Ranks)>;

/// The query's vector search, if it has one. For `like`, it reads that row's vector.
pub(super) async fn nearest(run: &mut Run<'_>) -> Step<Option<Nearest>> {
    let Some(vector) = &run.plan.vector else { return Ok(None) };
    let Some(key) = &vector.like else { return Ok(Some(vector.nearest.clone())) };
    let rows = run.session.fetch(vec![key.clone()], std::slice::from_ref(&vector.column), None).await?.rows;
    run.record(key.0, None, Work::default());
    let cell = (rows.num_rows() > 0).then(|| vectors::cell(rows.column(0), 0));
    let cell = cell.ok_or_else(|| Error::not_found("vector: like: no row has this key"))?;
    let lacks = || Error::invalid_argument(format!("vector: like: the row's {} is NULL", quoted(&vector.column.name)));
    let near = cell.ok_or_else(lacks)?.widened().into_owned();
    check_vector(&near, Some(vector.metric)).map_err(|error| error.at("vector: like"))?;
    Ok(Some(Nearest { near, ..vector.nearest.clone() }))
}

pub(super) async fn page_of_nearest(run: &mut Run<'_>, nearest: &Nearest, skip: usize) -> Step<Page> {
    let (plan, end) = (run.plan, skip.saturating_add(run.plan.limit));
    let is_in_order_of_hits = plan.text.is_none()
        && plan.collapse.is_none()
        && plan.vector.as_ref().is_some_and(|vector| vector.like.is_none())
        && matches!(plan.order[..], [Sort { by: SortBy::Distance, descending: false }]);
    let page = if is_in_order_of_hits { run.page_fetch(skip..end) } else { None };
    let mut candidates = candidates(run, &plan.selection, nearest, page).await?;
    if let Some(score) = &plan.score {
        let scores = values(run, &candidates, vec![score.clone()]).await?;
        for ((_, ranks), score) in candidates.values_mut().zip(scores) {
            *ranks = ranks.with(Rank::Score, score.first().and_then(|score| Scalar::from(score).as_float()));
        }
    }
    let mut operands = run.facets_under(None);
    let mut facets = vec![Counts::default(); operands.len()];
    operands.extend(plan.order.iter().filter_map(|sort| sort.key().target));
    operands.extend(plan.collapse.iter().map(|collapse| collapse.by.clone()));
    let values = values(run, &candidates, operands).await?;

    let mut hits = Vec::with_capacity(candidates.len());
    for ((key, (shard, ranks)), values) in candidates.into_iter().zip(values) {
        let mut values = values.into_iter();
        facets.iter_mut().zip(&mut values).for_each(|(counts, value)| counts.add_row(value));
        let rank = plan.order.iter().map(|sort| match sort.by {
            SortBy::Value(_) => values.next(),
            SortBy::Score => ranks.get(Rank::Score).map(Value::Float),
            SortBy::Distance => ranks.get(Rank::Distance).map(Value::Float),
        });
        let mut rank: Vec<Value> = rank.map(|value| value.unwrap_or(Value::Null)).collect();
        rank.extend(values);
        hits.push(((shard, ranks), Hit { key, rank, score: None }));
    }
    let order: Vec<SortKey> = plan.order.iter().map(Sort::key).collect();
    hits.sort_by(|(_, a), (_, b)| a.cmp_by(b, &order));
    if let Some(collapse) = &plan.collapse {
        hits.retain(keep_first(collapse.rows));
    }

    let total = hits.len();
    let page = hits.into_iter().take(end).skip(skip);
    let (rows, ranks) = page.map(|((shard, ranks), hit)| ((shard, hit.key), ranks)).unzip();
    Ok(Page { rows, ranks, next: (end < total).then_some(Resume::Skip(end)), total: total as u64, facets })
}

/// Counts the rows that the query would match if `selection` were its filter.
pub(super) async fn facets_of_nearest(
    run: &mut Run<'_>,
    selection: &Selection,
    nearest: &Nearest,
    operands: Vec<Operand>,
) -> Step<Vec<Counts>> {
    let (candidates, mut facets) =
        (candidates(run, selection, nearest, None).await?, vec![Counts::default(); operands.len()]);
    for values in values(run, &candidates, operands).await? {
        facets.iter_mut().zip(values).for_each(|(counts, value)| counts.add_row(value));
    }
    Ok(facets)
}

async fn candidates(
    run: &mut Run<'_>,
    selection: &Selection,
    nearest: &Nearest,
    mut page: Option<PageFetch>,
) -> Step<Candidates> {
    let (plan, mut candidates) = (run.plan, Candidates::new());
    let Some(vector) = &plan.vector else { return Ok(candidates) };
    let fusion = plan.fusion.unwrap_or_default();
    let by_vector = (Rank::Distance, Ranking::Vector(nearest.clone()), Sort::BY_DISTANCE, fusion.vector);
    let by_text = plan.text.as_ref().map(|_| (Rank::TextScore, run.ranking.clone(), Sort::BY_SCORE, fusion.text));
    for (rank, ranking, sort, weight) in [by_vector].into_iter().chain(by_text) {
        let limit = vector.k + usize::from(vector.like.is_some());
        let search = Search { ranking, order: vec![sort.key()], limit, page: page.take(), ..Search::default() };
        let mut hits = run.search(selection, search).await?.hits;
        hits.retain(|(_, hit)| vector.like.as_ref().is_none_or(|(_, key)| hit.key != *key));
        hits.truncate(vector.k);
        if let (Rank::Distance, Some(most)) = (rank, vector.max_distance) {
            hits.retain(|(_, hit)| hit.score.is_some_and(|distance| distance <= most));
        }
        let scores: Vec<f64> = hits.iter().map(|(_, hit)| hit.score.unwrap_or_default()).collect();
        for (place, (shard, hit)) in hits.into_iter().enumerate() {
            let (_, ranks) = candidates.entry(hit.key).or_insert((shard, Ranks::NONE));
            let fused =
                ranks.get(Rank::Score).unwrap_or(0.0) + weight.unwrap_or(1.0) * share(fusion.method, &scores, place);
            *ranks = ranks.with(rank, hit.score).with(Rank::Score, plan.text.as_ref().map(|_| fused));
        }
    }
    Ok(candidates)
}

/// What the row at `place` in a list adds to its fused score. `scores` go from the best to the worst.
fn share(method: FusionMethod, scores: &[f64], place: usize) -> f64 {
    let (best, worst) = (scores[0], scores[scores.len() - 1]);
    match method {
        FusionMethod::Rrf => 1.0 / (RANK_OFFSET + (place + 1) as f64),
        FusionMethod::Linear if best == worst => 1.0,
        FusionMethod::Linear => (scores[place] - worst) / (best - worst),
    }
}

/// For each candidate, its value of each of `operands`.
async fn values(run: &mut Run<'_>, candidates: &Candidates, operands: Vec<Operand>) -> Step<Vec<Vec<Value>>> {
    if operands.is_empty() {
        return Ok(vec![Vec::new(); candidates.len()]);
    }
    let keys = candidates.iter().map(|(key, (shard, _))| (*shard, key.clone())).collect();
    let computes = operands.iter().any(|operand| matches!(operand, Operand::Computed(_)));
    let read = |_, keys: Vec<Key>| {
        let ranks = keys.iter().filter(|_| computes).map(|key| candidates[key].1.0).collect();
        Ok(ShardRead::Values { keys, targets: operands.clone(), ranks })
    };
    run.session.ask_by_key(keys, read, expecting!(Values)).await
}
