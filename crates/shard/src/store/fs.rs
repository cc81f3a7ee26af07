//! The file system, as far as a shard uses it. Tests put a layer here that loses what was not synced.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;

pub trait FileSystem: Send + Sync {
    /// Makes the directory and its parents, durably, unless it exists.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    /// Creating, renaming and removing a file are durable only after this.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>>;
    /// The whole file, at an address that is a multiple of 64. The bytes outlive its name.
    fn map(&self, path: &Path) -> io::Result<Bytes>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
}

pub trait NewFile: Write {
    fn sync(&mut self) -> io::Result<()>;
}

pub struct RealFiles;

impl FileSystem for RealFiles {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        let dir = std::path::absolute(dir)?;
        let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
        fs::create_dir_all(&dir)?;
        dir.ancestors().skip(1).take(missing).try_for_each(|parent| self.sync_dir(parent))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        File::open(dir)?.sync_all()
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        Ok(Box::new(File::create(path)?))
    }

    #[allow(unsafe_code)]
    fn map(&self, path: &Path) -> io::Result<Bytes> {
        let file = File::open(path)?;
        // SAFETY: a file is mapped only once it is complete, and is never written or truncated after that; it is
        // only unlinked or renamed over, which leaves the mapping as it is. The node locks its data directory.
        let map = unsafe { memmap2::Mmap::map(&file)? };
        Ok(Bytes::from_owner(map))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }
}

impl NewFile for File {
    fn sync(&mut self) -> io::Result<()> {
        self.sync_data()
    }
}
