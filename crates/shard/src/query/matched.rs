//! All the matches of a filter, which a text or a vector search needs before it ranks.
//!
//! Finding them can take far longer than the search, and the same filters come again and again. So a large source's
//! matches are cached.
//!
//! Invariant: cached matches are used only at positions where every visible row was tested, and are masked again there.

use std::sync::Arc;

use lockstep_filter::Filter;
use lockstep_model::{IndexId, Position, RowMask, Work, codec};

use super::FilterText;
use super::selector::{Selector, Shortcuts};
use crate::filters::MOST_KEY_BYTES;
use crate::{CacheKey, Part, ReadError, Reader};

const FEWEST_CACHED_ROWS: usize = if cfg!(test) { 100 } else { 4096 };

/// The visible rows of one part that pass a filter.
#[derive(Clone)]
pub(crate) struct Matched {
    pub rows: Arc<RowMask>,
    pub count: usize,
}

struct Cached {
    matched: Matched,
    /// Where they were found, and how many rows were visible there.
    since: Position,
    visible: usize,
    indexes: Vec<String>,
}

/// One for each of the reader's parts, and the work of finding them.
pub(super) fn matched(
    reader: &Reader,
    text: &FilterText,
    filter: &Filter,
    shortcuts: Shortcuts,
) -> Result<(Vec<Matched>, Work), ReadError> {
    let params = Vec::from_iter(filter.bound().names.iter().map(|name| text.params.get(name)));
    let name = codec::encode(&(reader.table().version, &text.sql, params));
    let key = |part: &Part| -> Option<CacheKey> {
        let is_worthwhile =
            shortcuts.any() && part.source().rows() >= FEWEST_CACHED_ROWS && name.len() <= MOST_KEY_BYTES;
        is_worthwhile.then(|| part.cache_key("matches", IndexId::default(), &name))
    };
    let recall =
        |part: &Part| reader.cache().get::<Cached>(&key(part)?).filter(|it| part.is_served_by_copy_from(it.since));
    let cached = Vec::from_iter(reader.parts().iter().map(recall));

    let mut selector = Selector::among(reader, Some(filter), shortcuts, |part| cached[part].is_none())?;
    let (found, mut work) = (selector.take_matches()?, selector.work);
    let indexes = work.indexes.clone();
    let matched = reader.parts().iter().zip(cached).zip(found).map(|((part, cached), mut rows)| {
        if let Some(cached) = &cached {
            let unlisted = Vec::from_iter(cached.indexes.iter().filter(|name| !work.indexes.contains(name)).cloned());
            work.indexes.extend(unlisted);
            if cached.visible == part.visible() {
                return cached.matched.clone();
            }
            rows = RowMask::clone(&cached.matched.rows);
            rows.intersect(part.mask());
        }
        let matched = Matched { count: rows.count(), rows: Arc::new(rows) };
        if let Some(key) = key(part).filter(|_| cached.is_none() && part.can_be_thinned()) {
            let (since, visible) = (reader.position(), part.visible());
            let cached = Cached { matched: matched.clone(), since, visible, indexes: indexes.clone() };
            reader.cache().insert(key, Arc::new(cached), part.source().rows() / 8);
        }
        matched
    });
    Ok((matched.collect(), work))
}
