//! Full-text search over one source: a run of rows, numbered from zero in key order.
//!
//! An [`IndexBuilder`] or [`merge`] writes the bytes of an index, and [`TextIndex`] reads them in place.
//! A request becomes a [`Tree`], whose leaves are in `bm25` mode (`query`, `search`) or in `search_mode`.
//! A search takes two rounds. The first counts, in every source of the table, what the tree needs
//! ([`Holders`], [`Candidates`]). The second ranks each source under the totals ([`TreeScorer`], [`TreeSearcher`]).
//!
//! Invariant: a row's score depends on its text, the query and those totals, and on nothing else. Pruning,
//! the block a row falls in and the source that holds it change the cost alone.

mod analysis;
mod highlight;
mod index;
mod query;
mod search;
mod search_mode;
#[cfg(test)]
mod tests;
mod tree;
mod typos;

pub use highlight::{Highlighter, Snippet};
pub use index::{DROPPED, Holders, IndexBuilder, IndexCache, MergeInput, TextIndex, Thinned, merge};
use query::Syntax;
pub use query::{Field, Term};
pub use search::{After, FieldStatistics, Hit, TopK};
pub use tree::{Tree, TreeScorer, TreeSearcher, feature_level, scoring_parts, uses_search_mode};
pub use typos::{Candidates, Typos};
