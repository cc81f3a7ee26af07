//! Finds the signs and quotes of a query. Any text is accepted: what is not an operator is punctuation.

use super::Presence;
use crate::analysis::natural::is_invisible;

/// Keyboards and autocorrection differ on which opens and which closes, so any of them does either.
const QUOTES: [char; 25] = [
    '"', '“', '”', '„', '‟', '⹂', '«', '»', '＂', '″', '‶', '❝', '❞', '「', '」', '｢', '｣', '『', '』', '﹁', '﹂',
    '〝', '〞', '〟', '❠',
];
const MINUS: [char; 3] = ['-', '−', '－'];
const PLUS: [char; 2] = ['+', '＋'];

/// A stretch between quotes, or between spaces.
#[derive(Debug, PartialEq)]
pub(super) struct Item<'a> {
    pub text: &'a str,
    pub sign: Option<Presence>,
    pub quoted: bool,
}

pub(super) fn items(text: &str) -> impl Iterator<Item = Item<'_>> {
    let mut unread = text;
    std::iter::from_fn(move || {
        let rest = unread.trim_start_matches(|c: char| c.is_whitespace() || is_invisible(c));
        let starts_word = rest.len() < unread.len() || unread.len() == text.len();
        let (sign, rest) =
            take_sign(rest).filter(|_| starts_word).map_or((None, rest), |(sign, rest)| (Some(sign), rest));
        if let Some((phrase, after)) = rest.strip_prefix(QUOTES).and_then(|inside| inside.split_once(QUOTES)) {
            unread = after;
            return Some(Item { text: phrase, sign, quoted: true });
        }
        let first = rest.chars().next()?.len_utf8();
        let end = rest[first..].find(|c: char| c.is_whitespace() || QUOTES.contains(&c));
        let (word, after) = rest.split_at(end.map_or(rest.len(), |end| first + end));
        unread = after;
        Some(Item { text: word, sign, quoted: false })
    })
}

/// A dash that stands alone is no sign, and nor are the two of `--verbose`.
fn take_sign(text: &str) -> Option<(Presence, &str)> {
    let excluded = text.strip_prefix(MINUS).map(|rest| (Presence::Excluded, rest));
    let signed = excluded.or(text.strip_prefix(PLUS).map(|rest| (Presence::Required, rest)));
    signed
        .filter(|(_, rest)| rest.starts_with(|c: char| !c.is_whitespace() && !MINUS.contains(&c) && !PLUS.contains(&c)))
}
