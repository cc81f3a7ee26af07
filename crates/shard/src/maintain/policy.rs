//! Which sources to merge. Any choice gives the same answers; a good one keeps sources few and rewrites little.
//!
//! Sources fall into tiers, each four times the size of the one before. Four of a kind in one tier are merged, so a
//! row is rewritten once for each tier. A generation that is half waste is rewritten by itself.

use std::sync::Arc;

use crate::Source;
use crate::source::{Family, merge};
use crate::state::State;
use crate::store::Durable;

const FAN_IN: usize = 4;
/// Everything below four times these sizes is in the first tier.
const SMALLEST_RUN: usize = 1 << 10;
const SMALLEST_GENERATION: usize = 256 << 10;
/// The heap that a merge to disk takes for each input row, hidden or not and however short: its place in and out, its key's
/// slot and its hides. For narrow rows that is more than the rows themselves.
const MERGE_ROW_BYTES: usize = 96;

/// Only generations of one kind are merged. The flag marks history: generations without a visible row.
pub type Kind = (Family, bool);
/// History comes last, since merging the others adds to it.
pub const KINDS: [Kind; 4] =
    [(Family::Rows, false), (Family::Rows, true), (Family::Tombstones, false), (Family::Tombstones, true)];

/// Runs to merge that come to at most `most_bytes`.
pub fn runs_to_merge<'a>(runs: impl Iterator<Item = &'a Arc<Source>>, most_bytes: usize) -> Option<Vec<Arc<Source>>> {
    let runs: Vec<_> = runs.collect();
    [Family::Rows, Family::Tombstones].into_iter().find_map(|family| {
        let sized = runs.iter().filter(|run| run.family == family).map(|&run| (run.bytes(), run));
        full_tier(sized.collect(), SMALLEST_RUN, |bytes, _| bytes, most_bytes)
    })
}

/// What merging sources to disk counts for.
pub fn merge_bytes(sources: &[Arc<Source>]) -> usize {
    sources.iter().map(|source| with_rows(source.bytes(), source)).sum()
}

/// What merging `bytes` of a source to disk counts for.
fn with_rows(bytes: usize, source: &Source) -> usize {
    bytes + MERGE_ROW_BYTES * source.rows()
}

/// Cuts `runs` into stretches that come to at most `most_bytes`, or are one run.
pub fn in_merges_of(mut runs: &[Arc<Source>], most_bytes: usize) -> impl Iterator<Item = &[Arc<Source>]> {
    std::iter::from_fn(move || runs.split_off(..fitting(runs.chunks(1).map(merge_bytes), most_bytes).max(1)))
}

/// How many of the leading `sizes` come to at most `most_bytes`.
fn fitting(sizes: impl Iterator<Item = usize>, most_bytes: usize) -> usize {
    let mut total = 0;
    sizes
        .take_while(|bytes| {
            total += bytes;
            total <= most_bytes
        })
        .count()
}

/// The merges of generations that are due, those that free space first. They may overlap.
pub fn due_merges(durable: &Durable, most_bytes: usize) -> impl Iterator<Item = Vec<Arc<Source>>> {
    let tiers = KINDS
        .into_iter()
        .filter_map(move |kind| full_tier(sized(durable, kind), SMALLEST_GENERATION, with_rows, most_bytes));
    // A file that a split's children share is freed only once each of them has rewritten it.
    let wasteful = durable
        .generations
        .iter()
        .filter(|generation| generation.files.has_foreign_rows || is_mostly_waste(&generation.source, &durable.state));
    wasteful.map(|generation| vec![generation.source.clone()]).chain(tiers)
}

pub fn debt(durable: &Durable, most_bytes: usize) -> usize {
    let mut due: Vec<_> =
        due_merges(durable, most_bytes).flatten().map(|source| (source.id(), source.bytes())).collect();
    due.sort_unstable();
    due.dedup();
    due.iter().map(|(_, bytes)| bytes).sum()
}

/// The merges that leave the fewest generations of one kind, and no waste in them.
pub fn full_merges(durable: &Durable, kind: Kind, most_bytes: usize) -> Vec<Vec<Arc<Source>>> {
    let (mut groups, mut room) = (Vec::<Vec<Arc<Source>>>::new(), 0);
    for (bytes, source) in sized(durable, kind) {
        let bytes = with_rows(bytes, source);
        match groups.last_mut() {
            Some(group) if bytes <= room => group.push(source.clone()),
            _ => {
                groups.push(vec![source.clone()]);
                room = most_bytes;
            }
        }
        room = room.saturating_sub(bytes);
    }
    groups.retain(|group| group.len() > 1 || has_waste(&group[0], &durable.state));
    groups
}

/// Whether rewriting this generation alone, as of `state`, would halve it.
pub fn is_mostly_waste(source: &Source, state: &State) -> bool {
    let versions = source.keys.versions();
    if merge::expires(source, state) && *versions.end() <= state.retention.oldest() {
        return true;
    }
    // A generation with visible rows sheds every hidden one, to history if need be; history only what has expired.
    let by = if is_history(source, state) { state.retention.oldest_from(*versions.start()) } else { state.position };
    2 * source.hides.counts(by).hidden >= source.rows()
}

fn has_waste(source: &Source, state: &State) -> bool {
    let is_dropped = |id| state.table.as_ref().is_some_and(|table| table.column_by_id(id).is_none());
    let by = if is_history(source, state) { state.retention.horizon } else { state.position };
    source.hides.counts(by).hidden > 0
        || merge::expires(source, state) && *source.keys.versions().start() <= state.retention.oldest()
        || source.columns().iter().any(|column| is_dropped(column.id))
}

fn is_history(source: &Source, state: &State) -> bool {
    source.hides.counts(state.position).hidden == source.rows()
}

/// The generations of one kind, each with about the bytes that it would add to a merge's output of that kind.
fn sized(durable: &Durable, (family, history): Kind) -> Vec<(usize, &Arc<Source>)> {
    let sources = durable.generations.iter().map(|generation| &generation.source);
    let sources = sources.filter(|source| source.family == family && is_history(source, &durable.state) == history);
    let size = |source: &Source| {
        let hidden = if history { 0 } else { source.hides.counts(durable.state.position).hidden };
        source.bytes() / source.rows() * (source.rows() - hidden)
    };
    sources.map(|source| (size(source), source)).collect()
}

/// As many sources of the lowest full tier as fit in `most_bytes`, where each counts for its `cost`.
fn full_tier(
    mut sized: Vec<(usize, &Arc<Source>)>,
    smallest: usize,
    cost: fn(usize, &Source) -> usize,
    most_bytes: usize,
) -> Option<Vec<Arc<Source>>> {
    let tier = |bytes: usize| (bytes / smallest).max(1).ilog(FAN_IN);
    sized.sort_by_key(|(bytes, _)| *bytes);
    sized.chunk_by(|a, b| tier(a.0) == tier(b.0)).filter(|tier| tier.len() >= FAN_IN).find_map(|tier| {
        let inputs = &tier[..fitting(tier.iter().map(|&(bytes, source)| cost(bytes, source)), most_bytes)];
        (inputs.len() >= FAN_IN).then(|| inputs.iter().map(|(_, source)| Arc::clone(source)).collect())
    })
}
