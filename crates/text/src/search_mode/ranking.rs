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

use lockstep_model::{Corrupt, RowMask};

use super::contenders::{contenders, sample};
use super::drafts::{Draft, Drafter, LEAST_SCALE, neighbours_bit};
use super::finder::Finder;
use super::weights::WeighedWord;
use super::{Presence, Weights, nearness};
use crate::analysis::{is_keyword, is_natural};
use crate::index::Picked;
use crate::search::{Best, best_of};
use crate::{Hit, TextIndex, TopK};

/// Scoring this many costs about as much as finding out which of them need no score.
const FEW_POSTINGS: u64 = if cfg!(test) { 40 } else { 600 };
/// Reading positions in this many rows costs about as much as opening their lists.
const FEW_MATCHES: usize = if cfg!(test) { 2 } else { 24 };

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

/// The rows that match, or do not, whatever else they hold.
struct MarkedRows {
    equal: RowMask,
    excluded: RowMask,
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
    pub fn new(weights: &'a Weights<'a>, indexes: Vec<&'a TextIndex>, allowed: &'a RowMask) -> Self {
        let wanted = weights.words.iter().filter(|word| word.presence != Presence::Excluded).collect();
        Self { weights, wanted, finder: Finder::new(indexes, &weights.terms, allowed) }
    }

    /// A row that equals the query always matches, so that `rm -rf` finds the title `rm -rf`.
    pub fn matches(&self) -> Result<RowMask, Corrupt> {
        let allowed = self.finder.allowed;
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

    /// Every match with its score, in row order: `only` in some of the allowed rows, or else in all.
    pub fn score_all(&self, only: Option<&RowMask>) -> Result<Vec<Hit>, Corrupt> {
        let allowed = only.unwrap_or(self.finder.allowed);
        let (mut matches, holders) = (Vec::new(), self.holders(self.wanted.iter().copied(), allowed)?);
        self.for_each_match(holders, &self.marked_rows(allowed)?, |found| matches.push(found))?;
        self.finish(&matches)
    }

    /// The wanted rows, best first, and the number of rows that were scored in part or in full to find them.
    pub fn top_k(&self, wanted: TopK) -> Result<(Vec<Hit>, u64), Corrupt> {
        let allowed = self.finder.allowed;
        let (mut floor, marked) = (wanted.floor, self.marked_rows(allowed)?);
        let is_broad =
            self.wanted.iter().map(|word| self.finder.postings(word)).sum::<Result<u64, _>>()? > FEW_POSTINGS;
        if is_broad {
            let sampled = sample(&self.finder, &self.wanted, wanted.k)?;
            let best = self.best_of(self.shortlist(sampled, &marked, wanted)?.0, wanted, false)?;
            floor = best.get(wanted.k.wrapping_sub(1)).map_or(floor, |last| last.score);
        }
        let rows = match is_broad && floor > 0.0 {
            true => contenders(&self.finder, &self.wanted, floor)?,
            false => self.holders(self.wanted.iter().copied(), allowed)?,
        };
        let (matches, scored) = self.shortlist(rows, &marked, TopK { floor, ..wanted })?;
        Ok((self.best_of(matches, wanted, true)?, scored))
    }

    /// Reads the nearness of the most promising `matches`. To be `thorough`, it goes on to those that could still beat them.
    fn best_of(&self, mut matches: Vec<Match>, wanted: TopK, thorough: bool) -> Result<Vec<Hit>, Corrupt> {
        let first_few = wanted.k.saturating_mul(2).max(FEW_MATCHES);
        let mut rest = Vec::new();
        if matches.len() / 2 > first_few && matches.iter().any(|found| found.draft.neighbours != 0) {
            matches.select_nth_unstable_by(first_few, |a, b| b.bound().total_cmp(&a.bound()));
            rest = matches.split_off(first_few);
            matches.sort_unstable_by_key(|found| found.row);
        }
        let mut hits = self.finish(&matches)?;
        let best = best_of(&hits, wanted).0;
        let floor = best.get(wanted.k.wrapping_sub(1)).map_or(0.0, |last| last.score);
        rest.retain(|found| thorough && found.bound() >= floor);
        if rest.is_empty() {
            return Ok(best);
        }
        rest.sort_unstable_by_key(|found| found.row);
        hits.extend(self.finish(&rest)?);
        hits.sort_by_key(|hit| hit.row);
        Ok(best_of(&hits, wanted).0)
    }

    /// The matches that their nearness could make wanted, and how many there were in all.
    fn shortlist(&self, rows: RowMask, marked: &MarkedRows, wanted: TopK) -> Result<(Vec<Match>, u64), Corrupt> {
        let (mut leaders, mut matches, mut scored) = (Best::new(wanted, 0), Vec::new(), 0);
        self.for_each_match(rows, marked, |found| {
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
        Ok((matches, scored))
    }

    /// Each of `holders` must hold a wanted word. The rows that equal the query are visited with them.
    fn for_each_match(
        &self,
        mut holders: RowMask,
        MarkedRows { equal, excluded }: &MarkedRows,
        mut visit: impl FnMut(Match),
    ) -> Result<(), Corrupt> {
        holders.subtract(excluded);
        holders.union(equal);
        Drafter::new(&self.finder, &self.wanted, &Picked::new(holders))?.for_each(|row, draft, is_complete| {
            if equal.contains(row) {
                visit(Match { row, draft, bonus: self.weights.equal_bonus });
            } else if is_complete {
                visit(Match { row, draft, bonus: 0.0 });
            }
        })
    }

    /// `matches` must ascend.
    fn finish(&self, matches: &[Match]) -> Result<Vec<Hit>, Corrupt> {
        let (mut sums, mut best) = (vec![0.0; matches.len()], vec![0.0; matches.len()]);
        for (second, words) in (1..).zip(self.wanted.windows(2)) {
            let together = matches.iter().filter(|found| found.draft.neighbours & neighbours_bit(second) != 0);
            let rows = Picked::from_rows(together.map(|found| found.row).collect());
            if !rows.rows().is_empty() {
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

    fn marked_rows(&self, allowed: &RowMask) -> Result<MarkedRows, Corrupt> {
        Ok(MarkedRows { equal: self.equal_rows(allowed)?, excluded: self.excluded_rows(allowed)? })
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
