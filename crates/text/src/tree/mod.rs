//! The one form that every text request is lowered to: a tree whose leaves are queries of either mode.
//!
//! Boosts are multiplied into the weights of the leaves' fields, so a score is one flat sum over the leaves that count
//! for a row. The fields of all leaves are numbered in one sequence, which statistics and indexes follow.
//!
//! Invariant: parsing is a pure function of the request and the table's definition, so every shard has the same tree.

mod search;
#[cfg(test)]
pub(crate) mod tests;

use std::ops::Range;

use lockstep_model::{Error, FeatureLevel, Operator, Result, Synonyms, TextMode, TextQuery, limits};

pub use self::search::{TreeScorer, TreeSearcher};
use crate::query::spelling::{NATURAL, spend};
use crate::query::{MAX_WEIGHT, Query, Slot, check_weight};
use crate::search_mode::{SearchQuery, Thesaurus};
use crate::{Field, Syntax, Term, Typos};

/// Under no analyzer can so few bytes pass the limit on terms.
const SHORT_QUERY_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub struct Tree {
    root: Node,
    /// In the order that their scores are added: depth first, and `must` before `should`.
    leaves: Vec<Leaf>,
}

#[derive(Clone, Debug)]
enum Node {
    Leaf(usize),
    Group { must: Vec<Node>, should: Vec<Node>, must_not: Vec<Node>, minimum_should_match: usize },
}

#[derive(Clone, Debug)]
struct Leaf {
    fields: Range<usize>,
    query: LeafQuery,
    /// It lies under a `must_not`, so it neither scores nor is highlighted.
    negated: bool,
}

#[derive(Clone, Debug)]
enum LeafQuery {
    Bm25(Query),
    Search(SearchQuery),
}

/// The first feature level at which every node reads `text` alike.
pub fn feature_level(text: &TextQuery) -> FeatureLevel {
    let has_new_option = text.typos.is_some() || text.boost.is_some() || text.statistics.is_some();
    let is_new = is_group(text) || text.mode != TextMode::Bm25 || has_new_option;
    if is_new { FeatureLevel::SECOND } else { FeatureLevel::FIRST }
}

/// The text objects within `text` that have a `query`, apart from those under a `must_not`.
pub fn scoring_parts(text: &TextQuery) -> Vec<&TextQuery> {
    if is_group(text) { text.must.iter().chain(&text.should).flat_map(scoring_parts).collect() } else { vec![text] }
}

/// If so, synonyms apply, and the statistics decide which rows match, by choosing typos, and not only how they rank.
pub fn uses_search_mode(text: &TextQuery) -> bool {
    text.mode == TextMode::Search || text.must.iter().chain(&text.should).chain(&text.must_not).any(uses_search_mode)
}

fn is_group(text: &TextQuery) -> bool {
    [&text.must, &text.should, &text.must_not].iter().any(|parts| !parts.is_empty())
        || text.minimum_should_match.is_some()
}

impl Tree {
    /// `fields_of` is asked for the searched fields of each leaf in turn.
    pub fn parse(
        text: &TextQuery,
        synonyms: &Synonyms,
        fields_of: impl FnMut(&TextQuery) -> Result<Vec<Field>>,
    ) -> Result<Self> {
        Self::parse_with(text, synonyms, true, fields_of)
    }

    /// Refuses what [`Tree::parse`] would. No word is invalid, so it spells only those that may be too many.
    pub fn check(text: &TextQuery, fields_of: impl FnMut(&TextQuery) -> Result<Vec<Field>>) -> Result<()> {
        Self::parse_with(text, &Synonyms::default(), false, fields_of).map(drop)
    }

    fn parse_with(
        text: &TextQuery,
        synonyms: &Synonyms,
        spells: bool,
        fields_of: impl FnMut(&TextQuery) -> Result<Vec<Field>>,
    ) -> Result<Self> {
        let mut parser = Parser {
            fields_of,
            leaves: Vec::new(),
            objects: 0,
            terms: limits::QUERY_TERMS,
            lenient_words: limits::TYPO_WORDS,
            spells,
            thesaurus: Thesaurus::new(synonyms),
        };
        let root = parser.node(text, &Scope { path: "text", depth: 0, boost: 1.0, negated: false })?;
        Ok(Self { root, leaves: parser.leaves })
    }

    /// The distinct terms of a field, in the order that its statistics list them.
    pub fn terms(&self, field: usize) -> &[Term] {
        let (leaf, field) = self.locate(field);
        match &self.leaves[leaf].query {
            LeafQuery::Bm25(query) => query.terms(field),
            LeafQuery::Search(query) => &query.terms[field],
        }
    }

    /// The words whose typos a field's statistics list.
    pub fn typos(&self, field: usize) -> &[Typos] {
        let (leaf, field) = self.locate(field);
        match &self.leaves[leaf].query {
            LeafQuery::Bm25(_) => &[],
            LeafQuery::Search(query) => &query.typos[field],
        }
    }

    pub(crate) fn fields(&self) -> usize {
        self.leaves.last().map_or(0, |leaf| leaf.fields.end)
    }

    /// Those that lie under no `must_not`.
    pub fn scoring_fields(&self) -> impl Iterator<Item = usize> {
        self.leaves.iter().filter(|leaf| !leaf.negated).flat_map(|leaf| leaf.fields.clone())
    }

    /// A number that the fields of one `query` share.
    pub fn part_of(&self, field: usize) -> usize {
        self.locate(field).0
    }

    /// The runs of a field's terms that count towards a match.
    pub(crate) fn phrases(&self, field: usize) -> Vec<&[Slot]> {
        let (leaf, field) = self.locate(field);
        match &self.leaves[leaf].query {
            LeafQuery::Bm25(query) => {
                query.clauses.iter().filter(|clause| clause.field == field).map(|clause| &clause.slots[..]).collect()
            }
            LeafQuery::Search(query) => query.phrases(field).collect(),
        }
    }

    /// A field's leaf, and its number there.
    fn locate(&self, field: usize) -> (usize, usize) {
        let leaf = self.leaves.partition_point(|leaf| leaf.fields.end <= field);
        (leaf, field - self.leaves[leaf].fields.start)
    }
}

struct Parser<'a, F> {
    fields_of: F,
    leaves: Vec<Leaf>,
    objects: usize,
    /// What is left of the limits that all leaves share.
    terms: usize,
    lenient_words: usize,
    thesaurus: Thesaurus<'a>,
    /// Otherwise it only checks the leaves.
    spells: bool,
}

/// What a text object takes from those around it.
struct Scope<'a> {
    path: &'a str,
    depth: usize,
    boost: f64,
    negated: bool,
}

impl Scope<'_> {
    fn refuse<T>(&self, cause: impl std::fmt::Display) -> Result<T> {
        Err(Error::invalid_argument(format!("{}: {cause}", self.path)))
    }
}

impl<F: FnMut(&TextQuery) -> Result<Vec<Field>>> Parser<'_, F> {
    fn node(&mut self, text: &TextQuery, scope: &Scope) -> Result<Node> {
        self.objects += 1;
        if self.objects > limits::TEXT_OBJECTS || scope.depth >= limits::TEXT_DEPTH {
            let (objects, depth) = (limits::TEXT_OBJECTS, limits::TEXT_DEPTH);
            return scope
                .refuse(format_args!("a query has at most {objects} text objects, nested at most {depth} deep"));
        }
        let own = text.boost.unwrap_or(1.0);
        let scope = Scope { boost: scope.boost * own, ..*scope };
        if own < 0.0 || !(0.0..=MAX_WEIGHT).contains(&scope.boost) {
            return scope
                .refuse(format_args!("boost is {own:?}; times those around it, it must be 0 to {MAX_WEIGHT:e}"));
        }
        if scope.depth > 0 && text.statistics.is_some() {
            return scope.refuse("statistics hold for the whole query; put them in the outermost text object");
        }
        if is_group(text) {
            return self.group(text, &scope);
        }
        if text.mode == TextMode::Bm25 && text.typos == Some(true) {
            return scope.refuse("typos need \"mode\": \"search\"");
        }
        self.leaf(text, &scope).map_err(|error| if scope.depth > 0 { error.at(scope.path) } else { error })
    }

    fn group(&mut self, text: &TextQuery, scope: &Scope) -> Result<Node> {
        let stated = [
            ("query", !text.query.is_empty()),
            ("columns", !text.columns.is_empty()),
            ("operator", text.operator != Operator::Or),
            ("weights", !text.weights.is_empty()),
            ("prefix", text.prefix),
            ("mode", text.mode != TextMode::Bm25),
            ("typos", text.typos.is_some()),
        ];
        if let Some((name, _)) = stated.iter().find(|(_, is_stated)| *is_stated) {
            return scope.refuse(format_args!(
                "\"{name}\" cannot stand beside must, should, must_not or minimum_should_match; put it in their parts"
            ));
        }
        let mut parts = |name: &str, parts: &[TextQuery], negates: bool| -> Result<Vec<Node>> {
            let part = |(number, part)| {
                let path = &format!("{}.{name}[{number}]", scope.path);
                self.node(part, &Scope { path, depth: scope.depth + 1, negated: scope.negated || negates, ..*scope })
            };
            parts.iter().enumerate().map(part).collect()
        };
        Ok(Node::Group {
            must: parts("must", &text.must, false)?,
            should: parts("should", &text.should, false)?,
            must_not: parts("must_not", &text.must_not, true)?,
            minimum_should_match: text.minimum_should_match.unwrap_or(text.must.is_empty().into()) as usize,
        })
    }

    fn leaf(&mut self, text: &TextQuery, scope: &Scope) -> Result<Node> {
        if scope.depth > 0 {
            spend(&mut self.terms, NATURAL, &text.query)?;
        }
        let mut fields = (self.fields_of)(text)?;
        fields.iter_mut().for_each(|field| field.weight *= scope.boost);
        let syntax = Syntax { require_all: text.operator == Operator::And, prefix: text.prefix };
        let query = match text.mode {
            TextMode::Bm25 if !self.spells && text.query.len() <= SHORT_QUERY_BYTES => {
                return fields.iter().try_for_each(|field| check_weight(field.weight)).map(|()| Node::Leaf(0));
            }
            TextMode::Bm25 => LeafQuery::Bm25(Query::parse(&text.query, syntax, &fields)?),
            TextMode::Search if !self.spells => {
                return SearchQuery::check(&text.query, &fields).map(|()| Node::Leaf(0));
            }
            TextMode::Search => {
                let lenient_words = if text.typos == Some(false) { &mut 0 } else { &mut self.lenient_words };
                LeafQuery::Search(SearchQuery::parse(&text.query, syntax, &fields, lenient_words, &mut self.thesaurus)?)
            }
        };
        let first = self.leaves.last().map_or(0, |leaf| leaf.fields.end);
        self.leaves.push(Leaf { fields: first..first + fields.len(), query, negated: scope.negated });
        Ok(Node::Leaf(self.leaves.len() - 1))
    }
}
