//! BM25 of every visible row in double precision, sharing no code with Lockstep.

use std::collections::HashMap;

use unicode_segmentation::UnicodeSegmentation;

use crate::engine::{Answer, BUCKETS, Kind, Operator};

/// The relative error that single precision accounts for.
const TOLERANCE: f64 = 1e-5;

pub struct Judge<'a> {
    /// For each word, the id of a row for each time that it occurs.
    occurrences: HashMap<String, Vec<usize>>,
    lengths: Vec<f64>,
    texts: HashMap<usize, &'a str>,
}

pub struct Truth {
    by_id: Vec<f64>,
    best: Vec<f64>,
    pub total: u64,
}

impl<'a> Judge<'a> {
    pub fn new(original: &[(usize, &'a str)], overwrites: &[(usize, &'a str)]) -> Self {
        let visible: HashMap<_, _> = original.iter().chain(overwrites).copied().collect();
        let mut judge = Self { occurrences: HashMap::new(), lengths: vec![0.0; visible.len()], texts: visible };
        for id in 0..judge.texts.len() {
            for word in judge.texts[&id].unicode_words() {
                judge.occurrences.entry(word.to_lowercase()).or_default().push(id);
                judge.lengths[id] += 1.0;
            }
        }
        judge
    }

    /// A phrase is found only in texts that are lowercase words between single spaces.
    pub fn truth(&self, query: &str, kind: Kind) -> Truth {
        let rows = self.lengths.len() as f64;
        let average = self.lengths.iter().sum::<f64>() / rows;
        let (mut by_id, mut words_held) = (vec![0.0; self.lengths.len()], vec![0_u8; self.lengths.len()]);
        for occurrences in query.split(' ').filter_map(|word| self.occurrences.get(word)) {
            let holders = || occurrences.chunk_by(|a, b| a == b).map(|of_row| (of_row[0], of_row.len() as f64));
            let df = holders().count() as f64;
            let idf = (1.0 + (rows - df + 0.5) / (df + 0.5)).ln();
            for (id, tf) in holders() {
                by_id[id] += idf * 2.2 * tf / (tf + 1.2 * (0.25 + 0.75 * self.lengths[id] / average));
                words_held[id] += 1;
            }
        }
        let (words, phrase) = (query.split(' ').count() as u8, format!(" {query} "));
        for (id, score) in by_id.iter_mut().enumerate().filter(|(_, score)| **score > 0.0) {
            let matches = (!kind.is_filtered || id % BUCKETS == 0)
                && (kind.operator == Operator::Or || words_held[id] == words)
                && (kind.operator != Operator::Phrase || format!(" {} ", self.texts[&id]).contains(&phrase));
            *score = if matches { *score } else { 0.0 };
        }
        let mut best: Vec<_> = by_id.iter().copied().filter(|&score| score > 0.0).collect();
        let total = best.len() as u64;
        if best.len() > kind.k {
            best.select_nth_unstable_by(kind.k, |a, b| b.total_cmp(a));
            best.truncate(kind.k);
        }
        best.sort_by(|a, b| b.total_cmp(a));
        Truth { by_id, best, total }
    }
}

impl Truth {
    /// Whether every rank has the right score, and every row its own.
    pub fn agrees_with(&self, answer: &Answer) -> bool {
        let close = |a: f64, b: f64| (a - b).abs() <= TOLERANCE * b;
        let is_right = |(&(id, score), &best)| close(score, best) && close(score, self.by_id[id]);
        answer.len() == self.best.len() && answer.iter().zip(&self.best).all(is_right)
    }

    /// How many hits are at least as good as the last of the true top.
    pub fn in_top(&self, answer: &Answer) -> usize {
        let last = self.best.last().map_or(f64::INFINITY, |score| score * (1.0 - TOLERANCE));
        answer.iter().filter(|&&(id, _)| self.by_id[id] >= last).count()
    }
}
