//! Turns text into terms, in two steps: [`Splitter`] finds and normalises words, and [`term_of`] makes a term
//! of each. The second step depends on the word alone, so an indexer takes it once per distinct word.
//!
//! Invariant: any change to the terms that a text gives changes [`VERSION`], which every index records, or the
//! analyzer's [`own_version`].

mod ascii;
mod english;
pub(crate) mod natural;

use std::borrow::Cow;
use std::ops::Range;

use lockstep_model::Analyzer;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfkc_quick};
use unicode_segmentation::UnicodeSegmentation;

/// Raise this when a rule in this module changes.
const RULES: u8 = 1;

/// The rules, and the Unicode tables under them.
pub(crate) const VERSION: [u8; 4] = [
    RULES,
    char::UNICODE_VERSION.0,
    unicode_normalization::UNICODE_VERSION.0,
    unicode_segmentation::UNICODE_VERSION.0 as u8,
];

/// The version of the rules that one analyzer does not share with the others.
pub(crate) fn own_version(analyzer: Analyzer) -> u16 {
    if is_natural(analyzer) { natural::VERSION } else { 0 }
}

pub(crate) fn is_natural(analyzer: Analyzer) -> bool {
    matches!(analyzer, Analyzer::Natural { .. })
}

/// Whether a word or term shares the position of the next one, and so adds nothing to the length of its field.
pub(crate) fn is_stacked(analyzer: Analyzer, token: &[u8]) -> bool {
    is_natural(analyzer) && natural::is_stacked(token)
}

/// Whether the analyzer takes a whole value as one word.
pub(crate) fn is_keyword(analyzer: Analyzer) -> bool {
    matches!(analyzer, Analyzer::Keyword | Analyzer::KeywordLowercase)
}

/// The term for a word from [`Splitter`], or `None` for a stop word, which takes a position and nothing else.
pub(crate) fn term_of(analyzer: Analyzer, word: &str) -> Option<Cow<'_, str>> {
    match analyzer {
        Analyzer::English => english::term_of(word),
        Analyzer::Natural { language } => Some(natural::term_of(language, word)),
        _ => Some(word.into()),
    }
}

/// How terms that continue an unfinished word begin.
pub(crate) fn prefix_of(analyzer: Analyzer, word: &str) -> Cow<'_, str> {
    match analyzer {
        Analyzer::English => english::fold(word),
        Analyzer::Natural { language } => natural::term_of(language, word),
        _ => word.into(),
    }
}

/// The term that a word of a query shares with its other forms, if the analyzer keeps stems beside words.
pub(crate) fn stem_of(analyzer: Analyzer, word: &str) -> Option<String> {
    analyzer.language().map(|language| natural::stem_of(language, word))
}

/// Whether the term for a word from [`Splitter`] is sure to have the word's kind and first letter.
pub(crate) fn keeps_its_initial(analyzer: Analyzer, word: &str) -> bool {
    is_natural(analyzer) && natural::keeps_its_initial(analyzer.language(), word)
}

pub(crate) struct Splitter {
    analyzer: Analyzer,
    scratch: String,
}

impl Splitter {
    pub fn new(analyzer: Analyzer) -> Self {
        Self { analyzer, scratch: String::with_capacity(64) }
    }

    /// Calls `emit` with each normalised word, and the bytes of `text` that it came from.
    pub fn split(&mut self, text: &str, mut emit: impl FnMut(&str, Range<usize>)) {
        match self.analyzer {
            _ if text.is_empty() => {}
            Analyzer::Keyword => emit(text, 0..text.len()),
            Analyzer::KeywordLowercase => emit(&text.to_lowercase(), 0..text.len()),
            Analyzer::Standard | Analyzer::English => self.split_words(text, emit),
            Analyzer::Natural { language } => natural::split(text, language, &mut self.scratch, emit),
        }
    }

    /// As [`Splitter::split`], without the tokens that stand for no part of the text.
    pub fn split_spans(&mut self, text: &str, emit: impl FnMut(&str, Range<usize>)) {
        match self.analyzer {
            Analyzer::Natural { language } => natural::split_spans(text, language, &mut self.scratch, emit),
            _ => self.split(text, emit),
        }
    }

    /// As [`Splitter::split`], with exactly one word for each position.
    pub fn split_query(&mut self, text: &str, emit: impl FnMut(&str, Range<usize>)) {
        match self.analyzer {
            Analyzer::Natural { .. } => natural::split_query(text, &mut self.scratch, emit),
            _ => self.split(text, emit),
        }
    }

    /// Sends only the stretches around other characters through the Unicode rules.
    fn split_words(&mut self, text: &str, mut emit: impl FnMut(&str, Range<usize>)) {
        let mut done = 0;
        while done < text.len() {
            let foreign = ascii::next_foreign_stretch(text.as_bytes(), done);
            self.scratch.clear();
            self.scratch.push_str(&text[done..foreign.start]);
            self.scratch.make_ascii_lowercase();
            ascii::words(self.scratch.as_bytes(), |word| {
                emit(&self.scratch[word.clone()], done + word.start..done + word.end);
            });
            done = foreign.end;
            unicode_words(&text[foreign.clone()], foreign.start, &mut emit);
        }
    }
}

/// UAX #29 words, each in NFKC and lower case. Ideographs and hiragana come out one to a word.
fn unicode_words(text: &str, offset: usize, emit: &mut impl FnMut(&str, Range<usize>)) {
    for (start, word) in text.split_word_bound_indices().filter(|(_, word)| word.chars().any(char::is_alphanumeric)) {
        let normal = match is_nfkc_quick(word.chars()) {
            IsNormalized::Yes => word.to_lowercase(),
            _ => word.nfkc().collect::<String>().to_lowercase(),
        };
        emit(&normal, offset + start..offset + start + word.len());
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn terms(analyzer: Analyzer, text: &str) -> String {
        let mut terms = Vec::new();
        Splitter::new(analyzer)
            .split(text, |word, _| terms.push(term_of(analyzer, word).unwrap_or("-".into()).into_owned()));
        terms.join("|")
    }

    /// A failure here means that stored indexes no longer agree with queries: raise `RULES`.
    #[test]
    fn each_analyzer_gives_its_recorded_terms() {
        for (analyzer, text, expected) in [
            (Analyzer::Standard, "Don't re-use 3.14, a_b U.S.A. __", "don't|re|use|3.14|a_b|u.s.a"),
            (Analyzer::Standard, "Ｒａｆｔ ﬁle Zoe\u{308} ΟΔΟΣ", "raft|file|zoë|οδος"),
            (Analyzer::Standard, "東京のﾀﾜｰ、서울 타워", "東|京|の|タワー|서울|타워"),
            (Analyzer::English, "The CAFÉ’s deleted Straße is running", "-|cafe|delet|strass|-|run"),
            (Analyzer::English, "ガス हिंदी", "ガス|हिंदी"),
            (Analyzer::Keyword, "New York", "New York"),
            (Analyzer::KeywordLowercase, "New YORK É", "new york é"),
            (Analyzer::Keyword, "", ""),
        ] {
            assert_eq!(terms(analyzer, text), expected);
        }
    }

    #[test]
    fn the_ascii_path_equals_the_unicode_rules() {
        let tricky: Vec<char> = "aZb19_.,;:'\" \n\r-".chars().collect();
        let foreign: Vec<char> = "é東カ\u{301}\u{345}\u{200d}’א🇫Ａ\u{3000}".chars().collect();
        for seed in 0..5000 {
            let mut rng = StdRng::seed_from_u64(seed);
            let text: String = (0..rng.random_range(0..40))
                .map(|_| match rng.random_range(0..20) {
                    0 => *foreign.choose(&mut rng).unwrap(),
                    1 | 2 => rng.random_range(0..128u8).into(),
                    _ => *tricky.choose(&mut rng).unwrap(),
                })
                .collect();
            let (mut fast, mut obvious) = (Vec::new(), Vec::new());
            Splitter::new(Analyzer::Standard).split(&text, |word, span| fast.push((word.to_owned(), span)));
            unicode_words(&text, 0, &mut |word, span| obvious.push((word.to_owned(), span)));
            assert_eq!(fast, obvious, "seed {seed}: {text:?}");
        }
    }
}
