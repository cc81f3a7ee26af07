//! Full-text search over all the sources of a shard.
//!
//! Invariant: statistics count exactly the rows visible at the reader's position, and ties go by key, so no
//! flush or compaction moves a score or a rank.

mod cache;
mod highlight;
mod index;
mod statistics;
#[cfg(test)]
mod tests;
mod thinning;

use std::sync::Arc;

use lockstep_model::{Error, Index, IndexId, Key, RowMask, Table, TextQuery, quoted};
use lockstep_text::{After, Field, Hit, TextIndex, TopK, Tree, TreeScorer, TreeSearcher, scoring_parts};
pub use lockstep_text::{feature_level, uses_search_mode};

use self::cache::Share;
pub(crate) use self::highlight::Highlights;
use self::index::Postings;
pub(crate) use self::index::side_indexes;
pub use self::statistics::TextStats;
use crate::parsed_text::ParsedText;
use crate::{ReadError, Reader, RowAddress, SideIndex};

const QUICKLY_INDEXED_BYTES: usize = 32 << 10;
const QUICKLY_READ_TOKENS: u64 = 1 << 12;
const QUICKLY_SEARCHED_TOKENS: u64 = 1 << 20;

/// Refuses what every shard would refuse: a column with no text index, a stray weight, too many terms.
pub fn check(table: &Table, text: &TextQuery) -> Result<(), Error> {
    Tree::check(text, |part| Ok(fields_of(table, part)?.1))
}

/// The columns whose text can add to a score; empty if that is all with a text index.
pub fn searched_columns(text: &TextQuery) -> Vec<String> {
    let parts = scoring_parts(text);
    if parts.iter().any(|part| part.columns.is_empty()) {
        return Vec::new();
    }
    parts.into_iter().flat_map(|part| part.columns.clone()).collect()
}

fn parse(reader: &Reader, text: &TextQuery) -> Result<Arc<ParsedText>, Error> {
    reader.last_parsed.get_or_parse(text, || {
        let (table, mut indexes) = (reader.table(), Vec::new());
        let tree = Tree::parse(text, &table.synonyms, |part| {
            let (searched, fields) = fields_of(table, part)?;
            indexes.extend(searched);
            Ok(fields)
        })?;
        Ok(ParsedText { tree, indexes })
    })
}

/// The indexes that one `query` searches, in the table's order, which is the order that their scores are added in.
fn fields_of(table: &Table, text: &TextQuery) -> Result<(Vec<IndexId>, Vec<Field>), Error> {
    let index_named = |name: &String| table.text_index(name).map(|index| index.id);
    let listed = text.columns.iter().map(index_named).collect::<Result<Vec<_>, _>>()?;
    let searched = table.indexes.iter().filter(|index| listed.is_empty() || listed.contains(&index.id));
    let searched: Vec<_> = searched.filter_map(Postings::of).collect();
    if searched.is_empty() {
        return Err(Error::invalid_argument(format!("table {} has no text index", quoted(&table.name))));
    }

    let mut fields: Vec<_> =
        searched.iter().map(|postings| Field { analyzer: postings.analyzer, weight: 1.0 }).collect();
    for (name, &weight) in &text.weights {
        let id = index_named(name)?;
        let Some(field) = searched.iter().position(|postings| postings.index.id == id) else {
            return Err(Error::invalid_argument(format!("text.weights: {} is not among text.columns", quoted(name))));
        };
        fields[field].weight = weight;
    }
    Ok((searched.iter().map(|postings| postings.index.id).collect(), fields))
}

/// A text query on one reader. A mask given to it must hold only visible rows.
pub(crate) struct TextSearch<'a> {
    reader: &'a Reader,
    fields: Vec<Postings<'a>>,
    parsed: Arc<ParsedText>,
    /// By part, then by field.
    indexes: Vec<Arc<TextIndex>>,
}

#[derive(Debug, Default)]
pub(crate) struct Ranked {
    /// By descending score, then by key.
    pub hits: Vec<(RowAddress, f32)>,
    /// The rows that were scored in part or in full.
    pub rows_read: u64,
    /// All the matches, if they were to be counted.
    pub total: u64,
}

impl<'a> TextSearch<'a> {
    /// Builds any index that a source still lacks.
    pub fn new(reader: &'a Reader, text: &TextQuery) -> Result<Self, ReadError> {
        let parsed = parse(reader, text)?;
        let fields =
            Vec::from_iter(parsed.indexes.iter().filter_map(|&id| Postings::of(reader.table().index_by_id(id)?)));
        let needs_cache = uses_search_mode(text);
        let mut indexes = Vec::with_capacity(reader.parts().len() * fields.len());
        for part in reader.parts() {
            for postings in &fields {
                reader.check_cancelled()?;
                if part.source().bytes() > QUICKLY_INDEXED_BYTES && !part.source().sides.has(postings.key()) {
                    reader.check_unhurried()?;
                }
                let index = part.source().side(postings)?;
                let share = || Arc::new(Share::new(reader.cache(), part, postings.index.id));
                indexes.push(if needs_cache { Arc::new(index.with_cache(share())) } else { index });
            }
        }
        let search = Self { reader, fields, parsed, indexes };
        if needs_cache
            && let Err(hurried) = reader.check_unhurried()
            && !search.is_quick_in_search_mode()
        {
            return Err(hurried);
        }
        Ok(search)
    }

    /// Its cost follows the tokens that are searched, once each dictionary of any size has its trie.
    fn is_quick_in_search_mode(&self) -> bool {
        let is_ready = |(number, index): (usize, &Arc<TextIndex>)| {
            index.tokens() <= QUICKLY_READ_TOKENS
                || self.parsed.tree.typos(number % self.fields.len()).iter().all(|typos| index.is_ready_for(typos))
        };
        self.indexes.iter().map(|index| index.tokens()).sum::<u64>() <= QUICKLY_SEARCHED_TOKENS
            && self.indexes.iter().enumerate().all(is_ready)
    }

    pub fn index_names(&self) -> impl Iterator<Item = &str> {
        let searched = |index: &&Index| self.fields.iter().any(|postings| postings.index.id == index.id);
        self.reader.table().indexes.iter().filter(searched).map(|index| index.name.as_str())
    }

    /// The rows of `allowed`, a mask of one part, that match.
    pub fn matches(&self, stats: &TextStats, part: usize, allowed: &RowMask) -> Result<RowMask, ReadError> {
        Ok(self.searcher(&self.scorer(stats)?, part, allowed)?.matches()?)
    }

    /// The same rows in ascending order, each with its score.
    pub fn scores(&self, stats: &TextStats, part: usize, allowed: &RowMask) -> Result<Vec<Hit>, ReadError> {
        Ok(self.searcher(&self.scorer(stats)?, part, allowed)?.score_all()?)
    }

    /// The best `k` rows that rank after `after`. `allowed` has a mask for each part.
    pub fn top_k(
        &self,
        stats: &TextStats,
        allowed: &[&RowMask],
        k: usize,
        after: Option<(f64, &Key)>,
        counts: bool,
    ) -> Result<Ranked, ReadError> {
        let (scorer, parts) = (self.scorer(stats)?, self.reader.parts());
        // All go under one threshold, which the largest source raises the most.
        let mut order: Vec<_> = (0..parts.len()).collect();
        order.sort_unstable_by_key(|&part| std::cmp::Reverse(parts[part].visible()));

        let (mut best, mut rows_read, mut total) = (Vec::<(f32, RowAddress)>::new(), 0, 0);
        for part in order {
            let source = parts[part].source();
            let after = match after {
                Some((score, Key(last))) => {
                    Some(After { score: score as f32, next_row: source.partition_point(|key| key <= &last[..])? })
                }
                None => None,
            };
            let rivals = &Vec::from_iter(best.iter().map(|&(score, _)| score));
            let floor = rivals.last().filter(|_| rivals.len() == k).map_or(0.0, |&score| score);
            let mut searcher = self.searcher(&scorer, part, allowed[part])?;
            let copies = self.thinned(&parts[part], &searcher)?;
            copies.iter().for_each(|(field, term, list)| searcher.use_thinned(*field, *term, list));
            let (hits, examined) = searcher.top_k(TopK { k, floor, rivals, after })?;
            rows_read += examined;
            if counts {
                let found_all = after.is_none() && rivals.len() + hits.len() < k;
                total += if found_all { hits.len() as u64 } else { searcher.count()? };
            }
            best = self.merged(best, part, hits, k)?;
        }
        Ok(Ranked { hits: best.into_iter().map(|(score, address)| (address, score)).collect(), rows_read, total })
    }

    /// The first `k` of both. It reads keys only to settle ties.
    fn merged(
        &self,
        best: Vec<(f32, RowAddress)>,
        part: usize,
        hits: Vec<Hit>,
        k: usize,
    ) -> Result<Vec<(f32, RowAddress)>, ReadError> {
        let mut merged = Vec::with_capacity(k.min(best.len() + hits.len()));
        let mut best = best.into_iter().peekable();
        for Hit { row, score } in hits {
            let address = RowAddress { part: part as u32, row };
            while let Some(&(other, its_address)) = best.peek()
                && (other > score || other == score && self.reader.key(its_address)? < self.reader.key(address)?)
            {
                merged.extend(best.next());
            }
            merged.push((score, address));
        }
        merged.extend(best);
        merged.truncate(k);
        Ok(merged)
    }

    fn indexes_of(&self, part: usize) -> &[Arc<TextIndex>] {
        &self.indexes[part * self.fields.len()..][..self.fields.len()]
    }

    fn searcher<'b>(
        &'b self,
        scorer: &'b TreeScorer<'b>,
        part: usize,
        allowed: &'b RowMask,
    ) -> Result<TreeSearcher<'b>, ReadError> {
        self.reader.check_cancelled()?;
        let indexes: Vec<_> = self.indexes_of(part).iter().map(Arc::as_ref).collect();
        Ok(TreeSearcher::new(scorer, &indexes, allowed)?)
    }

    fn scorer(&self, stats: &TextStats) -> Result<TreeScorer<'_>, Error> {
        stats
            .scorer(&self.parsed.tree)
            .ok_or_else(|| Error::unavailable("the nodes disagree on the terms of the text query"))
    }
}
