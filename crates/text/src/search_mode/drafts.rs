//! Sums all of a row's score but the nearness of its words, a window of rows at a time.
//!
//! Only the rows that were picked get a *slot* for their sums, so the work follows those, however thinly they are spread.
//!
//! Invariant: each row's sums are taken in the order of the words and then of the fields, whatever its source holds.

use lockstep_model::Corrupt;

use super::finder::Finder;
use super::weights::WeighedWord;
use super::{Presence, SHARES, nearness};
use crate::index::{Lane, Lengths, Picked};
use crate::search::TermScorer;

pub(super) const OTHER_FIELDS: f32 = 0.1;
/// What a row's sum is scaled by if it holds next to none of the query's idf. With all of that it keeps the whole.
pub(super) const LEAST_SCALE: f32 = 0.2;
/// In picked rows. Their slots fit the processor's cache.
const WINDOW: usize = if cfg!(test) { 50 } else { 2048 };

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
    picked: &'a Picked,
    /// For each word of the mask that has a row, how many rows are picked before it.
    before: Vec<u32>,
}

impl<'a> Drafter<'a> {
    pub fn new(finder: &'a Finder, wanted: &[&WeighedWord], picked: &'a Picked) -> Result<Self, Corrupt> {
        let idf = wanted.iter().fold(0.0, |sum, word| sum + word.idf).max(f32::MIN_POSITIVE);
        let mut words = Vec::with_capacity(wanted.len());
        for (number, word) in wanted.iter().enumerate() {
            let mut lanes = Vec::with_capacity(word.forms.len());
            for (form, scorer) in &word.forms {
                finder.for_each_lane(form, Some(picked), |lane| {
                    lanes.push((form.field, *scorer, form.shares, lane));
                    Ok(())
                })?;
            }
            let most_nearness = wanted[..number].last().map_or(0.0, |before| nearness::bound([before, word]));
            let is_required = word.presence == Presence::Required;
            words.push(WordLanes { is_required, coverage: (1.0 - LEAST_SCALE) * word.idf / idf, most_nearness, lanes });
        }
        let lengths = finder.indexes.iter().map(|index| index.lengths()).collect::<Result<_, _>>()?;
        let mut before = vec![0; picked.mask().words().len()];
        picked.rows().iter().enumerate().rev().for_each(|(at, row)| before[*row as usize / 64] = at as u32);
        Ok(Self { words, lengths, longest: longest_fillable(wanted), picked, before })
    }

    /// Calls `visit` with each picked row in ascending order, and whether it holds every required word.
    #[inline]
    pub fn for_each(mut self, mut visit: impl FnMut(u32, Draft, bool)) -> Result<(), Corrupt> {
        let required_words = self.words.iter().filter(|word| word.is_required).count() as u32;
        for (number, rows) in self.picked.rows().chunks(WINDOW).enumerate() {
            for (slot, &row) in self.sum(rows, number * WINDOW).into_iter().zip(rows) {
                visit(row, slot.draft, slot.required_words == required_words);
            }
        }
        self.words.iter().flat_map(|word| &word.lanes).try_for_each(|(.., lane)| lane.check())
    }

    /// A slot for each of `rows`, before which `passed` others are picked.
    fn sum(&mut self, rows: &[u32], passed: usize) -> Vec<Slot> {
        let Self { words, lengths, longest, picked, before } = self;
        let (fields, mut slots, mut fillable) = (lengths.len(), vec![Slot::default(); rows.len()], Vec::new());
        // For the word being added: what each field has of it in each slot, and by slot a bit for each that has any.
        let (mut found, mut holding) = (vec![Found::default(); rows.len() * fields], vec![0_u64; rows.len()]);
        let (mask, before) = (picked.mask().words(), &before[..]);
        let picked_before = |row: u32| {
            let earlier = mask[row as usize / 64] & !(u64::MAX << (row % 64));
            before[row as usize / 64] + earlier.count_ones()
        };
        let (mut postings, mut holders) = (Vec::with_capacity(rows.len()), Vec::with_capacity(rows.len()));
        for (number, word) in words.iter_mut().enumerate() {
            holders.clear();
            for &mut (field, scorer, shares, ref mut lane) in &mut word.lanes {
                let (lengths, found) = (lengths[field], &mut found[field * rows.len()..][..rows.len()]);
                postings.clear();
                lane.read_among(picked, rows, &mut postings);
                for &(row, frequency) in &postings {
                    let slot = (picked_before(row) as usize).wrapping_sub(passed);
                    let (Some(found), Some(holding)) = (found.get_mut(slot), holding.get_mut(slot)) else { continue };
                    *found = Found::new(scorer.score(frequency as f32, lengths.get(row) as f32), shares).max(*found);
                    if *holding == 0 {
                        holders.push(slot);
                    }
                    *holding |= 1 << field;
                }
            }
            let holders = holders.iter().copied();
            for (field, lengths) in lengths.iter().enumerate().filter(|_| number == 0) {
                let may_fill = |&slot: &usize| holding[slot] >> field & 1 == 1 && lengths.get(rows[slot]) <= *longest;
                let empty = |slot| Fillable { slot, field, score: 0.0, shares: 0 };
                fillable.extend(holders.clone().filter(may_fill).map(empty));
            }
            fillable.retain_mut(|Fillable { slot, field, score, shares }| {
                let found = found[*field * rows.len() + *slot];
                (*score, *shares) = (*score + found.score(), *shares + found.shares());
                holding[*slot] >> *field & 1 == 1
            });
            for at in holders {
                slots[at].add(
                    number,
                    word,
                    std::mem::take(&mut holding[at]),
                    found[at..].iter_mut().step_by(rows.len()),
                );
            }
        }
        for Fillable { slot, field, score, shares } in fillable {
            if shares / SHARES >= lengths[field].get(rows[slot]) {
                slots[slot].draft.score += score;
            }
        }
        slots
    }
}

impl Slot {
    /// Adds a word that the fields with a bit in `holding` have, and clears what was `found` in them.
    #[inline]
    fn add<'a>(&mut self, number: usize, word: &WordLanes, holding: u64, found: impl Iterator<Item = &'a mut Found>) {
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
