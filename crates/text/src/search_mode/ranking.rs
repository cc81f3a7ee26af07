//! Scores the rows of one source, a word at a time. A row's score is:
//!
//! 1. for each word, the BM25 of its best form in its best field, and a little of that in each other field;
//! 2. for each two neighbours in the query, a bonus that falls with their distance in the row;
//! 3. for each field that holds every word and nothing else, its words' scores once more;
//! 4. all of that scaled from a half to the whole, by the share of the query's idf that the row holds;
//! 5. and, if a field equals the query, a bonus above any such score.
//!
//! Invariant: each row's sums are taken in the order of the words and then of the fields, whatever its source holds.

use lockstep_model::{Corrupt, RowMask};

use super::weights::WeighedWord;
use super::{Form, Presence, SHARES, Weights};
use crate::analysis::{is_keyword, is_natural};
use crate::{Hit, TextIndex};

pub(super) const OTHER_FIELDS: f32 = 0.2;
/// For two words side by side, as a share of the most that the lesser can score.
pub(super) const NEARNESS: f32 = 0.2;
/// In positions. Words in the wrong order count as one further apart.
pub(super) const FURTHEST: u32 = 6;

/// A search bound to one source, and to the rows of it that may match.
pub(crate) struct Ranking<'a> {
    pub weights: &'a Weights<'a>,
    /// One for each field.
    pub indexes: Vec<&'a TextIndex>,
    pub allowed: &'a RowMask,
}

/// Where a form stands in a row.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub row: u32,
    pub start: u32,
    pub end: u32,
    pub ceiling: f32,
}

/// What the best form of a word gives in one field of a row, or the sum of that over words.
#[derive(Clone, Copy, Default)]
struct Found {
    score: f32,
    shares: u32,
}

/// The sums of one row.
#[derive(Clone, Copy, Default)]
struct Sums {
    score: f32,
    idf: f32,
    /// The greatest of the parts that are being compared, and the sum of the others. Zero between uses.
    best: f32,
    others: f32,
}

impl Sums {
    fn compare(&mut self, part: f32) {
        self.others += part.min(self.best);
        self.best = part.max(self.best);
    }

    fn settle(&mut self, share_of_others: f32) {
        self.score += self.best + share_of_others * self.others;
        (self.best, self.others) = (0.0, 0.0);
    }
}

impl Ranking<'_> {
    pub fn matches(&self) -> Result<RowMask, Corrupt> {
        let holders = self.wanted().map(|word| self.holders(word)).collect::<Result<Vec<_>, _>>()?;
        self.combine(&holders, &self.equal_rows()?)
    }

    /// Every match with its score, in row order.
    pub fn score_all(&self) -> Result<Vec<Hit>, Corrupt> {
        let rows = self.allowed.universe();
        let (mut sums, mut found) = (vec![Sums::default(); rows], vec![Found::default(); rows]);
        // By field, the rows that are short enough for the query to fill, and hold every word so far.
        let mut filling: Vec<Vec<(u32, Found)>> = vec![Vec::new(); self.indexes.len()];
        let shares = |word: &WeighedWord| word.forms.iter().map(|(form, _)| form.shares).max().unwrap_or(0);
        let longest = self.wanted().map(shares).sum::<u32>() / SHARES;
        let (mut holders, mut previous) = (Vec::new(), None::<(&WeighedWord, Vec<RowMask>)>);
        for word in self.wanted() {
            let (mut anywhere, mut by_field) = (RowMask::none(rows), Vec::new());
            for (field, filling) in filling.iter_mut().enumerate() {
                let (here, lengths) = (self.best_forms(word, field, &mut found)?, self.indexes[field].lengths()?);
                if previous.is_none() {
                    filling.extend(
                        here.rows().filter(|&row| lengths.get(row) <= longest).map(|row| (row, Found::default())),
                    );
                }
                filling.retain_mut(|(row, sum)| {
                    let part = found[*row as usize];
                    *sum = Found { score: sum.score + part.score, shares: sum.shares + part.shares };
                    here.contains(*row)
                });
                here.rows().for_each(|row| sums[row as usize].compare(std::mem::take(&mut found[row as usize]).score));
                anywhere.union(&here);
                by_field.push(here);
            }
            for row in anywhere.rows() {
                sums[row as usize].settle(OTHER_FIELDS);
                sums[row as usize].idf += word.idf;
            }
            if let Some((before, its_rows)) = previous {
                self.add_nearness([before, word], its_rows, &by_field, &mut sums)?;
            }
            holders.push(anywhere);
            previous = Some((word, by_field));
        }
        for (index, filling) in self.indexes.iter().zip(filling) {
            let lengths = index.lengths()?;
            for (row, sum) in filling.into_iter().filter(|(row, sum)| sum.shares / SHARES >= lengths.get(*row)) {
                sums[row as usize].score += sum.score;
            }
        }

        let (equal, idf) = (self.equal_rows()?, self.wanted().fold(0.0, |sum, word| sum + word.idf));
        let hit = |row: u32| {
            let sums = sums[row as usize];
            let score = sums.score * (0.5 + 0.5 * sums.idf / f32::max(idf, f32::MIN_POSITIVE));
            Hit { row, score: if equal.contains(row) { score + self.weights.equal_bonus } else { score } }
        };
        Ok(self.combine(&holders, &equal)?.rows().map(hit).collect())
    }

    fn wanted(&self) -> impl Iterator<Item = &WeighedWord> {
        self.weights.words.iter().filter(|word| word.presence != Presence::Excluded)
    }

    /// The rows that match, given those that hold each wanted word. A row that equals the query always does, so that
    /// `rm -rf` finds the title `rm -rf`.
    fn combine(&self, holders: &[RowMask], equal: &RowMask) -> Result<RowMask, Corrupt> {
        let mut matches = RowMask::none(self.allowed.universe());
        holders.iter().for_each(|holders| matches.union(holders));
        for (_, holders) in self.wanted().zip(holders).filter(|(word, _)| word.presence == Presence::Required) {
            matches.intersect(holders);
        }
        for word in self.weights.words.iter().filter(|word| word.presence == Presence::Excluded) {
            matches.subtract(&self.holders(word)?);
        }
        matches.union(equal);
        Ok(matches)
    }

    fn holders(&self, word: &WeighedWord) -> Result<RowMask, Corrupt> {
        let mut rows = RowMask::none(self.allowed.universe());
        word.forms.iter().try_for_each(|(form, _)| self.for_each_row(form, |row, _| rows.insert(row)))?;
        Ok(rows)
    }

    fn equal_rows(&self) -> Result<RowMask, Corrupt> {
        let mut rows = RowMask::none(self.allowed.universe());
        for form in &self.weights.query.equal {
            let (analyzer, lengths) =
                (self.weights.query.fields[form.field].analyzer, self.indexes[form.field].lengths()?);
            self.for_each_row(form, |row, _| {
                if is_natural(analyzer) || is_keyword(analyzer) || lengths.get(row) as usize == form.slots.len() {
                    rows.insert(row);
                }
            })?;
        }
        Ok(rows)
    }

    /// The rows that hold `word` in `field`. Writes what its best form gives each of them into `found`.
    fn best_forms(&self, word: &WeighedWord, field: usize, found: &mut [Found]) -> Result<RowMask, Corrupt> {
        let (mut rows, lengths) = (RowMask::none(found.len()), self.indexes[field].lengths()?);
        for (form, scorer) in word.forms.iter().filter(|(form, _)| form.field == field) {
            self.for_each_row(form, |row, frequency| {
                let score = scorer.score(frequency as f32, lengths.get(row) as f32);
                if score > found[row as usize].score {
                    found[row as usize] = Found { score, shares: form.shares };
                }
                rows.insert(row);
            })?;
        }
        Ok(rows)
    }

    /// `first` and `second` have, by field, the rows that hold each of the two words.
    fn add_nearness(
        &self,
        words: [&WeighedWord; 2],
        first: Vec<RowMask>,
        second: &[RowMask],
        sums: &mut [Sums],
    ) -> Result<(), Corrupt> {
        let mut anywhere = RowMask::none(sums.len());
        for (field, (mut both, second)) in first.into_iter().zip(second).enumerate() {
            both.intersect(second);
            if !both.any() {
                continue;
            }
            let (left, right) = (self.places(words[0], field, &both)?, self.places(words[1], field, &both)?);
            let mut from = 0;
            let widest = right.iter().map(|place| place.end - place.start).max().unwrap_or(0);
            for a in &left {
                let earliest = (a.row, a.start.saturating_sub(FURTHEST + widest));
                from += right[from..].iter().take_while(|b| (b.row, b.start) < earliest).count();
                for b in right[from..].iter().take_while(|b| b.row == a.row && b.start < a.end.saturating_add(FURTHEST))
                {
                    sums[a.row as usize].compare(nearness(a, b));
                }
            }
            anywhere.union(&both);
        }
        anywhere.rows().for_each(|row| sums[row as usize].settle(0.0));
        Ok(())
    }

    /// By row, then by start.
    fn places(&self, word: &WeighedWord, field: usize, rows: &RowMask) -> Result<Vec<Place>, Corrupt> {
        let mut places = Vec::new();
        for (form, scorer) in word.forms.iter().filter(|(form, _)| form.field == field) {
            let place = |(row, start): (u32, u32)| Place {
                row,
                start,
                end: start.saturating_add(form.width),
                ceiling: scorer.ceiling,
            };
            places.extend(self.starts(form, rows)?.into_iter().map(place));
        }
        places.sort_by_key(|place| (place.row, place.start));
        Ok(places)
    }

    /// Calls `visit` with each allowed row that holds `form`, and how often. A prefix does so for each of its tokens.
    fn for_each_row(&self, form: &Form, mut visit: impl FnMut(u32, u32)) -> Result<(), Corrupt> {
        let (index, terms) = (self.indexes[form.field], &self.weights.terms[form.field]);
        if let [only] = form.slots[..] {
            return index.holders(&terms[only.term])?.for_each_in(self.allowed, visit);
        }
        let starts = self.starts(form, self.allowed)?;
        starts.chunk_by(|a, b| a.0 == b.0).for_each(|of_row| visit(of_row[0].0, of_row.len() as u32));
        Ok(())
    }

    /// Each row and position at which `form` begins, in ascending order.
    fn starts(&self, form: &Form, rows: &RowMask) -> Result<Vec<(u32, u32)>, Corrupt> {
        let (index, terms) = (self.indexes[form.field], &self.weights.terms[form.field]);
        let slots = form.slots.iter().map(|slot| Ok((index.holders(&terms[slot.term])?, slot.offset)));
        let mut slots = slots.collect::<Result<Vec<_>, Corrupt>>()?;
        // The rarest term leaves the fewest rows in which to read the positions of the others.
        slots.sort_by_cached_key(|(holders, _)| holders.postings());
        let mut starts: Option<Vec<(u32, u32)>> = None;
        for (holders, offset) in slots {
            let occurrences = match &starts {
                None => holders.occurrences_in(rows)?,
                Some(starts) if starts.is_empty() => break,
                Some(starts) => {
                    holders.occurrences_in(&RowMask::from_rows(rows.universe(), starts.iter().map(|at| at.0)))?
                }
            };
            let implied =
                occurrences.into_iter().filter_map(|(row, position)| Some((row, position.checked_sub(offset)?)));
            starts = Some(
                implied.filter(|at| starts.as_ref().is_none_or(|known| known.binary_search(at).is_ok())).collect(),
            );
        }
        Ok(starts.unwrap_or_default())
    }
}

/// The bonus for two places in one row, of which `a` has the word that comes first in the query.
pub(super) fn nearness(a: &Place, b: &Place) -> f32 {
    let distance = match (b.start.checked_sub(a.end), a.start.checked_sub(b.end)) {
        (Some(gap), _) => gap.saturating_add(1),
        (_, Some(gap)) => gap.saturating_add(2),
        _ => return 0.0,
    };
    if distance > FURTHEST { 0.0 } else { NEARNESS * a.ceiling.min(b.ceiling) / distance as f32 }
}
