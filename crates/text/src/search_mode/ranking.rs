//! Scores the rows of one source. A row's score is:
//!
//! 1. for each word, the BM25 of its best form in its best field, and a little of that in each other field;
//! 2. for each field that holds every word and nothing else, its words' scores once more;
//! 3. for each two neighbours in the query, a bonus that falls with their distance in the row;
//! 4. all of that scaled from a fifth to the whole, by the share of the query's idf that the row holds;
//! 5. and, if a field equals the query, a bonus above any such score.
//!
//! A top-k of many matches first scores a sample, for a threshold, and then only the rows that could reach that. The third
//! part needs positions, which are costly to read, so they are read only in the rows that could win by it.

use std::borrow::Cow;

use lockstep_model::{Corrupt, RowMask};

use super::contenders::{contenders, sample};
use super::drafts::{Draft, Drafter, LEAST_SCALE, neighbours_bit};
use super::finder::Finder;
use super::weights::WeighedWord;
use super::{Presence, Weights, nearness};
use crate::analysis::{is_keyword, is_natural};
use crate::search::{Best, best_of};
use crate::{Hit, TextIndex, TopK};

/// Scoring this many costs about as much as finding out which of them need no score.
const FEW_POSTINGS: u64 = if cfg!(test) { 40 } else { 3000 };

/// A search bound to one source.
pub(crate) struct Ranking<'a> {
    weights: &'a Weights<'a>,
    /// The words that are not excluded.
    wanted: Vec<&'a WeighedWord>,
    finder: Finder<'a>,
}

/// A match whose nearness is yet to be read.
struct Match {
    row: u32,
    draft: Draft,
    /// For a field that equals the query, or zero.
    bonus: f32,
}

/// The matches that their nearness could make wanted.
struct Shortlist {
    matches: Vec<Match>,
    /// No wanted row scores less.
    floor: f32,
    scored: u64,
}

impl Match {
    #[inline]
    fn score(&self, nearness: f32) -> f32 {
        (self.draft.score + nearness) * (LEAST_SCALE + self.draft.coverage) + self.bonus
    }

    #[inline]
    fn bound(&self) -> f32 {
        self.score(self.draft.most_nearness)
    }
}

impl<'a> Ranking<'a> {
    /// `indexes` has one index for each field.
    pub fn new(weights: &'a Weights<'a>, indexes: Vec<&'a TextIndex>) -> Self {
        let wanted = weights.words.iter().filter(|word| word.presence != Presence::Excluded).collect();
        Self { weights, wanted, finder: Finder::new(indexes, &weights.terms) }
    }

    /// A row that equals the query always matches, so that `rm -rf` finds the title `rm -rf`.
    pub fn matches(&self, allowed: &RowMask) -> Result<RowMask, Corrupt> {
        let (mut matches, mut complete) = (RowMask::none(allowed.universe()), allowed.clone());
        for word in &self.wanted {
            let holders = self.holders([*word], allowed)?;
            matches.union(&holders);
            if word.presence == Presence::Required {
                complete.intersect(&holders);
            }
        }
        matches.intersect(&complete);
        matches.subtract(&self.excluded_rows(allowed)?);
        matches.union(&self.equal_rows(allowed)?);
        Ok(matches)
    }

    /// Every match with its score, in row order.
    pub fn score_all(&self, allowed: &RowMask) -> Result<Vec<Hit>, Corrupt> {
        let mut matches = Vec::new();
        self.for_each_match(allowed, |found| matches.push(found))?;
        self.finish(&matches, allowed.universe())
    }

    /// The wanted rows, best first, and the number of rows that were scored in part or in full to find them.
    pub fn top_k(&self, allowed: &RowMask, wanted: TopK) -> Result<(Vec<Hit>, u64), Corrupt> {
        let (mut rows, mut floor) = (Cow::Borrowed(allowed), wanted.floor);
        if self.wanted.iter().map(|word| self.finder.postings(word)).sum::<Result<u64, _>>()? > FEW_POSTINGS {
            floor = self.shortlist(&sample(&self.finder, &self.wanted, allowed, wanted.k)?, wanted)?.floor;
            if floor > 0.0 {
                rows = Cow::Owned(contenders(&self.finder, &self.wanted, allowed, floor)?);
                rows.to_mut().union(&self.equal_rows(allowed)?);
            }
        }
        let Shortlist { matches, scored, .. } = self.shortlist(&rows, TopK { floor, ..wanted })?;
        Ok((best_of(&self.finish(&matches, allowed.universe())?, wanted).0, scored))
    }

    fn shortlist(&self, rows: &RowMask, wanted: TopK) -> Result<Shortlist, Corrupt> {
        let (mut leaders, mut matches, mut scored) = (Best::new(wanted, 0), Vec::new(), 0);
        self.for_each_match(rows, |found| {
            scored += 1;
            if leaders.may_take_later_row(found.bound()) {
                // A row that may belong to an earlier page proves nothing.
                if wanted.after.is_none_or(|after| found.bound() < after.score) {
                    leaders.offer(found.row, found.score(0.0));
                }
                matches.push(found);
            }
        })?;
        matches.retain(|found| found.bound() >= leaders.floor());
        Ok(Shortlist { matches, floor: leaders.floor(), scored })
    }

    fn for_each_match(&self, allowed: &RowMask, mut visit: impl FnMut(Match)) -> Result<(), Corrupt> {
        let (equal, excluded) = (self.equal_rows(allowed)?, self.excluded_rows(allowed)?);
        Drafter::new(&self.finder, &self.wanted, allowed)?.for_each(&equal, &excluded, |row, draft| {
            visit(Match { row, draft, bonus: if equal.contains(row) { self.weights.equal_bonus } else { 0.0 } })
        })
    }

    /// `matches` must ascend.
    fn finish(&self, matches: &[Match], universe: usize) -> Result<Vec<Hit>, Corrupt> {
        let (mut sums, mut best) = (vec![0.0; matches.len()], vec![0.0; matches.len()]);
        for (second, words) in (1..).zip(self.wanted.windows(2)) {
            let together = matches.iter().filter(|found| found.draft.neighbours & neighbours_bit(second) != 0);
            let rows = RowMask::from_rows(universe, together.map(|found| found.row));
            if rows.any() {
                nearness::for_each_bonus(&self.finder, [words[0], words[1]], &rows, |row, bonus| {
                    let at = matches.partition_point(|found| found.row < row);
                    best[at] = bonus.max(best[at]);
                })?;
                sums.iter_mut().zip(&mut best).for_each(|(sum, best)| *sum += std::mem::take(best));
            }
        }
        Ok(matches
            .iter()
            .zip(sums)
            .map(|(found, nearness)| Hit { row: found.row, score: found.score(nearness) })
            .collect())
    }

    fn holders<'w>(
        &self,
        words: impl IntoIterator<Item = &'w WeighedWord>,
        allowed: &RowMask,
    ) -> Result<RowMask, Corrupt> {
        let (mut rows, mut forms) = (RowMask::none(allowed.universe()), words.into_iter().flat_map(|word| &word.forms));
        forms.try_for_each(|(form, _)| self.finder.add_rows(form, allowed, &mut rows))?;
        Ok(rows)
    }

    fn excluded_rows(&self, allowed: &RowMask) -> Result<RowMask, Corrupt> {
        self.holders(self.weights.words.iter().filter(|word| word.presence == Presence::Excluded), allowed)
    }

    fn equal_rows(&self, allowed: &RowMask) -> Result<RowMask, Corrupt> {
        let mut rows = RowMask::none(allowed.universe());
        for form in &self.weights.query.equal {
            let analyzer = self.weights.query.fields[form.field].analyzer;
            if is_natural(analyzer) || is_keyword(analyzer) {
                self.finder.add_rows(form, allowed, &mut rows)?;
                continue;
            }
            let (mut holders, lengths) =
                (RowMask::none(allowed.universe()), self.finder.indexes[form.field].lengths()?);
            self.finder.add_rows(form, allowed, &mut holders)?;
            holders
                .rows()
                .filter(|&row| lengths.get(row) as usize == form.slots.len())
                .for_each(|row| rows.insert(row));
        }
        Ok(rows)
    }
}
