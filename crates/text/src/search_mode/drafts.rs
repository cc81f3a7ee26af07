//! Sums all of a row's score but the nearness of its words, a window of rows at a time, so that the sums stay in the
//! processor's cache however large the source is.
//!
//! Invariant: each row's sums are taken in the order of the words and then of the fields, whatever its source holds.

use std::ops::Range;

use lockstep_model::{Corrupt, RowMask};
use smallvec::SmallVec;

use super::finder::Finder;
use super::weights::WeighedWord;
use super::{Presence, SHARES, nearness};
use crate::index::{Lane, Lengths};
use crate::search::TermScorer;

pub(super) const OTHER_FIELDS: f32 = 0.1;
/// What a row's sum is scaled by if it holds next to none of the query's idf. With all of that it keeps the whole.
pub(super) const LEAST_SCALE: f32 = 0.2;
const WINDOW: usize = if cfg!(test) { 128 } else { 2048 };

/// With fewer allowed rows in a window, each is looked for in the lists, which are then not read through.
const FEW_ROWS: usize = if cfg!(test) { 16 } else { 64 };

/// A bit for each row of a window.
type Bits = [u64; WINDOW / 64];
const NO_ROWS: Bits = [0; WINDOW / 64];

#[derive(Clone, Copy, Default)]
pub(super) struct Draft {
    pub score: f32,
    /// What the words that it holds add to [`LEAST_SCALE`].
    pub coverage: f32,
    /// Summed as the nearness will be. Rounding keeps order, so it needs no margin.
    pub most_nearness: f32,
    /// Has the [`neighbours_bit`] of each word that shares a field with the word before it.
    pub neighbours: u32,
}

/// Words far apart in a long query share a bit, which costs only some reading in vain.
pub(super) fn neighbours_bit(word: usize) -> u32 {
    1 << (word % 32)
}

/// The most tokens of a field that the query can account for.
pub(super) fn longest_fillable(wanted: &[&WeighedWord]) -> u32 {
    let shares = |word: &&WeighedWord| word.forms.iter().map(|(form, _)| form.shares).max().unwrap_or(0);
    wanted.iter().map(shares).sum::<u32>() / SHARES
}

/// What the best form of a word gives in one field of a row. Scores are never negative, so their bits sort as they do.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Found(u64);

impl Found {
    fn new(score: f32, shares: u32) -> Self {
        Self(u64::from(score.to_bits()) << 32 | u64::from(shares))
    }

    fn score(self) -> f32 {
        f32::from_bits((self.0 >> 32) as u32)
    }

    fn shares(self) -> u32 {
        self.0 as u32
    }
}

struct WordLanes<'a> {
    is_required: bool,
    coverage: f32,
    /// With the word before it.
    most_nearness: f32,
    /// Each with its field, its scorer and its shares.
    lanes: Vec<(usize, TermScorer, u32, Lane<'a>)>,
}

/// The rows of a window that may match.
enum Rows<'a> {
    Few(&'a [u32]),
    Many(Range<u32>, &'a RowMask),
}

/// One field of the rows of a window.
struct FieldSums<'a> {
    lengths: Lengths<'a>,
    /// For the word being read, and zero between words.
    found: Box<[Found; WINDOW]>,
    holding: Bits,
    holding_previous: Bits,
    /// The rows that are short enough for the query to fill, and hold every word so far; and their sums.
    fillable: Vec<(usize, f32, u32)>,
}

pub(super) struct Drafter<'a> {
    words: Vec<WordLanes<'a>>,
    fields: Vec<FieldSums<'a>>,
    longest: u32,
    drafts: Box<[Draft; WINDOW]>,
    allowed: &'a RowMask,
}

impl<'a> Drafter<'a> {
    pub fn new(finder: &'a Finder, wanted: &[&WeighedWord], allowed: &'a RowMask) -> Result<Self, Corrupt> {
        let idf = wanted.iter().fold(0.0, |sum, word| sum + word.idf).max(f32::MIN_POSITIVE);
        let mut words = Vec::new();
        for (number, word) in wanted.iter().enumerate() {
            let mut lanes = Vec::new();
            for (form, scorer) in &word.forms {
                lanes.extend(finder.lanes(form, allowed)?.into_iter().map(|it| (form.field, *scorer, form.shares, it)));
            }
            let most_nearness = wanted[..number].last().map_or(0.0, |before| nearness::bound([before, word]));
            let is_required = word.presence == Presence::Required;
            words.push(WordLanes { is_required, coverage: (1.0 - LEAST_SCALE) * word.idf / idf, most_nearness, lanes });
        }
        let fields = finder.indexes.iter().map(|index| {
            let (lengths, found) = (index.lengths()?, boxed());
            Ok(FieldSums { lengths, found, holding: NO_ROWS, holding_previous: NO_ROWS, fillable: Vec::new() })
        });
        let (longest, drafts) = (longest_fillable(wanted), boxed());
        Ok(Self { words, fields: fields.collect::<Result<_, Corrupt>>()?, longest, drafts, allowed })
    }

    /// Calls `visit` with each match in ascending order. Those of `equal` match whatever they hold or lack.
    #[inline]
    pub fn for_each(
        mut self,
        equal: &RowMask,
        excluded: &RowMask,
        mut visit: impl FnMut(u32, Draft),
    ) -> Result<(), Corrupt> {
        let (rows, mut end) = (self.allowed.universe() as u32, 0);
        let mut next_equal = equal.first_in(0..rows);
        loop {
            if next_equal.is_some_and(|row| row < end) {
                next_equal = equal.first_in(end..rows);
            }
            let next_rows = self.words.iter().flat_map(|word| &word.lanes).map(|(.., lane)| lane.next_row());
            let earliest = next_rows.chain(next_equal).min().unwrap_or(rows).clamp(end, rows);
            let Some(first) = self.allowed.first_in(earliest..rows) else { break };
            let start = first - first % WINDOW as u32;
            end = rows.min(start.saturating_add(WINDOW as u32));
            let (held, complete) = self.sum(start..end);
            let masks = equal.words().iter().zip(excluded.words()).skip(start as usize / 64);
            for (number, ((equal, excluded), (held, complete))) in masks.zip(held.iter().zip(complete)).enumerate() {
                let matches = held & complete & !excluded | equal;
                for_each_bit(number, matches, |at| visit(start + at as u32, std::mem::take(&mut self.drafts[at])));
                for_each_bit(number, held & !matches, |at| self.drafts[at] = Draft::default());
            }
        }
        self.words.iter().flat_map(|word| &word.lanes).try_for_each(|(.., lane)| lane.check())
    }

    /// Fills the drafts. Gives the rows that hold any word, and those that lack none that is required.
    fn sum(&mut self, window: Range<u32>) -> (Bits, Bits) {
        let Self { words, fields, longest, drafts, allowed } = self;
        let (mut held, mut complete) = (NO_ROWS, [u64::MAX; WINDOW / 64]);
        let few = SmallVec::<[u32; FEW_ROWS]>::from_iter(allowed.rows_in(window.clone()).take(FEW_ROWS));
        let rows = if few.len() < FEW_ROWS { Rows::Few(&few) } else { Rows::Many(window.clone(), allowed) };
        for (number, word) in words.iter_mut().enumerate() {
            for field in fields.iter_mut() {
                field.holding_previous = std::mem::replace(&mut field.holding, NO_ROWS);
            }
            for (field, scorer, shares, lane) in &mut word.lanes {
                if lane.next_row() < window.end {
                    fields[*field].read(lane, &rows, *scorer, *shares);
                }
            }
            let (mut anywhere, mut together) = (NO_ROWS, NO_ROWS);
            for field in fields.iter_mut() {
                field.narrow_fillable(window.start, (number == 0).then_some(*longest));
                for (at, (own, previous)) in field.holding.iter().zip(&field.holding_previous).enumerate() {
                    anywhere[at] |= own;
                    together[at] |= if number > 0 { own & previous } else { 0 };
                }
            }
            for (bits, (&anywhere, together)) in anywhere.iter().zip(together).enumerate() {
                for_each_bit(bits, anywhere, |at| {
                    let (mut best, mut others) = (0.0, 0.0);
                    for field in fields.iter_mut() {
                        let part = std::mem::take(&mut field.found[at]).score();
                        others += if part < best { part } else { best };
                        best = if part < best { best } else { part };
                    }
                    drafts[at].score += best + OTHER_FIELDS * others;
                    drafts[at].coverage += word.coverage;
                });
                for_each_bit(bits, together, |at| {
                    drafts[at].most_nearness += word.most_nearness;
                    drafts[at].neighbours |= neighbours_bit(number);
                });
                held[bits] |= anywhere;
                complete[bits] &= if word.is_required { anywhere } else { u64::MAX };
            }
        }
        for field in fields {
            for (at, score, shares) in field.fillable.drain(..) {
                if shares / SHARES >= field.lengths.get(window.start + at as u32) {
                    drafts[at].score += score;
                }
            }
        }
        (held, complete)
    }
}

impl FieldSums<'_> {
    #[inline]
    fn read(&mut self, lane: &mut Lane, rows: &Rows, scorer: TermScorer, shares: u32) {
        let (lengths, found, holding) = (self.lengths, &mut *self.found, &mut self.holding);
        let mut add = |row: u32, frequency: u32| {
            let at = row as usize % WINDOW;
            found[at] = found[at].max(Found::new(scorer.score(frequency as f32, lengths.get(row) as f32), shares));
            holding[at / 64] |= 1 << (at % 64);
        };
        match rows {
            Rows::Few(rows) => lane.probe(rows, add),
            Rows::Many(window, allowed) => lane.read(window, |row, frequency| {
                if allowed.contains(row) {
                    add(row, frequency);
                }
            }),
        }
    }

    /// Adds the word that was just read. For the first word, `longest` says which of its rows are short enough.
    fn narrow_fillable(&mut self, start: u32, longest: Option<u32>) {
        if let Some(longest) = longest {
            for (number, &holding) in self.holding.iter().enumerate() {
                let mut short = 0;
                for_each_bit(number, holding, |at| {
                    short |= u64::from(self.lengths.get(start + at as u32) <= longest) << (at % 64)
                });
                for_each_bit(number, short, |at| self.fillable.push((at, 0.0, 0)));
            }
        }
        self.fillable.retain_mut(|(at, score, shares)| {
            (*score, *shares) = (*score + self.found[*at].score(), *shares + self.found[*at].shares());
            self.holding[*at / 64] >> (*at % 64) & 1 == 1
        });
    }
}

/// Made on the heap, where `Box::new` would fill the stack and then copy it.
fn boxed<T: Clone + Default>() -> Box<[T; WINDOW]> {
    vec![T::default(); WINDOW].try_into().unwrap_or_else(|_| unreachable!("the vector has the array's length"))
}

/// Calls `visit` with the place in the window of each row that `bits`, the word `number` of its [`Bits`], has.
#[inline(always)]
fn for_each_bit(number: usize, mut bits: u64, mut visit: impl FnMut(usize)) {
    while bits != 0 {
        visit((number * 64 + bits.trailing_zeros() as usize) % WINDOW);
        bits &= bits - 1;
    }
}
