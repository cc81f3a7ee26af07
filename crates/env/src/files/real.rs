//! The operating system's files.

use std::any::Any;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use rustix::io::Errno;

use super::{FileSystem, NewFile, Space};

/// Linux allows a process 65,530 maps, and a wide table of many shards has more files than that. Most are small.
const LARGEST_COPIED_FILE: u64 = 64 << 10;
const ALIGNMENT: usize = 64;

pub struct RealFiles;

/// If the call failed for want of something that others will give back, this names the limit. The file is not at fault.
pub fn exhausted_limit(error: &io::Error) -> Option<&'static str> {
    match Errno::from_io_error(error)? {
        Errno::MFILE => Some("the node is at its limit of open files (ulimit -n, or LimitNOFILE)"),
        Errno::NFILE => Some("the machine is at its limit of open files (fs.file-max)"),
        Errno::NOMEM | Errno::NOBUFS => {
            Some("the node is at its limit of memory (ulimit -v) or of memory maps (vm.max_map_count)")
        }
        _ => None,
    }
}

fn aligned_copy(file: &File, size: usize) -> io::Result<Bytes> {
    let mut buffer = vec![0; size + ALIGNMENT];
    let start = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    file.read_exact_at(&mut buffer[start..start + size], 0)?;
    Ok(Bytes::from(buffer).slice(start..start + size))
}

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

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        fs::remove_dir_all(dir)
    }

    fn lock_dir(&self, dir: &Path) -> io::Result<Box<dyn Any + Send + Sync>> {
        let lock = File::open(dir)?;
        lock.try_lock()?;
        Ok(Box::new(lock))
    }

    fn space(&self, dir: &Path) -> io::Result<Space> {
        let disk = rustix::fs::statvfs(dir)?;
        Ok(Space { free: disk.f_bavail * disk.f_frsize, total: disk.f_blocks * disk.f_frsize })
    }

    fn exists(&self, path: &Path) -> bool {
        path.exists()
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        Ok(Box::new(File::create(path)?))
    }

    fn size(&self, path: &Path) -> io::Result<u64> {
        Ok(fs::metadata(path)?.len())
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        fs::read(path)
    }

    fn read_at(&self, path: &Path, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        File::open(path)?.read_exact_at(buffer, offset)
    }

    #[allow(unsafe_code)]
    fn map(&self, path: &Path) -> io::Result<Bytes> {
        let file = File::open(path)?;
        if let size @ ..=LARGEST_COPIED_FILE = file.metadata()?.len() {
            return aligned_copy(&file, size as usize);
        }
        // SAFETY: a file is mapped only once it is complete, and is never written or truncated after that; it is
        // only unlinked or renamed over, which leaves the mapping as it is. The node locks its data directory.
        let map = unsafe { memmap2::Mmap::map(&file)? };
        Ok(Bytes::from_owner(map))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::hard_link(from, to)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copied_file_and_a_mapped_one_are_whole_and_aligned() {
        let dir = tempfile::tempdir().unwrap();
        for size in [1, 63, 4097, LARGEST_COPIED_FILE, LARGEST_COPIED_FILE + 1] {
            let (path, content) = (dir.path().join(size.to_string()), Vec::from_iter((0..size).map(|at| at as u8)));
            fs::write(&path, &content).unwrap();
            let bytes = RealFiles.map(&path).unwrap();
            assert!(bytes == content && bytes.as_ptr().addr().is_multiple_of(ALIGNMENT), "{size} bytes");
        }
    }
}
