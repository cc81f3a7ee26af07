//! Finds the runs of a query's words that have synonyms, whatever their case and accents.

use std::ops::Range;

use lockstep_model::{Synonyms, limits};

use crate::analysis::natural::query_words;
use crate::analysis::prefix_of;
use crate::query::spelling::{NATURAL, tokens};

/// In characters. Fewer would begin too many phrases to tell which is meant.
const SHORTEST_BEGINNING: usize = 4;

/// A table's synonyms, and how many more of them a query may use.
pub(crate) struct Thesaurus<'a> {
    synonyms: &'a Synonyms,
    left: usize,
}

impl<'a> Thesaurus<'a> {
    pub fn new(synonyms: &'a Synonyms) -> Self {
        Self { synonyms, left: limits::QUERY_SYNONYMS }
    }

    /// Each phrase that may stand for a run of `words`, with that run. `None` is a word that takes no synonym.
    /// A run that ends in an `unfinished` word also stands for the phrases that it begins.
    pub(super) fn look_up(&mut self, words: &[Option<&str>], unfinished: bool) -> Vec<(Range<usize>, &'a str)> {
        let mut found = Vec::new();
        if self.synonyms.groups().is_empty() {
            return found;
        }
        let keys: Vec<_> = words.iter().map(|word| word.map(key_of)).collect();
        for first in 0..keys.len() {
            let mut key = String::new();
            for (next, end) in
                keys[first..].iter().map_while(Option::as_ref).take(limits::SYNONYM_WORDS).zip(first + 1..)
            {
                key.push_str(next);
                // The phrase that was typed is among its equivalents, and counts against the limit.
                let is_open = unfinished && end == keys.len() && key.chars().count() > SHORTEST_BEGINNING;
                let sought = if is_open { key.trim_end() } else { &key };
                for phrase in self.synonyms.equivalents(sought, is_open, key_of).take(self.left) {
                    self.left -= 1;
                    found.extend((key_of(phrase) != key).then_some((first..end, phrase)));
                }
            }
        }
        found
    }
}

/// The key of a run of words is their keys, one after another.
fn key_of(phrase: &str) -> String {
    let mut key = String::new();
    query_words(phrase, |word| {
        for token in tokens(NATURAL, &phrase[word.span]) {
            key.push_str(&prefix_of(NATURAL, &token));
            key.push(' ');
        }
    });
    key
}
