//! Counts what a text query needs from one shard: rows, tokens, each term's `df`, and the candidates for typos.
//!
//! A source with no hidden row answers from its dictionary. For any other, a count is cached with the position
//! that it was taken at, and moved to a reader's position by the rows that were hidden or written in between.
//!
//! Invariant: the counts describe exactly the visible rows. They are integers, so shards add up in any order.

use std::sync::Arc;

use lockstep_model::{Corrupt, IndexId, Position, RowMask};
use lockstep_text::{Candidates, FieldStatistics, Term, TextIndex, Tree, TreeScorer};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::TextSearch;
use crate::{CacheKey, Part, ReadError, Reader};

/// Reading this many postings or lengths costs about as much as asking the cache.
const UNCACHED_WORK: u64 = if cfg!(test) { 8 } else { 256 };
/// Looking up one changed row costs about as much as reading this many in sequence.
const WORK_PER_CHANGE: u64 = if cfg!(test) { 1 } else { 32 };

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TextStats {
    rows: u64,
    fields: Vec<FieldCounts>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct FieldCounts {
    tokens: u64,
    rows_with_term: Vec<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    typos: Vec<Candidates>,
}

impl TextStats {
    /// Adds another shard's counts for the same query.
    pub fn add(&mut self, other: &Self) {
        self.rows += other.rows;
        self.fields.resize_with(self.fields.len().max(other.fields.len()), FieldCounts::default);
        for (sum, other) in self.fields.iter_mut().zip(&other.fields) {
            sum.tokens += other.tokens;
            sum.rows_with_term.resize(sum.rows_with_term.len().max(other.rows_with_term.len()), 0);
            sum.rows_with_term.iter_mut().zip(&other.rows_with_term).for_each(|(sum, other)| *sum += other);
            sum.typos.resize_with(sum.typos.len().max(other.typos.len()), Candidates::default);
            sum.typos.iter_mut().zip(&other.typos).for_each(|(sum, other)| sum.add(other.clone()));
        }
    }

    pub(super) fn scorer<'a>(&self, tree: &'a Tree) -> Option<TreeScorer<'a>> {
        let fields = self.fields.iter().map(|field| FieldStatistics {
            tokens: field.tokens,
            rows_with_term: &field.rows_with_term,
            typos: &field.typos,
        });
        TreeScorer::new(tree, self.rows, &fields.collect::<Vec<_>>())
    }
}

impl TextSearch<'_> {
    /// The statistics of a table with no rows, which serve to find matches unless they choose typos.
    pub fn empty_stats(&self) -> TextStats {
        let empty = |field| FieldCounts {
            tokens: 0,
            rows_with_term: vec![0; self.parsed.tree.terms(field).len()],
            typos: vec![Candidates::default(); self.parsed.tree.typos(field).len()],
        };
        TextStats { rows: 0, fields: (0..self.fields.len()).map(empty).collect() }
    }

    /// This shard's share of the statistics.
    pub fn stats(&self) -> Result<TextStats, ReadError> {
        self.count(None)
    }

    /// The same, as if the shard held only these rows. `rows` has a mask for each part.
    pub fn stats_of(&self, rows: &[&RowMask]) -> Result<TextStats, ReadError> {
        self.count(Some(rows))
    }

    fn count(&self, only: Option<&[&RowMask]>) -> Result<TextStats, ReadError> {
        let mut fields = self.empty_stats().fields;
        for (number, part) in self.reader.parts().iter().enumerate() {
            let only = only.map(|masks| masks[number]);
            if only.is_some_and(|mask| !mask.any()) {
                continue;
            }
            for (field, (counts, index)) in fields.iter_mut().zip(self.indexes_of(number)).enumerate() {
                self.reader.check_cancelled()?;
                let counter = Counter { reader: self.reader, part, id: self.fields[field].index.id, index, only };
                counts.tokens += counter.tokens()?;
                for (count, term) in counts.rows_with_term.iter_mut().zip(self.parsed.tree.terms(field)) {
                    *count += counter.rows_with(term)?;
                }
                for (candidates, typos) in counts.typos.iter_mut().zip(self.parsed.tree.typos(field)) {
                    candidates.add(index.candidates(typos, |token, stored| counter.rows_with_token(token, stored))?);
                }
            }
        }
        let rows = only.map_or(self.reader.rows(), |masks| masks.iter().map(|mask| mask.count() as u64).sum());
        Ok(TextStats { rows, fields })
    }
}

/// A count over the rows of one source that were visible at `position`.
#[derive(Clone, Copy)]
struct Tally {
    position: Position,
    visible: usize,
    count: u64,
}

/// Counts in one index of one part.
struct Counter<'a> {
    reader: &'a Reader,
    part: &'a Part,
    id: IndexId,
    index: &'a TextIndex,
    /// The rows to count, if not all that are visible. Such counts are not cached.
    only: Option<&'a RowMask>,
}

impl Counter<'_> {
    fn tokens(&self) -> Result<u64, Corrupt> {
        if let Some(mask) = self.only {
            return self.index.tokens_in(mask.rows());
        }
        if self.hides_nothing() {
            return Ok(self.index.tokens());
        }
        self.count(
            self.index.rows().into(),
            || self.part.cache_key("text tokens", self.id, &[]),
            || self.index.tokens_in(self.part.mask().rows()),
            |rows| self.index.tokens_in(rows.iter().copied()),
        )
    }

    fn rows_with_token(&self, token: &str, stored: u64) -> Result<u64, Corrupt> {
        if self.only.is_none() && self.hides_nothing() {
            Ok(stored)
        } else {
            self.rows_with(&Term::Exact(token.into()))
        }
    }

    fn rows_with(&self, term: &Term) -> Result<u64, Corrupt> {
        let holders = self.index.holders(term)?;
        if let Some(mask) = self.only {
            return holders.count_in(mask);
        }
        if let Some(stored) = holders.stored().filter(|&stored| stored == 0 || self.hides_nothing()) {
            return Ok(stored);
        }
        let key = || match term {
            Term::Exact(term) => self.part.cache_key("text term", self.id, term.as_bytes()),
            // No UTF-8 holds the separator.
            Term::Prefix { start, stem } => self.part.cache_key(
                "text prefix",
                self.id,
                &[start.as_bytes(), stem.as_deref().unwrap_or("").as_bytes()].join(&0xff),
            ),
        };
        self.count(holders.postings(), key, || holders.count_in(self.part.mask()), |rows| holders.count_among(rows))
    }

    fn hides_nothing(&self) -> bool {
        #[cfg(feature = "planted-bugs")]
        if crate::planted("bm25-counts-hidden-rows") {
            return true;
        }
        self.part.visible() == self.part.source().rows()
    }

    /// The result of `recount`, which reads `work` items, by the cheapest way. `among` counts in ascending rows.
    fn count(
        &self,
        work: u64,
        key: impl FnOnce() -> CacheKey,
        recount: impl FnOnce() -> Result<u64, Corrupt>,
        among: impl Fn(&[u32]) -> Result<u64, Corrupt>,
    ) -> Result<u64, Corrupt> {
        if work <= UNCACHED_WORK {
            return recount();
        }
        let (key, position, visible) = (key(), self.reader.position(), self.part.visible());
        let Some(cached) = self.reader.cache().get::<Mutex<Tally>>(&key) else {
            let count = recount()?;
            self.reader.cache().insert(
                key,
                Arc::new(Mutex::new(Tally { position, visible, count })),
                size_of::<Tally>(),
            );
            return Ok(count);
        };
        let known = *cached.lock();
        if known.position == position {
            return Ok(known.count);
        }
        let count = if known.visible.abs_diff(visible) as u64 * WORK_PER_CHANGE > work {
            recount()?
        } else {
            let mut changes = self.part.changes_from(known.position)?;
            changes.appeared.sort_unstable();
            changes.vanished.sort_unstable();
            (known.count + among(&changes.appeared)?).saturating_sub(among(&changes.vanished)?)
        };
        // A read of the past leaves the count where the next read of the present wants it.
        if position > known.position {
            *cached.lock() = Tally { position, visible, count };
        }
        Ok(count)
    }
}
