//! This node's identity, in memory and in its file.

use std::sync::Arc;

use lockstep_model::Result;
use parking_lot::Mutex;

use crate::env::{DataDir, Identity};

pub struct IdentityStore {
    dir: Arc<DataDir>,
    current: Mutex<Identity>,
    /// Held while the file is replaced, so that readers of `current` never wait for the disk.
    writing: Mutex<()>,
}

impl IdentityStore {
    pub fn new(dir: Arc<DataDir>, identity: Identity) -> Self {
        Self { dir, current: Mutex::new(identity), writing: Mutex::new(()) }
    }

    pub fn get(&self) -> Identity {
        self.current.lock().clone()
    }

    /// Makes the change durable, and only then visible. It blocks.
    pub fn update(&self, change: impl FnOnce(Identity) -> Identity) -> Result<()> {
        let _writing = self.writing.lock();
        let changed = change(self.get());
        self.dir.store_identity(&changed)?;
        *self.current.lock() = changed;
        Ok(())
    }

    /// Writes the file again if it cannot be read. It blocks.
    pub fn scrub(&self) -> Result<()> {
        let _writing = self.writing.lock();
        if self.dir.identity().ok().flatten().is_some() {
            return Ok(());
        }
        tracing::error!("writing the damaged identity file again");
        self.dir.store_identity(&self.get())
    }
}
