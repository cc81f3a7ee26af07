//! A file system in memory that can fail at any step, and loses or tears what was not synced when the power goes.
//!
//! It promises no more than [`FileSystem`] does: until its directory is synced, each name may come back as it was or
//! as it is, whatever happens to the others. Relative paths start at the root.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use rand::prelude::*;

use super::{FileSystem, NewFile, Space};

/// The disk fills only by [`Fault::DiskFull`].
const SPACE: Space = Space { free: 1 << 40, total: 1 << 40 };
const MAP_ALIGNMENT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// This step and every later one fails.
    Crash,
    /// From this step on, nothing can be written.
    DiskFull,
    /// The first sync from this step on fails, and later ones work.
    FailedSync,
}

/// A handle, cheap to clone.
#[derive(Clone, Default)]
pub struct MemoryFiles {
    root: Shared<Directory>,
    faults: Shared<Faults>,
}

type Shared<T> = Arc<Mutex<T>>;

#[derive(Clone)]
enum Entry {
    File(Shared<File>),
    Directory(Shared<Directory>),
}

#[derive(Default)]
struct Directory {
    names: BTreeMap<OsString, Entry>,
    synced_names: BTreeMap<OsString, Entry>,
    lock: Weak<()>,
}

#[derive(Default)]
struct File {
    bytes: Vec<u8>,
    synced: usize,
    /// An aligned copy of `bytes`, which all mappings share.
    mapped: Option<Bytes>,
}

#[derive(Default)]
struct Faults {
    /// A fault, and how many steps succeed before it.
    planned: Option<(Fault, usize)>,
    struck: bool,
    on_create: Option<Box<dyn FnOnce() + Send>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Write,
    Sync,
    Name,
}

impl Faults {
    fn step(&mut self, step: Step) -> io::Result<()> {
        let error = match &mut self.planned {
            Some((_, steps @ 1..)) => {
                *steps -= 1;
                return Ok(());
            }
            Some((Fault::Crash, _)) => io::Error::other("the power is off"),
            Some((Fault::DiskFull, _)) if step == Step::Write => ErrorKind::StorageFull.into(),
            Some((Fault::FailedSync, _)) if step == Step::Sync && !self.struck => io::Error::other("the sync failed"),
            _ => return Ok(()),
        };
        self.struck = true;
        Err(error)
    }
}

impl Entry {
    fn durable_file(bytes: Vec<u8>) -> Self {
        Self::File(Arc::new(Mutex::new(File { synced: bytes.len(), bytes, mapped: None })))
    }

    fn after_power_loss(&self, rng: &mut StdRng) -> Self {
        match self {
            Self::Directory(directory) => Self::Directory(directory.lock().after_power_loss(rng)),
            Self::File(file) => {
                let file = file.lock();
                let mut bytes = file.bytes[..rng.random_range(file.synced..=file.bytes.len())].to_vec();
                if rng.random() {
                    bytes.resize(file.bytes.len(), 0);
                }
                Self::durable_file(bytes)
            }
        }
    }
}

impl Directory {
    fn after_power_loss(&self, rng: &mut StdRng) -> Shared<Self> {
        let removed = self.synced_names.keys().filter(|name| !self.names.contains_key(*name));
        let survive = |name: &OsString| {
            let names = if rng.random() { &self.names } else { &self.synced_names };
            Some((name.clone(), names.get(name)?.after_power_loss(rng)))
        };
        let names: BTreeMap<_, _> = self.names.keys().chain(removed).filter_map(survive).collect();
        Arc::new(Mutex::new(Self { synced_names: names.clone(), names, lock: Weak::new() }))
    }

    /// Removes names one by one, as the operating system does, so that a power loss may bring any of them back.
    fn empty(&mut self) {
        for entry in std::mem::take(&mut self.names).into_values() {
            if let Entry::Directory(directory) = entry {
                directory.lock().empty();
            }
        }
    }

    fn collect_files(&self, path: &Path, files: &mut BTreeMap<PathBuf, Vec<u8>>) {
        for (name, entry) in &self.names {
            match entry {
                Entry::File(file) => drop(files.insert(path.join(name), file.lock().bytes.clone())),
                Entry::Directory(directory) => directory.lock().collect_files(&path.join(name), files),
            }
        }
    }
}

impl MemoryFiles {
    /// Lets `steps` more writes, syncs and changes of names succeed before `fault`.
    pub fn fail_after(&self, steps: usize, fault: Fault) {
        let mut faults = self.faults.lock();
        (faults.planned, faults.struck) = (Some((fault, steps)), false);
    }

    /// Whether the fault has made a step fail.
    pub fn has_failed(&self) -> bool {
        self.faults.lock().struck
    }

    /// Ends the fault, and tells whether it struck.
    pub fn heal(&self) -> bool {
        let mut faults = self.faults.lock();
        faults.planned = None;
        std::mem::take(&mut faults.struck)
    }

    /// Runs `hook` when the next file is created: in the middle of a flush or compaction.
    pub fn on_create(&self, hook: impl FnOnce() + Send + 'static) {
        self.faults.lock().on_create = Some(Box::new(hook));
    }

    /// A copy as a restart could find it: each unsynced name is old or new, and unsynced bytes are cut or zeroed.
    pub fn after_power_loss(&self, rng: &mut StdRng) -> Self {
        Self { root: self.root.lock().after_power_loss(rng), faults: Shared::default() }
    }

    /// Makes a file that is durable at once, with its directories.
    ///
    /// # Panics
    /// If the path has no file name, or leads through a file.
    pub fn put(&self, path: &Path, bytes: &[u8]) {
        let (parent, name) = split(path).expect("the path names a file");
        let (directory, file) =
            (self.make_dirs(parent).expect("no file is in the way"), Entry::durable_file(bytes.into()));
        let mut directory = directory.lock();
        directory.names.insert(name.into(), file.clone());
        directory.synced_names.insert(name.into(), file);
    }

    /// Every file, by its absolute path.
    pub fn contents(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let mut files = BTreeMap::new();
        self.root.lock().collect_files(Path::new("/"), &mut files);
        files
    }

    fn step(&self, step: Step) -> io::Result<()> {
        self.faults.lock().step(step)
    }

    fn entry(&self, path: &Path) -> io::Result<Entry> {
        names_in(path).try_fold(Entry::Directory(self.root.clone()), |entry, name| match entry {
            Entry::Directory(directory) => Ok(directory.lock().names.get(name).ok_or(ErrorKind::NotFound)?.clone()),
            Entry::File(_) => Err(ErrorKind::NotADirectory.into()),
        })
    }

    fn directory(&self, path: &Path) -> io::Result<Shared<Directory>> {
        match self.entry(path)? {
            Entry::Directory(directory) => Ok(directory),
            Entry::File(_) => Err(ErrorKind::NotADirectory.into()),
        }
    }

    fn file(&self, path: &Path) -> io::Result<Shared<File>> {
        match self.entry(path)? {
            Entry::File(file) => Ok(file),
            Entry::Directory(_) => Err(ErrorKind::IsADirectory.into()),
        }
    }

    fn make_dirs(&self, path: &Path) -> io::Result<Shared<Directory>> {
        names_in(path).try_fold(self.root.clone(), |parent, name| {
            let mut parent = parent.lock();
            match parent.names.get(name) {
                Some(Entry::Directory(directory)) => Ok(directory.clone()),
                Some(Entry::File(_)) => Err(ErrorKind::NotADirectory.into()),
                None => {
                    let directory = Shared::<Directory>::default();
                    parent.names.insert(name.into(), Entry::Directory(directory.clone()));
                    parent.synced_names.insert(name.into(), Entry::Directory(directory.clone()));
                    Ok(directory)
                }
            }
        })
    }

    fn link(&self, path: &Path, entry: Entry) -> io::Result<()> {
        match (self.entry(path), &entry) {
            (Ok(Entry::Directory(_)), Entry::File(_)) => return Err(ErrorKind::IsADirectory.into()),
            (Ok(Entry::File(_)), Entry::Directory(_)) => return Err(ErrorKind::NotADirectory.into()),
            (Ok(Entry::Directory(old)), _) if !old.lock().names.is_empty() => {
                return Err(ErrorKind::DirectoryNotEmpty.into());
            }
            _ => {}
        }
        let (parent, name) = split(path)?;
        self.directory(parent)?.lock().names.insert(name.into(), entry);
        Ok(())
    }

    fn unlink(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = split(path)?;
        self.directory(parent)?.lock().names.remove(name);
        Ok(())
    }
}

fn names_in(path: &Path) -> impl Iterator<Item = &OsStr> {
    path.components().filter_map(|part| if let Component::Normal(name) = part { Some(name) } else { None })
}

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or_else(|| ErrorKind::InvalidInput.into())
}

fn aligned(bytes: &[u8]) -> Bytes {
    let mut buffer = vec![0; bytes.len() + MAP_ALIGNMENT];
    let start = buffer.as_ptr().addr().wrapping_neg() % MAP_ALIGNMENT;
    buffer[start..][..bytes.len()].copy_from_slice(bytes);
    Bytes::from_owner(buffer).slice(start..start + bytes.len())
}

impl FileSystem for MemoryFiles {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        if !self.exists(dir) {
            self.step(Step::Name)?;
        }
        self.make_dirs(dir).map(drop)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        Ok(self.directory(dir)?.lock().names.keys().map(|name| name.to_string_lossy().into_owned()).collect())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.step(Step::Sync)?;
        let directory = self.directory(dir)?;
        let directory = &mut *directory.lock();
        directory.synced_names = directory.names.clone();
        Ok(())
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        self.step(Step::Name)?;
        self.directory(dir)?.lock().empty();
        self.unlink(dir)
    }

    fn lock_dir(&self, dir: &Path) -> io::Result<Box<dyn Any + Send + Sync>> {
        let (directory, guard) = (self.directory(dir)?, Arc::new(()));
        let mut directory = directory.lock();
        if directory.lock.strong_count() > 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        directory.lock = Arc::downgrade(&guard);
        Ok(Box::new(guard))
    }

    fn space(&self, dir: &Path) -> io::Result<Space> {
        self.entry(dir).map(|_| SPACE)
    }

    fn exists(&self, path: &Path) -> bool {
        self.entry(path).is_ok()
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        let hook = self.faults.lock().on_create.take();
        hook.into_iter().for_each(|hook| hook());
        self.step(Step::Write)?;
        let file = Shared::<File>::default();
        self.link(path, Entry::File(file.clone()))?;
        Ok(Box::new(OpenFile { file, faults: self.faults.clone() }))
    }

    fn size(&self, path: &Path) -> io::Result<u64> {
        Ok(self.file(path)?.lock().bytes.len() as u64)
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(self.file(path)?.lock().bytes.clone())
    }

    fn read_at(&self, path: &Path, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut self.file(path)?.lock().bytes.get(offset as usize..).unwrap_or_default(), buffer)
    }

    fn map(&self, path: &Path) -> io::Result<Bytes> {
        let file = self.file(path)?;
        let File { bytes, mapped, .. } = &mut *file.lock();
        Ok(mapped.get_or_insert_with(|| aligned(bytes)).clone())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.step(Step::Name)?;
        let entry = self.entry(from)?;
        if to.starts_with(from) {
            return if to == from { Ok(()) } else { Err(ErrorKind::InvalidInput.into()) };
        }
        self.link(to, entry)?;
        self.unlink(from)
    }

    fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.step(Step::Name)?;
        if self.exists(to) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.link(to, Entry::File(self.file(from)?))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.step(Step::Name)?;
        self.file(path)?;
        self.unlink(path)
    }
}

struct OpenFile {
    file: Shared<File>,
    faults: Shared<Faults>,
}

impl Write for OpenFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.faults.lock().step(Step::Write)?;
        let mut file = self.file.lock();
        file.bytes.extend_from_slice(bytes);
        file.mapped = None;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for OpenFile {
    fn sync(&mut self) -> io::Result<()> {
        self.faults.lock().step(Step::Sync)?;
        let mut file = self.file.lock();
        file.synced = file.bytes.len();
        Ok(())
    }
}

#[cfg(test)]
mod tests;
