//! `LIKE` patterns: `%` is any run of characters and `_` is one, line breaks included.
//!
//! Invariant: matching never goes back over a `%`. Each segment between two of them has a fixed number
//! of characters, so its leftmost occurrence is always the best one.

use memchr::memmem;

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    /// What lies before, between and after the `%`s: at least one.
    segments: Vec<Segment>,
}

/// `gap` characters of any kind, then each literal followed by its own gap.
#[derive(Clone, Debug, Default)]
struct Segment {
    gap: usize,
    literals: Vec<(String, usize)>,
    chars: usize,
}

impl Pattern {
    /// `None` if the pattern ends in the escape character.
    pub fn new(pattern: &str, escape: Option<char>) -> Option<Self> {
        let (mut segments, mut segment) = (Vec::new(), Segment::default());
        let mut chars = pattern.chars();
        while let Some(next) = chars.next() {
            match next {
                _ if Some(next) == escape => segment.push(chars.next()?),
                '%' if segment.chars == 0 && !segments.is_empty() => {}
                '%' => segments.push(std::mem::take(&mut segment)),
                '_' => segment.push_any(),
                _ => segment.push(next),
            }
        }
        segments.push(segment);
        Some(Self { segments })
    }

    /// Matches what starts with `prefix`.
    pub fn starting_with(prefix: &str) -> Self {
        let mut first = Segment::default();
        prefix.chars().for_each(|next| first.push(next));
        Self { segments: vec![first, Segment::default()] }
    }

    pub fn matches(&self, text: &str) -> bool {
        self.try_match(text).is_some()
    }

    fn try_match(&self, text: &str) -> Option<()> {
        let (first, others) = self.segments.split_first()?;
        let rest = first.strip(text)?;
        let Some((last, middle)) = others.split_last() else { return rest.is_empty().then_some(()) };
        let rest = middle.iter().try_fold(rest, |rest, segment| segment.find(rest))?;
        let Some(back) = last.chars.checked_sub(1) else { return Some(()) };
        let (start, _) = rest.char_indices().nth_back(back)?;
        last.strip(&rest[start..]).map(|_| ())
    }

    /// What every match starts with.
    pub fn prefix(&self) -> &str {
        let first = self.segments.first().filter(|segment| segment.gap == 0);
        first.and_then(|segment| segment.literals.first()).map_or("", |(literal, _)| literal)
    }

    /// Whether everything that starts with [`Pattern::prefix`] matches.
    pub fn is_prefix(&self) -> bool {
        matches!(&self.segments[..], [first, last] if last.chars == 0 && first.chars == self.prefix().chars().count())
    }
}

impl Segment {
    fn push(&mut self, next: char) {
        self.chars += 1;
        match self.literals.last_mut() {
            Some((literal, 0)) => literal.push(next),
            _ => self.literals.push((next.into(), 0)),
        }
    }

    fn push_any(&mut self) {
        self.chars += 1;
        *self.literals.last_mut().map_or(&mut self.gap, |(_, gap)| gap) += 1;
    }

    /// What follows the segment, if `text` starts with it.
    fn strip<'a>(&self, text: &'a str) -> Option<&'a str> {
        self.strip_literals(skip(text, self.gap)?)
    }

    fn strip_literals<'a>(&self, text: &'a str) -> Option<&'a str> {
        self.literals.iter().try_fold(text, |rest, (literal, gap)| skip(rest.strip_prefix(literal)?, *gap))
    }

    /// What follows the first occurrence of the segment.
    fn find<'a>(&self, text: &'a str) -> Option<&'a str> {
        let mut rest = skip(text, self.gap)?;
        let Some((anchor, _)) = self.literals.first() else { return Some(rest) };
        while rest.len() >= self.chars - self.gap {
            rest = &rest[memmem::find(rest.as_bytes(), anchor.as_bytes())?..];
            if let Some(after) = self.strip_literals(rest) {
                return Some(after);
            }
            rest = skip(rest, 1)?;
        }
        None
    }
}

fn skip(text: &str, count: usize) -> Option<&str> {
    let mut chars = text.chars();
    if count > 0 {
        chars.nth(count - 1)?;
    }
    Some(chars.as_str())
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn backtracking(pattern: &[char], text: &[char]) -> bool {
        match pattern {
            [] => text.is_empty(),
            ['%', rest @ ..] => (0..=text.len()).any(|start| backtracking(rest, &text[start..])),
            ['_', rest @ ..] => !text.is_empty() && backtracking(rest, &text[1..]),
            ['\\', next, rest @ ..] | [next, rest @ ..] => text.first() == Some(next) && backtracking(rest, &text[1..]),
        }
    }

    #[test]
    fn matching_equals_backtracking() {
        let rng = &mut StdRng::seed_from_u64(1);
        let mut draw = |from: &[char]| (0..rng.random_range(0..7)).map(|_| *from.choose(rng).unwrap()).collect();
        for _ in 0..50_000 {
            let pattern: Vec<char> = draw(&['a', 'a', 'é', '%', '%', '_', '\\']);
            let text: Vec<char> = draw(&['a', 'a', 'é', '\n', '%']);
            let Some(compiled) = Pattern::new(&String::from_iter(&pattern), Some('\\')) else { continue };
            let (matches, string) = (backtracking(&pattern, &text), String::from_iter(&text));
            assert_eq!(compiled.matches(&string), matches, "{pattern:?} {text:?}");
            let prefixed = string.starts_with(compiled.prefix());
            assert!(prefixed == matches || (prefixed && !compiled.is_prefix()), "{pattern:?} {text:?}");
        }
    }

    #[test]
    fn many_wildcards_do_not_multiply_the_work() {
        let pattern = Pattern::new(&format!("{}b", "%a_".repeat(5000)), None).unwrap();
        assert!(!pattern.matches(&"a".repeat(100_000)));
    }
}
