//! The best rows so far, and the threshold that they set.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Hit;
use crate::index::END;

/// Which rows are wanted. Rows rank by descending score, then by ascending number.
#[derive(Clone, Copy, Debug, Default)]
pub struct TopK<'a> {
    pub k: usize,
    /// Rows that score less are not wanted: other sources already gave `k` this good. Zero if they did not.
    pub floor: f32,
    /// The scores of the best rows of those sources. A row may be left out if, with these, `k` rows beat it.
    pub rivals: &'a [f32],
    pub after: Option<After>,
}

/// Where the previous page ended. The next has lower scores, or this score in a row from `next_row` on.
#[derive(Clone, Copy, Debug)]
pub struct After {
    pub score: f32,
    pub next_row: u32,
}

/// The wanted rows among those that are already scored, and their number.
pub(crate) fn best_of(hits: &[Hit], wanted: TopK) -> (Vec<Hit>, u64) {
    let mut best = Best::new(wanted, 0);
    hits.iter().for_each(|hit| best.offer(hit.row, hit.score));
    (best.into_hits(), hits.len() as u64)
}

pub(crate) struct Best {
    k: usize,
    floor: f32,
    after: Option<After>,
    /// The worst on top. Scores are never negative, so their bits sort as they do. A rival has the row `END`, and so loses
    /// every tie here; only keys can settle those.
    heap: BinaryHeap<(Reverse<u32>, u32)>,
    /// The share of a score by which an estimate or a bound, summed in another order, may miss it.
    margin: f32,
    /// A row whose estimate is below this is not wanted.
    pub(super) cutoff: f32,
}

impl Best {
    /// Takes no notice of rivals. A score has at most `terms` parts.
    pub fn new(TopK { k, floor, after, .. }: TopK, terms: usize) -> Self {
        let (margin, heap) = ((2 * terms + 16) as f32 * f32::EPSILON, BinaryHeap::with_capacity(k.min(128) + 1));
        let mut best = Self { k, floor, after, heap, margin, cutoff: 0.0 };
        best.raise_floor(floor);
        best
    }

    /// Goes on under the threshold of the sources before, which each better row raises at once.
    pub(super) fn among_rivals(wanted: TopK, terms: usize) -> Self {
        let mut best = Self::new(wanted, terms);
        best.heap.extend(wanted.rivals.iter().take(wanted.k).map(|score| (Reverse(score.to_bits()), END)));
        best
    }

    pub(super) fn raise_floor(&mut self, floor: f32) {
        self.floor = self.floor.max(floor);
        // The second term covers scores so small that their rounding is no longer relative.
        self.cutoff = self.floor * (1.0 - self.margin) - f32::MIN_POSITIVE;
    }

    /// Whether a row whose score is about `estimate` certainly came before this page.
    #[inline]
    pub(super) fn is_on_earlier_page(&self, estimate: f32) -> bool {
        self.after.is_some_and(|after| estimate * (1.0 - self.margin) - f32::MIN_POSITIVE > after.score)
    }

    /// No row that scores less is wanted.
    pub fn floor(&self) -> f32 {
        self.floor
    }

    /// For a row that comes after all those offered, and so loses a tie with them. `bound` must be exact.
    #[inline]
    pub fn may_take_later_row(&self, bound: f32) -> bool {
        let wins_tie = || self.heap.len() < self.k || self.heap.peek().is_some_and(|&(_, row)| row == END);
        bound > self.floor || bound == self.floor && wins_tie()
    }

    pub fn offer(&mut self, row: u32, score: f32) {
        let follows = |after: After| score < after.score || (score == after.score && row >= after.next_row);
        if score < self.floor || !self.after.is_none_or(follows) {
            return;
        }
        let entry = (Reverse(score.to_bits()), row);
        if self.heap.len() < self.k {
            self.heap.push(entry);
        } else if let Some(mut worst) = self.heap.peek_mut().filter(|worst| entry < **worst) {
            *worst = entry;
        }
        if let Some(&(Reverse(worst), _)) = self.heap.peek().filter(|_| self.heap.len() == self.k) {
            self.raise_floor(f32::from_bits(worst));
        }
    }

    pub(super) fn into_hits(self) -> Vec<Hit> {
        let mut entries = self.heap.into_vec();
        entries.retain(|&(_, row)| row != END);
        entries.sort_unstable();
        entries.into_iter().map(|(Reverse(bits), row)| Hit { row, score: f32::from_bits(bits) }).collect()
    }
}
