//! File operations whose errors name their path, and whose effects survive a power loss where they say so.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use lockstep_model::{Error, Result};

pub(crate) fn io_error(path: &Path, error: &io::Error) -> Error {
    let message = format!("{}: {error}", path.display());
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::disk_full(message),
        _ => Error::internal(message),
    }
}

/// Makes a directory whose name survives a power loss.
pub(crate) fn create_dir(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(path).map_err(|error| io_error(path, &error))?;
    sync_parent(path)
}

pub(crate) fn remove_dir(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(io_error(path, &error)),
        _ => Ok(()),
    }
}

pub(crate) fn sync_parent(path: &Path) -> Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    File::open(parent).and_then(|dir| dir.sync_all()).map_err(|error| io_error(parent, &error))
}

/// Copies the files of a flat directory into another that exists, and syncs them.
pub(crate) fn copy_files(from: &Path, to: &Path) -> Result<()> {
    for entry in fs::read_dir(from).map_err(|error| io_error(from, &error))? {
        let entry = entry.map_err(|error| io_error(from, &error))?;
        let (source, copy) = (entry.path(), to.join(entry.file_name()));
        fs::copy(&source, &copy).map_err(|error| io_error(&source, &error))?;
        File::open(&copy).and_then(|file| file.sync_all()).map_err(|error| io_error(&copy, &error))?;
    }
    File::open(to).and_then(|dir| dir.sync_all()).map_err(|error| io_error(to, &error))
}
