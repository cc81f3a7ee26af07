//! File operations whose errors name their path, and whose effects survive a power loss where they say so.

use std::io;
use std::path::Path;

use lockstep_env::files::{FileSystem, exhausted_limit};
use lockstep_model::{Error, Result};

/// A large file is copied in pieces of this size.
pub const CHUNK_BYTES: usize = 1 << 20;

pub fn io_error(path: &Path, error: &io::Error) -> Error {
    let message = format!("{}: {error}", path.display());
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::disk_full(message),
        _ if let Some(limit) = exhausted_limit(error) => Error::overloaded(format!("{}: {limit}", path.display())),
        _ => Error::internal(message),
    }
}

/// Whether `text` is exactly this many lower-case hexadecimal digits, as the names that Lockstep draws are.
pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Makes a directory whose name survives a power loss.
pub fn create_dir(files: &dyn FileSystem, path: &Path) -> Result<()> {
    files.create_dir(path).map_err(|error| io_error(path, &error))
}

pub fn remove_dir(files: &dyn FileSystem, path: &Path) -> Result<()> {
    match files.remove_dir(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(io_error(path, &error)),
        _ => Ok(()),
    }
}

pub fn sync_parent(files: &dyn FileSystem, path: &Path) -> Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    files.sync_dir(parent).map_err(|error| io_error(parent, &error))
}

/// The piece at `offset` of a file that has `size` bytes.
pub fn read_chunk(files: &dyn FileSystem, path: &Path, offset: u64, size: u64) -> Result<Vec<u8>> {
    let mut chunk = vec![0; (size - offset).min(CHUNK_BYTES as u64) as usize];
    files.read_at(path, offset, &mut chunk).map_err(|error| io_error(path, &error))?;
    Ok(chunk)
}

/// Copies the files of a flat directory into another that exists, and syncs them.
pub fn copy_files(files: &dyn FileSystem, from: &Path, to: &Path) -> Result<()> {
    for name in files.list(from).map_err(|error| io_error(from, &error))? {
        let (source, target) = (from.join(&name), to.join(&name));
        let cannot_write = |error| io_error(&target, &error);
        let size = files.size(&source).map_err(|error| io_error(&source, &error))?;
        let mut copy = files.create(&target).map_err(cannot_write)?;
        for offset in (0..size).step_by(CHUNK_BYTES) {
            copy.write_all(&read_chunk(files, &source, offset, size)?).map_err(cannot_write)?;
        }
        copy.sync().map_err(cannot_write)?;
    }
    files.sync_dir(to).map_err(|error| io_error(to, &error))
}
