//! Picks the passage of a text that best shows why it matched.
//!
//! Invariant: a snippet is a plain substring, and each of its ranges is one whole matching token or, under `natural`,
//! a run of them with nothing in between.

use std::cell::LazyCell;
use std::ops::Range;

use lockstep_model::{Analyzer, Result, Synonyms, TextQuery};
use smallvec::smallvec;

use crate::analysis::{Splitter, is_natural, is_stacked, keeps_its_initial, natural, term_of};
use crate::query::spelling::Terms;
use crate::query::{Phrase, Slot};
use crate::{Field, Term, Tree, Typos};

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
    terms: Vec<Term>,
    /// Numbered after `terms`.
    typos: Vec<Typos>,
    /// A single word is a phrase of one.
    phrases: Vec<Phrase>,
    /// The [`initial`] of each of `terms`. It rules most of them out for a word, without stemming or comparing it.
    initials: Vec<Option<u16>>,
}

/// The byte that marks a token's kind, or zero, and the first one after it.
fn initial(token: &str) -> Option<u16> {
    let (kind, rest) = natural::split_kind(token);
    Some(u16::from_be_bytes([kind.bytes().next().unwrap_or(0), rest.bytes().next()?]))
}

/// A token that one of the query's terms accepts.
struct Match {
    position: u32,
    term: usize,
    /// In code points.
    span: Range<usize>,
}

impl Highlighter {
    /// Marks the words of those parts of `text` that `applies` is true of.
    pub fn new(
        text: &TextQuery,
        synonyms: &Synonyms,
        analyzer: Analyzer,
        applies: impl Fn(&TextQuery) -> bool,
    ) -> Result<Self> {
        let tree = Tree::parse(text, synonyms, |part| {
            Ok(Vec::from_iter(applies(part).then_some(Field { analyzer, weight: 1.0 })))
        })?;
        let mut terms = Terms::with_capacity((0..tree.fields()).map(|field| tree.terms(field).len()).sum());
        let (mut typos, mut phrases) = (Vec::new(), Vec::<Phrase>::new());
        for field in 0..tree.fields() {
            let Some(own) = tree.phrases(field) else { continue };
            let mut slot = |slot: &Slot| Slot { term: terms.number(tree.terms(field)[slot.term].clone()), ..*slot };
            phrases.extend(own.into_iter().map(|phrase| phrase.iter().map(&mut slot).collect()));
            typos.extend_from_slice(tree.typos(field));
        }
        let terms = terms.into_list();
        phrases.extend((terms.len()..terms.len() + typos.len()).map(|term| smallvec![Slot { term, offset: 0 }]));
        let initials = terms.iter().map(|term| match term {
            Term::Exact(start) | Term::Prefix { start, stem: None } => initial(start),
            Term::Prefix { .. } => None,
        });
        Ok(Self { analyzer, initials: initials.collect(), terms, typos, phrases })
    }

    /// The passage with the most distinct query terms, or the opening of a text that has none.
    pub fn snippet(&self, text: &str) -> Snippet {
        let (words, candidates) = self.read(text);
        let matches = self.matches(&candidates);
        let length = text.chars().count();
        let core = self.densest(&matches);
        let lead = SNIPPET_CHARS.saturating_sub(core.len()) / 3;
        let mut start = core.start.saturating_sub(lead).min(length.saturating_sub(SNIPPET_CHARS));
        let mut end = (start + SNIPPET_CHARS).clamp(core.end, length);
        // Cut between tokens, unless one token fills the whole snippet.
        if start > 0 {
            start = words.iter().map(|word| word.start).find(|&at| at >= start).unwrap_or(start).min(core.start);
        }
        if end < length {
            end = words.iter().map(|word| word.end).rfind(|&at| at <= end && at > start).unwrap_or(end).max(core.end);
        }
        let inside = matches.iter().filter(|token| start <= token.span.start && token.span.end <= end);
        Snippet {
            text: if end - start == length { text.into() } else { text.chars().take(end).skip(start).collect() },
            matches: inside.map(|token| token.span.start - start..token.span.end - start).collect(),
        }
    }

    /// The span of each word, stop words included, and the tokens that some term accepts, by position.
    fn read(&self, text: &str) -> (Vec<Range<usize>>, Vec<Match>) {
        let (mut words, mut candidates, mut bytes, mut chars) = (Vec::with_capacity(16), Vec::new(), 0, 0);
        let is_ascii = text.is_ascii();
        Splitter::new(self.analyzer).split_spans(text, |word, mut span| {
            if !is_ascii {
                (bytes, chars) = (span.start, chars + text[bytes..span.start].chars().count());
                span = chars..chars + text[span].chars().count();
            }
            let (position, known) =
                (words.len() as u32, initial(word).filter(|_| keeps_its_initial(self.analyzer, word)));
            let token = LazyCell::new(|| term_of(self.analyzer, word));
            for (term, own) in self.initials.iter().enumerate() {
                if (*own == known || own.is_none() || known.is_none())
                    && token.as_ref().is_some_and(|token| self.terms[term].accepts(token))
                {
                    candidates.push(Match { position, term, span: span.clone() });
                }
            }
            for (term, typos) in (self.terms.len()..).zip(&self.typos) {
                if (known.is_none() || natural::split_kind(word).0 == typos.kind)
                    && token.as_ref().is_some_and(|token| typos.accepts(token))
                {
                    candidates.push(Match { position, term, span: span.clone() });
                }
            }
            if !is_stacked(self.analyzer, word.as_bytes()) {
                words.push(span);
            }
        });
        (words, candidates)
    }

    /// The words of a phrase match only where the whole phrase does. Matches that overlap become one.
    fn matches(&self, candidates: &[Match]) -> Vec<Match> {
        let find = |position: u32, term: usize| {
            let from = candidates.partition_point(|other| other.position < position);
            let mut there = candidates[from..].iter().take_while(|other| other.position == position);
            there.position(|other| other.term == term).map(|at| from + at)
        };
        let mut matched = vec![false; candidates.len()];
        for first in candidates {
            for phrase in self.phrases.iter().filter(|phrase| phrase[0].term == first.term) {
                let places = phrase.iter().map(|slot| find(first.position + slot.offset, slot.term));
                if places.clone().all(|place| place.is_some()) {
                    places.flatten().for_each(|place| matched[place] = true);
                }
            }
        }
        // Under `natural`, the characters of one Chinese word are tokens that touch.
        let reach = usize::from(is_natural(self.analyzer));
        let mut matches: Vec<Match> = Vec::new();
        for (next, _) in candidates.iter().zip(matched).filter(|&(_, matched)| matched) {
            match matches.last_mut().filter(|last| next.span.start < last.span.end + reach) {
                Some(last) => last.span.end = last.span.end.max(next.span.end),
                None => matches.push(Match { span: next.span.clone(), ..*next }),
            }
        }
        matches
    }

    /// The earliest run of matches that fits a snippet and has the most distinct terms, then the most matches.
    fn densest(&self, matches: &[Match]) -> Range<usize> {
        if let [first, .., last] | [first @ last] = matches
            && last.span.end - first.span.start <= SNIPPET_CHARS
        {
            return first.span.start..last.span.end;
        }
        let mut counts = vec![0; self.terms.len() + self.typos.len()];
        let (mut first, mut distinct) = (0, 0);
        let (mut best, mut best_merit) = (0..0, (0, 0));
        for (last, token) in matches.iter().enumerate() {
            distinct += usize::from(counts[token.term] == 0);
            counts[token.term] += 1;
            while first < last && token.span.end - matches[first].span.start > SNIPPET_CHARS {
                counts[matches[first].term] -= 1;
                distinct -= usize::from(counts[matches[first].term] == 0);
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

    fn highlighter(query: &str, prefix: bool, analyzer: Analyzer) -> Highlighter {
        Highlighter::new(
            &TextQuery { query: query.into(), prefix, ..TextQuery::default() },
            &Synonyms::default(),
            analyzer,
            |_| true,
        )
        .unwrap()
    }

    fn marked(snippet: &Snippet) -> Vec<String> {
        snippet.matches.iter().map(|span| snippet.text.chars().take(span.end).skip(span.start).collect()).collect()
    }

    #[test]
    fn ranges_are_whole_tokens_in_code_points() {
        let snippet = highlighter("zoë run", true, Analyzer::Standard).snippet("«Zoë» 😀 on the runway.");
        assert_eq!(snippet, Snippet { text: "«Zoë» 😀 on the runway.".into(), matches: vec![1..4, 15..21] });
    }

    #[test]
    fn the_words_of_a_phrase_are_marked_only_together() {
        let highlighter = highlighter("\"state of art\"", false, Analyzer::English);
        assert_eq!(marked(&highlighter.snippet("Art, state; States of arts")), ["States", "arts"]);
    }

    #[test]
    fn stems_compounds_and_unspaced_words_are_marked_once() {
        let analyzer = Analyzer::Natural { language: Some(lockstep_model::Language::English) };
        let highlighter = highlighter("tablet x-ray quill 京都 gtk+", false, analyzer);
        let snippet = highlighter.snippet("Tablets, an X-ray, a ray, mara.quill@x.org, 東京都, GTK+ and gtk");
        assert_eq!(marked(&snippet), ["Tablets", "X-ray", "quill", "京都", "GTK+"]);
    }

    #[test]
    fn typos_and_joined_words_are_marked_and_what_is_excluded_is_not() {
        let part = |query: &str| TextQuery {
            query: query.into(),
            mode: lockstep_model::TextMode::Search,
            ..TextQuery::default()
        };
        let text = TextQuery {
            must: vec![part("firefx libre office -emacs")],
            must_not: vec![part("vim")],
            ..TextQuery::default()
        };
        let highlighter =
            Highlighter::new(&text, &Synonyms::default(), Analyzer::Natural { language: None }, |_| true).unwrap();
        assert_eq!(marked(&highlighter.snippet("Firefox, LibreOffice, Emacs and Vim")), ["Firefox", "LibreOffice"]);
    }

    #[test]
    fn a_long_text_gives_the_passage_with_the_most_terms() {
        let filler = "lorem ipsüm ".repeat(100);
        let text = format!("raft raft raft {filler} raft keeps a log {filler}");
        let snippet = highlighter("log raft", false, Analyzer::Standard).snippet(&text);
        assert_eq!(marked(&snippet), ["raft", "log"]);
        assert!(snippet.text.chars().count() <= SNIPPET_CHARS && text.contains(&format!(" {} ", snippet.text)));

        let unmatched = highlighter("paxos", false, Analyzer::Standard).snippet(&text);
        assert!(unmatched.matches.is_empty() && unmatched.text.starts_with("raft raft"));
    }
}
