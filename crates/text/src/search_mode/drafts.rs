//! Sums all of a row's score but the nearness of its words, a window of rows at a time.
//!
//! The window's postings are read first. Only the rows that they name then get a *slot* for their sums, so the work
//! follows the matches, however thinly those are spread.
//!
//! Invariant: each row's sums are taken in the order of the words and then of the fields, whatever its source holds.

use std::ops::Range;

use lockstep_model::{Corrupt, RowMask};

use super::finder::Finder;
use super::weights::WeighedWord;
use super::{Presence, SHARES, nearness};
use crate::index::{Lane, Lengths};
use crate::search::TermScorer;

pub(super) const OTHER_FIELDS: f32 = 0.1;
/// What a row's sum is scaled by if it holds next to none of the query's idf. With all of that it keeps the whole.
pub(super) const LEAST_SCALE: f32 = 0.2;
/// In rows. A window is narrower if it could otherwise have more postings than [`MOST_POSTINGS`].
const WINDOW: usize = if cfg!(test) { 128 } else { 1 << 16 };
const MOST_POSTINGS: usize = if cfg!(test) { 512 } else { 1 << 18 };
/// Looking one row up in a list costs about as much as reading this many postings.
const POSTINGS_PER_PROBE: usize = if cfg!(test) { 2 } else { 4 };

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

struct Posting {
    /// Its row, until that is replaced by the row's slot.
    place: u32,
    field: u32,
    found: Found,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    draft: Draft,
    required_words: u32,
    /// One more than the number of the last word that it holds, and a bit for each field that holds that.
    after_word: u32,
    fields: u64,
}

/// A field of a row that is short enough for the query to fill, and holds every word so far.
struct Fillable {
    slot: usize,
    field: usize,
    score: f32,
    shares: u32,
}

pub(super) struct Drafter<'a> {
    words: Vec<WordLanes<'a>>,
    /// By field.
    lengths: Vec<Lengths<'a>>,
    longest: u32,
    allowed: &'a RowMask,
    allowed_count: usize,
    /// Those of the window, word after word, and where each word's end.
    postings: Vec<Posting>,
    word_ends: Vec<usize>,
}

impl<'a> Drafter<'a> {
    pub fn new(finder: &'a Finder, wanted: &[&WeighedWord], allowed: &'a RowMask) -> Result<Self, Corrupt> {
        let idf = wanted.iter().fold(0.0, |sum, word| sum + word.idf).max(f32::MIN_POSITIVE);
        let mut words = Vec::new();
        for (number, word) in wanted.iter().enumerate() {
            let mut lanes = Vec::with_capacity(word.forms.len());
            for (form, scorer) in &word.forms {
                lanes.extend(finder.lanes(form, allowed)?.into_iter().map(|it| (form.field, *scorer, form.shares, it)));
            }
            let most_nearness = wanted[..number].last().map_or(0.0, |before| nearness::bound([before, word]));
            let is_required = word.presence == Presence::Required;
            words.push(WordLanes { is_required, coverage: (1.0 - LEAST_SCALE) * word.idf / idf, most_nearness, lanes });
        }
        let lengths = finder.indexes.iter().map(|index| index.lengths()).collect::<Result<_, _>>()?;
        let (longest, allowed_count, postings) = (longest_fillable(wanted), allowed.count(), Vec::with_capacity(1024));
        Ok(Self { words, lengths, longest, allowed, allowed_count, postings, word_ends: Vec::new() })
    }

    /// Calls `visit` with each match in ascending order. Those of `equal` match whatever they hold or lack.
    #[inline]
    pub fn for_each(
        mut self,
        equal: &RowMask,
        excluded: &RowMask,
        mut visit: impl FnMut(u32, Draft),
    ) -> Result<(), Corrupt> {
        let (universe, mut end) = (self.allowed.universe() as u32, 0);
        let required_words = self.words.iter().filter(|word| word.is_required).count() as u32;
        let window = self.window();
        while let Some(first) = self.allowed.first_in(end..universe) {
            let start = first - first % 64;
            end = universe.min(start.saturating_add(window));
            self.read(&(start..end));
            let rows = self.assign_slots(start..end, equal);
            for (slot, &row) in self.sum(&rows).into_iter().zip(&rows) {
                if slot.required_words == required_words && !excluded.contains(row) || equal.contains(row) {
                    visit(row, slot.draft);
                }
            }
        }
        self.words.iter().flat_map(|word| &word.lanes).try_for_each(|(.., lane)| lane.check())
    }

    /// A multiple of 64.
    fn window(&self) -> u32 {
        let lanes = || self.words.iter().flat_map(|word| &word.lanes);
        let fits = lanes().map(|(.., lane)| lane.postings().min(self.allowed_count)).sum::<usize>() <= MOST_POSTINGS;
        (if fits { WINDOW } else { MOST_POSTINGS / lanes().count() }).clamp(1, WINDOW).next_multiple_of(64) as u32
    }

    fn read(&mut self, window: &Range<u32>) {
        let Self { words, lengths, allowed, allowed_count, postings, word_ends, .. } = self;
        let mut listed = None;
        postings.clear();
        word_ends.clear();
        for word in words {
            for &mut (field, scorer, shares, ref mut lane) in &mut word.lanes {
                let lengths = lengths[field];
                let mut add = |row: u32, frequency: u32| {
                    let found = Found::new(scorer.score(frequency as f32, lengths.get(row) as f32), shares);
                    postings.push(Posting { place: row, field: field as u32, found });
                };
                if *allowed_count * POSTINGS_PER_PROBE < lane.postings() {
                    lane.probe(listed.get_or_insert_with(|| Vec::from_iter(allowed.rows_in(window.clone()))), add);
                } else {
                    lane.read(window, |row, frequency| {
                        // A damaged list may give any row.
                        if allowed.contains(row) && window.contains(&row) {
                            add(row, frequency);
                        }
                    });
                }
            }
            word_ends.push(postings.len());
        }
    }

    /// Gives a slot to each row of `equal` or of a posting, and lists those rows. `window` starts at a multiple of 64.
    fn assign_slots(&mut self, window: Range<u32>, equal: &RowMask) -> Vec<u32> {
        let first_word = window.start as usize / 64;
        let mut held = equal.words()[first_word..(window.end as usize).div_ceil(64)].to_vec();
        for Posting { place, .. } in &self.postings {
            held[*place as usize / 64 - first_word] |= 1 << (place % 64);
        }
        let (mut rows, mut before) = (Vec::with_capacity(self.postings.len() + 1), Vec::with_capacity(held.len()));
        for (number, mut bits) in (first_word as u32..).zip(held.iter().copied()) {
            before.push(rows.len() as u32);
            while bits != 0 {
                rows.push(number * 64 + bits.trailing_zeros());
                bits &= bits - 1;
            }
        }
        for Posting { place, .. } in &mut self.postings {
            let word = *place as usize / 64 - first_word;
            *place = before[word] + (held[word] & !(u64::MAX << (*place % 64))).count_ones();
        }
        rows
    }

    fn sum(&self, rows: &[u32]) -> Vec<Slot> {
        let (fields, mut slots, mut fillable) = (self.lengths.len(), vec![Slot::default(); rows.len()], Vec::new());
        // For the word being added: by slot, what each field has of it, and a bit for each that has any.
        let (mut found, mut holding) = (vec![Found::default(); rows.len() * fields], vec![0_u64; rows.len()]);
        let mut start = 0;
        for (number, (word, &end)) in self.words.iter().zip(&self.word_ends).enumerate() {
            let postings = &self.postings[std::mem::replace(&mut start, end)..end];
            for posting in postings {
                let (slot, field) = (posting.place as usize, posting.field as usize);
                found[slot * fields + field] = found[slot * fields + field].max(posting.found);
                if number == 0 && holding[slot] >> field & 1 == 0 && self.lengths[field].get(rows[slot]) <= self.longest
                {
                    fillable.push(Fillable { slot, field, score: 0.0, shares: 0 });
                }
                holding[slot] |= 1 << field;
            }
            fillable.retain_mut(|Fillable { slot, field, score, shares }| {
                let found = found[*slot * fields + *field];
                (*score, *shares) = (*score + found.score(), *shares + found.shares());
                holding[*slot] >> *field & 1 == 1
            });
            for at in postings.iter().map(|posting| posting.place as usize) {
                let holding = std::mem::take(&mut holding[at]);
                if holding != 0 {
                    slots[at].add(number, word, holding, &mut found[at * fields..][..fields]);
                }
            }
        }
        fillable.sort_by_key(|fillable| fillable.field);
        for Fillable { slot, field, score, shares } in fillable {
            if shares / SHARES >= self.lengths[field].get(rows[slot]) {
                slots[slot].draft.score += score;
            }
        }
        slots
    }
}

impl Slot {
    /// Adds a word that the fields with a bit in `holding` have, and clears what was `found` in them.
    #[inline]
    fn add(&mut self, number: usize, word: &WordLanes, holding: u64, found: &mut [Found]) {
        let (mut best, mut others) = (0.0, 0.0);
        for found in found {
            let part = std::mem::take(found).score();
            others += if part < best { part } else { best };
            best = if part < best { best } else { part };
        }
        self.draft.score += best + OTHER_FIELDS * others;
        self.draft.coverage += word.coverage;
        if self.after_word == number as u32 && self.fields & holding != 0 {
            self.draft.most_nearness += word.most_nearness;
            self.draft.neighbours |= neighbours_bit(number);
        }
        self.required_words += u32::from(word.is_required);
        (self.after_word, self.fields) = (number as u32 + 1, holding);
    }
}

const _: () = assert!(lockstep_model::limits::INDEXES <= u64::BITS as usize, "each field needs a bit");
