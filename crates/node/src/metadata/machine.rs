//! The catalog as a Raft state machine: held in memory, and rewritten as one file by each batch of entries.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use lockstep_catalog::Catalog;
use lockstep_consensus::{Checkpoint, Entry, MachineError, Mark, StateMachine};
use lockstep_env::Env;
use lockstep_model::{Code, Error, FeatureLevel, Result, codec};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::env::{DataDir, sealed};

const CHECKPOINT_NAME: &str = "catalog";
const FULL_DISK_PAUSE: Duration = Duration::from_millis(200);

pub struct CatalogMachine {
    env: Env,
    dir: Arc<DataDir>,
    applied: ArcSwap<Catalog>,
    mark: Mutex<Option<Mark>>,
    /// Held while the file is replaced, so that a checkpoint has the catalog that matches its mark.
    writing: Mutex<()>,
    changed: watch::Sender<()>,
    is_stopping: AtomicBool,
    before_publishing: Box<dyn Fn(FeatureLevel) + Send + Sync>,
}

#[derive(Serialize, Deserialize)]
struct CatalogFile {
    mark: Mark,
    catalog: Arc<Catalog>,
}

impl CatalogMachine {
    /// Empty until [`Self::load`].
    pub fn new(env: Env, dir: Arc<DataDir>) -> Self {
        let (changed, is_stopping) = (watch::Sender::new(()), AtomicBool::new(false));
        Self {
            env,
            dir,
            applied: ArcSwap::default(),
            mark: Mutex::new(None),
            writing: Mutex::new(()),
            changed,
            is_stopping,
            before_publishing: Box::new(drop),
        }
    }

    /// `hook` is told each catalog's level before anyone can act on that catalog.
    pub fn on_level(self, hook: impl Fn(FeatureLevel) + Send + Sync + 'static) -> Self {
        Self { before_publishing: Box::new(hook), ..self }
    }

    pub fn load(&self) -> Result<()> {
        self.publish(read(&self.dir, &self.dir.catalog())?);
        Ok(())
    }

    pub fn stored_in(dir: &DataDir) -> Result<Arc<Catalog>> {
        Ok(read(dir, &dir.catalog())?.catalog)
    }

    /// Writes the file again if it cannot be read.
    pub fn scrub(&self) -> Result<()> {
        let _writing = self.writing.lock();
        let (Some(mark), Err(damage)) = (self.durable(), read(&self.dir, &self.dir.catalog())) else { return Ok(()) };
        tracing::error!(%damage, "writing the catalog's file again");
        write(&self.dir, &self.dir.catalog(), &CatalogFile { mark, catalog: self.applied() })
    }

    /// Makes `catalog` durable, and only then visible.
    pub fn store(&self, catalog: Arc<Catalog>, mark: Mark) -> Result<()> {
        let _writing = self.writing.lock();
        let stored = CatalogFile { mark, catalog };
        write(&self.dir, &self.dir.catalog(), &stored)?;
        self.publish(stored);
        Ok(())
    }

    /// Makes an apply that waits for disk space fail.
    pub fn stop_waiting(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    pub fn applied(&self) -> Arc<Catalog> {
        self.applied.load_full()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// To fail would stop the node, which can serve reads until there is space again, or a free descriptor.
    fn store_when_there_is_space(&self, catalog: Arc<Catalog>, mark: &Mark) -> Result<()> {
        loop {
            match self.store(catalog.clone(), mark.clone()) {
                Err(error)
                    if matches!(error.code, Code::DiskFull | Code::Overloaded)
                        && !self.is_stopping.load(Ordering::Relaxed) =>
                {
                    self.env.block_for(FULL_DISK_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }

    fn publish(&self, stored: CatalogFile) {
        (self.before_publishing)(stored.catalog.level);
        self.applied.store(stored.catalog);
        *self.mark.lock() = Some(stored.mark);
        self.changed.send_replace(());
    }
}

fn read(dir: &DataDir, path: &Path) -> Result<CatalogFile> {
    sealed::read(dir.files(), path)?.ok_or_else(|| Error::internal(format!("{} is missing", path.display())))
}

fn write(dir: &DataDir, path: &Path, file: &CatalogFile) -> Result<()> {
    sealed::write(dir.files(), path, file, file.catalog.level)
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
        self.store_when_there_is_space(Arc::new(catalog), mark)?;
        Ok(replies)
    }

    fn request_flush(&self) {}

    fn checkpoint(&self) -> Result<Checkpoint, MachineError> {
        let _writing = self.writing.lock();
        let mark = self.durable().ok_or("this node has no catalog yet")?;
        let scratch = self.dir.scratch()?;
        let copy = scratch.path().join(CHECKPOINT_NAME);
        // From memory, since nothing has checked the file since it was written.
        write(&self.dir, &copy, &CatalogFile { mark: mark.clone(), catalog: self.applied() })?;
        Ok(Checkpoint { mark, files: vec![(CHECKPOINT_NAME.to_owned(), copy)], guard: Box::new(scratch) })
    }

    fn install(&self, dir: &Path, mark: &Mark) -> Result<(), MachineError> {
        Ok(self.store_when_there_is_space(read(&self.dir, &dir.join(CHECKPOINT_NAME))?.catalog, mark)?)
    }
}
