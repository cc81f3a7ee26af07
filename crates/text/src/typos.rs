//! Which tokens are a typo away from a word, and which of those a search uses.
//!
//! A dictionary lists tokens whose rows are all hidden, and each shard lists others. So each source gives its
//! [`Candidates`] with their visible rows, these are added up over the table, and only then are some chosen.
//!
//! Invariant: the choice depends on the visible rows of the table alone.

use std::cmp::Reverse;

use lockstep_model::limits;
use serde::{Deserialize, Serialize};

use crate::analysis::natural::{hangul, is_number, split_kind};

const ONE_TYPO_FROM: usize = 5;
const TWO_TYPOS_FROM: usize = 9;
/// In characters. Each needs a bit of a [`Distances`] word, and nobody types a longer one by hand.
const LONGEST_WORD: usize = 63;
/// In characters. A longer token is nobody's typo.
pub(crate) const LONGEST_TOKEN: usize = 128;

const TOO_FAR: u8 = 3;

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
        let signs = word.iter().filter(|&&c| !c.is_ascii_punctuation() && !hangul::is_consonant(c)).count();
        let digits = word.iter().filter(|&&c| is_number(c)).count();
        let edits = if signs >= TWO_TYPOS_FROM { 2 } else { 1 };
        (signs >= ONE_TYPO_FROM && 2 * digits < signs && word.len() <= LONGEST_WORD).then(|| Self {
            kind: kind.to_owned(),
            word,
            edits,
            prefix,
        })
    }

    /// A shorter word has fewer typos.
    pub(crate) fn least_letters(&self) -> usize {
        if self.edits == 1 { ONE_TYPO_FROM } else { TWO_TYPOS_FROM }
    }

    /// False if an ASCII token lacks so many of the word's letters that it cannot be a typo of it. That is quick to see.
    pub(crate) fn may_accept(&self, token: &str) -> bool {
        let (kind, token) = split_kind(token);
        kind == self.kind && token.len() + usize::from(self.edits) >= self.word.len() && {
            let letters = token.bytes().fold(0, |letters, byte| letters | letter_bit(byte.into()));
            self.word.iter().filter(|&&c| letters & letter_bit(c) == 0).count() <= self.edits.into()
        }
    }

    pub(crate) fn accepts(&self, token: &str) -> bool {
        let (kind, token) = split_kind(token);
        let is_long_enough = token.len() + usize::from(self.edits) >= self.word.len();
        let read = |distances: Distances, c| {
            Some(distances.after(self, self.places_of(c))).filter(|distances| distances.may_lead_to_a_typo(self))
        };
        kind == self.kind
            && is_long_enough
            && token.chars().try_fold(Distances::START, read).is_some_and(|whole| whole.penalty(self).is_some())
            && token.chars().count() <= LONGEST_TOKEN
    }

    /// Bit `n` is set if `c` is the word's `n`th character, counting from 1.
    pub(crate) fn places_of(&self, c: char) -> u64 {
        self.word.iter().rev().fold(0, |places, &own| (places | u64::from(own == c)) << 1)
    }
}

/// Letters share bits, so this only rules some out.
pub(crate) fn letter_bit(letter: char) -> u32 {
    1 << (letter as u32 % 32)
}

/// How far a token's beginning is from each beginning of a word: the bit-parallel automaton of Wu and Manber, with swaps.
#[derive(Clone, Copy)]
pub(crate) struct Distances {
    /// Bit `n` of `within[k]` is set if the word's first `n` characters are at most `k` edits away.
    within: [u64; 3],
    /// The bits that one edit and two would gain if the next character completed a swap.
    swapping: [u64; 2],
    /// For an unfinished word, the least distance from all of it to any beginning of the token so far.
    nearest: u8,
}

impl Distances {
    pub const START: Self = Self { within: [0b1, 0b11, 0b111], swapping: [0; 2], nearest: TOO_FAR };

    /// With one more character, which the word has at `places`.
    #[inline]
    pub fn after(self, typos: &Typos, places: u64) -> Self {
        let in_word = u64::MAX >> (LONGEST_WORD - typos.word.len());
        let mut next = Self { within: [(self.within[0] << 1) & places, 0, 0], ..self };
        for edits in 1..3 {
            let (matched, fewer) = ((self.within[edits] << 1) & places, self.within[edits - 1]);
            let (added, changed, lost) = (fewer, fewer << 1, next.within[edits - 1] << 1);
            let swapped = self.swapping[edits - 1] & (places << 1);
            next.within[edits] = (matched | added | changed | lost | swapped) & in_word;
            next.swapping[edits - 1] = (fewer << 2) & places;
        }
        if typos.prefix {
            next.nearest = self.nearest.min(next.whole(typos));
        }
        next
    }

    /// `None` if any next character will do. Otherwise the word must have it at one of these places.
    #[inline]
    pub fn needed_places(self, typos: &Typos) -> Option<u64> {
        let edits = usize::from(typos.edits);
        let has_slack = self.within[edits - 1] != 0 || self.nearest <= typos.edits;
        (!has_slack).then(|| self.within[edits] << 1 | self.swapping[edits - 1] >> 1)
    }

    /// For an unfinished word, whether some beginning of the token so far is near it, or equals it.
    #[inline]
    pub fn begins_nearly(self, typos: &Typos) -> bool {
        self.nearest <= typos.edits
    }

    /// Whether the token, or one that begins like it, can be a typo.
    #[inline]
    pub fn may_lead_to_a_typo(self, typos: &Typos) -> bool {
        self.nearest != 0 && (self.nearest <= typos.edits || !self.is_settled(typos))
    }

    /// Whether every token that begins like this one has its penalty.
    #[inline]
    pub fn is_settled(self, typos: &Typos) -> bool {
        self.within[usize::from(typos.edits)] == 0
    }

    /// 0 for one typo and 2 for two, and one more if only the token's beginning is that near.
    #[inline]
    pub fn penalty(self, typos: &Typos) -> Option<u8> {
        let whole = self.whole(typos);
        let distance = whole.min(self.nearest);
        (1..=typos.edits).contains(&distance).then(|| 2 * (distance - 1) + u8::from(distance < whole))
    }

    #[inline]
    fn whole(self, typos: &Typos) -> u8 {
        TOO_FAR - self.within.iter().map(|within| (within >> typos.word.len()) as u8 & 1).sum::<u8>()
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
    /// Tokens must come in order. Says whether there is room for more.
    pub(crate) fn push(&mut self, penalty: u8, token: &str, rows: u64) -> bool {
        self.0.extend((rows > 0).then(|| Candidate { penalty, token: token.into(), rows }));
        self.0.len() < CANDIDATES
    }

    /// Adds those of other rows.
    pub fn add(&mut self, mut other: Self) {
        if self.0.is_empty() {
            return *self = other;
        }
        self.0.append(&mut other.0);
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
