//! What all the shards of a node share: a budget for memtables and one for queries, one cache, one environment.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lockstep_env::Env;

use crate::query_memory::QueryPool;
use crate::turns::Turns;
use crate::{QueryId, QueryMemory, SourceId};

#[derive(Clone, Debug)]
pub struct Settings {
    /// For all memtables together. Flushes start at half of it, and back-pressure at all of it.
    pub memtable_bytes: usize,
    pub cache_bytes: u64,
    /// For all running queries together.
    pub query_bytes: usize,
    /// One shard's memtable is flushed at this size.
    pub flush_bytes: usize,
    /// No merge reads more than this, unless one source has more, which bounds the memory that a merge needs.
    pub generation_bytes: usize,
    /// The same for all running compactions and index builds together, and for all running flushes.
    pub compaction_bytes: usize,
    /// The most rows in a block, up to 4,096.
    pub block_rows: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            memtable_bytes: 512 << 20,
            cache_bytes: 128 << 20,
            query_bytes: usize::MAX,
            flush_bytes: 64 << 20,
            generation_bytes: 1 << 30,
            compaction_bytes: usize::MAX,
            block_rows: 4096,
        }
    }
}

pub struct Resources {
    pub(crate) settings: Settings,
    pub(crate) cache: Cache,
    pub(crate) env: Env,
    pub(crate) compactions: Turns,
    pub(crate) flushes: Turns,
    queries: Arc<QueryPool>,
    memtable_bytes: AtomicUsize,
    /// The shards whose memtable is not empty.
    memtables: AtomicUsize,
}

impl Resources {
    pub fn new(env: Env, mut settings: Settings) -> Arc<Self> {
        settings.block_rows = settings.block_rows.clamp(1, 4096);
        let (cache, queries) = (Cache::new(settings.cache_bytes), QueryPool::new(settings.query_bytes));
        Arc::new(Self {
            compactions: Turns::new(settings.compaction_bytes),
            flushes: Turns::new(settings.compaction_bytes),
            settings,
            cache,
            env,
            queries,
            memtable_bytes: AtomicUsize::new(0),
            memtables: AtomicUsize::new(0),
        })
    }

    pub fn memtable_bytes(&self) -> usize {
        self.memtable_bytes.load(Ordering::Relaxed)
    }

    /// An account for one more query.
    pub fn query_memory(&self) -> QueryMemory {
        QueryMemory::new(self.queries.clone())
    }

    /// The account of a query that another node coordinates.
    pub fn query_memory_of(&self, query: QueryId) -> QueryMemory {
        QueryMemory::of(query, &self.queries)
    }

    /// What the running queries have reserved.
    pub fn query_bytes(&self) -> usize {
        self.queries.reserved()
    }

    /// Flushes are behind: hold back or refuse new writes.
    pub fn is_overloaded(&self) -> bool {
        self.memtable_bytes() >= self.settings.memtable_bytes
    }

    /// Whether a memtable of this size must go now: memory is short, and it is among the larger.
    pub(crate) fn wants_back(&self, bytes: usize) -> bool {
        let (total, memtables) = (self.memtable_bytes(), self.memtables.load(Ordering::Relaxed).max(1));
        total >= self.settings.memtable_bytes / 2 && bytes >= total / memtables
    }

    /// Whether a memtable of this size may take no more. A leader holds writes back well before that, but a follower
    /// cannot. Only those past an equal share stop, so all together stay under about twice the budget.
    pub(crate) fn is_overdrawn_by(&self, bytes: usize) -> bool {
        let (budget, memtables) = (self.settings.memtable_bytes, self.memtables.load(Ordering::Relaxed).max(1));
        self.memtable_bytes() > budget.saturating_add(budget / 4) && bytes > budget / memtables
    }

    pub(crate) fn resize_memtable(&self, old: usize, new: usize) {
        self.memtable_bytes.fetch_add(new.wrapping_sub(old), Ordering::Relaxed);
        self.memtables.fetch_add(usize::from(new > 0).wrapping_sub(usize::from(old > 0)), Ordering::Relaxed);
    }
}

/// Names something that was computed from one source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CacheKey {
    pub source: SourceId,
    /// What it is, such as `"mask"`. One kind always holds one type.
    pub kind: &'static str,
    pub detail: Vec<u8>,
}

/// Values of any type, weighed in bytes. A clone is a handle on the same values.
#[derive(Clone)]
pub struct Cache {
    entries: moka::sync::Cache<CacheKey, (Arc<dyn Any + Send + Sync>, usize), foldhash::fast::RandomState>,
    hits: metrics::Counter,
    misses: metrics::Counter,
}

impl Cache {
    /// What an entry costs beside its key's detail and its value.
    const ENTRY_BYTES: usize = 256;

    fn new(bytes: u64) -> Self {
        let entries = moka::sync::Cache::builder()
            .max_capacity(bytes)
            .weigher(|key: &CacheKey, value: &(_, usize)| {
                u32::try_from(Self::ENTRY_BYTES + key.detail.len() + value.1).unwrap_or(u32::MAX)
            })
            .build_with_hasher(foldhash::fast::RandomState::default());
        let (hits, misses) =
            (metrics::counter!("lockstep_cache_hits_total"), metrics::counter!("lockstep_cache_misses_total"));
        Self { entries, hits, misses }
    }

    pub fn get<T: Send + Sync + 'static>(&self, key: &CacheKey) -> Option<Arc<T>> {
        let found = self.entries.get(key).and_then(|(value, _)| value.downcast().ok());
        if found.is_some() { &self.hits } else { &self.misses }.increment(1);
        found
    }

    pub fn insert<T: Send + Sync + 'static>(&self, key: CacheKey, value: Arc<T>, bytes: usize) {
        self.entries.insert(key, (value, bytes));
    }
}
