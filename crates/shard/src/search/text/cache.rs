//! Lends a text index of one source its share of the node's cache.

use std::any::Any;
use std::sync::Arc;

use lockstep_model::IndexId;
use lockstep_text::IndexCache;

use crate::resources::Cache;
use crate::{CacheKey, Part};

type Shared = Arc<dyn Any + Send + Sync>;

pub(super) struct Share {
    cache: Cache,
    /// Names the source and the index.
    owner: CacheKey,
}

impl Share {
    pub fn new(cache: &Cache, part: &Part, index: IndexId) -> Self {
        Self { cache: cache.clone(), owner: part.cache_key("", index, &[]) }
    }

    fn key(&self, kind: &'static str, name: &[u8]) -> CacheKey {
        CacheKey { source: self.owner.source, kind, detail: [&self.owner.detail, name].concat() }
    }
}

impl IndexCache for Share {
    fn get(&self, kind: &'static str, name: &[u8]) -> Option<Shared> {
        self.cache.get::<Shared>(&self.key(kind, name)).map(Arc::unwrap_or_clone)
    }

    fn insert(&self, kind: &'static str, name: &[u8], value: Shared, bytes: usize) {
        self.cache.insert(self.key(kind, name), Arc::new(value), bytes);
    }
}

impl std::fmt::Debug for Share {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.owner.fmt(out)
    }
}
