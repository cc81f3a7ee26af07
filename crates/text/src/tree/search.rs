//! Runs a tree on one source.
//!
//! The groups are settled first, as masks: the rows that match, and those in which each leaf counts. What remains is a
//! sum over the leaves. If they are all in `bm25` mode, it is a sum of terms, and is pruned as one query is.

use lockstep_model::{Corrupt, RowMask};

use super::{LeafQuery, Node, Tree};
use crate::search::{Scorer, Searcher, Unconfirmed, best_of, pruned_top_k};
use crate::search_mode::{Ranking, Weights};
use crate::{FieldStatistics, Hit, TextIndex, Thinned, TopK};

/// A tree and the table-wide statistics to rank it under.
pub struct TreeScorer<'a> {
    tree: &'a Tree,
    leaves: Vec<LeafScorer<'a>>,
}

enum LeafScorer<'a> {
    Bm25(Scorer<'a>),
    Search(Weights<'a>),
}

impl<'a> TreeScorer<'a> {
    /// `None` if the statistics do not have the tree's fields, terms and typos.
    pub fn new(tree: &'a Tree, rows: u64, statistics: &[FieldStatistics]) -> Option<Self> {
        let fits = |(field, counts): (usize, &FieldStatistics)| {
            counts.rows_with_term.len() == tree.terms(field).len() && counts.typos.len() == tree.typos(field).len()
        };
        if statistics.len() != tree.fields() || !statistics.iter().enumerate().all(fits) {
            return None;
        }
        let leaves = tree.leaves.iter().map(|leaf| match &leaf.query {
            LeafQuery::Bm25(query) => LeafScorer::Bm25(Scorer::new(query, rows, &statistics[leaf.fields.clone()])),
            LeafQuery::Search(query) => LeafScorer::Search(Weights::new(query, rows, &statistics[leaf.fields.clone()])),
        });
        Some(Self { tree, leaves: leaves.collect() })
    }
}

/// A tree bound to the indexes of one source, and to the rows of it that may match.
pub struct TreeSearcher<'a> {
    tree: &'a Tree,
    leaves: Vec<LeafSearcher<'a>>,
    /// `None` if the tree is one leaf.
    groups: Option<Settled>,
}

enum LeafSearcher<'a> {
    Bm25(Searcher<'a>, &'a Scorer<'a>),
    Search(Ranking<'a>),
}

struct Settled {
    matches: RowMask,
    /// By leaf, the matches that it adds to.
    counted: Vec<RowMask>,
}

impl<'a> TreeSearcher<'a> {
    /// `indexes` has one index for each of the tree's fields.
    pub fn new(scorer: &'a TreeScorer<'a>, indexes: &[&'a TextIndex], allowed: &'a RowMask) -> Result<Self, Corrupt> {
        let tree = scorer.tree;
        let leaves = tree.leaves.iter().zip(&scorer.leaves).map(|(leaf, scorer)| {
            let indexes = &indexes[leaf.fields.clone()];
            Ok(match scorer {
                LeafScorer::Bm25(scorer) => LeafSearcher::Bm25(Searcher::new(scorer.query, indexes, allowed)?, scorer),
                LeafScorer::Search(weights) => LeafSearcher::Search(Ranking::new(weights, indexes.to_vec(), allowed)),
            })
        });
        let mut leaves = leaves.collect::<Result<Vec<_>, Corrupt>>()?;
        if let Node::Leaf(_) = tree.root {
            return Ok(Self { tree, leaves, groups: None });
        }
        let mut counted = leaves.iter().map(LeafSearcher::matches).collect::<Result<Vec<_>, _>>()?;
        let matches = settle(&tree.root, allowed, &mut counted);
        for (leaf, counted) in leaves.iter_mut().zip(&counted) {
            if let LeafSearcher::Bm25(searcher, _) = leaf {
                searcher.count_only_in(counted.clone())?;
            }
        }
        Ok(Self { tree, leaves, groups: Some(Settled { matches, counted }) })
    }

    /// Every row that matches.
    pub fn matches(&self) -> Result<RowMask, Corrupt> {
        self.groups.as_ref().map_or_else(|| self.leaves[0].matches(), |groups| Ok(groups.matches.clone()))
    }

    /// How many rows match.
    pub fn count(&self) -> Result<u64, Corrupt> {
        match (&self.groups, &self.leaves[0]) {
            (Some(groups), _) => Ok(groups.matches.count() as u64),
            (None, LeafSearcher::Bm25(searcher, _)) => searcher.count(),
            (None, leaf) => Ok(leaf.matches()?.count() as u64),
        }
    }

    /// Every match with its score, in row order.
    pub fn score_all(&self) -> Result<Vec<Hit>, Corrupt> {
        let Some(Settled { matches, counted }) = &self.groups else {
            return match &self.leaves[0] {
                LeafSearcher::Bm25(searcher, scorer) => searcher.score_all(scorer),
                LeafSearcher::Search(ranking) => ranking.score_all(None),
            };
        };
        let mut sums = vec![0.0; matches.universe()];
        for (leaf, counted) in self.leaves.iter().zip(counted).filter(|(_, counted)| counted.any()) {
            match leaf {
                LeafSearcher::Bm25(searcher, scorer) => {
                    searcher.for_each_addend(scorer, |row, score| sums[row as usize] += score)?
                }
                LeafSearcher::Search(ranking) => {
                    ranking.score_all(Some(counted))?.into_iter().for_each(|hit| sums[hit.row as usize] += hit.score);
                }
            }
        }
        Ok(matches.rows().map(|row| Hit { row, score: sums[row as usize] }).collect())
    }

    /// The wanted rows, best first, and the number of rows that were scored in part or in full to find them.
    pub fn top_k(&self, wanted: TopK) -> Result<(Vec<Hit>, u64), Corrupt> {
        let Some(Settled { matches, counted }) = &self.groups else {
            return match &self.leaves[0] {
                LeafSearcher::Bm25(searcher, scorer) => searcher.top_k(scorer, wanted),
                LeafSearcher::Search(ranking) => ranking.top_k(wanted),
            };
        };
        // Pruning meets only the rows that some term puts forward.
        let (mut addends, mut unreached) = (Vec::new(), matches.clone());
        for (leaf, counted) in self.leaves.iter().zip(counted).filter(|(_, counted)| counted.any()) {
            let LeafSearcher::Bm25(searcher, scorer) = leaf else { return Ok(best_of(&self.score_all()?, wanted)) };
            addends.extend(searcher.addends(scorer));
            unreached.subtract(counted);
        }
        match unreached.any() {
            true => Ok(best_of(&self.score_all()?, wanted)),
            false => pruned_top_k(addends, Unconfirmed::default(), matches, wanted),
        }
    }

    /// How many stored rows hold one of [`Tree::terms`]; zero if a thinned copy of their list would not be used.
    pub fn postings(&self, field: usize, term: usize) -> u32 {
        self.bm25(field).map_or(0, |(searcher, field)| searcher.postings(field, term))
    }

    /// That term's postings in the rows of `kept`; `None` if it has none.
    pub fn thin(&self, field: usize, term: usize, kept: &RowMask) -> Result<Option<Thinned>, Corrupt> {
        self.bm25(field).map_or(Ok(None), |(searcher, field)| searcher.thin(field, term, kept))
    }

    /// Ranks by a copy that was thinned to the allowed rows, or to more.
    pub fn use_thinned(&mut self, field: usize, term: usize, thinned: &'a Thinned) {
        let (leaf, field) = self.tree.locate(field);
        if let LeafSearcher::Bm25(searcher, _) = &mut self.leaves[leaf] {
            searcher.use_thinned(field, term, thinned);
        }
    }

    fn bm25(&self, field: usize) -> Option<(&Searcher<'a>, usize)> {
        let (leaf, field) = self.tree.locate(field);
        if let LeafSearcher::Bm25(searcher, _) = &self.leaves[leaf] { Some((searcher, field)) } else { None }
    }
}

impl LeafSearcher<'_> {
    fn matches(&self) -> Result<RowMask, Corrupt> {
        match self {
            Self::Bm25(searcher, _) => searcher.matches(),
            Self::Search(ranking) => ranking.matches(),
        }
    }
}

/// The rows that `node` matches. Narrows the matches of each leaf below it to those.
fn settle(node: &Node, allowed: &RowMask, leaves: &mut [RowMask]) -> RowMask {
    let (must, should, must_not, minimum) = match node {
        Node::Leaf(leaf) => return leaves[*leaf].clone(),
        Node::Group { must, should, must_not, minimum_should_match } => (must, should, must_not, *minimum_should_match),
    };
    // The rows that match at least none of the `should` parts so far, at least one, and so on.
    let mut at_least = vec![RowMask::none(allowed.universe()); minimum.min(should.len() + 1) + 1];
    at_least[0] = allowed.clone();
    for part in should {
        let rows = settle(part, allowed, leaves);
        for count in (1..at_least.len()).rev() {
            let mut reached = rows.clone();
            reached.intersect(&at_least[count - 1]);
            at_least[count].union(&reached);
        }
    }
    let mut matches = at_least.swap_remove(at_least.len() - 1);
    must.iter().for_each(|part| matches.intersect(&settle(part, allowed, leaves)));
    must_not.iter().for_each(|part| matches.subtract(&settle(part, allowed, leaves)));
    narrow(node, &matches, leaves);
    matches
}

fn narrow(node: &Node, rows: &RowMask, leaves: &mut [RowMask]) {
    match node {
        Node::Leaf(leaf) => leaves[*leaf].intersect(rows),
        Node::Group { must, should, must_not, .. } => {
            must.iter().chain(should).chain(must_not).for_each(|part| narrow(part, rows, leaves));
        }
    }
}
