//! The file system, as far as a node uses it.

mod memory;
mod real;

use std::any::Any;
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;

pub use self::memory::{Fault, MemoryFiles};
pub use self::real::{RealFiles, exhausted_limit};

pub trait FileSystem: Send + Sync {
    /// Makes the directory and its parents, durably, unless it exists.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;
    /// The names of the files and directories that are directly inside.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    /// Creating, renaming and removing a file or a directory are durable only after this, on its parent.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Removes a directory with all that is in it.
    fn remove_dir(&self, dir: &Path) -> io::Result<()>;
    /// Keeps other processes from locking the directory until the guard is dropped. `WouldBlock` if one has.
    fn lock_dir(&self, dir: &Path) -> io::Result<Box<dyn Any + Send + Sync>>;
    /// Of the disk that holds the directory.
    fn space(&self, dir: &Path) -> io::Result<Space>;

    /// Of a file or a directory.
    fn exists(&self, path: &Path) -> bool;
    /// An empty file, in place of any that has the name.
    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>>;
    fn size(&self, path: &Path) -> io::Result<u64>;
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;
    /// Fills `buffer` from `offset` on.
    fn read_at(&self, path: &Path, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// The whole file, at an address that is a multiple of 64. The bytes outlive its name. The file must be complete,
    /// and is never written again. A small one may be copied.
    fn map(&self, path: &Path) -> io::Result<Bytes>;
    /// Of a file or a directory.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Gives a file a second name. Its bytes stay until both are removed.
    fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
}

pub trait NewFile: Write + Send {
    fn sync(&mut self) -> io::Result<()>;
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free: u64,
    pub total: u64,
}
