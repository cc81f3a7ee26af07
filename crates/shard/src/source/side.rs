//! Side indexes: zone maps, value indexes, postings and vector codes, each for the rows of one source.
//!
//! Invariant: a side index is a cache. It covers every stored row, hidden or not, and can be built again from
//! the source at any time. Each is built at most once, however many readers ask for it together.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use lockstep_model::{Blob, Corrupt, IndexId};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::{Source, aligned};
use crate::ReadError;
use crate::expiry::ExpiryQueue;

/// In [`MergeInput::mapping`], a row that the output does not have.
pub const DROPPED: u32 = u32::MAX;

/// Names everything beside the rows that an index's bytes depend on. Part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SideKey {
    pub kind: SideKind,
    /// The default for zone maps and the order of versions, which belong to no index.
    pub index: IndexId,
    /// The codebook's epoch for codes; otherwise a value type, a format version, or 0.
    pub variant: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum SideKind {
    Zones,
    Value,
    Text,
    Codes,
    Versions,
}

/// The recipe for one side index. The store decides when to build, merge, save and remove it.
pub trait SideIndex: Send + Sync {
    /// The form that reads use. It lives as long as its source, and is shared by all readers.
    type Open: Send + Sync + 'static;

    fn key(&self) -> SideKey;

    fn build(&self, source: &Source) -> Result<Vec<u8>, ReadError>;

    /// The index of `output`, whose rows all come from `inputs`. Override it where copying beats building.
    fn merge(&self, _inputs: &[MergeInput<'_, Self::Open>], output: &Source) -> Result<Vec<u8>, ReadError> {
        self.build(output)
    }

    /// `blob` holds just the built bytes, and starts at an address that is a multiple of 64.
    fn open(&self, blob: Blob) -> Result<Self::Open, Corrupt>;
}

pub struct MergeInput<'a, T> {
    pub index: Arc<T>,
    /// For each row of the input, its row in the output or [`DROPPED`]. The kept rows stay in order.
    pub mapping: &'a [u32],
}

/// A [`SideIndex`] of any type, as the store handles it. Every `SideIndex` is one.
pub trait AnySideIndex: Send + Sync {
    fn side_key(&self) -> SideKey;

    /// The index of `source`, built now if it has none.
    fn ensure(&self, source: &Source) -> Result<Blob, ReadError>;

    /// Builds the index of any input that has none, then merges.
    fn merge_from(&self, inputs: &[(&Source, &[u32])], output: &Source) -> Result<Vec<u8>, ReadError>;
}

impl<I: SideIndex> AnySideIndex for I {
    fn side_key(&self) -> SideKey {
        self.key()
    }

    fn ensure(&self, source: &Source) -> Result<Blob, ReadError> {
        source.sides.slot(self.key()).blob(|| self.build(source)).cloned()
    }

    fn merge_from(&self, inputs: &[(&Source, &[u32])], output: &Source) -> Result<Vec<u8>, ReadError> {
        let opened = inputs.iter().map(|&(source, mapping)| Ok(MergeInput { index: source.side(self)?, mapping }));
        self.merge(&opened.collect::<Result<Vec<_>, ReadError>>()?, output)
    }
}

impl Source {
    /// This source's index, built first if it is missing.
    pub fn side<I: SideIndex>(&self, index: &I) -> Result<Arc<I::Open>, ReadError> {
        let slot = self.sides.slot(index.key());
        let blob = slot.blob(|| index.build(self))?;
        let opened = match slot.opened.get() {
            Some(opened) => opened,
            None => {
                let opened: Arc<dyn Any + Send + Sync> = Arc::new(index.open(blob.clone())?);
                slot.opened.get_or_init(|| opened)
            }
        };
        Ok(opened.clone().downcast().map_err(|_| blob.corrupt("two kinds of index share its key"))?)
    }

    /// This source's index if it is there, for a read that can scan instead.
    pub fn side_if_built<I: SideIndex>(&self, index: &I) -> Result<Option<Arc<I::Open>>, ReadError> {
        self.sides.has(index.key()).then(|| self.side(index)).transpose()
    }
}

/// The side indexes that one source has, or is building.
#[derive(Default)]
pub struct Sides {
    slots: RwLock<Vec<(SideKey, Arc<Slot>)>>,
    /// Unlike an index it changes as rows are hidden, and is never stored.
    pub expiry: ExpiryQueue,
}

#[derive(Default)]
struct Slot {
    building: Mutex<()>,
    blob: OnceLock<Blob>,
    opened: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl Sides {
    pub fn has(&self, key: SideKey) -> bool {
        self.slots.read().iter().any(|(other, slot)| *other == key && slot.blob.get().is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.slots.read().is_empty()
    }

    /// Sets an index, or swaps one that was built in memory for its file.
    pub fn put(&self, key: SideKey, blob: Blob) {
        let mut slots = self.slots.write();
        slots.retain(|(other, _)| *other != key);
        slots.push((key, Arc::new(Slot { blob: blob.into(), ..Slot::default() })));
    }

    pub fn retain(&self, keep: impl Fn(SideKey) -> bool) {
        self.slots.write().retain(|(key, _)| keep(*key));
    }

    pub fn blobs(&self) -> Vec<Blob> {
        self.slots.read().iter().filter_map(|(_, slot)| slot.blob.get().cloned()).collect()
    }

    fn slot(&self, key: SideKey) -> Arc<Slot> {
        let find = |slots: &[(SideKey, Arc<Slot>)]| slots.iter().find(|slot| slot.0 == key).map(|slot| slot.1.clone());
        if let Some(slot) = find(&self.slots.read()) {
            return slot;
        }
        let mut slots = self.slots.write();
        find(&slots).unwrap_or_else(|| {
            let slot = Arc::<Slot>::default();
            slots.push((key, slot.clone()));
            slot
        })
    }
}

impl Slot {
    fn blob(&self, build: impl FnOnce() -> Result<Vec<u8>, ReadError>) -> Result<&Blob, ReadError> {
        if let Some(blob) = self.blob.get() {
            return Ok(blob);
        }
        let _building = self.building.lock();
        if let Some(blob) = self.blob.get() {
            return Ok(blob);
        }
        let bytes = build()?;
        Ok(self.blob.get_or_init(|| Blob::in_memory(aligned(&bytes))))
    }
}
