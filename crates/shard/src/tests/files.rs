//! A file system in memory that can fail at any step, and loses or tears what was not synced when the power goes.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rand::prelude::*;

use crate::source::aligned;
use crate::store::fs::{FileSystem, NewFile};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// This step and every later one fails.
    Crash,
    /// From this step on, nothing can be written.
    DiskFull,
    /// The first sync from this step on fails, and later ones work.
    FailedSync,
}

#[derive(Clone, Default)]
pub struct MemoryFiles(Arc<Mutex<Disk>>);

type Hook = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Disk {
    files: Vec<File>,
    names: BTreeMap<PathBuf, usize>,
    synced_names: BTreeMap<PathBuf, usize>,
    /// A fault, and how many steps succeed before it.
    fault: Option<(Fault, usize)>,
    struck: bool,
    on_create: Option<Hook>,
}

#[derive(Default)]
struct File {
    bytes: Vec<u8>,
    synced: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Write,
    Sync,
    Name,
}

impl Disk {
    fn step(&mut self, step: Step) -> io::Result<()> {
        let error = match &mut self.fault {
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

impl MemoryFiles {
    pub fn fail_after(&self, steps: usize, fault: Fault) {
        let mut disk = self.0.lock();
        (disk.fault, disk.struck) = (Some((fault, steps)), false);
    }

    /// Ends the fault, and tells whether it struck.
    pub fn heal(&self) -> bool {
        let mut disk = self.0.lock();
        disk.fault.take().is_some() && disk.struck
    }

    /// Runs `hook` when the next file is created: in the middle of a flush or compaction.
    pub fn on_create(&self, hook: impl FnOnce() + Send + 'static) {
        self.0.lock().on_create = Some(Box::new(hook));
    }

    /// A copy as a restart could find it: each unsynced name is old or new, and unsynced bytes are cut or zeroed.
    pub fn after_power_loss(&self, rng: &mut StdRng) -> Self {
        let (disk, survivor) = (self.0.lock(), Self::default());
        for path in disk.names.keys().chain(disk.synced_names.keys().filter(|path| !disk.names.contains_key(*path))) {
            let names = if rng.random() { &disk.names } else { &disk.synced_names };
            let Some(file) = names.get(path).map(|&file| &disk.files[file]) else { continue };
            let mut bytes = file.bytes[..rng.random_range(file.synced..=file.bytes.len())].to_vec();
            if rng.random() {
                bytes.resize(file.bytes.len(), 0);
            }
            survivor.put(path, &bytes);
        }
        survivor
    }

    /// Makes a file that is durable at once.
    pub fn put(&self, path: &Path, bytes: &[u8]) {
        let mut disk = self.0.lock();
        let file = disk.files.len();
        disk.files.push(File { bytes: bytes.to_vec(), synced: bytes.len() });
        disk.names.insert(path.to_owned(), file);
        disk.synced_names.insert(path.to_owned(), file);
    }

    pub fn contents(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let disk = self.0.lock();
        disk.names.iter().map(|(path, &file)| (path.clone(), disk.files[file].bytes.clone())).collect()
    }
}

impl FileSystem for MemoryFiles {
    fn create_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let disk = self.0.lock();
        Ok(disk.names.keys().filter_map(|path| Some(path.strip_prefix(dir).ok()?.display().to_string())).collect())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let disk = &mut *self.0.lock();
        disk.step(Step::Sync)?;
        disk.synced_names.retain(|path, _| !path.starts_with(dir));
        let inside = disk.names.iter().filter(|(path, _)| path.starts_with(dir));
        disk.synced_names.extend(inside.map(|(path, &file)| (path.clone(), file)));
        Ok(())
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        let hook = self.0.lock().on_create.take();
        hook.into_iter().for_each(|hook| hook());
        let mut disk = self.0.lock();
        disk.step(Step::Write)?;
        let file = disk.files.len();
        disk.files.push(File::default());
        disk.names.insert(path.to_owned(), file);
        Ok(Box::new(Handle { disk: self.0.clone(), file }))
    }

    fn map(&self, path: &Path) -> io::Result<Bytes> {
        let disk = self.0.lock();
        Ok(aligned(&disk.files[*disk.names.get(path).ok_or(ErrorKind::NotFound)?].bytes))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut disk = self.0.lock();
        disk.step(Step::Name)?;
        let file = disk.names.remove(from).ok_or(ErrorKind::NotFound)?;
        disk.names.insert(to.to_owned(), file);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut disk = self.0.lock();
        disk.step(Step::Name)?;
        disk.names.remove(path).map(drop).ok_or_else(|| ErrorKind::NotFound.into())
    }
}

struct Handle {
    disk: Arc<Mutex<Disk>>,
    file: usize,
}

impl Write for Handle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut disk = self.disk.lock();
        disk.step(Step::Write)?;
        disk.files[self.file].bytes.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for Handle {
    fn sync(&mut self) -> io::Result<()> {
        let mut disk = self.disk.lock();
        disk.step(Step::Sync)?;
        let file = &mut disk.files[self.file];
        file.synced = file.bytes.len();
        Ok(())
    }
}
