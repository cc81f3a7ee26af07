//! `search` mode, for what a person types into a box.
//!
//! A query is a list of [`Word`]s, and each has [`Form`]s: the ways in which a field may hold it. [`syntax`],
//! [`synonyms`] and [`forms`] make them from the text, [`weights`] gives each its worth under the table's statistics,
//! [`finder`] looks for them in a source, and [`ranking`] scores its rows,
//! with the help of [`contenders`], [`drafts`] and [`nearness`].
//!
//! Invariant: no other form of a word is worth as much as the word as typed, however rare that form is.

mod contenders;
mod drafts;
mod finder;
mod forms;
mod nearness;
mod ranking;
mod synonyms;
mod syntax;
#[cfg(test)]
pub(crate) mod tests;
mod weights;

use std::sync::Arc;

pub(crate) use self::ranking::Ranking;
pub(crate) use self::synonyms::Thesaurus;
pub(crate) use self::weights::Weights;
use crate::query::{Phrase, Slot};
use crate::{Field, Term, Typos};

#[derive(Clone, Debug)]
pub(crate) struct SearchQuery {
    fields: Vec<Field>,
    /// By field, what the statistics must count.
    pub terms: Vec<Arc<[Term]>>,
    pub typos: Vec<Arc<[Typos]>>,
    words: Vec<Word>,
    /// How each field shows that it equals the whole query.
    equal: Vec<Form>,
}

/// A word, a compound or a quoted phrase.
#[derive(Clone, Debug)]
struct Word {
    presence: Presence,
    forms: Vec<Form>,
    /// Each stands for a form for every token that is chosen. The slot with this number indexes the field's `typos`.
    mistyped: Vec<(Form, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Presence {
    Optional,
    Required,
    Excluded,
}

/// A term, or several side by side, in one field.
#[derive(Clone, Debug)]
struct Form {
    field: usize,
    kind: Kind,
    slots: Phrase,
    /// The positions that it spans.
    width: u32,
    /// How many of the field's tokens the word accounts for in this form, in [`SHARES`] of a token.
    shares: u32,
}

/// Up to eight words may share a token, as a synonym or run together, and each gets a whole number of these.
const SHARES: u32 = 840;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// The compound as typed, with its punctuation.
    Whole,
    Typed,
    Stem,
    Prefix,
    /// A stem that an unfinished word begins with, as `runn` does with `run`. It counts only if no other form occurs.
    Beginning,
    Synonym,
    Together,
    Apart,
    Typo {
        penalty: u8,
    },
}

impl SearchQuery {
    /// What makes a row match in `field`, and so is worth highlighting.
    pub fn phrases(&self, field: usize) -> impl Iterator<Item = &[Slot]> {
        let wanted = self.words.iter().filter(|word| word.presence != Presence::Excluded);
        let forms = wanted.flat_map(|word| &word.forms).chain(&self.equal);
        forms.filter(move |form| form.field == field && form.kind != Kind::Beginning).map(|form| &form.slots[..])
    }
}
