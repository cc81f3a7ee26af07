//! Runs a query in `bm25` mode on one source.
//!
//! A required word that may be in several fields or forms is settled first, as a mask ([`matching`]). What remains is a sum
//! of terms, which is either computed for every match or pruned to the [`best`] few: as a [`conjunction`] if some terms are
//! required, and else as a [`disjunction`]. A [`phrase`] is confirmed only in the rows that can still win.
//!
//! Invariant: a score is the `f32` sum of its terms' scores, added from zero in the order of the query's clauses.

mod best;
mod bm25;
mod conjunction;
mod disjunction;
mod intersection;
mod matching;
mod phrase;

use std::borrow::Cow;
use std::cell::OnceCell;

use lockstep_model::{Corrupt, RowMask};

pub use self::best::{After, TopK};
pub(crate) use self::best::{Best, best_of};
pub use self::bm25::FieldStatistics;
pub(crate) use self::bm25::{Scorer, TermScorer, idf};
pub(crate) use self::disjunction::pruned_top_k;
pub(crate) use self::phrase::Unconfirmed;
use crate::index::{END, Lengths, List};
use crate::query::{Clause, Query};
use crate::{TextIndex, Thinned};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hit {
    pub row: u32,
    pub score: f32,
}

/// A query bound to the indexes of one source, and to the rows of it that may match.
#[derive(Clone)]
pub(crate) struct Searcher<'a> {
    query: &'a Query,
    /// By field.
    lengths: Vec<Lengths<'a>>,
    /// By field, then by term.
    lists: Vec<Vec<Option<List<'a>>>>,
    /// The caller's mask, less the rows that fail a required group of several clauses.
    allowed: Cow<'a, RowMask>,
    /// The clauses that a row of `allowed` has yet to match, all of them.
    required: Vec<usize>,
    /// By clause: for a phrase, the rows where it occurs, once those have been needed.
    phrases: Vec<OnceCell<RowMask>>,
}

/// One addend of the score.
pub(crate) struct Addend<'a> {
    list: &'a List<'a>,
    lengths: Lengths<'a>,
    scorer: TermScorer,
    /// The term counts only in these rows, where its phrase occurs and its part of a tree matches.
    gate: Option<&'a RowMask>,
}

impl<'a> Searcher<'a> {
    /// `indexes` has one index for each of the query's fields.
    pub fn new(query: &'a Query, indexes: &[&'a TextIndex], allowed: &'a RowMask) -> Result<Self, Corrupt> {
        assert_eq!(indexes.len(), query.fields.len(), "each field needs its index");
        let mut lists = Vec::with_capacity(indexes.len());
        for (field, index) in indexes.iter().enumerate() {
            let mut in_phrase = vec![false; query.terms(field).len()];
            let phrases = query.clauses.iter().filter(|clause| clause.field == field && clause.slots.len() > 1);
            phrases.flat_map(|phrase| &phrase.slots).for_each(|slot| in_phrase[slot.term] = true);
            let terms = query.terms(field).iter().zip(in_phrase);
            lists.push(terms.map(|(term, in_phrase)| index.list(term, in_phrase)).collect::<Result<_, _>>()?);
        }
        let lengths = indexes.iter().map(|index| index.lengths()).collect::<Result<_, _>>()?;
        let required = match &query.clauses[..] {
            [only] if only.slots.len() > 1 => vec![0],
            _ => query.required.iter().filter(|group| group.len() == 1).map(|group| group[0]).collect(),
        };
        let (allowed, phrases) = (Cow::Borrowed(allowed), vec![OnceCell::new(); query.clauses.len()]);
        let mut searcher = Self { query, lengths, lists, allowed, required, phrases };
        searcher.settle_groups()?;
        Ok(searcher)
    }

    /// How many stored rows hold one of [`Query::terms`]; zero for a word of a phrase, since a thinned copy has no positions.
    pub fn postings(&self, field: usize, term: usize) -> u32 {
        self.lists[field][term].as_ref().filter(|list| !list.has_positions()).map_or(0, |list| list.rows)
    }

    /// That term's postings in the rows of `kept`; `None` if no stored row holds it.
    pub fn thin(&self, field: usize, term: usize, kept: &RowMask) -> Result<Option<Thinned>, Corrupt> {
        self.lists[field][term].as_ref().map(|list| Thinned::of(list, self.lengths[field], kept)).transpose()
    }

    /// Ranks by a copy that was thinned to the allowed rows, or to more.
    pub fn use_thinned(&mut self, field: usize, term: usize, thinned: &'a Thinned) {
        self.lists[field][term].iter_mut().filter(|list| !list.has_positions()).for_each(|list| thinned.replace(list));
    }

    /// Scores only `rows`, which must be matches, so that its terms can be ranked together with those of other queries.
    pub fn count_only_in(&mut self, rows: RowMask) -> Result<(), Corrupt> {
        self.allowed = Cow::Owned(rows);
        let required = std::mem::take(&mut self.required);
        for clause in 0..self.query.clauses.len() {
            if self.is_phrase(clause) {
                let mut rows = RowMask::clone(&self.allowed);
                if !required.contains(&clause) {
                    rows.intersect(self.phrase_rows(clause)?);
                }
                self.phrases[clause] = rows.into();
            }
        }
        Ok(())
    }

    /// The wanted rows, best first, and the number of rows that were scored in part or in full to find them.
    pub fn top_k(&self, scorer: &Scorer, wanted: TopK) -> Result<(Vec<Hit>, u64), Corrupt> {
        if wanted.k == 0 || self.required.iter().flat_map(|&clause| self.lists_of(clause)).any(|list| list.is_none()) {
            return Ok((Vec::new(), 0));
        }
        // An optional phrase counts, until it is confirmed, in the rows that hold all its words.
        let is_unconfirmed = |clause: usize| self.is_phrase(clause) && self.phrases[clause].get().is_none();
        let gates = (0..self.query.clauses.len()).map(|clause| {
            let needs_gate = is_unconfirmed(clause) && !self.required.contains(&clause);
            needs_gate.then(|| self.matching_all(&[clause], false)).transpose()
        });
        let gates: Vec<_> = gates.collect::<Result<_, _>>()?;
        let (mut addends, mut required, mut phrases) = (Vec::new(), Vec::new(), Unconfirmed::default());
        for (clause, gate) in gates.iter().enumerate() {
            let (first, is_required) = (addends.len(), self.required.contains(&clause));
            let gate = gate.as_ref().or(self.phrases[clause].get()).filter(|_| !is_required);
            addends.extend(self.addends_of(clause, scorer, gate));
            required.extend((first..addends.len()).filter(|_| is_required));
            if self.is_phrase(clause) && (is_required || is_unconfirmed(clause)) && addends.len() > first {
                self.phrase(clause).into_iter().for_each(|it| phrases.push(it, first..addends.len(), is_required));
            }
        }
        match required.is_empty() {
            true => pruned_top_k(addends, phrases, &self.allowed, wanted),
            false => conjunction::top_k(&addends, &required, phrases, &self.allowed, wanted),
        }
    }

    /// Every match with its score, in row order.
    pub fn score_all(&self, scorer: &Scorer) -> Result<Vec<Hit>, Corrupt> {
        let (mut settled, mut sums) = (self.clone(), vec![0.0; self.allowed.universe()]);
        settled.count_only_in(settled.matches()?)?;
        settled.for_each_addend(scorer, |row, score| sums[row as usize] += score)?;
        Ok(settled.allowed.rows().map(|row| Hit { row, score: sums[row as usize] }).collect())
    }

    /// Calls `add` with each part of each match's score, a row's parts in the order that they are added.
    /// [`Searcher::count_only_in`] must have come first.
    pub fn for_each_addend(&self, scorer: &Scorer, mut add: impl FnMut(u32, f32)) -> Result<(), Corrupt> {
        for Addend { list, lengths, scorer, gate } in self.addends(scorer) {
            let mut cursor = list.cursor();
            while cursor.block_end() != END {
                let (rows, repeats) = cursor.block_postings(0, END);
                for (&row, &repeats) in rows.iter().zip(repeats) {
                    if gate.is_none_or(|gate| gate.contains(row)) {
                        add(row, scorer.score(repeats.wrapping_add(1) as f32, lengths.get(row) as f32));
                    }
                }
                cursor.next_block();
            }
            cursor.check()?;
        }
        Ok(())
    }

    /// The terms that this source holds, in the order that they are added, each with the rows where it counts.
    /// [`Searcher::count_only_in`] must have come first.
    pub fn addends(&self, scorer: &Scorer) -> Vec<Addend<'_>> {
        let gates = self.phrases.iter().map(|phrase| phrase.get().unwrap_or(&self.allowed));
        gates.enumerate().flat_map(|(clause, gate)| self.addends_of(clause, scorer, Some(gate))).collect()
    }

    fn addends_of<'b>(
        &'b self,
        number: usize,
        scorer: &Scorer,
        gate: Option<&'b RowMask>,
    ) -> impl Iterator<Item = Addend<'b>> {
        debug_assert!(std::ptr::eq(self.query, scorer.query));
        let Clause { field, slots } = &self.query.clauses[number];
        let counts = gate.is_none_or(RowMask::any);
        slots.iter().zip(self.lists_of(number)).filter_map(move |(slot, list)| {
            let (lengths, scorer) = (self.lengths[*field], scorer.terms[*field][slot.term]);
            Some(Addend { list: list.filter(|_| counts)?, lengths, scorer, gate })
        })
    }

    /// `None` for each term that this source lacks.
    fn lists_of(&self, clause: usize) -> impl Iterator<Item = Option<&List<'_>>> {
        let Clause { field, slots } = &self.query.clauses[clause];
        slots.iter().map(|slot| self.lists[*field][slot.term].as_ref())
    }

    fn is_phrase(&self, clause: usize) -> bool {
        self.query.clauses[clause].slots.len() > 1
    }
}

/// The first row of `mask` at or after `row`, or `END`.
#[inline]
fn next_in(mask: &RowMask, row: u32) -> u32 {
    let Some([first, later @ ..]) = mask.words().get(row as usize / 64..) else { return END };
    if first >> (row % 64) != 0 {
        return row + (first >> (row % 64)).trailing_zeros();
    }
    let found = later.iter().position(|&word| word != 0);
    found.map_or(END, |at| (row / 64 + 1 + at as u32) * 64 + later[at].trailing_zeros())
}
