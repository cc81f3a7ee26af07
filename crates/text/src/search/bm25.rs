//! The BM25 formula, with `k1` = 1.2. `bm25` mode has `b` = 0.75.
//!
//! Invariant: every step is one IEEE operation or `libm`'s logarithm, so the bits are the same on every CPU.
//! Rust never fuses a multiply and an add by itself.

use crate::Candidates;
use crate::index::Peak;
use crate::query::Query;

const K1: f64 = 1.2;
const B: f64 = 0.75;

/// The counts of one field, over the visible rows of the whole table.
#[derive(Clone, Copy, Debug)]
pub struct FieldStatistics<'a> {
    pub tokens: u64,
    /// For each of [`Tree::terms`](crate::Tree::terms), the rows that hold it.
    pub rows_with_term: &'a [u64],
    /// One for each of [`Tree::typos`](crate::Tree::typos).
    pub typos: &'a [Candidates],
}

/// A query and the table-wide statistics to rank it under.
pub(crate) struct Scorer<'a> {
    pub(crate) query: &'a Query,
    /// By field, then by term.
    pub(crate) terms: Vec<Vec<TermScorer>>,
}

impl<'a> Scorer<'a> {
    /// `statistics` must have the query's fields and terms.
    pub fn new(query: &'a Query, rows: u64, statistics: &[FieldStatistics]) -> Self {
        let terms = query.fields.iter().zip(statistics).map(|(field, counts)| {
            let scorer = |&holders: &u64| TermScorer::new(B, field.weight, idf(rows, holders), rows, counts.tokens);
            counts.rows_with_term.iter().map(scorer).collect()
        });
        Self { query, terms: terms.collect() }
    }
}

pub(crate) fn idf(rows: u64, holders: u64) -> f64 {
    libm::log(1.0 + (rows.saturating_sub(holders) as f64 + 0.5) / (holders as f64 + 0.5))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TermScorer {
    /// What the score tends to as the frequency grows.
    pub ceiling: f32,
    /// The part of the denominator that no length changes.
    flat: f32,
    per_token: f32,
}

impl TermScorer {
    /// In a field that has `tokens` in all the `rows`.
    pub fn new(b: f64, weight: f64, idf: f64, rows: u64, tokens: u64) -> Self {
        let per_token = (K1 * b * rows as f64 / tokens.max(1) as f64) as f32;
        Self { ceiling: (weight.abs() * idf * (K1 + 1.0)) as f32, flat: (K1 * (1.0 - b)) as f32, per_token }
    }

    #[inline]
    pub fn score(self, frequency: f32, length: f32) -> f32 {
        self.ceiling * (frequency / (frequency + (self.flat + self.per_token * length)))
    }

    /// No score in a block exceeds this by more than rounding does.
    #[inline]
    pub fn bound(self, peak: Peak) -> f32 {
        self.ceiling / (1.0 + self.flat / peak.max_frequency + self.per_token * peak.min_length_per_occurrence)
    }
}
