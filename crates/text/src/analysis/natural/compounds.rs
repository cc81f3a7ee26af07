//! Finds the words of a text, and the *compounds* that they form.
//!
//! A compound is words joined by punctuation, such as `x-ray` or an e-mail address, or the characters that make one
//! dictionary word in a script without spaces. A word that stands alone is a compound of one.

use std::ops::Range;

use icu_properties::props::{
    ExtendedPictographic, GeneralCategory, GeneralCategoryGroup, Ideographic, LineBreak, RegionalIndicator, Script,
    WordBreak,
};
use icu_properties::{CodePointMapData, CodePointSetData};
use icu_segmenter::{GraphemeClusterSegmenter, WordSegmenter};
use smallvec::SmallVec;

use super::LONGEST_WHOLE;
use super::folding::{is_invisible, plain_sign};

/// What may stand between two words of a compound. Longer ones come first.
const JOINERS: [&str; 18] =
    ["://", "::", "__", "-", "'", ".", "_", "@", "/", "\\", ":", "&", "+", "#", "=", "·", "״", "⁄"];
/// What may open one, as in `.NET` and `#rust`.
const SIGILS: [char; 4] = ['.', '#', '@', '$'];
const KEYCAP: char = '\u{20e3}';
/// A part of a compound with fewer letters means little by itself.
const SHORTEST_FREE_PART: usize = 3;

pub(super) struct Word {
    /// A single letter includes its symbols, since `C++` is not a kind of `C`.
    pub letters: Range<usize>,
    /// Past the symbols that follow the letters.
    end: usize,
}

type Words = SmallVec<[Word; 8]>;

impl Word {
    fn plain(letters: Range<usize>) -> Self {
        Self { end: letters.end, letters }
    }

    fn span(&self) -> Range<usize> {
        self.letters.start..self.end
    }

    /// The span of a name such as `notepad++`, which `notepad` finds too.
    pub fn name(&self) -> Option<Range<usize>> {
        (self.end > self.letters.end).then(|| self.span())
    }
}

pub(super) struct Compound<'a> {
    span: Range<usize>,
    /// At least one.
    pub words: &'a [Word],
}

impl Compound<'_> {
    /// Its span, if it is more than its first word and short enough to be a token.
    pub fn whole(&self) -> Option<Range<usize>> {
        (self.span != self.words[0].span() && self.span.len() <= LONGEST_WHOLE).then(|| self.span.clone())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Class {
    /// A letter or digit of a script that has spaces.
    Letter,
    Unspaced,
    Emoji,
    /// Belongs to the character before it.
    Mark,
    Other,
}

#[inline]
pub(super) fn class(c: char) -> Class {
    match c {
        _ if c.is_ascii_alphanumeric() => Class::Letter,
        _ if c.is_ascii() => Class::Other,
        _ => class_by_properties(c),
    }
}

pub(super) fn class_by_properties(c: char) -> Class {
    let category = CodePointMapData::<GeneralCategory>::new().get(c);
    // Half-width kana have their voicing marks as letters.
    if GeneralCategoryGroup::Mark.contains(category) || is_invisible(c) || matches!(c, 'ﾞ' | 'ﾟ') {
        Class::Mark
    } else if plain_sign(c) == '\'' || matches!(c, '©' | '®' | '™') {
        Class::Other
    } else if GeneralCategoryGroup::Letter.contains(category) || GeneralCategoryGroup::Number.contains(category) {
        if category != GeneralCategory::DecimalNumber && is_unspaced(c) { Class::Unspaced } else { Class::Letter }
    } else if CodePointSetData::new::<ExtendedPictographic>().contains(c)
        || CodePointSetData::new::<RegionalIndicator>().contains(c)
    {
        Class::Emoji
    } else {
        Class::Other
    }
}

fn is_unspaced(c: char) -> bool {
    let scripts = [Script::Han, Script::Hiragana, Script::Bopomofo, Script::Yi, Script::Javanese, Script::Balinese];
    scripts.contains(&CodePointMapData::<Script>::new().get(c))
        || CodePointSetData::new::<Ideographic>().contains(c)
        || CodePointMapData::<WordBreak>::new().get(c) == WordBreak::Katakana
        // Thai, Lao, Khmer, Burmese and their kin.
        || CodePointMapData::<LineBreak>::new().get(c) == LineBreak::ComplexContext
}

pub(super) fn for_each(text: &str, mut visit: impl FnMut(Compound)) {
    let (mut words, mut done) = (Words::new(), 0);
    loop {
        let start = skip(text, done, |class| matches!(class, Class::Other | Class::Mark));
        let keycap = keycap_in(&text[done..start]).map(|at| done + at);
        let (start, class) = keycap.map_or((start, class_at(text, start)), |at| (at, Class::Emoji));
        words.clear();
        done = match class {
            Class::Letter => {
                let end = joined_words(text, start, &mut words);
                visit(Compound { span: start - sigil(&text[done..start], done == 0)..end, words: &words });
                end
            }
            Class::Unspaced => dictionary_words(text, start, &mut words, &mut visit),
            Class::Emoji => {
                let mut ends = GraphemeClusterSegmenter::new().segment_str(&text[start..]);
                let end = ends.find(|&end| end > 0).map_or(text.len(), |end| start + end);
                visit(Compound { span: start..end, words: &[Word::plain(start..end)] });
                end
            }
            Class::Mark | Class::Other => return,
        };
    }
}

/// Where `#️⃣` or `*️⃣` begins among the signs between two words. No other emoji begins as punctuation.
#[inline]
fn keycap_in(gap: &str) -> Option<usize> {
    if gap.len() <= KEYCAP.len_utf8() {
        return None;
    }
    gap.match_indices(['#', '*']).map(|(at, _)| at).find(|&at| is_on_a_keycap(&gap[at + 1..]))
}

fn is_on_a_keycap(after: &str) -> bool {
    after.strip_prefix('\u{fe0f}').unwrap_or(after).starts_with(KEYCAP)
}

/// The characters that a reader sees.
fn shown(text: &str) -> impl DoubleEndedIterator<Item = char> {
    text.chars().filter(|&c| !is_invisible(c))
}

fn class_at(text: &str, at: usize) -> Class {
    text[at..].chars().next().map_or(Class::Other, class)
}

#[inline]
fn skip(text: &str, from: usize, passes: impl Fn(Class) -> bool) -> usize {
    text[from..].find(|c| !passes(class(c))).map_or(text.len(), |length| from + length)
}

/// Where `signs` end, if they are written at `from` in any of their forms. It passes what is invisible after each, such as
/// the zero-width spaces by which pages let a long address break.
fn after_signs(text: &str, from: usize, signs: &str) -> Option<usize> {
    let rest = signs.chars().try_fold(&text[from..], |rest, sign| {
        let rest = rest.strip_prefix(|c| plain_sign(c) == sign).filter(|rest| !is_on_a_keycap(rest))?;
        Some(rest.trim_start_matches(is_invisible))
    });
    rest.map(|rest| text.len() - rest.len())
}

/// The bytes of the sigil that ends the gap before a word. A full stop after another word is none.
fn sigil(gap: &str, opens_text: bool) -> usize {
    let before = gap.trim_end_matches(is_invisible).strip_suffix(|c| SIGILS.contains(&plain_sign(c)));
    let opens_word = |before: &&str| shown(before).next_back().map_or(opens_text, |c| c.is_whitespace() || c == '(');
    before.filter(opens_word).map_or(0, |before| gap.len() - before.len())
}

/// Reads the words of the compound at `start`, and gives its end.
fn joined_words(text: &str, mut start: usize, words: &mut Words) -> usize {
    loop {
        let letters = start..skip(text, start, |class| matches!(class, Class::Letter | Class::Mark));
        if text.as_bytes().get(letters.end).is_none_or(u8::is_ascii_whitespace) {
            words.push(Word::plain(letters.clone()));
            return letters.end;
        }
        // The commonest compounds, such as the names of products and packages, need none of the cases below.
        if matches!(text.as_bytes()[letters.end..], [b'-' | b'.' | b'_', next, ..] if next.is_ascii_alphanumeric()) {
            start = letters.end + 1;
            words.push(Word::plain(letters));
            continue;
        }
        let word = with_symbols(text, letters);
        let end = word.end;
        words.push(word);
        let is_digit = |c: Option<char>| c.is_some_and(|c| c.is_ascii_digit());
        let in_number =
            |&next: &usize| is_digit(shown(&text[..end]).next_back()) && is_digit(text[next..].chars().next());
        let next = JOINERS.iter().find_map(|joiner| after_signs(text, end, joiner));
        start = next.or_else(|| after_signs(text, end, ",").filter(in_number)).unwrap_or(end);
        if class_at(text, start) != Class::Letter {
            return end;
        }
    }
}

/// Takes in the `++`, `+` or `#` that makes a name. In `a+b` and `issue#7` the sign joins two words instead.
fn with_symbols(text: &str, letters: Range<usize>) -> Word {
    let written = &text[letters.clone()];
    let is_single = shown(written).nth(1).is_none();
    let ends_word = |&end: &usize| class_at(text, end) != Class::Letter;
    let end = after_signs(text, letters.end, "++")
        .or_else(|| after_signs(text, letters.end, "+").filter(ends_word))
        .or_else(|| after_signs(text, letters.end, "#").filter(|end| is_single || ends_word(end)));
    match end.filter(|_| written.starts_with(|c| !is_number(c))) {
        Some(end) if is_single => Word::plain(letters.start..end),
        Some(end) => Word { letters, end },
        None => Word::plain(letters),
    }
}

pub(crate) fn is_number(c: char) -> bool {
    GeneralCategoryGroup::Number.contains(CodePointMapData::<GeneralCategory>::new().get(c))
}

/// Visits the compounds of the run of unspaced characters at `start`, and gives its end.
fn dictionary_words(text: &str, start: usize, words: &mut Words, visit: &mut impl FnMut(Compound)) -> usize {
    let end = skip(text, start, |class| matches!(class, Class::Unspaced | Class::Mark));
    // ICU's other segmenter, the LSTM, computes in floats, which could differ between machines.
    let cuts = WordSegmenter::new_dictionary(Default::default()).segment_str(&text[start..end]);
    let mut at = start;
    for cut in cuts.map(|cut| end.min(start + cut)).chain([end]) {
        let first = at;
        while at < cut {
            let next = skip(text, text.ceil_char_boundary(at + 1), |class| class == Class::Mark);
            words.push(Word::plain(at..next));
            at = next;
        }
        if first < at {
            visit(Compound { span: first..at, words });
            words.clear();
        }
    }
    end
}

/// What a query looks for as one word: a compound, whose words must then be side by side, or a free part of one.
pub(crate) struct QueryWord {
    pub span: Range<usize>,
    /// The compound that it is, or is a part of, if that is a token.
    pub whole: Option<Range<usize>>,
    /// Nothing of its compound follows it, so it may be unfinished.
    pub is_last: bool,
}

pub(crate) fn query_words(text: &str, mut emit: impl FnMut(QueryWord)) {
    for_each(text, |compound| {
        let mut emit = |span: Range<usize>| {
            emit(QueryWord { is_last: span.end == compound.span.end, whole: compound.whole(), span })
        };
        match free_parts(text, compound.words) {
            Some(parts) => parts.into_iter().for_each(emit),
            None => emit(compound.words[0].letters.start..compound.span.end),
        }
    });
}

/// The parts that mean something apart, if the compound is prose: both of `text-based`, and `horloge` of `l'horloge`.
/// `x-ray`, `node.js` and `inv-2024` are not prose.
fn free_parts(text: &str, words: &[Word]) -> Option<Vec<Range<usize>>> {
    let joiners: Vec<String> = words
        .windows(2)
        .map(|pair| shown(&text[pair[0].end..pair[1].letters.start]).map(plain_sign).collect())
        .collect();
    if !joiners.iter().all(|joiner| matches!(joiner.as_str(), "-" | "/" | "'")) {
        return None;
    }
    let mut parts = Vec::new();
    for (number, word) in words.iter().enumerate() {
        let letters = &text[word.letters.clone()];
        let mut beside = joiners[number.saturating_sub(1)..joiners.len().min(number + 1)].iter();
        if shown(letters).count() >= SHORTEST_FREE_PART && !letters.contains(is_number) {
            parts.push(word.span());
        } else if !beside.any(|joiner| joiner == "'") {
            return None;
        }
    }
    (!parts.is_empty()).then_some(parts)
}
