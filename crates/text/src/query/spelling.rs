//! Turns a stretch of a query into the terms of one field, for either mode.

use foldhash::HashMap;
use lockstep_model::{Analyzer, Error, Result, limits};
use xxhash_rust::xxh3::xxh3_64;

use super::Term;
use crate::analysis::{Splitter, prefix_of, stem_of, term_of};

/// Cuts text into words where no one field's analyzer decides.
pub(crate) const NATURAL: Analyzer = Analyzer::Natural { language: None };

/// Numbers the distinct terms of a field, in the order that they are first met.
#[derive(Default)]
pub(crate) struct Terms {
    list: Vec<Term>,
    /// By hash, so that no term is copied. Two that collide are both listed, on every node alike.
    numbers: HashMap<u64, usize>,
}

impl Terms {
    pub fn number(&mut self, term: Term) -> usize {
        let hash = match &term {
            Term::Exact(text) => xxh3_64(text.as_bytes()),
            Term::Prefix { start, stem } => {
                !xxh3_64(start.as_bytes()) ^ stem.as_ref().map_or(0, |it| xxh3_64(it.as_bytes()) << 1)
            }
        };
        let number = *self.numbers.entry(hash).or_insert(self.list.len());
        if self.list.get(number) == Some(&term) {
            return number;
        }
        self.list.push(term);
        self.list.len() - 1
    }

    pub fn with_capacity(terms: usize) -> Self {
        Self { list: Vec::with_capacity(terms), numbers: HashMap::with_capacity_and_hasher(terms, Default::default()) }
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

/// Whether `text` is one word that the analyzer leaves as it is. Most that are typed are.
pub(crate) fn is_plain_word(analyzer: Analyzer, text: &str) -> bool {
    matches!(analyzer, Analyzer::Natural { .. } | Analyzer::Standard)
        && !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

/// The word at each position of `text`.
pub(crate) fn tokens(analyzer: Analyzer, text: &str) -> Vec<String> {
    if is_plain_word(analyzer, text) {
        return vec![text.to_owned()];
    }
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

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::tests::ANALYZERS;

    #[test]
    fn a_plain_word_is_its_own_token_and_term() {
        let (rng, mut plain) = (&mut StdRng::seed_from_u64(0), 0);
        for _ in 0..2000 {
            let text = String::from_iter(
                (0..rng.random_range(0..5)).map(|_| ['a', 's', '0', '7', 'Z', '.'].choose(rng).unwrap()),
            );
            let analyzer = *ANALYZERS.choose(rng).unwrap();
            if is_plain_word(analyzer, &text) {
                let mut split = Vec::new();
                Splitter::new(analyzer).split_query(&text, |token, _| split.push(token.to_owned()));
                assert_eq!(split, [text.as_str()]);
                assert_eq!([term_of(analyzer, &text).unwrap(), prefix_of(analyzer, &text)], [text.as_str(); 2]);
                plain += 1;
            }
        }
        assert!(plain > 100);
    }
}
