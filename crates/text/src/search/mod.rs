//! Runs a query in `bm25` mode on one source.
//!
//! Phrases and `and` are settled first, as masks ([`matching`]). What remains is a sum of terms, each counted
//! in the rows of a mask, which is either computed for every match or pruned to the best few ([`top_k`]).
//!
//! Invariant: a score is the `f32` sum of its terms' scores, added from zero in the order of the query's clauses.

mod bm25;
mod matching;
mod top_k;

use std::borrow::Cow;

use lockstep_model::{Corrupt, RowMask};

pub use self::bm25::FieldStatistics;
pub(crate) use self::bm25::{Scorer, TermScorer, idf};
pub use self::top_k::{After, TopK};
pub(crate) use self::top_k::{Best, best_of, pruned_top_k};
use crate::index::{END, Lengths, List};
use crate::query::Query;
use crate::{TextIndex, Thinned};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hit {
    pub row: u32,
    pub score: f32,
}

/// A query bound to the indexes of one source, and to the rows of it that may match.
pub(crate) struct Searcher<'a> {
    query: &'a Query,
    /// By field.
    lengths: Vec<Lengths<'a>>,
    /// By field, then by term.
    lists: Vec<Vec<Option<List<'a>>>>,
    /// The caller's mask, less the rows that lack something required.
    allowed: Cow<'a, RowMask>,
    /// By clause: for a phrase, the rows where it occurs.
    phrases: Vec<Option<RowMask>>,
    /// Its terms may be ranked in more rows than `allowed`, so each carries that mask.
    gated: bool,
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
        let phrases = vec![None; query.clauses.len()];
        let mut searcher = Self { query, lengths, lists, allowed: Cow::Borrowed(allowed), phrases, gated: false };
        searcher.settle_masks()?;
        Ok(searcher)
    }

    /// How many stored rows hold one of [`Query::terms`].
    pub fn postings(&self, field: usize, term: usize) -> u32 {
        self.lists[field][term].as_ref().map_or(0, |list| list.rows)
    }

    /// That term's postings in the rows of `kept`; `None` if no stored row holds it.
    pub fn thin(&self, field: usize, term: usize, kept: &RowMask) -> Result<Option<Thinned>, Corrupt> {
        self.lists[field][term].as_ref().map(|list| Thinned::of(list, self.lengths[field], kept)).transpose()
    }

    /// Ranks by a copy that was thinned to the allowed rows, or to more.
    pub fn use_thinned(&mut self, field: usize, term: usize, thinned: &'a Thinned) {
        self.lists[field][term].iter_mut().for_each(|list| thinned.replace(list));
    }

    /// Scores only `rows`, which must be matches, so that its terms can be ranked together with those of other queries.
    pub fn count_only_in(&mut self, rows: RowMask) {
        self.phrases.iter_mut().flatten().for_each(|phrase| phrase.intersect(&rows));
        (self.allowed, self.gated) = (Cow::Owned(rows), true);
    }

    /// Every match with its score, in row order.
    pub fn score_all(&self, scorer: &Scorer) -> Result<Vec<Hit>, Corrupt> {
        let mut sums = vec![0.0; self.allowed.universe()];
        let mut matched = RowMask::none(sums.len());
        self.for_each_addend(scorer, |row, score| {
            sums[row as usize] += score;
            matched.insert(row);
        })?;
        Ok(matched.rows().map(|row| Hit { row, score: sums[row as usize] }).collect())
    }

    /// Calls `add` with each part of each match's score, a row's parts in the order that they are added.
    pub fn for_each_addend(&self, scorer: &Scorer, mut add: impl FnMut(u32, f32)) -> Result<(), Corrupt> {
        for Addend { list, lengths, scorer, gate } in self.addends(scorer) {
            let mut cursor = list.cursor();
            while cursor.block_end() != END {
                let (rows, repeats) = cursor.block_postings(0, END);
                for (&row, &repeats) in rows.iter().zip(repeats) {
                    if self.allowed.contains(row) && gate.is_none_or(|gate| gate.contains(row)) {
                        add(row, scorer.score(repeats.wrapping_add(1) as f32, lengths.get(row) as f32));
                    }
                }
                cursor.next_block();
            }
            cursor.check()?;
        }
        Ok(())
    }

    /// The terms that this source holds, in the order that they are added.
    pub fn addends(&self, scorer: &Scorer) -> Vec<Addend<'_>> {
        debug_assert!(std::ptr::eq(self.query, scorer.query));
        let mut addends = Vec::with_capacity(self.query.clauses.len());
        for (clause, gate) in self.query.clauses.iter().zip(&self.phrases) {
            for slot in clause.slots.iter().filter(|_| gate.as_ref().is_none_or(RowMask::any)) {
                if let Some(list) = &self.lists[clause.field][slot.term] {
                    let (lengths, scorer) = (self.lengths[clause.field], scorer.terms[clause.field][slot.term]);
                    let gate = gate.as_ref().or(self.gated.then_some(&self.allowed));
                    addends.push(Addend { list, lengths, scorer, gate });
                }
            }
        }
        addends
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
