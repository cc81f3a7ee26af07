//! What the `english` analyzer adds to `standard`: accent folding, stop words and Snowball stemming.

use std::borrow::Cow;

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;

/// Sorted, for binary search.
const STOP_WORDS: [&str; 33] = [
    "a", "an", "and", "are", "as", "at", "be", "but", "by", "for", "if", "in", "into", "is", "it", "no", "not", "of",
    "on", "or", "such", "that", "the", "their", "then", "there", "these", "they", "this", "to", "was", "will", "with",
];

/// Anything longer is not English, and the stemmer's cost can grow with the square of the length.
const LONGEST_STEMMED: usize = 128;

pub(super) fn term_of(word: &str) -> Option<Cow<'_, str>> {
    let word = fold(word);
    if word.is_empty() || STOP_WORDS.binary_search(&&*word).is_ok() {
        return None;
    }
    if word.len() > LONGEST_STEMMED {
        return Some(word);
    }
    let stemmer = Stemmer::create(Algorithm::English);
    Some(match word {
        Cow::Borrowed(word) => stemmer.stem(word),
        Cow::Owned(word) => stemmer.stem(&word).into_owned().into(),
    })
}

/// Drops accents from a lower-case word. The marks of Indic scripts and kana tell words apart, so they stay.
pub(super) fn fold(word: &str) -> Cow<'_, str> {
    if word.is_ascii() {
        return word.into();
    }
    let mut folded = String::with_capacity(word.len());
    for letter in word.nfd().filter(|mark| !('\u{300}'..='\u{36f}').contains(mark)).nfc() {
        match letter {
            'ß' => folded.push_str("ss"),
            'æ' => folded.push_str("ae"),
            'œ' => folded.push_str("oe"),
            'þ' => folded.push_str("th"),
            'ð' | 'đ' => folded.push('d'),
            'ħ' => folded.push('h'),
            'ı' => folded.push('i'),
            'ł' => folded.push('l'),
            'ø' => folded.push('o'),
            '‘' | '’' => folded.push('\''),
            other => folded.push(other),
        }
    }
    folded.into()
}
