//! Vector and hybrid queries, whose matches are a table-wide top `k` that only the coordinator knows.
//!
//! So fusing, re-sorting, counting and paging happen here, over those few rows. Every page finds the
//! same `k` again at its cursor's snapshot.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_model::{Key, ShardId, Target, Value};
use lockstep_shard::query::{Hit, Nearest, Ranking, ShardRead, SortKey};

use super::plan::{Sort, SortBy};
use super::query::{Page, Run};
use super::session::expecting;
use super::token::Resume;
use crate::peers::Step;

/// The constant of reciprocal rank fusion.
const RANK_OFFSET: f64 = 60.0;

#[derive(Default)]
struct Candidate {
    shard: ShardId,
    distance: Option<f64>,
    /// Only in a hybrid query.
    fused: Option<f64>,
}

pub(super) async fn page_of_nearest(run: &mut Run<'_>, nearest: &Nearest, k: usize, skip: usize) -> Step<Page> {
    let plan = run.plan;
    let candidates = candidates(run, nearest, k).await?;
    let sorted_targets = plan.order.iter().filter_map(|sort| sort.key().target);
    let targets: Vec<Target> = plan.facets.iter().map(|(target, _)| target.clone()).chain(sorted_targets).collect();
    let values = values(run, &candidates, targets).await?;

    let mut facets = vec![BTreeMap::new(); plan.facets.len()];
    let mut hits = Vec::with_capacity(candidates.len());
    for ((key, candidate), values) in candidates.into_iter().zip(values) {
        let mut values = values.into_iter();
        facets.iter_mut().for_each(|counts| count(counts, values.next().unwrap_or(Value::Null)));
        let rank = plan.order.iter().map(|sort| match sort.by {
            SortBy::Value(_) => values.next(),
            SortBy::Score => candidate.fused.map(Value::Float),
            SortBy::Distance => candidate.distance.map(Value::Float),
        });
        let rank = rank.map(|value| value.unwrap_or(Value::Null)).collect();
        hits.push((candidate.shard, Hit { key, rank, score: candidate.fused.or(candidate.distance) }));
    }
    let order: Vec<SortKey> = plan.order.iter().map(Sort::key).collect();
    hits.sort_by(|(_, a), (_, b)| a.cmp_by(b, &order));

    let (total, end) = (hits.len(), skip.saturating_add(plan.limit));
    let page = hits.into_iter().take(end).skip(skip);
    let (rows, scores) = page.map(|(shard, hit)| ((shard, hit.key), hit.score)).unzip();
    Ok(Page { rows, scores, next: (end < total).then_some(Resume::Skip(end)), total: total as u64, facets })
}

async fn candidates(run: &mut Run<'_>, nearest: &Nearest, k: usize) -> Step<BTreeMap<Key, Candidate>> {
    let by_score = |descending| vec![SortKey { target: None, descending }];
    let share = |rank: usize| 1.0 / (RANK_OFFSET + (rank + 1) as f64);
    let text = run.plan.text.as_ref();
    let mut candidates = BTreeMap::new();
    let search = run.top(Ranking::Vector(nearest.clone()), by_score(false), k);
    for (rank, (shard, hit)) in run.search(search).await?.hits.into_iter().enumerate() {
        candidates.insert(hit.key, Candidate { shard, distance: hit.score, fused: text.map(|_| share(rank)) });
    }
    if let Some(text) = text {
        let ranking = run.text_ranking(text).await?;
        let search = run.top(ranking, by_score(true), k);
        for (rank, (shard, hit)) in run.search(search).await?.hits.into_iter().enumerate() {
            let candidate = candidates.entry(hit.key).or_insert(Candidate { shard, ..Candidate::default() });
            *candidate.fused.get_or_insert(0.0) += share(rank);
        }
    }
    Ok(candidates)
}

/// For each candidate, its value at each of `targets`.
async fn values(
    run: &mut Run<'_>,
    candidates: &BTreeMap<Key, Candidate>,
    targets: Vec<Target>,
) -> Step<Vec<Vec<Value>>> {
    if targets.is_empty() {
        return Ok(vec![Vec::new(); candidates.len()]);
    }
    let keys = candidates.iter().map(|(key, candidate)| (candidate.shard, key.clone())).collect();
    let read = |_, keys| Ok(ShardRead::Values { keys, targets: targets.clone() });
    run.session.ask_by_key(keys, read, expecting!(Values)).await
}

/// A list counts once under each distinct element, and NULL not at all.
fn count(counts: &mut BTreeMap<Value, u64>, value: Value) {
    let distinct: BTreeSet<Value> = match value {
        Value::List(elements) => elements.into_iter().collect(),
        single => [single].into(),
    };
    distinct.into_iter().filter(|value| !value.is_null()).for_each(|value| *counts.entry(value).or_default() += 1);
}
