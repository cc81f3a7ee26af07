//! The word rules of UAX #29, cut down to what ASCII can exercise.
//!
//! Invariant: on ASCII text, the words are exactly those of the full rules.

use std::ops::Range;

/// Letters, digits and the underscore join each other freely.
const JOINS: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0u8;
    while byte < 128 {
        table[byte as usize] = byte.is_ascii_alphanumeric() || byte == b'_';
        byte += 1;
    }
    table
};

#[inline]
pub(super) fn words(text: &[u8], mut emit: impl FnMut(Range<usize>)) {
    let mut at = 0;
    while let Some(gap) = text[at..].iter().position(|&byte| JOINS[byte as usize]) {
        let start = at + gap;
        at = start;
        loop {
            at += text[at..].iter().take_while(|&&byte| JOINS[byte as usize]).count();
            match text.get(at - 1..at + 2) {
                Some(&[before, middle, after]) if bridges(before, middle, after) => at += 1,
                _ => break,
            }
        }
        if text[start..at].iter().any(|&byte| byte != b'_') {
            emit(start..at);
        }
    }
}

/// Whether punctuation stays inside a word, as in `don't` and `1,000.5`.
#[inline]
fn bridges(before: u8, middle: u8, after: u8) -> bool {
    let letters = || before.is_ascii_alphabetic() && after.is_ascii_alphabetic();
    let digits = || before.is_ascii_digit() && after.is_ascii_digit();
    match middle {
        b'.' | b'\'' => letters() || digits(),
        b':' => letters(),
        b',' | b';' => digits(),
        _ => false,
    }
}

/// The first stretch at or after `from` that holds a byte outside ASCII, or an empty one at the end.
/// No word rule looks across either end of it.
pub(super) fn next_foreign_stretch(text: &[u8], from: usize) -> Range<usize> {
    const STRIDE: usize = 32;
    let plain = from + STRIDE * text[from..].chunks_exact(STRIDE).take_while(|chunk| chunk.is_ascii()).count();
    let Some(foreign) = (plain..text.len()).find(|&at| !text[at].is_ascii()) else {
        return text.len()..text.len();
    };
    let is_cut = |&at: &usize| text[at - 1].is_ascii_whitespace() && text[at].is_ascii_alphanumeric();
    (from + 1..foreign).rfind(is_cut).unwrap_or(from)..(foreign + 1..text.len()).find(is_cut).unwrap_or(text.len())
}
