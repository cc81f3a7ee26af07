//! The catalog as a Raft state machine: held in memory, and rewritten as one file by each batch of entries.

use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
use lockstep_consensus::{Checkpoint, Entry, MachineError, Mark, StateMachine};
use lockstep_model::{Error, Result, codec};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Catalog;
use crate::data_dir::{DataDir, io_error, sealed};

const CHECKPOINT_NAME: &str = "catalog";

pub(crate) struct CatalogMachine {
    dir: Arc<DataDir>,
    applied: ArcSwap<Catalog>,
    mark: Mutex<Option<Mark>>,
    /// Held while the file is replaced, so that a checkpoint copies the file that matches its mark.
    writing: Mutex<()>,
    changed: watch::Sender<()>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    mark: Mark,
    catalog: Arc<Catalog>,
}

impl CatalogMachine {
    /// Empty until [`Self::load`].
    pub fn new(dir: Arc<DataDir>) -> Self {
        let changed = watch::Sender::new(());
        Self { dir, applied: ArcSwap::default(), mark: Mutex::new(None), writing: Mutex::new(()), changed }
    }

    pub fn load(&self) -> Result<()> {
        self.publish(read(&self.dir.catalog())?);
        Ok(())
    }

    /// Makes `catalog` durable, and only then visible.
    pub fn store(&self, catalog: Arc<Catalog>, mark: Mark) -> Result<()> {
        let _writing = self.writing.lock();
        let stored = Stored { mark, catalog };
        sealed::write(&self.dir.catalog(), &stored)?;
        self.publish(stored);
        Ok(())
    }

    pub fn applied(&self) -> Arc<Catalog> {
        self.applied.load_full()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn publish(&self, stored: Stored) {
        self.applied.store(stored.catalog);
        *self.mark.lock() = Some(stored.mark);
        self.changed.send_replace(());
    }
}

fn read(path: &Path) -> Result<Stored> {
    sealed::read(path)?.ok_or_else(|| Error::internal(format!("{} is missing", path.display())))
}

impl StateMachine for CatalogMachine {
    fn durable(&self) -> Option<Mark> {
        self.mark.lock().clone()
    }

    fn apply(&self, entries: &[Entry], mark: &Mark) -> Result<Vec<Bytes>, MachineError> {
        let mut catalog = Catalog::clone(&self.applied());
        let mut replies = Vec::with_capacity(entries.len());
        for entry in entries {
            replies.push(match &entry.payload {
                Some(payload) => codec::encode(&catalog.apply(codec::decode(payload)?)).into(),
                None => Bytes::new(),
            });
        }
        catalog.index = mark.index;
        self.store(Arc::new(catalog), mark.clone())?;
        Ok(replies)
    }

    fn request_flush(&self) {}

    fn checkpoint(&self) -> Result<Checkpoint, MachineError> {
        let _writing = self.writing.lock();
        let mark = self.durable().ok_or("this node has no catalog yet")?;
        let scratch = self.dir.scratch()?;
        let copy = scratch.path().join(CHECKPOINT_NAME);
        std::fs::copy(self.dir.catalog(), &copy).map_err(|error| io_error(&copy, &error))?;
        Ok(Checkpoint { mark, files: vec![(CHECKPOINT_NAME.to_owned(), copy)], guard: Box::new(scratch) })
    }

    fn install(&self, dir: &Path, mark: &Mark) -> Result<(), MachineError> {
        Ok(self.store(read(&dir.join(CHECKPOINT_NAME))?.catalog, mark.clone())?)
    }
}
