//! Turns a stretch of a query into the terms of one field, for either mode.

use foldhash::HashMap;
use lockstep_model::{Analyzer, Error, Result, limits};

use super::Term;
use crate::analysis::{Splitter, prefix_of, stem_of, term_of};

/// Cuts text into words where no one field's analyzer decides.
pub(crate) const NATURAL: Analyzer = Analyzer::Natural { language: None };

/// Numbers the distinct terms of a field, in the order that they are first met.
#[derive(Default)]
pub(crate) struct Terms {
    list: Vec<Term>,
    numbers: HashMap<Term, usize>,
}

impl Terms {
    pub fn number(&mut self, term: Term) -> usize {
        *self.numbers.entry(term).or_insert_with_key(|term| {
            self.list.push(term.clone());
            self.list.len() - 1
        })
    }

    pub fn into_list(self) -> Vec<Term> {
        self.list
    }
}

/// Takes the words of `text` out of those that a query may still have.
pub(crate) fn spend(budget: &mut usize, analyzer: Analyzer, text: &str) -> Result<()> {
    let mut words = 0;
    Splitter::new(analyzer).split_query(text, |_, _| words += 1);
    *budget = budget.checked_sub(words).ok_or_else(too_many_terms)?;
    Ok(())
}

pub(crate) fn too_many_terms() -> Error {
    Error::invalid_argument(format!("text.query has more than {} terms", limits::QUERY_TERMS))
}

/// The word at each position of `text`.
pub(crate) fn tokens(analyzer: Analyzer, text: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    Splitter::new(analyzer).split_query(text, |token, _| tokens.push(token.to_owned()));
    tokens
}

/// The terms of `tokens`, each with its position.
pub(crate) fn as_written(analyzer: Analyzer, tokens: &[String], unfinished: bool) -> Vec<(Term, u32)> {
    let term = |(token, position): (&String, u32)| match unfinished && position as usize + 1 == tokens.len() {
        true => Some((Term::Prefix { start: prefix_of(analyzer, token).into_owned(), stem: None }, position)),
        false => Some((Term::Exact(term_of(analyzer, token)?.into_owned()), position)),
    };
    tokens.iter().zip(0..).filter_map(term).collect()
}

/// Empty unless the analyzer keeps stems beside words.
pub(crate) fn as_stems(analyzer: Analyzer, tokens: &[String]) -> Vec<(Term, u32)> {
    tokens.iter().filter_map(|token| stem_of(analyzer, token)).map(Term::Exact).zip(0..).collect()
}
