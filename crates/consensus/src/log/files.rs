//! The log's directory: its format version, the record of what was synced, and the files under `raft-engine`.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use raft_engine::env::{FileSystem, Handle, Permission};
use xxhash_rust::xxh3::xxh3_64;

use super::zeroing::Zeroing;
use crate::Error;
use crate::error::{damaged, storage};

const FORMAT: u32 = 1;

/// Refuses a directory of another format before anything in it is touched, and gives the engine's directory.
pub fn prepare(dir: &Path) -> Result<PathBuf, Error> {
    let (path, engine_dir) = (dir.join("format"), dir.join("log"));
    match fs::read(&path) {
        Ok(text) => match String::from_utf8_lossy(&text).trim().parse::<u32>() {
            Ok(FORMAT) => {}
            Ok(newer) if newer > FORMAT => {
                return Err(storage(&path, format!("format {newer} is newer than this build's, {FORMAT}")));
            }
            _ => return Err(damaged(&path, "this file holds no format version")),
        },
        Err(error) if error.kind() == io::ErrorKind::NotFound && !engine_dir.exists() => {
            create(dir, &path).map_err(|error| storage(&path, error))?;
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(damaged(&path, "this file is missing")),
        Err(error) => return Err(storage(&path, error)),
    }
    let created = fs::create_dir_all(&engine_dir).and_then(|()| File::open(dir)?.sync_all());
    created.map_err(|error| storage(&engine_dir, error))?;
    Ok(engine_dir)
}

fn create(dir: &Path, format: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    let temporary = format.with_extension("new");
    let mut file = File::create(&temporary)?;
    writeln!(file, "{FORMAT}")?;
    file.sync_all()?;
    fs::rename(temporary, format)?;
    File::open(dir)?.sync_all()?;
    File::open(dir.join(".."))?.sync_all()
}

/// The number of the last batch that was synced.
///
/// `raft-engine` takes any damage in its newest file for a torn write, and drops all that follows. This
/// number tells the two apart. It is written after each sync and never synced itself, so it can only lag.
pub struct Watermark(File);

impl Watermark {
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let path = dir.join("synced");
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&path);
        file.map(Self).map_err(|error| storage(&path, error))
    }

    /// 0 if the record is missing or torn.
    pub fn get(&self) -> u64 {
        let mut record = [[0; 8]; 2];
        let is_whole = self.0.read_exact_at(record.as_flattened_mut(), 0).is_ok();
        if is_whole && record[1] == xxh3_64(&record[0]).to_le_bytes() { u64::from_le_bytes(record[0]) } else { 0 }
    }

    pub fn set(&self, batch: u64) {
        let number = batch.to_le_bytes();
        // A failure only leaves it lagging.
        self.0.write_all_at([number, xxh3_64(&number).to_le_bytes()].as_flattened(), 0).ok();
    }
}

/// A file system that remembers the file it read last, since `raft-engine`'s errors name none.
pub struct Named<F> {
    inner: F,
    last_read: LastRead,
    is_closing: Arc<AtomicBool>,
    failure: Failure,
}

/// The first read or sync that the system refused. `raft-engine` may take it for the end of the log.
#[derive(Clone, Default)]
struct Failure(Arc<OnceLock<Error>>);

impl Failure {
    fn note<T>(&self, path: &Path, outcome: io::Result<T>) -> io::Result<T> {
        outcome.inspect_err(|error| drop(self.0.set(storage(path, error))))
    }
}

/// The latest file of each of the engine's two queues, the later last.
type LastRead = Arc<Mutex<Vec<Arc<Path>>>>;

pub struct NamedHandle<H> {
    inner: Arc<H>,
    path: Arc<Path>,
    is_closing: Arc<AtomicBool>,
    failure: Failure,
}

pub struct NamedReader<R> {
    inner: R,
    path: Arc<Path>,
    last_read: LastRead,
    failure: Failure,
}

impl<F> Named<F> {
    pub fn new(inner: F) -> Self {
        Self { inner, last_read: LastRead::default(), is_closing: Arc::default(), failure: Failure::default() }
    }

    /// What looks like damage is not, if the system has refused a call.
    pub fn explain(&self, error: Error) -> Error {
        self.failure.0.get().cloned().unwrap_or(error)
    }

    /// Hides failed syncs from here on. The engine's destructors would panic at each, and so abort the process.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }

    fn handle<H>(&self, file: H, path: &Path) -> NamedHandle<H> {
        let (is_closing, failure) = (self.is_closing.clone(), self.failure.clone());
        NamedHandle { inner: Arc::new(file), path: path.into(), is_closing, failure }
    }

    pub fn last_read(&self) -> Option<Arc<Path>> {
        self.last_read.lock().last().cloned()
    }

    /// Where a scan stopped. The two queues are scanned at once, so it may be either's file.
    pub fn last_scanned(&self) -> Vec<Arc<Path>> {
        self.last_read.lock().clone()
    }
}

impl<F: FileSystem> FileSystem for Named<F> {
    type Handle = NamedHandle<F::Handle>;
    type Reader = NamedReader<F::Reader>;
    type Writer = Zeroing<F::Writer>;

    fn create<P: AsRef<Path>>(&self, path: P) -> io::Result<Self::Handle> {
        Ok(self.handle(self.inner.create(&path)?, path.as_ref()))
    }

    fn open<P: AsRef<Path>>(&self, path: P, permission: Permission) -> io::Result<Self::Handle> {
        let file = self.inner.open(&path, permission)?;
        if permission == Permission::ReadWrite {
            // A process that was killed may have left writes unsynced. Once read back they count as durable.
            self.failure.note(path.as_ref(), file.sync())?;
        }
        Ok(self.handle(file, path.as_ref()))
    }

    fn delete<P: AsRef<Path>>(&self, path: P) -> io::Result<()> {
        self.inner.delete(path)
    }

    fn rename<P: AsRef<Path>>(&self, from: P, to: P) -> io::Result<()> {
        self.inner.rename(from, to)
    }

    fn new_reader(&self, handle: Arc<Self::Handle>) -> io::Result<Self::Reader> {
        let inner = self.inner.new_reader(handle.inner.clone())?;
        Ok(NamedReader {
            inner,
            path: handle.path.clone(),
            last_read: self.last_read.clone(),
            failure: self.failure.clone(),
        })
    }

    fn new_writer(&self, handle: Arc<Self::Handle>) -> io::Result<Self::Writer> {
        self.inner.new_writer(handle.inner.clone()).map(Zeroing::new)
    }
}

impl<H: Handle> Handle for NamedHandle<H> {
    fn truncate(&self, offset: usize) -> io::Result<()> {
        self.inner.truncate(offset)
    }

    fn file_size(&self) -> io::Result<usize> {
        self.failure.note(&self.path, self.inner.file_size())
    }

    fn sync(&self) -> io::Result<()> {
        self.failure
            .note(&self.path, self.inner.sync())
            .or_else(|error| if self.is_closing.load(Ordering::Relaxed) { Ok(()) } else { Err(error) })
    }
}

impl<R: Read> Read for NamedReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut last_read = self.last_read.lock();
        last_read.retain(|path| path.extension() != self.path.extension());
        last_read.push(self.path.clone());
        drop(last_read);
        self.failure.note(&self.path, self.inner.read(buffer))
    }
}

impl<R: Seek> Seek for NamedReader<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to)
    }
}
