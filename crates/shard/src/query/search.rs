//! One page of a scan, a text search or a vector search, with its count and facets.
//!
//! Invariant: the whole filter is applied before any limit, so a shard may always stop at `limit`.

use lockstep_filter::Filter;
use lockstep_model::{Key, RowMask, TextQuery, Value, Work};

use super::key_order::KeyOrder;
use super::matched::matched;
use super::selector::{Selector, Shortcuts};
use super::{Hit, Hits, Nearest, Ranking, Search, facets, top};
use crate::search::text::{TextSearch, TextStats, uses_search_mode};
use crate::search::vector;
use crate::{ReadError, Reader, RowAddress};

pub fn search(
    reader: &Reader,
    filter: Option<&Filter>,
    shortcuts: Shortcuts,
    request: &Search,
) -> Result<Hits, ReadError> {
    let selector = || Selector::new(reader, filter, shortcuts);
    match &request.ranking {
        Ranking::None => scan(selector()?, request),
        Ranking::Text { query, stats } => match request.filter.as_ref().zip(filter) {
            Some((sql, filter)) => {
                let (matches, work) = matched(reader, sql, filter, shortcuts)?;
                text(Selector::of(reader, &matches, shortcuts, work), request, query, stats.as_ref())
            }
            None => text(selector()?, request, query, stats.as_ref()),
        },
        Ranking::Vector(nearest) => nearest_rows(reader, filter, shortcuts, request, nearest),
    }
}

/// Narrows the selection to the rows that also match a text query.
pub fn keep_matches_of(
    selector: &mut Selector<'_>,
    query: &TextQuery,
    stats: Option<&TextStats>,
) -> Result<(), ReadError> {
    let text = TextSearch::new(selector.reader, query)?;
    let stats = match stats {
        Some(stats) => stats,
        None if uses_search_mode(query) => &text.stats()?,
        None => &text.empty_stats(),
    };
    keep_text_matches(selector, &text, stats)
}

fn keep_text_matches(selector: &mut Selector<'_>, text: &TextSearch<'_>, stats: &TextStats) -> Result<(), ReadError> {
    let allowed = selector.resolve()?.into_iter().enumerate();
    let matches = allowed.map(|(part, allowed)| text.matches(stats, part, allowed)).collect::<Result<_, _>>()?;
    selector.replace(matches);
    Ok(())
}

fn scan(mut selector: Selector<'_>, request: &Search) -> Result<Hits, ReadError> {
    let mut reply = summary(&mut selector, request)?;
    reply.hits = match request {
        Search { score: None, collapse: None, .. } if request.order.is_empty() => in_key_order(&mut selector, request)?,
        _ => top::top(&mut selector, None, request)?,
    };
    Ok(finish(reply, selector, request))
}

fn in_key_order(selector: &mut Selector<'_>, request: &Search) -> Result<Vec<Hit>, ReadError> {
    let mut rows = KeyOrder::new(selector, request.after.as_ref().map(|hit| &hit.key))?;
    let mut hits = Vec::new();
    while hits.len() < request.lookahead()
        && let Some((_, key)) = rows.next()?
    {
        hits.push(Hit { key: Key(key.to_vec()), rank: Vec::new(), score: None });
    }
    Ok(hits)
}

fn text(
    mut selector: Selector<'_>,
    request: &Search,
    query: &TextQuery,
    stats: Option<&TextStats>,
) -> Result<Hits, ReadError> {
    let reader = selector.reader;
    let text = TextSearch::new(reader, query)?;
    let stats = match stats {
        Some(stats) => stats,
        None => &text.stats()?,
    };
    let (reply, scored) = if request.is_by_text_score() {
        let after = request.after.as_ref().and_then(|hit| Some((hit.score?, &hit.key)));
        let only_counts = request.count && request.facets.is_empty();
        let best = text.top_k(stats, &selector.resolve()?, request.lookahead(), after, only_counts)?;
        let hits = scored_hits(reader, best.hits.into_iter().map(|(row, score)| (row, score.into())))?;
        if request.facets.is_empty() {
            (Hits { hits, total: best.total, ..Hits::default() }, best.rows_read)
        } else {
            keep_text_matches(&mut selector, &text, stats)?;
            (Hits { hits, ..summary(&mut selector, request)? }, best.rows_read)
        }
    } else {
        let allowed = selector.resolve()?.into_iter().enumerate();
        let scores = allowed.map(|(part, allowed)| text.scores(stats, part, allowed)).collect::<Result<Vec<_>, _>>()?;
        let matches = reader.parts().iter().zip(&scores);
        let matches =
            matches.map(|(part, hits)| RowMask::from_rows(part.source().rows(), hits.iter().map(|it| it.row)));
        selector.replace(matches.collect());
        let hits = top::top(&mut selector, Some(&scores), request)?;
        (Hits { hits, ..summary(&mut selector, request)? }, scores.iter().map(|part| part.len() as u64).sum())
    };
    // The rows that were filtered, scored or counted are each a subset of the ones before.
    selector.work.rows_read = selector.work.rows_read.max(scored).max(reply.total);
    selector.work.indexes.extend(text.index_names().map(str::to_owned));
    Ok(finish(reply, selector, request))
}

fn nearest_rows(
    reader: &Reader,
    filter: Option<&Filter>,
    shortcuts: Shortcuts,
    request: &Search,
    nearest: &Nearest,
) -> Result<Hits, ReadError> {
    let filtered = request.filter.as_ref().zip(filter).map(|(text, filter)| matched(reader, text, filter, shortcuts));
    let (matches, filtering) = filtered.transpose()?.unzip();
    let (found, filtering) =
        (vector::nearest(reader, nearest, request.limit, matches.as_deref())?, filtering.unwrap_or_default());
    // The search reads only rows and blocks that the filter has read, now or before.
    let work = Work {
        blocks: reader.stored_blocks(),
        blocks_read: filtering.blocks_read.max(found.work.blocks_read),
        rows_read: filtering.rows_read.max(found.work.rows_read),
        indexes: [filtering.indexes, found.work.indexes].concat(),
        ..found.work
    };
    Ok(Hits { hits: scored_hits(reader, found.rows)?, work, ..Hits::default() })
}

fn scored_hits(reader: &Reader, rows: impl IntoIterator<Item = (RowAddress, f64)>) -> Result<Vec<Hit>, ReadError> {
    let hit = |(row, score)| {
        Ok(Hit { key: Key(reader.key(row)?.to_vec()), rank: vec![Value::Float(score)], score: Some(score) })
    };
    rows.into_iter().map(hit).collect()
}

/// The count and the facets, if they are asked for.
fn summary(selector: &mut Selector<'_>, request: &Search) -> Result<Hits, ReadError> {
    let mut reply = Hits::default();
    if request.count || !request.facets.is_empty() {
        let total = selector.resolve()?.iter().map(|matches| matches.count() as u64).sum();
        reply.total = if request.count { total } else { 0 };
    }
    if !request.facets.is_empty() {
        reply.facets = facets::facets(selector, &request.facets)?;
    }
    if let Some(collapse) = request.collapse.as_ref().filter(|_| request.count) {
        reply.groups = facets::groups(selector, &collapse.by)?;
    }
    Ok(reply)
}

fn finish(mut reply: Hits, selector: Selector<'_>, request: &Search) -> Hits {
    reply.more = reply.hits.len() > request.limit;
    reply.hits.truncate(request.limit);
    Hits { work: selector.work, ..reply }
}
