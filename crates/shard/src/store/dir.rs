//! A shard's directory: names for new files, and the removal of those that nothing needs.
//!
//! Invariant: a file is never changed, and its name is never used for other content, on any replica. It stays while
//! the manifest names it or a [`Lease`] holds it. Readers need neither, since a mapping outlives its file's name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lockstep_env::Env;
use parking_lot::Mutex;

use super::file::{FIRST_FORMAT, FileEntry, FileWriter, Folder};
use crate::StorageError;

pub struct Dir {
    env: Env,
    path: PathBuf,
    names: Mutex<Names>,
}

#[derive(Default)]
struct Names {
    kept: BTreeSet<String>,
    leases: BTreeMap<String, usize>,
    frozen: bool,
}

impl Dir {
    pub fn new(env: Env, path: &Path) -> Arc<Self> {
        Arc::new(Self { env, path: path.to_owned(), names: Mutex::default() })
    }

    pub fn folder(&self) -> Folder<'_> {
        Folder { files: &**self.env.files(), path: &self.path }
    }

    pub fn list(&self) -> Result<Vec<String>, StorageError> {
        self.env.files().list(&self.path).map_err(|error| StorageError::io(&self.path, &error))
    }

    pub fn sync(&self) -> Result<(), StorageError> {
        self.env.files().sync_dir(&self.path).map_err(|error| StorageError::io(&self.path, &error))
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        Lease { dir: self.clone(), names: Vec::new() }
    }

    /// Notes which files the manifest names now, and removes those that it named before.
    pub fn keep(&self, kept: BTreeSet<String>) {
        let before = std::mem::replace(&mut self.names.lock().kept, kept);
        self.remove_unused(before);
    }

    /// Removes what a crash left behind.
    pub fn remove_orphans(&self) -> Result<(), StorageError> {
        self.remove_unused(self.list()?.into_iter().filter(|name| is_drawn(name)));
        Ok(())
    }

    /// Nothing is removed from here on: the directory has another owner, or it is unknown which manifest is durable.
    pub fn freeze(&self) {
        self.names.lock().frozen = true;
    }

    fn remove_unused(&self, candidates: impl IntoIterator<Item = String>) {
        // Held throughout, since an install may bring a name back.
        let names = self.names.lock();
        for name in candidates {
            if !names.frozen && !names.kept.contains(&name) && !names.leases.contains_key(&name) {
                // The next opening tries again.
                if let Err(error) = self.env.files().remove(&self.path.join(&name))
                    && error.kind() != std::io::ErrorKind::NotFound
                {
                    tracing::warn!(dir = %self.path.display(), name, %error, "cannot remove an unused file");
                }
            }
        }
    }
}

/// Whether a [`Lease`] could have made this name: 16 hexadecimal digits, a dot and a word.
pub fn is_drawn(name: &str) -> bool {
    name.split_once('.').is_some_and(|(stem, kind)| {
        stem.len() == 16
            && stem.bytes().all(|byte| byte.is_ascii_hexdigit())
            && kind.bytes().all(|byte| byte.is_ascii_lowercase())
    })
}

/// Keeps files while it lives: those that a step is writing, or those of a checkpoint.
pub struct Lease {
    dir: Arc<Dir>,
    names: Vec<String>,
}

impl Lease {
    pub fn folder(&self) -> Folder<'_> {
        self.dir.folder()
    }

    pub fn hold(&mut self, name: &str) {
        *self.dir.names.lock().leases.entry(name.to_owned()).or_default() += 1;
        self.names.push(name.to_owned());
    }

    pub fn create(&mut self, extension: &str) -> Result<FileWriter, StorageError> {
        // Random, so that no two replicas, and no two runs of one, draw the same name.
        let name = format!("{:016x}.{extension}", self.dir.env.random::<u64>());
        self.hold(&name);
        FileWriter::create(self.folder().files, &self.dir.path, name)
    }

    /// Writes and syncs a sealed file.
    pub fn write(&mut self, extension: &str, payload: &[u8]) -> Result<FileEntry, StorageError> {
        self.create(extension)?.seal(payload, FIRST_FORMAT)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut names = self.dir.names.lock();
        for name in &self.names {
            if let Some(count) = names.leases.remove(name).filter(|&count| count > 1) {
                names.leases.insert(name.clone(), count - 1);
            }
        }
        drop(names);
        self.dir.remove_unused(std::mem::take(&mut self.names));
    }
}
