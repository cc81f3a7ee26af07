//! Which tokens are a typo away from a word, and which of those a search uses.
//!
//! A dictionary lists tokens whose rows are all hidden, and each shard lists others. So each source gives its
//! [`Candidates`] with their visible rows, these are added up over the table, and only then are some chosen.
//!
//! Invariant: the choice depends on the visible rows of the table alone.

use std::cmp::Reverse;

use lockstep_model::limits;
use serde::{Deserialize, Serialize};

use crate::analysis::natural::{is_number, split_kind};

const ONE_TYPO_FROM: usize = 5;
const TWO_TYPOS_FROM: usize = 9;
/// In characters. The cost of comparing grows with it, and nobody types a longer word by hand.
const LONGEST_WORD: usize = 64;

const CANDIDATES: usize = if cfg!(test) { 12 } else { limits::TYPO_CANDIDATES };
const CHOSEN: usize = if cfg!(test) { 5 } else { limits::TYPO_EXPANSIONS };

/// The tokens that differ from a word by a few letters added, lost, changed or swapped with a neighbour.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Typos {
    /// What a token of the same kind as the word begins with.
    pub(crate) kind: String,
    pub(crate) word: Vec<char>,
    pub(crate) edits: u8,
    /// The word is unfinished, so it is enough that a token begins nearly like it.
    pub(crate) prefix: bool,
}

impl Typos {
    /// `None` if the word is too short for a typo, or is mostly digits.
    pub(crate) fn of(term: &str, prefix: bool) -> Option<Self> {
        let (kind, word) = split_kind(term);
        let word: Vec<char> = word.chars().take(LONGEST_WORD + 1).collect();
        let signs = word.iter().filter(|c| !c.is_ascii_punctuation()).count();
        let digits = word.iter().filter(|&&c| is_number(c)).count();
        let edits = if signs >= TWO_TYPOS_FROM { 2 } else { 1 };
        (signs >= ONE_TYPO_FROM && 2 * digits < signs && word.len() <= LONGEST_WORD).then(|| Self {
            kind: kind.to_owned(),
            word,
            edits,
            prefix,
        })
    }

    pub(crate) fn accepts(&self, token: &str) -> bool {
        let (kind, token) = split_kind(token);
        let is_long_enough = token.len() + usize::from(self.edits) >= self.word.len();
        kind == self.kind && is_long_enough && matches!(Distances::new(self).compare(token), Comparison::Near(_))
    }
}

pub(crate) enum Comparison {
    /// With its penalty: 0 for one typo and 2 for two, and one more if only the token's beginning is that near.
    Near(u8),
    /// Too far, or no typo at all.
    Unwanted,
    /// No token is near from this one up to these bytes.
    NoneBefore(Vec<u8>),
}

/// The table of edit distances between a word and the last token, whose rows serve the next one that begins alike.
pub(crate) struct Distances<'a> {
    typos: &'a Typos,
    token: Vec<char>,
    /// A row for each prefix of `token`, with a cell for each prefix of the word.
    cells: Vec<u8>,
}

impl<'a> Distances<'a> {
    pub fn new(typos: &'a Typos) -> Self {
        Self { typos, token: Vec::new(), cells: (0..=typos.word.len() as u8).collect() }
    }

    pub fn compare(&mut self, token: &str) -> Comparison {
        let Typos { word, edits, prefix, .. } = self.typos;
        let (width, mut nearest_prefix, mut whole) = (word.len() + 1, u8::MAX, u8::MAX);
        for (depth, (offset, c)) in token.char_indices().enumerate() {
            if self.token.get(depth) != Some(&c) {
                self.replace_from(depth, c);
            }
            let row = &self.cells[(depth + 1) * width..][..width];
            whole = row[word.len()];
            if *prefix {
                nearest_prefix = nearest_prefix.min(whole);
            }
            if row.iter().all(|distance| distance > edits) {
                if nearest_prefix <= *edits {
                    break;
                }
                // Only a letter from this part of the word can do better than `c` did.
                let reach = usize::from(*edits) + 1;
                let nearby = word.iter().take(depth + reach).skip(depth.saturating_sub(reach));
                let mut next = token.as_bytes()[..offset].to_vec();
                match nearby.filter(|&&other| other > c).min() {
                    Some(other) => next.extend(other.encode_utf8(&mut [0; 4]).bytes()),
                    None => next.push(u8::MAX),
                }
                return Comparison::NoneBefore(next);
            }
        }
        match whole.min(nearest_prefix) {
            distance if distance == 0 || distance > *edits => Comparison::Unwanted,
            distance => Comparison::Near(2 * (distance - 1) + u8::from(distance < whole)),
        }
    }

    /// Makes `c` the last character of the token, after `depth` others.
    fn replace_from(&mut self, depth: usize, c: char) {
        let (word, width) = (&self.typos.word, self.typos.word.len() + 1);
        self.token.truncate(depth);
        self.cells.truncate((depth + 1) * width);
        let (above, here) = (depth * width, (depth + 1) * width);
        self.cells.push(self.cells[above] + 1);
        for (at, &wanted) in word.iter().enumerate() {
            let changed = self.cells[above + at] + u8::from(wanted != c);
            let mut distance = changed.min(self.cells[above + at + 1] + 1).min(self.cells[here + at] + 1);
            if at > 0 && word[at - 1] == c && self.token.last() == Some(&wanted) {
                distance = distance.min(self.cells[above - width + at - 1] + 1);
            }
            self.cells.push(distance);
        }
        self.token.push(c);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub penalty: u8,
    pub token: String,
    /// The visible rows that hold it; never zero.
    pub rows: u64,
}

/// The first few tokens of some [`Typos`] that visible rows hold, by penalty and then by token.
///
/// A token among the first of a table is among the first of each source that holds it, so its sum is exact.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidates(Vec<Candidate>);

impl Candidates {
    pub(crate) fn count<E>(
        mut tokens: Vec<(u8, String)>,
        mut visible_rows: impl FnMut(&str) -> Result<u64, E>,
    ) -> Result<Self, E> {
        tokens.sort_unstable();
        let mut candidates = Vec::new();
        for (penalty, token) in tokens {
            match visible_rows(&token)? {
                0 => {}
                rows => candidates.push(Candidate { penalty, token, rows }),
            }
            if candidates.len() == CANDIDATES {
                break;
            }
        }
        Ok(Self(candidates))
    }

    /// Adds those of other rows.
    pub fn add(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
        self.0.sort_by(|a, b| (a.penalty, &a.token).cmp(&(b.penalty, &b.token)));
        self.0.dedup_by(|next, kept| {
            let is_same = next.token == kept.token;
            kept.rows += if is_same { next.rows } else { 0 };
            is_same
        });
        self.0.truncate(CANDIDATES);
    }

    /// The nearest, and of those the most frequent.
    pub(crate) fn chosen(&self) -> Vec<&Candidate> {
        let mut chosen: Vec<_> = self.0.iter().collect();
        chosen.sort_by_key(|candidate| (candidate.penalty, Reverse(candidate.rows)));
        chosen.truncate(CHOSEN);
        chosen
    }
}
