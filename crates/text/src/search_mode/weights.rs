//! What each form of each word is worth, under the statistics of the whole table.
//!
//! A word has one idf for all fields and all its forms: the lowest, so that a form which happens to be rare, or a
//! field in which the word is, gains nothing by that.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{Form, Kind, Presence, SearchQuery, Word};
use crate::search::{TermScorer, idf};
use crate::{FieldStatistics, Term};

/// The most that a row can get for a word, in units of that word's idf and the sum of the fields' weights, and with
/// room to spare: its best form, as much again for filling a field, and its nearness to the next.
const MOST_FOR_A_WORD: f64 = 8.0;

/// BM25's `b`. A field that the query fills has a gain of its own, so length counts for less than in `bm25` mode.
const B: f64 = 0.5;

pub(crate) struct Weights<'a> {
    pub(super) query: &'a SearchQuery,
    /// By field: the query's terms, then the tokens that were chosen for its typos.
    pub(super) terms: Vec<Vec<Cow<'a, Term>>>,
    pub(super) words: Vec<WeighedWord>,
    /// More than a row can score otherwise.
    pub(super) equal_bonus: f32,
}

pub(super) struct WeighedWord {
    pub presence: Presence,
    /// Zero if no visible row holds any form.
    pub idf: f32,
    /// Those whose terms all occur in the table.
    pub forms: Vec<(Form, TermScorer)>,
}

impl WeighedWord {
    /// No form scores more in any field.
    pub fn ceiling(&self) -> f32 {
        self.forms.iter().map(|(_, scorer)| scorer.ceiling).fold(0.0, f32::max)
    }

    pub fn forms_in(&self, field: usize) -> impl Iterator<Item = &(Form, TermScorer)> {
        self.forms.iter().filter(move |(form, _)| form.field == field)
    }
}

impl<'a> Weights<'a> {
    /// `statistics` must have the query's fields, terms and typos.
    pub fn new(query: &'a SearchQuery, rows: u64, statistics: &[FieldStatistics]) -> Self {
        let mut terms = Vec::from_iter(query.terms.iter().map(|terms| terms.iter().map(Cow::Borrowed).collect()));
        let words: Vec<_> = (query.words.iter())
            .map(|word| {
                let forms = occurring_forms(word, rows, statistics, &mut terms);
                let is_known =
                    forms.iter().any(|(form, _)| matches!(form.kind, Kind::Typed | Kind::Stem | Kind::Prefix));
                let idfs = shared_idfs(&forms);
                let weighed = forms.into_iter().zip(&idfs).map(|((form, _), idf)| {
                    let weight = query.fields[form.field].weight * worth(form.kind, is_known);
                    let scorer = TermScorer::new(B, weight, *idf, rows, statistics[form.field].tokens);
                    (form, scorer)
                });
                WeighedWord {
                    presence: word.presence,
                    forms: weighed.collect(),
                    idf: idfs.iter().copied().fold(0.0, f64::max) as f32,
                }
            })
            .collect();
        let idfs = words.iter().fold(1.0, |sum, word| sum + f64::from(word.idf));
        let weights = query.fields.iter().fold(0.0, |sum, field| sum + field.weight);
        Self { query, terms, words, equal_bonus: (MOST_FOR_A_WORD * idfs * weights) as f32 }
    }
}

/// As a share of the word as typed. A word that the table holds is seldom a slip.
fn worth(kind: Kind, is_known: bool) -> f64 {
    let slip = if is_known { 0.3 } else { 0.7 };
    match kind {
        Kind::Whole => 1.25,
        Kind::Typed => 1.0,
        Kind::Synonym | Kind::Together => 0.7,
        Kind::Stem | Kind::Prefix => 0.6,
        Kind::Apart | Kind::Beginning => slip,
        Kind::Typo { penalty } => slip * 2.0 / (2.0 + f64::from(penalty)),
    }
}

/// Each form with its own idf, which for a phrase is the sum of its terms'. Adds the chosen tokens to `terms`.
fn occurring_forms(
    word: &Word,
    rows: u64,
    statistics: &[FieldStatistics],
    terms: &mut [Vec<Cow<Term>>],
) -> Vec<(Form, f64)> {
    let mut forms = Vec::with_capacity(16);
    for form in &word.forms {
        let holders = form.slots.iter().map(|slot| statistics[form.field].rows_with_term[slot.term]);
        if holders.clone().all(|holders| holders > 0) {
            forms.push((form.clone(), holders.fold(0.0, |sum, holders| sum + idf(rows, holders))));
        }
    }
    for (form, varied) in &word.mistyped {
        let counts = &statistics[form.field];
        let others = form.slots.iter().enumerate().filter(|(at, _)| at != varied);
        let others = others.map(|(_, slot)| counts.rows_with_term[slot.term]);
        // Trying each typo of each part of a compound is costly, so it is for when the field lacks a part as typed.
        let is_whole_known = || forms.iter().any(|(known, _)| known.field == form.field && known.kind == Kind::Typed);
        if others.clone().any(|holders| holders == 0) || form.slots.len() > 1 && is_whole_known() {
            continue;
        }
        let others = others.fold(0.0, |sum, holders| sum + idf(rows, holders));
        for candidate in counts.typos[form.slots[*varied].term].chosen() {
            let mut slots = form.slots.clone();
            slots[*varied].term = terms[form.field].len();
            terms[form.field].push(Cow::Owned(Term::Exact(candidate.token.clone())));
            let kind = Kind::Typo { penalty: candidate.penalty };
            forms.push((Form { kind, slots, ..*form }, others + idf(rows, candidate.rows)));
        }
    }
    if forms.iter().any(|(form, _)| form.kind != Kind::Beginning) {
        forms.retain(|(form, _)| form.kind != Kind::Beginning);
    }
    forms
}

/// For each form, the lowest idf among those of its kind and those that it must not outrank.
fn shared_idfs(forms: &[(Form, f64)]) -> Vec<f64> {
    let mut lowest = SmallVec::<[(Kind, f64); 8]>::new();
    for (form, idf) in forms {
        match lowest.iter_mut().find(|(kind, _)| *kind == form.kind) {
            Some((_, known)) => *known = known.min(*idf),
            None => lowest.push((form.kind, *idf)),
        }
    }
    let bounds = |other: Kind, kind: Kind| match (other, kind) {
        (Kind::Typed | Kind::Stem, _) | (Kind::Prefix, Kind::Apart | Kind::Typo { .. }) => true,
        (Kind::Typo { penalty: nearer }, Kind::Typo { penalty }) => nearer <= penalty,
        _ => other == kind,
    };
    let shared =
        |kind| lowest.iter().filter(|(other, _)| bounds(*other, kind)).fold(f64::MAX, |low, (_, idf)| low.min(*idf));
    forms.iter().map(|(form, _)| shared(form.kind)).collect()
}
