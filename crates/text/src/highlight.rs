//! Picks the passage of a text that best shows why it matched.
//!
//! Invariant: a snippet is a plain substring, and each of its ranges is one whole matching token.

use std::ops::Range;

use lockstep_model::{Analyzer, Result};

use crate::analysis::{Splitter, term_of};
use crate::query::{Field, Query, Syntax};

/// The length that a snippet aims for, in code points. Only a longer matching token stretches it.
const SNIPPET_CHARS: usize = 240;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snippet {
    pub text: String,
    /// In code points of `text`, ascending.
    pub matches: Vec<Range<usize>>,
}

pub struct Highlighter {
    analyzer: Analyzer,
    query: Query,
}

struct Token {
    /// In code points.
    span: Range<usize>,
    /// The query's exact term and its prefix that accept the token, if they do.
    terms: [Option<u16>; 2],
}

impl Highlighter {
    pub fn new(query: &str, prefix: bool, analyzer: Analyzer) -> Result<Self> {
        let query = Query::parse(query, Syntax { require_all: false, prefix }, &[Field { analyzer, weight: 1.0 }])?;
        Ok(Self { analyzer, query })
    }

    /// The passage with the most distinct query terms, or the opening of a text that has none.
    pub fn snippet(&self, text: &str) -> Snippet {
        let tokens = self.tokens(text);
        let matches = self.matches(&tokens);
        let length = text.chars().count();
        let core = self.densest(&matches);
        let lead = SNIPPET_CHARS.saturating_sub(core.len()) / 3;
        let mut start = core.start.saturating_sub(lead).min(length.saturating_sub(SNIPPET_CHARS));
        let mut end = (start + SNIPPET_CHARS).clamp(core.end, length);
        // Cut between tokens, unless one token fills the whole snippet.
        if start > 0 {
            start = tokens.iter().map(|token| token.span.start).find(|&at| at >= start).unwrap_or(start);
        }
        if end < length {
            end = tokens.iter().map(|token| token.span.end).rfind(|&at| at <= end && at > start).unwrap_or(end);
        }
        let inside = matches.iter().filter(|token| start <= token.span.start && token.span.end <= end);
        Snippet {
            text: text.chars().take(end).skip(start).collect(),
            matches: inside.map(|token| token.span.start - start..token.span.end - start).collect(),
        }
    }

    /// One token per position, stop words included.
    fn tokens(&self, text: &str) -> Vec<Token> {
        let (mut tokens, mut bytes, mut chars) = (Vec::new(), 0, 0);
        Splitter::new(self.analyzer).split(text, |word, span| {
            let start = chars + text[bytes..span.start].chars().count();
            (bytes, chars) = (span.end, start + text[span].chars().count());
            let term = term_of(self.analyzer, word);
            let mut accepting = (0..).zip(self.query.terms(0)).filter_map(|(number, wanted)| {
                term.as_ref().is_some_and(|term| wanted.accepts(term)).then_some(number)
            });
            tokens.push(Token { span: start..chars, terms: [accepting.next(), accepting.next()] });
        });
        tokens
    }

    /// The words of a phrase match only where the whole phrase does.
    fn matches<'a>(&self, tokens: &'a [Token]) -> Vec<&'a Token> {
        let mut matched = vec![false; tokens.len()];
        for first in (0..tokens.len()).filter(|&at| tokens[at].terms[0].is_some()) {
            for clause in &self.query.clauses {
                let places = clause.slots.iter().map(|slot| (first + slot.offset as usize, Some(slot.term as u16)));
                if places.clone().all(|(at, term)| tokens.get(at).is_some_and(|token| token.terms.contains(&term))) {
                    places.for_each(|(at, _)| matched[at] = true);
                }
            }
        }
        tokens.iter().zip(matched).filter_map(|(token, matched)| matched.then_some(token)).collect()
    }

    /// The earliest run of matches that fits a snippet and has the most distinct terms, then the most matches.
    fn densest(&self, matches: &[&Token]) -> Range<usize> {
        let term = |token: &Token| usize::from(token.terms[0].unwrap_or(0));
        let mut counts = vec![0; self.query.terms(0).len()];
        let (mut first, mut distinct) = (0, 0);
        let (mut best, mut best_merit) = (0..0, (0, 0));
        for (last, token) in matches.iter().enumerate() {
            distinct += usize::from(counts[term(token)] == 0);
            counts[term(token)] += 1;
            while first < last && token.span.end - matches[first].span.start > SNIPPET_CHARS {
                counts[term(matches[first])] -= 1;
                distinct -= usize::from(counts[term(matches[first])] == 0);
                first += 1;
            }
            if (distinct, last - first) > best_merit {
                (best, best_merit) = (matches[first].span.start..token.span.end, (distinct, last - first));
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(snippet: &Snippet) -> Vec<String> {
        snippet.matches.iter().map(|span| snippet.text.chars().take(span.end).skip(span.start).collect()).collect()
    }

    #[test]
    fn ranges_are_whole_tokens_in_code_points() {
        let snippet = Highlighter::new("zoë run", true, Analyzer::Standard).unwrap().snippet("«Zoë» 😀 on the runway.");
        assert_eq!(snippet, Snippet { text: "«Zoë» 😀 on the runway.".into(), matches: vec![1..4, 15..21] });
    }

    #[test]
    fn the_words_of_a_phrase_are_marked_only_together() {
        let highlighter = Highlighter::new("\"state of art\"", false, Analyzer::English).unwrap();
        assert_eq!(marked(&highlighter.snippet("Art, state; States of arts")), ["States", "arts"]);
    }

    #[test]
    fn a_long_text_gives_the_passage_with_the_most_terms() {
        let filler = "lorem ipsüm ".repeat(100);
        let text = format!("raft raft raft {filler} raft keeps a log {filler}");
        let snippet = Highlighter::new("log raft", false, Analyzer::Standard).unwrap().snippet(&text);
        assert_eq!(marked(&snippet), ["raft", "log"]);
        assert!(snippet.text.chars().count() <= SNIPPET_CHARS && text.contains(&format!(" {} ", snippet.text)));

        let unmatched = Highlighter::new("paxos", false, Analyzer::Standard).unwrap().snippet(&text);
        assert!(unmatched.matches.is_empty() && unmatched.text.starts_with("raft raft"));
    }
}
