//! The `natural` analyzer.
//!
//! A *word* takes one position: a run of letters and digits, an emoji, or one character of a script without spaces.
//! Other tokens are *stacked* on a word's position, and add nothing to the length of the field. Each kind begins with
//! a byte that no word has, so it has a stretch of the dictionary to itself.
//!
//! | token | for `Mara's C++ notes` | serves |
//! |---|---|---|
//! | word | `mara`, `s`, `c++`, `notes` | phrases, prefixes and typos |
//! | [`STEM`], given a language | `mara`, `s`, `c++`, `note` | other forms of a word |
//! | [`WHOLE`] | `mara's` | ranking a [compound](compounds) above its words found apart |
//! | [`VALUE`] | a hash of the text in lower case | finding the field that equals a query |
//!
//! Invariant: a text's words do not depend on the text around it. A dictionary only chooses the compounds, so when
//! it cuts a query otherwise than a row, the row loses rank and is still found.

mod compounds;
mod folding;
pub(crate) mod hangul;
mod stemming;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fmt::Write;
use std::ops::Range;

use lockstep_model::Language;
use xxhash_rust::xxh3::Xxh3Default;

pub(crate) use self::compounds::{QueryWord, is_number, query_words};
pub(crate) use self::folding::is_invisible;

/// Raise this when a rule in this module changes, or a crate under it.
pub(super) const VERSION: u16 = 3;

const STEM: char = '\u{1}';
const WHOLE: char = '\u{2}';
const VALUE: char = '\u{3}';
/// No word sorts before this, and every stacked token does.
pub(crate) const FIRST_WORD: &[u8] = &[VALUE as u8 + 1];

/// Nobody types a longer compound, and its words are still found.
const LONGEST_WHOLE: usize = 256;

pub(super) fn is_stacked(token: &[u8]) -> bool {
    token.first().is_some_and(|&first| first <= VALUE as u8)
}

/// The byte that marks a stacked token, if there is one, and the rest.
pub(crate) fn split_kind(token: &str) -> (&str, &str) {
    token.split_at(is_stacked(token.as_bytes()).into())
}

/// Gives stacked tokens before the word that they stand on. Spans begin in ascending order.
pub(super) fn split(
    text: &str,
    language: Option<Language>,
    token: &mut String,
    mut emit: impl FnMut(&str, Range<usize>),
) {
    spell_value(text, token);
    emit(token, 0..0);
    split_spans(text, language, token, emit);
}

/// All of those but the one for the whole value.
pub(super) fn split_spans(
    text: &str,
    language: Option<Language>,
    token: &mut String,
    mut emit: impl FnMut(&str, Range<usize>),
) {
    compounds::for_each(text, |compound| {
        if let Some(span) = compound.whole() {
            emit(spell(WHOLE, &text[span.clone()], token), span);
        }
        for word in compound.words {
            if let Some(span) = word.name() {
                emit(spell(WHOLE, &text[span.clone()], token), span);
            }
            spell(STEM, &text[word.letters.clone()], token);
            if let Some(language) = language {
                emit(token, word.letters.clone());
                // Without its accents a word may have another stem, which is the one that a query without them has.
                if token.contains(folding::may_be_accented) {
                    let bare = folding::without_accents(token);
                    if bare != *token && stem_of(language, &bare[1..]) != stem_of(language, &token[1..]) {
                        emit(&bare, word.letters.clone());
                    }
                }
            }
            emit(&token[1..], word.letters.clone());
        }
    });
}

/// Gives one token for each position: the one that tells most about it.
pub(super) fn split_query(text: &str, token: &mut String, mut emit: impl FnMut(&str, Range<usize>)) {
    compounds::for_each(text, |compound| {
        for word in compound.words {
            match word.name() {
                Some(span) => emit(spell(WHOLE, &text[span.clone()], token), span),
                None => emit(&spell(STEM, &text[word.letters.clone()], token)[1..], word.letters.clone()),
            }
        }
    });
}

/// Tokens keep their accents up to here, because stemmers need them.
pub(super) fn term_of(language: Option<Language>, token: &str) -> Cow<'_, str> {
    match token.strip_prefix(STEM).zip(language) {
        Some((word, language)) => stem_of(language, word).into(),
        None => folding::without_accents(token),
    }
}

/// The term for the stem of a token from [`split_query`]. A name such as `gtk+` has no other forms.
pub(super) fn stem_of(language: Language, word: &str) -> String {
    match is_stacked(word.as_bytes()) {
        true => folding::without_accents(word).into_owned(),
        false => stem_term(&folding::without_accents(&stemming::stem(language, word))),
    }
}

pub(crate) fn stem_term(stem: &str) -> String {
    format!("{STEM}{stem}")
}

/// A token from [`split`] whose term is known to begin as it does, up to and with its first letter. That holds of ASCII,
/// unless a stemmer takes prefixes off or writes another alphabet. The English one changes only endings.
pub(super) fn keeps_its_initial(language: Option<Language>, token: &str) -> bool {
    token.is_ascii() && (language == Some(Language::English) || !token.starts_with(STEM))
}

/// The term for a compound.
pub(crate) fn whole_of(compound: &str) -> String {
    folding::without_accents(spell(WHOLE, compound, &mut String::new())).into_owned()
}

/// The term that a field has if it equals `text`, apart from case and spacing.
pub(crate) fn value_of(text: &str) -> String {
    let mut token = String::new();
    spell_value(text, &mut token);
    token
}

fn spell<'a>(kind: char, text: &str, token: &'a mut String) -> &'a str {
    token.clear();
    token.push(kind);
    folding::push_lower_case(text, token);
    token
}

fn spell_value(text: &str, token: &mut String) {
    let mut hash = Xxh3Default::new();
    let spelled = &spell(VALUE, text, token)[1..];
    let spelled = if spelled.is_ascii() { Cow::Borrowed(spelled) } else { spelled.replace('ı', "i").into() };
    for piece in spelled.split_whitespace() {
        hash.update(piece.as_bytes());
        hash.update(b" ");
    }
    token.truncate(1);
    write!(token, "{:016x}", hash.digest()).expect("a string takes any text");
}
