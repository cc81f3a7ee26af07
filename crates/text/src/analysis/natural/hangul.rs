//! Spells Korean as the keys that type it, so that each state of a word being typed is a prefix of the word.
//!
//! A keyboard shows `학` on the way to `하고`: a consonant closes one syllable until a vowel moves it to the next. So a
//! consonant is the same letter at either end of a syllable, and a letter that takes two keys is two.

/// The letters of a keyboard. Unlike the jamo that syllables decompose to, they never compose again.
const INITIALS: &str = "ㄱ ㄲ ㄴ ㄷ ㄸ ㄹ ㅁ ㅂ ㅃ ㅅ ㅆ ㅇ ㅈ ㅉ ㅊ ㅋ ㅌ ㅍ ㅎ";
const VOWELS: &str = "ㅏ ㅐ ㅑ ㅒ ㅓ ㅔ ㅕ ㅖ ㅗ ㅗㅏ ㅗㅐ ㅗㅣ ㅛ ㅜ ㅜㅓ ㅜㅔ ㅜㅣ ㅠ ㅡ ㅡㅣ ㅣ";
const FINALS: &str =
    "ㄱ ㄲ ㄱㅅ ㄴ ㄴㅈ ㄴㅎ ㄷ ㄹ ㄹㄱ ㄹㅁ ㄹㅂ ㄹㅅ ㄹㅌ ㄹㅍ ㄹㅎ ㅁ ㅂ ㅂㅅ ㅅ ㅆ ㅇ ㅈ ㅊ ㅋ ㅌ ㅍ ㅎ";

/// `None` unless `jamo` is one of modern Korean.
pub(super) fn keys_of(jamo: char) -> Option<impl Iterator<Item = char>> {
    let (first, keys) = match jamo {
        '\u{1100}'..='\u{1112}' => (0x1100, INITIALS),
        '\u{1161}'..='\u{1175}' => (0x1161, VOWELS),
        '\u{11a8}'..='\u{11c2}' => (0x11a8, FINALS),
        _ => return None,
    };
    keys.split(' ').nth(jamo as usize - first).map(str::chars)
}

/// A word's length counts its vowels alone, which are about as many as its syllables.
pub(crate) fn is_consonant(key: char) -> bool {
    ('ㄱ'..='ㅎ').contains(&key)
}
