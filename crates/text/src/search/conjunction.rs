//! The best rows of one source when some terms are required, by block-max pruning of their [`Intersection`].
//!
//! A block of the rarest term is passed over if the bounds of all terms there cannot reach the threshold. In the others,
//! terms are scored one by one, each for the rows that can still reach it.
//!
//! Invariant: as in [`disjunction`](super::disjunction), bounds only discard, and a score is summed afresh.

use std::ops::Range;

use lockstep_model::simd::vectorized;
use lockstep_model::{Corrupt, RowMask};

use super::intersection::Intersection;
use super::{Addend, Best, Hit, TopK, Unconfirmed};
use crate::index::{BLOCK, Cursor};

/// If a term has this many blocks for each of the rarest term's, their bounds cost more than they save.
const MOST_BOUNDED_BLOCKS: u32 = 4;

struct Lane<'a> {
    /// Its place among the addends.
    number: usize,
    frequencies: Frequencies<'a>,
    /// The most that it gives in the current stretch, and that the lanes after it do.
    bound: f32,
    later_bounds: f32,
    /// By slot. Negative where the row lacks the term.
    scores: [f32; BLOCK],
}

enum Frequencies<'a> {
    /// The intersection has found them, in its sparse list with this number.
    Intersected(usize),
    LookedUp(Box<Cursor<'a>>),
}

/// The wanted rows among those that hold every `required` addend, and the number that were scored in part or in full.
pub(super) fn top_k<'a>(
    addends: &[Addend<'a>],
    required: &[usize],
    mut phrases: Unconfirmed,
    allowed: &'a RowMask,
    wanted: TopK,
) -> Result<(Vec<Hit>, u64), Corrupt> {
    let mut intersection = Intersection::new(required.iter().map(|&number| addends[number].list), allowed);
    let mut lanes = lanes(addends, required, &intersection);
    let (mut best, mut examined) = (Best::among_rivals(wanted, addends.len()), 0);
    let mut parts = vec![None; addends.len()];
    while let Some(stretch) = intersection.next_stretch() {
        if set_bounds(&mut lanes, addends, &mut intersection, &stretch) < best.cutoff {
            continue;
        }
        intersection.intersect(stretch);
        examined += intersection.common.rows().len() as u64;
        vectorized(
            #[inline(always)]
            || score(&mut lanes, addends, &mut intersection, best.cutoff),
        );
        for (at, &row) in intersection.common.rows().iter().enumerate() {
            for lane in &lanes {
                parts[lane.number] = Some(lane.scores[intersection.common.slot(at)]).filter(|&score| score >= 0.0);
            }
            phrases.offer(row, &mut parts, &mut best);
        }
    }
    for lane in &lanes {
        if let Frequencies::LookedUp(cursor) = &lane.frequencies {
            cursor.check()?;
        }
    }
    intersection.check().and(phrases.check())?;
    Ok((best.into_hits(), examined))
}

/// Those whose frequencies cost nothing more come first, and then the weightiest.
fn lanes<'a>(addends: &[Addend<'a>], required: &[usize], intersection: &Intersection) -> Vec<Lane<'a>> {
    let lane = |number, frequencies| Lane { number, frequencies, bound: 0.0, later_bounds: 0.0, scores: [0.0; BLOCK] };
    let mut lanes = Vec::with_capacity(addends.len());
    let members = intersection.sparse.iter().enumerate();
    lanes.extend(members.map(|(place, member)| lane(required[member.number], Frequencies::Intersected(place))));
    let mut rest = Vec::from_iter((0..addends.len()).filter(|&number| lanes.iter().all(|it| it.number != number)));
    rest.sort_unstable_by(|&a, &b| addends[b].scorer.ceiling.total_cmp(&addends[a].scorer.ceiling));
    let looked_up = |number: usize| lane(number, Frequencies::LookedUp(addends[number].list.cursor().into()));
    lanes.extend(rest.into_iter().map(looked_up));
    lanes
}

/// Gives their sum.
fn set_bounds<'a>(
    lanes: &mut [Lane<'a>],
    addends: &[Addend],
    intersection: &mut Intersection<'a>,
    stretch: &Range<u32>,
) -> f32 {
    let (most_rows, mut later_bounds) = (addends[lanes[0].number].list.rows.saturating_mul(MOST_BOUNDED_BLOCKS), 0.0);
    for lane in lanes.iter_mut().rev() {
        let Addend { list, scorer, .. } = addends[lane.number];
        let cursor = match &mut lane.frequencies {
            Frequencies::Intersected(place) => &mut intersection.sparse[*place].cursor,
            Frequencies::LookedUp(cursor) => cursor,
        };
        lane.bound = scorer.ceiling;
        if list.rows <= most_rows {
            lane.bound = 0.0;
            cursor.skip_to(stretch.start);
            cursor.peaks_before(stretch.end, |peak| lane.bound = lane.bound.max(scorer.bound(peak)));
        }
        lane.later_bounds = later_bounds;
        later_bounds += lane.bound;
    }
    later_bounds
}

/// Leaves the common rows that can reach `cutoff`, with their scores in every lane.
#[inline(always)]
fn score(lanes: &mut [Lane], addends: &[Addend], intersection: &mut Intersection, cutoff: f32) {
    let (Intersection { sparse, common, .. }, mut estimates) = (intersection, [0.0; BLOCK]);
    for Lane { number, frequencies, later_bounds, scores, .. } in lanes {
        let Addend { lengths, scorer, gate, .. } = addends[*number];
        if common.rows().is_empty() {
            return;
        }
        match frequencies {
            Frequencies::Intersected(place) => {
                let repeats = &sparse[*place].repeats;
                common.retain(|row, slot| {
                    scores[slot] = scorer.score(repeats[slot].wrapping_add(1) as f32, lengths.get(row) as f32);
                    estimates[slot] += scores[slot];
                    estimates[slot] + *later_bounds >= cutoff
                });
            }
            Frequencies::LookedUp(cursor) => {
                scores.fill(-1.0);
                cursor.look_up(common.rows(), |at, frequency| {
                    let (row, slot) = (common.rows()[at], common.slot(at));
                    if gate.is_none_or(|gate| gate.contains(row)) {
                        scores[slot] = scorer.score(frequency as f32, lengths.get(row) as f32);
                        estimates[slot] += scores[slot];
                    }
                });
                common.retain(|_, slot| estimates[slot] + *later_bounds >= cutoff);
            }
        }
    }
}
