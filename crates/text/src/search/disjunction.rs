//! The best rows of one source when any term will do, by block-max MaxScore, a window of rows at a time.
//!
//! In each window the terms whose bounds cannot reach the threshold even together are only probed, for rows
//! that the other terms put forward and that can still reach it.
//!
//! Invariant: estimates and bounds only ever discard rows, and with a margin wider than any rounding, so a row
//! that ties the threshold is kept. The score of a surviving row is summed afresh, in the query's order.

use lockstep_model::simd::vectorized;
use lockstep_model::{Corrupt, RowMask};

use super::{Addend, Best, Hit, TopK, Unconfirmed, next_in};
use crate::index::{Cursor, END};

const WINDOW: usize = 4096;
/// Windows start small and double, so that few rows are scored before there is a threshold.
const FIRST_WINDOW: u32 = 256;
/// The most terms, and the most postings of each, that are scored to guess a first threshold.
const PRIMING_TERMS: usize = 2;
const PRIMING_POSTINGS: usize = 512;

/// The wanted rows, best first, and the number of rows that were scored in part or in full to find them.
pub(crate) fn pruned_top_k(
    addends: Vec<Addend>,
    phrases: Unconfirmed,
    allowed: &RowMask,
    wanted: TopK,
) -> Result<(Vec<Hit>, u64), Corrupt> {
    let mut lanes: Vec<_> = addends.into_iter().map(Lane::new).collect();
    if lanes.is_empty() || wanted.k == 0 {
        return Ok((Vec::new(), 0));
    }
    let mut best = Best::among_rivals(wanted, lanes.len());
    let mut by_ceiling: Vec<_> = (0..lanes.len()).collect();
    by_ceiling.sort_unstable_by(|&a, &b| lanes[a].addend.scorer.ceiling.total_cmp(&lanes[b].addend.scorer.ceiling));
    // On a later page a good row may belong to an earlier one, so it proves nothing, and nor does a word of a phrase.
    // A guess seldom beats the floor that another source has set.
    if wanted.after.is_none() && phrases.is_empty() && wanted.floor == 0.0 {
        let weightiest = by_ceiling.iter().rev().map(|&lane| &lanes[lane].addend);
        let mut plentiful = weightiest.filter(|addend| addend.list.rows as usize >= wanted.k).take(PRIMING_TERMS);
        best.raise_floor(plentiful.find_map(|addend| prime(addend, allowed, wanted.k)).unwrap_or(0.0));
    }

    let mut window = Window::new(allowed, lanes.len(), phrases);
    let (mut start, mut size) = (0, if wanted.floor > 0.0 { WINDOW as u32 } else { FIRST_WINDOW });
    loop {
        start = next_in(allowed, first_contender(&mut lanes, &by_ceiling, best.cutoff, start));
        if start == END {
            break;
        }
        let end = start.saturating_add(size);
        vectorized(
            #[inline(always)]
            || window.search(&mut lanes, start, end, &mut best),
        );
        (start, size) = (end, (WINDOW as u32).min(size * 2));
    }
    lanes.iter().try_for_each(|lane| lane.cursor.check()).and(window.phrases.check())?;
    Ok((best.into_hits(), window.examined))
}

/// A score that `k` rows are known to reach: the `k`-th best that a term gives by itself.
fn prime(addend: &Addend, allowed: &RowMask, k: usize) -> Option<f32> {
    let (mut cursor, mut scored) = (addend.list.cursor(), Scored::default());
    while scored.rows.len() < PRIMING_POSTINGS && cursor.block_end() != END {
        scored.extend(addend, cursor.block_postings(0, END));
        cursor.next_block();
    }
    scored.retain(|row, _| allowed.contains(row) && addend.gate.is_none_or(|gate| gate.contains(row)));
    let rank = scored.scores.len().checked_sub(k)?;
    Some(*scored.scores.select_nth_unstable_by(rank, f32::total_cmp).1)
}

/// No row from `start` up to the result has enough terms to reach `cutoff`.
fn first_contender(lanes: &mut [Lane], by_ceiling: &[usize], cutoff: f32, start: u32) -> u32 {
    let (mut reach, mut first) = (0.0, END);
    for &number in by_ceiling {
        let lane = &mut lanes[number];
        reach += lane.addend.scorer.ceiling;
        if reach >= cutoff {
            first = first.min(lane.cursor.earliest(start));
        }
    }
    first.max(start)
}

/// Rows in ascending order, each with a score or a part of one.
#[derive(Default)]
struct Scored {
    rows: Vec<u32>,
    scores: Vec<f32>,
}

impl Scored {
    fn clear(&mut self) {
        self.rows.clear();
        self.scores.clear();
    }

    #[inline]
    fn push(&mut self, row: u32, score: f32) {
        self.rows.push(row);
        self.scores.push(score);
    }

    /// Lengths are gathered first, which leaves the arithmetic free to be vectorised.
    #[inline(always)]
    fn extend(&mut self, addend: &Addend, (rows, repeats): (&[u32], &[u32])) {
        let (from, lengths, scorer) = (self.scores.len(), addend.lengths, addend.scorer);
        self.rows.extend_from_slice(rows);
        self.scores.extend(rows.iter().map(|&row| lengths.get(row) as f32));
        for (slot, &repeats) in self.scores[from..].iter_mut().zip(repeats) {
            *slot = scorer.score(repeats.wrapping_add(1) as f32, *slot);
        }
    }

    /// Has no branch on the outcome, which is as good as random.
    #[inline(always)]
    fn retain(&mut self, keep: impl Fn(u32, f32) -> bool) {
        let (rows, mut kept) = (&mut self.rows[..], 0);
        let scores = &mut self.scores[..rows.len()];
        for at in 0..rows.len() {
            let (row, score) = (rows[at], scores[at]);
            (rows[kept], scores[kept]) = (row, score);
            kept += usize::from(keep(row, score));
        }
        self.rows.truncate(kept);
        self.scores.truncate(kept);
    }
}

/// One term's progress through the source.
struct Lane<'a> {
    addend: Addend<'a>,
    cursor: Cursor<'a>,
    /// The most that the term gives in the current window.
    bound: f32,
    /// What it was found to give there.
    found: Scored,
}

impl<'a> Lane<'a> {
    fn new(addend: Addend<'a>) -> Self {
        Self { cursor: addend.list.cursor(), addend, bound: 0.0, found: Scored::default() }
    }

    /// Sets `bound`, and says whether the window may hold the term at all.
    #[inline(always)]
    fn enter(&mut self, start: u32, end: u32) -> bool {
        self.found.clear();
        self.bound = 0.0;
        let present = self.cursor.earliest(start) < end;
        if present {
            self.cursor.peaks_before(end, |peak| self.bound = self.bound.max(self.addend.scorer.bound(peak)));
        }
        present
    }

    /// Scores the term's postings in the window, except in blocks that cannot give `needed` or have no allowed row.
    #[inline(always)]
    fn scan(&mut self, mut start: u32, end: u32, needed: f32, allowed: &RowMask) {
        while start < end {
            self.cursor.skip_to(start);
            if self.addend.scorer.bound(self.cursor.block_peak()) >= needed {
                self.found.extend(&self.addend, self.cursor.block_postings(start, end));
            }
            start = self.cursor.block_end().saturating_add(1);
            if start < end {
                start = next_in(allowed, start);
            }
        }
        if let Some(gate) = self.addend.gate {
            self.found.retain(|row, _| gate.contains(row));
        }
    }

    /// Adds the term's score to each candidate that holds it.
    #[inline(always)]
    fn probe(&mut self, candidates: &mut Scored) {
        let Addend { lengths, scorer, gate, .. } = self.addend;
        self.cursor.look_up(&candidates.rows, |at, frequency| {
            let row = candidates.rows[at];
            if gate.is_none_or(|gate| gate.contains(row)) {
                let score = scorer.score(frequency as f32, lengths.get(row) as f32);
                self.found.push(row, score);
                candidates.scores[at] += score;
            }
        });
    }
}

/// The working space for one window.
struct Window<'a> {
    allowed: &'a RowMask,
    /// The lanes that are present, by ascending bound, each with the sum of the bounds before it.
    order: Vec<(usize, f32)>,
    candidates: Scored,
    /// By row within the window, and all zero between uses. Empty until several terms are scanned.
    sums: Vec<f32>,
    phrases: Unconfirmed<'a>,
    /// What each lane gives one row.
    parts: Vec<Option<f32>>,
    examined: u64,
}

impl<'a> Window<'a> {
    fn new(allowed: &'a RowMask, lanes: usize, phrases: Unconfirmed<'a>) -> Self {
        let (order, parts) = (Vec::with_capacity(lanes), vec![None; lanes]);
        Self { allowed, order, candidates: Scored::default(), sums: Vec::new(), phrases, parts, examined: 0 }
    }

    #[inline(always)]
    fn search(&mut self, lanes: &mut [Lane], start: u32, end: u32, best: &mut Best) {
        let cutoff = best.cutoff;
        self.order.clear();
        self.order.extend((0..lanes.len()).filter(|&lane| lanes[lane].enter(start, end)).map(|lane| (lane, 0.0)));
        self.order.sort_unstable_by(|a, b| lanes[a.0].bound.total_cmp(&lanes[b.0].bound));
        let mut reach = 0.0;
        for (lane, below) in &mut self.order {
            *below = reach;
            reach += lanes[*lane].bound;
        }
        let Some(probed) = self.order.iter().position(|&(lane, below)| below + lanes[lane].bound >= cutoff) else {
            return;
        };

        // A block may be passed over only if no other term puts its rows forward, or they would lose its part.
        let (first_scanned, probed_reach) = self.order[probed];
        if probed + 1 == self.order.len() {
            let lane = &mut lanes[first_scanned];
            lane.scan(start, end, cutoff - probed_reach, self.allowed);
            self.candidates.rows.clone_from(&lane.found.rows);
            self.candidates.scores.clone_from(&lane.found.scores);
        } else {
            self.order[probed..].iter().for_each(|&(lane, _)| lanes[lane].scan(start, end, 0.0, self.allowed));
            self.add_up(lanes, probed, start);
        }
        self.examined += self.candidates.rows.len() as u64;
        self.candidates.retain(|_, estimate| estimate + probed_reach >= cutoff);
        self.candidates.retain(|row, _| self.allowed.contains(row));

        for &(lane, below) in self.order[..probed].iter().rev() {
            lanes[lane].probe(&mut self.candidates);
            self.candidates.retain(|_, estimate| estimate + below >= cutoff);
        }
        for (&row, &estimate) in self.candidates.rows.iter().zip(&self.candidates.scores) {
            if estimate >= best.cutoff && !(self.phrases.is_empty() && best.is_on_earlier_page(estimate)) {
                for (part, Lane { found, .. }) in self.parts.iter_mut().zip(&*lanes) {
                    *part = found.rows.binary_search(&row).ok().map(|at| found.scores[at]);
                }
                self.phrases.offer(row, &mut self.parts, best);
            }
        }
    }

    /// Makes candidates of the rows that the lanes from `first` on have found.
    #[inline(always)]
    fn add_up(&mut self, lanes: &[Lane], first: usize, start: u32) {
        self.sums.resize(WINDOW.min(self.allowed.universe().next_power_of_two()), 0.0);
        let (mut seen, wrap) = ([0u64; WINDOW / 64], self.sums.len() - 1);
        for found in self.order[first..].iter().map(|&(lane, _)| &lanes[lane].found) {
            for (&row, &score) in found.rows.iter().zip(&found.scores) {
                let at = row.wrapping_sub(start) as usize & wrap;
                self.sums[at] += score;
                seen[at / 64] |= 1 << (at % 64);
            }
        }
        self.candidates.clear();
        for (number, mut word) in seen.into_iter().enumerate() {
            while word != 0 {
                let at = number * 64 + word.trailing_zeros() as usize;
                self.candidates.push(start.wrapping_add(at as u32), std::mem::take(&mut self.sums[at]));
                word &= word - 1;
            }
        }
    }
}
