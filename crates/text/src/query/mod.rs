//! Parses a query in `bm25` mode into the terms and phrases to look for in each searched field.
//!
//! Invariant: parsing is a pure function, so every shard derives the same terms in the same order, and
//! statistics can travel as plain lists of numbers.

pub(crate) mod spelling;

use std::collections::HashSet;
use std::ops::Range;

use lockstep_model::{Analyzer, Error, Result, limits};
use smallvec::SmallVec;

use self::spelling::{Terms, as_stems, as_written, spend, tokens, too_many_terms};
use crate::analysis::natural::{QueryWord, query_words, whole_of};
use crate::analysis::{Splitter, is_keyword, is_natural, prefix_of, term_of};

/// Keeps the sum of every term's score far inside `f32`.
pub(crate) const MAX_WEIGHT: f64 = 1e18;

/// A searched column or JSON path.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub analyzer: Analyzer,
    pub weight: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Syntax {
    /// Every word and phrase must be in some field, where otherwise one is enough.
    pub require_all: bool,
    /// The last word is unfinished.
    pub prefix: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    Exact(String),
    /// Every token that begins with `start`, counted as one term. `stem` is the term that the word would be if
    /// it were finished, when that is not among them: `running` must find `run`.
    Prefix {
        start: String,
        stem: Option<String>,
    },
}

impl Term {
    pub(crate) fn accepts(&self, token: &str) -> bool {
        match self {
            Self::Exact(term) => token == term,
            Self::Prefix { start, stem } => token.starts_with(start) || stem.as_deref() == Some(token),
        }
    }
}

/// Terms side by side. A query has dozens, and nearly all are short.
pub(crate) type Phrase = SmallVec<[Slot; 2]>;

/// One term of a clause, `offset` positions after the clause's first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    /// An index into the field's distinct terms.
    pub term: usize,
    pub offset: u32,
}

/// A term or, with several slots, a phrase, in one field.
#[derive(Clone, Debug)]
pub(crate) struct Clause {
    pub field: usize,
    pub slots: Vec<Slot>,
}

#[derive(Clone, Debug)]
pub(crate) struct Query {
    pub(crate) fields: Vec<Field>,
    /// The distinct terms of each field.
    terms: Vec<Vec<Term>>,
    /// In the order that scores are added: by field, then as written.
    pub(crate) clauses: Vec<Clause>,
    /// A row must match some clause of each group. With no groups, any clause will do.
    pub(crate) required: Vec<Vec<usize>>,
}

impl Query {
    /// Any text is accepted, up to the limit on terms. A quote with no partner is ordinary punctuation.
    pub fn parse(text: &str, syntax: Syntax, fields: &[Field]) -> Result<Self> {
        let parts = split_at_quotes(text);
        let mut query = Self { fields: fields.to_vec(), terms: Vec::new(), clauses: Vec::new(), required: Vec::new() };
        // The bytes of `text` behind each clause, and behind each word or phrase that gave no term.
        let (mut spans, mut stopped) = (Vec::new(), HashSet::new());
        for (field, &Field { analyzer, weight }) in fields.iter().enumerate() {
            check_weight(weight)?;
            let mut terms = Terms::default();
            for unit in analyze(text, &parts, analyzer, syntax.prefix)? {
                let Some(&(_, first)) = unit.terms.first() else {
                    stopped.insert(unit.span);
                    continue;
                };
                let slot = |(term, position)| Slot { term: terms.number(term), offset: position - first };
                query.clauses.push(Clause { field, slots: unit.terms.into_iter().map(slot).collect() });
                spans.push(unit.span);
            }
            query.terms.push(terms.into_list());
        }
        if syntax.require_all {
            query.required = query.groups(&spans, stopped);
        }
        Ok(query)
    }

    /// The distinct terms of a field, in the order that its statistics list them.
    pub fn terms(&self, field: usize) -> &[Term] {
        &self.terms[field]
    }

    /// One group for each word or phrase: the clauses that cover it. A keyword clause covers all the words that it
    /// was made from. A stop word of any field is not required, since that field may hold it and cannot tell.
    /// Where analyzers cut the text differently, the shorter words are the ones required.
    fn groups(&self, spans: &[Range<usize>], mut settled: HashSet<Range<usize>>) -> Vec<Vec<usize>> {
        let only_keywords = self.fields.iter().all(|field| is_keyword(field.analyzer));
        let is_word = |&clause: &usize| only_keywords || !is_keyword(self.fields[self.clauses[clause].field].analyzer);
        let words = || (0..spans.len()).filter(is_word).map(|clause| &spans[clause]);
        let covers = |outer: &Range<usize>, inner: &Range<usize>| outer.start <= inner.start && inner.end <= outer.end;
        let mut groups = Vec::new();
        for span in words() {
            if settled.insert(span.clone()) && !words().any(|other| other != span && covers(span, other)) {
                groups.push((0..spans.len()).filter(|&other| covers(&spans[other], span)).collect());
            }
        }
        groups
    }
}

pub(crate) fn check_weight(weight: f64) -> Result<()> {
    if !(0.0..=MAX_WEIGHT).contains(&weight) {
        return Err(Error::invalid_argument(format!("text.weights: {weight} is not between 0 and {MAX_WEIGHT:e}")));
    }
    Ok(())
}

/// A stretch of the query: between a pair of quotes, or outside them and trimmed.
struct Part {
    span: Range<usize>,
    quoted: bool,
}

fn split_at_quotes(text: &str) -> Vec<Part> {
    let unquoted = |span: Range<usize>| {
        let start = span.end - text[span.clone()].trim_start().len();
        Part { span: start..start + text[span].trim().len(), quoted: false }
    };
    let (mut parts, mut done) = (Vec::new(), 0);
    let mut quotes = text.match_indices('"').map(|(at, _)| at);
    while let (Some(open), Some(close)) = (quotes.next(), quotes.next()) {
        let pair = [unquoted(done..open), Part { span: open + 1..close, quoted: true }];
        parts.extend(pair.into_iter().filter(|part| !part.span.is_empty()));
        done = close + 1;
    }
    parts.push(unquoted(done..text.len()));
    parts
}

/// A word or a phrase, as one analyzer sees it.
struct Unit {
    span: Range<usize>,
    /// Each with its position in the part.
    terms: Vec<(Term, u32)>,
}

fn analyze(text: &str, parts: &[Part], analyzer: Analyzer, prefix: bool) -> Result<Vec<Unit>> {
    if is_natural(analyzer) {
        return analyze_naturally(text, parts, analyzer, prefix);
    }
    let mut splitter = Splitter::new(analyzer);
    let (mut units, mut terms) = (Vec::<Unit>::new(), 0);
    let mut last_word = (String::new(), 0);
    for part in parts {
        let mut position = 0;
        splitter.split(&text[part.span.clone()], |word, span| {
            if terms > limits::QUERY_TERMS {
                return;
            }
            if !part.quoted {
                units.push(Unit { span: part.span.start + span.start..part.span.start + span.end, terms: Vec::new() });
            } else if position == 0 {
                units.push(Unit { span: part.span.clone(), terms: Vec::new() });
            }
            if let (Some(unit), Some(term)) = (units.last_mut(), term_of(analyzer, word)) {
                unit.terms.push((Term::Exact(term.into_owned()), position));
                terms += 1;
            }
            if prefix {
                last_word = (word.to_owned(), position);
            }
            position += 1;
        });
    }
    if terms > limits::QUERY_TERMS {
        return Err(too_many_terms());
    }
    let (word, position) = last_word;
    let start = prefix_of(analyzer, &word).into_owned();
    if let Some(unit) = units.last_mut().filter(|_| !start.is_empty()) {
        let stem = term_of(analyzer, &word).filter(|stem| !stem.starts_with(&start)).map(String::from);
        unit.terms.retain(|&(_, at)| at != position);
        unit.terms.push((Term::Prefix { start, stem }, position));
    }
    Ok(units)
}

/// Outside quotes, a word is looked for as written, by its stem and as a whole compound. Each adds to the score.
fn analyze_naturally(text: &str, parts: &[Part], analyzer: Analyzer, prefix: bool) -> Result<Vec<Unit>> {
    let (mut units, mut words) = (Vec::new(), Vec::new());
    let mut budget = limits::QUERY_TERMS;
    for part in parts {
        let written = &text[part.span.clone()];
        spend(&mut budget, analyzer, written)?;
        if part.quoted {
            words.push((part, QueryWord { span: 0..written.len(), whole: None, is_last: true }));
        } else {
            query_words(written, |word| words.push((part, word)));
        }
    }
    for (number, (part, word)) in words.iter().enumerate() {
        let written = &text[part.span.clone()];
        let tokens = tokens(analyzer, &written[word.span.clone()]);
        let continues =
            words[..number].last().is_some_and(|(its, last)| its.span == part.span && last.whole == word.whole);
        let span = part.span.start + word.span.start..part.span.start + word.span.end;
        let mut push = |terms: Vec<(Term, u32)>| {
            if !terms.is_empty() {
                units.push(Unit { span: span.clone(), terms });
            }
        };
        push(as_written(analyzer, &tokens, prefix && word.is_last && number + 1 == words.len()));
        if !part.quoted {
            push(as_stems(analyzer, &tokens));
        }
        if let Some(whole) = word.whole.clone().filter(|_| !continues) {
            push(vec![(Term::Exact(whole_of(&written[whole])), 0)]);
        }
    }
    Ok(units)
}
