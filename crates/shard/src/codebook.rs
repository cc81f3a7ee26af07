//! The codebooks of a shard's vector indexes, and the position from which each is used.
//!
//! Invariant: a codebook is kept while any readable position uses it.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use lockstep_model::{IndexId, Position};
use serde::{Deserialize, Serialize};

use crate::source::aligned;
use crate::state::Retention;

#[derive(Debug, Serialize, Deserialize)]
pub struct StoredCodebook {
    pub index: IndexId,
    pub epoch: u64,
    /// As staged, starting at a multiple of 64. Stored in a file of its own.
    #[serde(skip)]
    pub bytes: Bytes,
    #[serde(skip)]
    parsed: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl StoredCodebook {
    pub(crate) fn new(index: IndexId, epoch: u64, bytes: &[u8]) -> Arc<Self> {
        Arc::new(Self { index, epoch, bytes: aligned(bytes), parsed: OnceLock::new() })
    }

    /// What `parse` makes of the bytes, computed once. `None` if an earlier call asked for another type.
    pub(crate) fn parsed<T: Send + Sync + 'static>(&self, parse: impl FnOnce(&Bytes) -> T) -> Option<&T> {
        self.parsed.get_or_init(|| Box::new(parse(&self.bytes))).downcast_ref()
    }
}

/// For each index, by ascending epoch; only the last can be staged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Codebooks(Vec<Tenure>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Tenure {
    codebook: Arc<StoredCodebook>,
    /// `None` while staged.
    from: Option<Position>,
    /// Where its successor took over.
    until: Option<Position>,
}

impl Codebooks {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<StoredCodebook>> {
        self.0.iter().map(|tenure| &tenure.codebook)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Arc<StoredCodebook>> {
        self.0.iter_mut().map(|tenure| &mut tenure.codebook)
    }

    pub fn active_at(&self, index: IndexId, position: Position) -> Option<&Arc<StoredCodebook>> {
        let tenure = self.of(index).rfind(|tenure| tenure.from.is_some_and(|from| from <= position))?;
        Some(&tenure.codebook)
    }

    pub fn staged(&self, index: IndexId) -> Option<&Arc<StoredCodebook>> {
        self.of(index).find(|tenure| tenure.from.is_none()).map(|tenure| &tenure.codebook)
    }

    /// Replaces an older staged codebook. Ignored unless its epoch is the newest.
    pub fn stage(&mut self, codebook: Arc<StoredCodebook>) {
        if self.of(codebook.index).all(|tenure| tenure.codebook.epoch < codebook.epoch) {
            self.0.retain(|tenure| tenure.codebook.index != codebook.index || tenure.from.is_some());
            self.0.push(Tenure { codebook, from: None, until: None });
        }
    }

    /// The position from which this epoch or a later one is active; `None` if it was never staged.
    pub fn activate(&mut self, index: IndexId, epoch: u64, position: Position) -> Option<Position> {
        if self.staged(index).is_some_and(|staged| staged.epoch == epoch) {
            for tenure in self.0.iter_mut().filter(|tenure| tenure.codebook.index == index) {
                match tenure.from {
                    Some(_) => tenure.until = tenure.until.or(Some(position)),
                    None => tenure.from = Some(position),
                }
            }
        }
        self.of(index).find(|tenure| tenure.codebook.epoch >= epoch)?.from
    }

    pub fn retain_indexes(&mut self, exists: impl Fn(IndexId) -> bool) {
        self.0.retain(|tenure| exists(tenure.codebook.index));
    }

    pub fn expire(&mut self, retention: &Retention) {
        self.0.retain(|tenure| tenure.from.zip(tenure.until).is_none_or(|(from, until)| retention.needs(from, until)));
    }

    fn of(&self, index: IndexId) -> impl DoubleEndedIterator<Item = &Tenure> {
        self.0.iter().filter(move |tenure| tenure.codebook.index == index)
    }
}
