//! Picks the passage of a text that best shows why it matched.
//!
//! Invariant: a snippet is a plain substring, and each of its ranges is one whole matching token or, under `natural`,
//! a run of them with nothing in between.

use std::cell::RefCell;
use std::ops::Range;

use foldhash::HashMap;
use lockstep_model::{Analyzer, Result, Synonyms, TextQuery};
use smallvec::SmallVec;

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
    phrases: Vec<Phrase>,
    /// The [`initial`] of each of `terms`. It rules most of them out for a word, without stemming or comparing it.
    initials: Vec<Option<u16>>,
    /// Has the [`initial_bit`] of each of those, or every bit if one is unknown.
    any_initials: u128,
    /// By term or typo, whether it is a phrase by itself. The others are in `phrases`.
    stands_alone: Vec<bool>,
    /// The terms that accept each of some words. The rows of a page share many, and stemming one is slow.
    accepted: RefCell<HashMap<SmallVec<[u8; 16]>, Accepting>>,
    reading: RefCell<Reading>,
}

/// What is known of the text at hand. Its buffers serve every text.
struct Reading {
    splitter: Splitter,
    /// The span of each word, stop words included.
    words: Vec<Range<usize>>,
    /// The tokens that some term accepts, by position.
    candidates: Vec<Match>,
}

type Accepting = SmallVec<[usize; 4]>;

const MOST_REMEMBERED: usize = if cfg!(test) { 8 } else { 1024 };
/// In bytes. A keyword may be a whole document.
const LONGEST_REMEMBERED: usize = 64;

fn initial_bit(initial: u16) -> u128 {
    1 << (initial % 32 + 32 * (initial >> 8 & 3))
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
    /// Marks the words of every part of `text`, whichever columns they search.
    pub fn of_every_part(text: &TextQuery, synonyms: &Synonyms, analyzer: Analyzer) -> Result<Self> {
        let tree = Tree::parse(text, synonyms, |_| Ok(vec![Field { analyzer, weight: 1.0 }]))?;
        Ok(Self::new(&tree, &Vec::from_iter(tree.scoring_fields()), analyzer))
    }

    /// Marks the words that `tree` looks for in `fields`, which must have `analyzer`.
    pub fn new(tree: &Tree, fields: &[usize], analyzer: Analyzer) -> Self {
        let mut terms = Terms::with_capacity(fields.iter().map(|&field| tree.terms(field).len()).sum());
        let (mut typos, mut phrases) = (Vec::new(), Vec::<Phrase>::new());
        for &field in fields {
            let mut slot = |slot: &Slot| Slot { term: terms.number(tree.terms(field)[slot.term].clone()), ..*slot };
            phrases.extend(tree.phrases(field).into_iter().map(|phrase| phrase.iter().map(&mut slot).collect()));
            typos.extend_from_slice(tree.typos(field));
        }
        let terms = terms.into_list();
        let mut stands_alone = [vec![false; terms.len()], vec![true; typos.len()]].concat();
        phrases.extract_if(.., |phrase| phrase.len() == 1).for_each(|phrase| stands_alone[phrase[0].term] = true);
        let initials = Vec::from_iter(terms.iter().map(|term| match term {
            Term::Exact(start) | Term::Prefix { start, stem: None } => initial(start),
            Term::Prefix { .. } => None,
        }));
        let any_initials = initials.iter().fold(0, |bits, own| bits | own.map_or(u128::MAX, initial_bit));
        let accepted = HashMap::with_capacity_and_hasher(32, Default::default()).into();
        let reading = Reading { splitter: Splitter::new(analyzer), words: Vec::new(), candidates: Vec::new() }.into();
        Self { analyzer, terms, typos, phrases, initials, any_initials, stands_alone, accepted, reading }
    }

    /// The passage with the most distinct query terms, or the opening of a text that has none.
    pub fn snippet(&self, text: &str) -> Snippet {
        let reading = &mut *self.reading.borrow_mut();
        self.read(text, reading);
        let (words, matches) = (&reading.words, self.matches(&reading.candidates));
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

    fn read(&self, text: &str, Reading { splitter, words, candidates }: &mut Reading) {
        words.clear();
        candidates.clear();
        let (is_ascii, mut bytes, mut chars) = (text.is_ascii(), 0, 0);
        splitter.split_spans(text, |word, mut span| {
            if !is_ascii {
                (bytes, chars) = (span.start, chars + text[bytes..span.start].chars().count());
                span = chars..chars + text[span].chars().count();
            }
            let position = words.len() as u32;
            self.for_each_accepting(word, |term| candidates.push(Match { position, term, span: span.clone() }));
            if !is_stacked(self.analyzer, word.as_bytes()) {
                words.push(span);
            }
        });
    }

    /// Calls `visit` with the number of each term and typo that accepts `word`, in ascending order.
    #[inline]
    fn for_each_accepting(&self, word: &str, visit: impl FnMut(usize)) {
        let known = initial(word).filter(|_| keeps_its_initial(self.analyzer, word));
        let may_be_mistyped = |typos: &Typos| typos.may_accept(word);
        if known.is_some_and(|known| self.any_initials & initial_bit(known) == 0)
            && !self.typos.iter().any(may_be_mistyped)
        {
            return;
        }
        let mut accepted = self.accepted.borrow_mut();
        if let Some(terms) = accepted.get(word.as_bytes()) {
            return terms.iter().copied().for_each(visit);
        }
        let terms = self.accepting(word, known);
        terms.iter().copied().for_each(visit);
        if accepted.len() < MOST_REMEMBERED && word.len() <= LONGEST_REMEMBERED {
            accepted.insert(word.as_bytes().into(), terms);
        }
    }

    /// `known` is the initial of the word's term, if that is sure.
    fn accepting(&self, word: &str, known: Option<u16>) -> Accepting {
        let Some(token) = term_of(self.analyzer, word) else { return Accepting::new() };
        let alike = |term: usize| self.initials[term] == known || self.initials[term].is_none() || known.is_none();
        let terms = (0..self.terms.len()).filter(|&term| alike(term) && self.terms[term].accepts(&token));
        let typos = (self.terms.len()..).zip(&self.typos).filter(|(_, typos)| typos.accepts(&token));
        terms.chain(typos.map(|(term, _)| term)).collect()
    }

    /// The words of a phrase match only where the whole phrase does. Matches that overlap become one.
    fn matches(&self, candidates: &[Match]) -> SmallVec<[Match; 4]> {
        let find = |position: u32, term: usize| {
            let from = candidates.partition_point(|other| other.position < position);
            let mut there = candidates[from..].iter().take_while(|other| other.position == position);
            there.position(|other| other.term == term).map(|at| from + at)
        };
        let mut matched =
            SmallVec::<[bool; 32]>::from_iter(candidates.iter().map(|candidate| self.stands_alone[candidate.term]));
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
        let mut matches = SmallVec::<[Match; 4]>::new();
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
    use lockstep_model::TextMode;
    use rand::prelude::*;

    use super::*;
    use crate::tests::ANALYZERS;

    fn highlighter(query: &str, prefix: bool, analyzer: Analyzer) -> Highlighter {
        let text = TextQuery { query: query.into(), prefix, ..TextQuery::default() };
        Highlighter::of_every_part(&text, &Synonyms::default(), analyzer).unwrap()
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
        let part = |query: &str| TextQuery { query: query.into(), mode: TextMode::Search, ..TextQuery::default() };
        let text = TextQuery {
            must: vec![part("firefx libre office -emacs")],
            must_not: vec![part("vim")],
            ..TextQuery::default()
        };
        let highlighter =
            Highlighter::of_every_part(&text, &Synonyms::default(), Analyzer::Natural { language: None }).unwrap();
        assert_eq!(marked(&highlighter.snippet("Firefox, LibreOffice, Emacs and Vim")), ["Firefox", "LibreOffice"]);
    }

    #[test]
    fn the_shortcuts_accept_what_testing_each_term_does() {
        let (rng, mut accepted) = (&mut StdRng::seed_from_u64(0), 0);
        let text = |rng: &mut StdRng, words| {
            let pieces = ["a", "ab", "ba", "Q", "é", "ж", "1", "s", "ing", "-", "+"];
            let mut word = || String::from_iter((0..rng.random_range(1..7)).map(|_| *pieces.choose(rng).unwrap()));
            Vec::from_iter((0..words).map(|_| word())).join(" ")
        };
        for _ in 0..300 {
            let (analyzer, mode) =
                (*ANALYZERS.choose(rng).unwrap(), *[TextMode::Search, TextMode::Bm25].choose(rng).unwrap());
            let query = TextQuery { query: text(rng, 2), mode, prefix: rng.random(), ..TextQuery::default() };
            let own = Highlighter::of_every_part(&query, &Synonyms::default(), analyzer).unwrap();
            let mistyped = query.query.replacen('a', "", 1).replacen('b', "z", 1);
            let row = [query.query.as_str(), &mistyped, &text(rng, 20), &query.query].join(" ");
            Splitter::new(analyzer).split_spans(&row, |word, _| {
                let (token, mut fast) = (term_of(analyzer, word), Vec::new());
                let accepts = |&number: &usize| match (&token, number.checked_sub(own.terms.len())) {
                    (None, _) => false,
                    (Some(token), None) => own.terms[number].accepts(token),
                    (Some(token), Some(typos)) => own.typos[typos].accepts(token),
                };
                own.for_each_accepting(word, |number| fast.push(number));
                assert_eq!(fast, Vec::from_iter((0..own.stands_alone.len()).filter(accepts)), "{word:?} in {query:?}");
                accepted += fast.len();
            });
        }
        assert!(accepted > 1000);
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
