//! Full-text search over one source: a run of rows, numbered from zero in key order.
//!
//! An [`IndexBuilder`] or [`merge`] writes the bytes of an index, and [`TextIndex`] reads them in place.
//! A search takes two rounds. The first counts, in every source of the table, what a [`Query`] needs
//! ([`Holders`]). The second ranks each source under the totals
//! ([`Scorer`], [`Searcher`]).
//!
//! Invariant: a row's score depends on its text, the query and those totals, and on nothing else. Pruning,
//! the block a row falls in and the source that holds it change the cost alone.

mod analysis;
mod highlight;
mod index;
mod query;
mod search;
#[cfg(test)]
mod tests;

pub use highlight::{Highlighter, Snippet};
pub use index::{DROPPED, Holders, IndexBuilder, MergeInput, TextIndex, Thinned, merge};
pub use query::{Field, Query, Syntax, Term};
pub use search::{After, FieldStatistics, Hit, Scorer, Searcher, TopK};
