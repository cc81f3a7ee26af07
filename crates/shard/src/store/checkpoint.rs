//! A shard's durable state as a set of files: for a peer that fell behind, for a repair, and for a backup.
//!
//! Invariant: files from outside are checked whole before any of them is used.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lockstep_model::{Position, Table};

use super::dir::{Dir, Lease};
use super::file::{FileEntry, Folder};
use super::{CommitError, Durable, MANIFEST, Purpose};
use crate::source::Family;
use crate::{Mark, StorageError};

/// Its files stay as they are while it lives.
pub struct Checkpoint {
    /// `None` if nothing was ever applied.
    pub mark: Option<Mark>,
    pub position: Position,
    /// The number of visible rows.
    pub rows: u64,
    pub table: Option<Arc<Table>>,
    pub files: Vec<CheckpointFile>,
    _lease: Lease,
}

#[derive(Clone, Debug)]
pub struct CheckpointFile {
    /// Its name in the directory that an install or a restore gets.
    pub name: String,
    pub path: PathBuf,
    pub bytes: u64,
    /// With `name`, it identifies the content for good.
    pub checksum: u64,
    /// A backup may leave out the others.
    pub needed_by_restore: bool,
}

/// How a checkpoint becomes the start of a new log.
#[derive(Clone, Debug)]
pub struct Restore {
    /// The same columns and indexes under another identity; `None` keeps the table.
    pub table: Option<Table>,
    /// How many positions to leave unused, so that no token or version of the old log is taken for a new one.
    pub gap: u64,
    /// Where the new log stands. The position becomes the old one plus `gap` plus its index.
    pub mark: Mark,
}

impl Durable {
    /// This must be the current manifest of `dir`, and stay so during the call.
    pub fn lease_files(&self, dir: &Arc<Dir>) -> Lease {
        let mut lease = dir.lease();
        self.files().for_each(|file| lease.hold(&file.name));
        lease
    }

    /// `lease` holds its files.
    pub fn checkpoint(&self, mut lease: Lease) -> Result<Checkpoint, StorageError> {
        let manifest = lease.write("manifest", &self.encode())?;
        let describe = |name: &str, file: &FileEntry| CheckpointFile {
            name: name.to_owned(),
            path: lease.folder().path.join(&file.name),
            bytes: file.bytes,
            checksum: file.checksum,
            needed_by_restore: self.requests.iter().all(|(bucket, _)| bucket != file),
        };
        let files =
            self.files().map(|file| describe(&file.name, file)).chain([describe(MANIFEST, &manifest)]).collect();
        let sources = self.generations.iter().map(|generation| &generation.source);
        let sources = sources.filter(|source| source.family == Family::Rows);
        let position = self.state.position;
        let rows = sources.map(|source| (source.rows() - source.hides.counts(position).hidden) as u64).sum();
        Ok(Checkpoint {
            mark: self.mark.clone(),
            position,
            rows,
            table: self.state.table.clone(),
            files,
            _lease: lease,
        })
    }

    /// The checkpoint in `folder`, with every page checked.
    pub fn verified(folder: Folder<'_>) -> Result<Self, StorageError> {
        let durable = Self::load(folder, Purpose::Serve)?;
        durable.scrub(folder, || Ok(()))?;
        Ok(durable)
    }

    /// Moves its files from `from` to where `lease` is, and opens them there. Nothing is committed.
    pub fn move_in(&self, from: &Path, lease: &mut Lease) -> Result<Self, StorageError> {
        for file in self.files() {
            lease.hold(&file.name);
            let Folder { files, path } = lease.folder();
            let source = from.join(&file.name);
            files.rename(&source, &path.join(&file.name)).map_err(|error| StorageError::io(&source, &error))?;
        }
        let manifest = Folder { path: from, ..lease.folder() }.sealed_by_name(MANIFEST)?;
        #[cfg(feature = "planted-bugs")]
        if crate::planted("snapshot-forgets-request-ids") {
            return Self::decode(&manifest, lease.folder(), Purpose::Restore);
        }
        Self::decode(&manifest, lease.folder(), Purpose::Serve)
    }

    /// Turns the checkpoint in `dir` into the start of a new log.
    pub fn restore(dir: &Arc<Dir>, restore: Restore) -> Result<(), StorageError> {
        let mut durable = Self::load(dir.folder(), Purpose::Restore)?;
        durable.scrub(dir.folder(), || Ok(()))?;
        durable.state.rebase(restore.gap, restore.mark.index);
        durable.state.table = restore.table.map(Arc::new).or(durable.state.table);
        durable.mark = Some(restore.mark);
        durable.commit(dir).map_err(|(CommitError::Before(error) | CommitError::InDoubt(error))| error)
    }
}
