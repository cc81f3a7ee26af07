//! Keeps what is costly to derive from an index, for the queries that come after.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use lockstep_model::Corrupt;

use super::TextIndex;

/// A place for the things of one index, which may forget any of them at any time.
pub trait IndexCache: Debug + Send + Sync {
    fn get(&self, kind: &'static str, name: &[u8]) -> Option<Arc<dyn Any + Send + Sync>>;
    fn insert(&self, kind: &'static str, name: &[u8], value: Arc<dyn Any + Send + Sync>, bytes: usize);
}

impl TextIndex {
    /// The same index, which gives the same answers sooner.
    pub fn with_cache(&self, cache: Arc<dyn IndexCache>) -> Self {
        Self { cache: Some(cache), ..self.clone() }
    }

    pub(super) fn cached<T: Any + Send + Sync>(
        &self,
        kind: &'static str,
        name: &[u8],
        make: impl FnOnce() -> Result<T, Corrupt>,
        bytes: fn(&T) -> usize,
    ) -> Result<Arc<T>, Corrupt> {
        if let Some(known) = self.cache.as_ref().and_then(|cache| cache.get(kind, name)?.downcast().ok()) {
            return Ok(known);
        }
        let made = Arc::new(make()?);
        self.cache.iter().for_each(|cache| cache.insert(kind, name, made.clone(), bytes(&made)));
        Ok(made)
    }
}
