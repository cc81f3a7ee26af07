//! Removes the differences that a reader overlooks: first case and presentation, and then accents.

use std::borrow::Cow;

use icu_casemap::CaseMapper;
use icu_normalizer::{ComposingNormalizerBorrowed, DecomposingNormalizerBorrowed};
use icu_properties::props::{DefaultIgnorableCodePoint, EmojiModifier, GeneralCategory};
use icu_properties::{CodePointMapData, CodePointSetData};

use super::hangul;

const TATWEEL: char = '\u{640}';
const IOTA_SUBSCRIPT: char = '\u{345}';
/// Invisible tags after this emoji say whose flag it is.
const BLACK_FLAG: char = '🏴';

pub(crate) fn is_invisible(c: char) -> bool {
    c == TATWEEL || !c.is_ascii() && CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(c)
}

/// The ASCII sign that `c` is a way of writing, or else `c`.
pub(super) fn plain_sign(c: char) -> char {
    match c {
        '`' | '´' | 'ʹ' | 'ʻ' | 'ʼ' | '׳' | '‘' | '’' | '‛' | '′' | '｀' => '\'',
        '‐' | '‑' | '־' => '-',
        '♯' => '#',
        '！'..='～' => char::from((c as u32 - '！' as u32) as u8 + b'!'),
        _ => c,
    }
}

/// Appends `text` in NFKC with full case folding, plain signs and nothing invisible.
pub(super) fn push_lower_case(text: &str, out: &mut String) {
    if text.bytes().all(|byte| byte.is_ascii() && byte != b'`') {
        let start = out.len();
        out.push_str(text);
        out[start..].make_ascii_lowercase();
    } else {
        out.push_str(&lower_case(text));
    }
}

pub(super) fn lower_case(text: &str) -> String {
    let is_flag = text.starts_with(BLACK_FLAG);
    let shown = text.chars().filter(|&c| !is_invisible(c) || (is_flag && ('\u{e0020}'..='\u{e007f}').contains(&c)));
    let decomposed = DecomposingNormalizerBorrowed::new_nfkd().normalize_iter(shown.map(plain_sign));
    // Folding would make a letter of it, which writers leave out.
    let decomposed: String = decomposed.filter(|&c| c != IOTA_SUBSCRIPT).collect();
    // `İ` folds to an `i` with a second dot.
    let folded = CaseMapper::new().fold_string(&decomposed).replace("i\u{307}", "i");
    ComposingNormalizerBorrowed::new_nfkc().normalize(&folded).into_owned()
}

/// A Latin letter beyond ASCII, or a Greek one.
pub(super) fn may_be_accented(c: char) -> bool {
    matches!(c, 'à'..='\u{24f}' | '\u{370}'..='\u{3ff}' | '\u{1e00}'..='\u{1fff}')
}

/// `word` must be in lower case. One that is all accents stays as it is.
pub(super) fn without_accents(word: &str) -> Cow<'_, str> {
    if word.is_ascii() {
        return word.into();
    }
    let mut bare = String::with_capacity(word.len());
    for c in DecomposingNormalizerBorrowed::new_nfd().normalize_iter(word.chars()) {
        match c {
            // `й` is a letter of its own, and nobody types `и` for it.
            '\u{306}' if bare.ends_with('и') => bare.push(c),
            // The Armenian ligature `և` decomposes to `եւ`, and in capitals is written `ԵՎ`.
            'ւ' if bare.ends_with('ե') => bare.push('վ'),
            _ if is_accent(c) => {}
            'æ' => bare.push_str("ae"),
            'œ' => bare.push_str("oe"),
            'þ' => bare.push_str("th"),
            'ð' | 'đ' => bare.push('d'),
            'ħ' => bare.push('h'),
            'ı' => bare.push('i'),
            'ł' => bare.push('l'),
            'ø' => bare.push('o'),
            'ŧ' => bare.push('t'),
            // Alef wasla, to alef.
            '\u{671}' => bare.push('\u{627}'),
            _ if let Some(keys) = hangul::keys_of(c) => bare.extend(keys),
            _ => bare.push(c),
        }
    }
    if bare.is_empty() {
        return word.into();
    }
    ComposingNormalizerBorrowed::new_nfc().normalize(&bare).into_owned().into()
}

/// The marks that writers may leave out. Those of Indic scripts, Thai and kana tell words apart, so they stay.
fn is_accent(c: char) -> bool {
    match c {
        // The blocks of combining marks that all alphabets share.
        '\u{300}'..='\u{36f}'
        | '\u{1ab0}'..='\u{1aff}'
        | '\u{1dc0}'..='\u{1dff}'
        | '\u{20d0}'..='\u{20ff}'
        | '\u{fe20}'..='\u{fe2f}' => true,
        // From Cyrillic through Hebrew and Arabic to Syriac, and Arabic's extensions.
        '\u{400}'..='\u{77f}' | '\u{870}'..='\u{8ff}' => {
            CodePointMapData::<GeneralCategory>::new().get(c) == GeneralCategory::NonspacingMark
        }
        // Skin tones.
        _ => CodePointSetData::new::<EmojiModifier>().contains(c),
    }
}
