//! Keeps hidden rows out of ranking, through cached copies of the long posting lists that queries keep asking for.
//!
//! Invariant: a copy is used only at positions where every visible row of the term is in it. Rows are still masked,
//! so it changes the cost of a search and nothing else.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use lockstep_model::Position;
use lockstep_text::{Term, Thinned, TreeSearcher};

use super::TextSearch;
use crate::{CacheKey, Part, ReadError};

/// A copy is worth making once it saves one row in this many.
const WORTHWHILE_SAVING: usize = 8;
const FEWEST_POSTINGS: u32 = if cfg!(test) { 2 } else { 256 };
/// Making a copy costs about what this many searches gain from it.
const SEARCHES_BEFORE_A_COPY: u32 = if cfg!(test) { 1 } else { 8 };
const QUICKLY_COPIED_POSTINGS: u32 = 1 << 16;

/// What the cache holds for one term of one source.
#[derive(Default)]
struct Cached {
    copy: Option<Copy>,
    /// The searches that would have gained from a fresh copy.
    slowed_searches: AtomicU32,
}

struct Copy {
    list: Arc<Thinned>,
    /// The position from which no other row is visible, and how many of the source's rows were there.
    since: Position,
    visible: usize,
}

impl TextSearch<'_> {
    /// The copies that serve `part`, each with the numbers of its field and term.
    pub(super) fn thinned(
        &self,
        part: &Part,
        searcher: &TreeSearcher<'_>,
    ) -> Result<Vec<(usize, usize, Arc<Thinned>)>, ReadError> {
        let mut copies = Vec::new();
        if !is_wasteful(part.source().rows(), part) {
            return Ok(copies);
        }
        for (field, postings) in self.fields.iter().enumerate() {
            for (number, term) in self.parsed.tree.terms(field).iter().enumerate() {
                if let Term::Exact(term) = term
                    && searcher.postings(field, number) >= FEWEST_POSTINGS
                {
                    let key = part.cache_key("thinned postings", postings.index.id, term.as_bytes());
                    copies.extend(self.copy(key, part, searcher, (field, number))?.map(|list| (field, number, list)));
                }
            }
        }
        Ok(copies)
    }

    fn copy(
        &self,
        key: CacheKey,
        part: &Part,
        searcher: &TreeSearcher<'_>,
        (field, term): (usize, usize),
    ) -> Result<Option<Arc<Thinned>>, ReadError> {
        let (cache, position) = (self.reader.cache(), self.reader.position());
        let Some(cached) = cache.get::<Cached>(&key) else {
            cache.insert(key, Arc::<Cached>::default(), size_of::<Cached>());
            return Ok(None);
        };
        let at_hand = match &cached.copy {
            Some(copy) if !part.is_served_by_copy_from(copy.since) => return Ok(None),
            Some(copy) if !is_wasteful(copy.visible, part) => return Ok(Some(copy.list.clone())),
            copy => copy.as_ref().map(|copy| copy.list.clone()),
        };
        if !part.can_be_thinned() || cached.slowed_searches.fetch_add(1, Relaxed) + 1 < SEARCHES_BEFORE_A_COPY {
            return Ok(at_hand);
        }
        if searcher.postings(field, term) > QUICKLY_COPIED_POSTINGS {
            self.reader.check_unhurried()?;
        }
        // Others go on with what there is meanwhile.
        cached.slowed_searches.store(0, Relaxed);
        let Some(list) = searcher.thin(field, term, part.mask())?.map(Arc::new) else { return Ok(None) };
        let copy = Some(Copy { list: list.clone(), since: position, visible: part.visible() });
        cache.insert(key, Arc::new(Cached { copy, ..Cached::default() }), size_of::<Cached>() + list.bytes());
        Ok(Some(list))
    }
}

/// Whether enough of these rows, which include the visible ones, are hidden.
fn is_wasteful(rows: usize, part: &Part) -> bool {
    rows - part.visible() > rows / WORTHWHILE_SAVING
}
