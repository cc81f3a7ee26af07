//! Damaged files, a newer format, a full disk and a failed sync.

use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::{fs, mem};

use openraft::RaftLogReader;
use parking_lot::Mutex;
use raft_engine::env::{DefaultFileSystem, FileSystem, Handle, Permission, WriteExt};
use tempfile::TempDir;

use super::{LOG_BYTES, entry, open};
use crate::log::LogStore;
use crate::{Error, GroupId};

const GROUP: GroupId = GroupId(1);

fn log_files(dir: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(dir.join("log")).unwrap().map(|file| file.unwrap().path());
    let mut files: Vec<_> = files.filter(|path| path.extension().is_some_and(|it| it == "raftlog")).collect();
    files.sort();
    files
}

/// A closed log of several files, with several batches in the last.
async fn filled() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path(), 0);
    for index in 0..25 {
        store.get_or_create(GROUP).write(vec![entry(1, index, 500)], |_| {}).await.unwrap();
    }
    store.close().await;
    dir
}

async fn read_all(dir: &Path) -> Result<usize, Error> {
    let store = LogStore::open_on(DefaultFileSystem, dir, LOG_BYTES, 0)?;
    let entries = store.get_or_create(GROUP).try_get_log_entries(..).await;
    store.close().await;
    let entries = entries?;
    assert!((0..).zip(&entries).all(|(index, it)| *it == entry(1, index, 500)), "a damaged entry was served");
    Ok(entries.len())
}

#[tokio::test]
async fn a_flipped_bit_is_an_error_that_names_its_file() {
    for from_end in 0..3 {
        // In a batch's header, in its entry, and in the index behind that.
        for offset in [36, 300, 600] {
            let dir = filled().await;
            let file = log_files(dir.path()).into_iter().nth_back(from_end).unwrap();
            let mut bytes = fs::read(&file).unwrap();
            bytes[offset] ^= 4;
            fs::write(&file, bytes).unwrap();
            let error = read_all(dir.path()).await.unwrap_err().to_string();
            assert!(error.contains(file.to_str().unwrap()), "byte {offset} of {file:?}: {error}");
        }
    }
}

#[tokio::test]
async fn a_missing_or_shortened_file_is_an_error() {
    for from_end in 0..4 {
        for shorten in [false, true] {
            let dir = filled().await;
            let file = log_files(dir.path()).into_iter().nth_back(from_end).unwrap();
            match shorten {
                true => fs::write(&file, &fs::read(&file).unwrap()[..700]).unwrap(),
                false => fs::remove_file(&file).unwrap(),
            }
            let error = read_all(dir.path()).await.unwrap_err().to_string();
            assert!(error.contains(dir.path().to_str().unwrap()), "{file:?}: {error}");
        }
    }
}

#[tokio::test]
async fn a_newer_format_is_refused_untouched() {
    let dir = filled().await;
    fs::write(dir.path().join("format"), "2\n").unwrap();
    let contents = || log_files(dir.path()).into_iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>();
    let before = contents();
    assert!(read_all(dir.path()).await.unwrap_err().to_string().contains("format 2 is newer"));
    assert!(contents() == before);
}

#[tokio::test]
async fn a_second_opening_is_refused_until_the_first_is_closed() {
    let dir = filled().await;
    let store = open(dir.path(), 0);
    assert!(read_all(dir.path()).await.is_err());
    store.close().await;
    assert_eq!(read_all(dir.path()).await, Ok(25));
}

/// Files whose writes stay in memory until a sync, and which fail on demand.
#[derive(Clone, Default)]
struct Flaky(Arc<Faults>);

#[derive(Default)]
struct Faults {
    /// The sync that brings this down to 0 fails, with half of its bytes written.
    syncs_to_failure: AtomicI64,
    /// This many writes find the disk full.
    full_writes: AtomicI64,
}

struct FlakyFile {
    faults: Arc<Faults>,
    file: Arc<<DefaultFileSystem as FileSystem>::Handle>,
    unsynced: Mutex<Vec<(usize, Vec<u8>)>>,
}

struct FlakyWriter(Arc<FlakyFile>, usize);

impl Flaky {
    fn wrap(&self, file: <DefaultFileSystem as FileSystem>::Handle) -> FlakyFile {
        FlakyFile { faults: self.0.clone(), file: Arc::new(file), unsynced: Mutex::default() }
    }
}

impl FileSystem for Flaky {
    type Handle = FlakyFile;
    type Reader = <DefaultFileSystem as FileSystem>::Reader;
    type Writer = FlakyWriter;

    fn create<P: AsRef<Path>>(&self, path: P) -> io::Result<FlakyFile> {
        Ok(self.wrap(DefaultFileSystem.create(path)?))
    }

    fn open<P: AsRef<Path>>(&self, path: P, permission: Permission) -> io::Result<FlakyFile> {
        Ok(self.wrap(DefaultFileSystem.open(path, permission)?))
    }

    fn delete<P: AsRef<Path>>(&self, path: P) -> io::Result<()> {
        DefaultFileSystem.delete(path)
    }

    fn rename<P: AsRef<Path>>(&self, from: P, to: P) -> io::Result<()> {
        DefaultFileSystem.rename(from, to)
    }

    fn new_reader(&self, handle: Arc<FlakyFile>) -> io::Result<Self::Reader> {
        DefaultFileSystem.new_reader(handle.file.clone())
    }

    fn new_writer(&self, handle: Arc<FlakyFile>) -> io::Result<FlakyWriter> {
        Ok(FlakyWriter(handle, 0))
    }
}

impl Handle for FlakyFile {
    fn truncate(&self, offset: usize) -> io::Result<()> {
        self.file.truncate(offset)
    }

    fn file_size(&self) -> io::Result<usize> {
        self.file.file_size()
    }

    fn sync(&self) -> io::Result<()> {
        let fails = self.faults.syncs_to_failure.fetch_sub(1, SeqCst) == 1;
        for (offset, bytes) in mem::take(&mut *self.unsynced.lock()) {
            self.file.write(offset, &bytes[..if fails { bytes.len() / 2 } else { bytes.len() }])?;
        }
        if fails { Err(io::Error::other("the disk failed")) } else { Ok(()) }
    }
}

impl Write for FlakyWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.faults.full_writes.fetch_sub(1, SeqCst) > 0 {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "nospace"));
        }
        self.0.unsynced.lock().push((self.1, bytes.into()));
        self.1 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for FlakyWriter {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(offset) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.1 = offset as usize;
        Ok(offset)
    }
}

impl WriteExt for FlakyWriter {
    fn truncate(&mut self, offset: usize) -> io::Result<()> {
        self.1 = offset;
        self.0.truncate(offset)
    }

    fn allocate(&mut self, offset: usize, size: usize) -> io::Result<()> {
        self.0.file.allocate(offset, size)
    }
}

#[tokio::test]
async fn a_sync_that_fails_at_any_step_is_never_success_and_loses_nothing_acknowledged() {
    for failing_sync in 1..=24 {
        let (dir, files) = (tempfile::tempdir().unwrap(), Flaky::default());
        let store = LogStore::open_on(files.clone(), dir.path(), LOG_BYTES, 0).unwrap();
        files.0.syncs_to_failure.store(failing_sync, SeqCst);
        let (log, mut acknowledged) = (store.get_or_create(GROUP), 0);
        while log.write(vec![entry(1, acknowledged, 500)], |_| {}).await.is_ok() {
            acknowledged += 1;
            assert!(acknowledged < failing_sync as u64);
        }
        // The disk works again, but what it lost is unknown.
        assert!(store.get_or_create(GroupId(2)).write(Vec::new(), |_| {}).await.is_err());
        store.close().await;
        assert_eq!(read_all(dir.path()).await, Ok(acknowledged as usize), "sync {failing_sync}");
    }
}

#[tokio::test]
async fn a_sync_that_fails_while_old_files_are_freed_ends_all_writing() {
    let (dir, files) = (tempfile::tempdir().unwrap(), Flaky::default());
    let store = LogStore::open_on(files.clone(), dir.path(), LOG_BYTES, 0).unwrap();
    store.get_or_create(GROUP).write(vec![entry(1, 0, 500)], |_| {}).await.unwrap();
    let busy = store.get_or_create(GroupId(2));
    for index in 0..20 {
        busy.write(vec![entry(1, index, LOG_BYTES as usize / 10)], |_| {}).await.unwrap();
    }
    files.0.syncs_to_failure.store(1, SeqCst);
    assert!(store.reclaim().await.is_err());
    assert!(store.reclaim().await.is_err() && busy.write(Vec::new(), |_| {}).await.is_err());
    store.close().await;
    assert_eq!(read_all(dir.path()).await, Ok(1));
}

#[tokio::test]
async fn a_write_to_a_full_disk_waits_for_room() {
    for full_writes in 1..=4 {
        let (dir, files) = (tempfile::tempdir().unwrap(), Flaky::default());
        let store = LogStore::open_on(files.clone(), dir.path(), LOG_BYTES, 0).unwrap();
        let log = store.get_or_create(GROUP);
        log.write(vec![entry(1, 0, 500)], |_| {}).await.unwrap();
        files.0.full_writes.store(full_writes, SeqCst);
        log.write(vec![entry(1, 1, 500)], |_| {}).await.unwrap();
        store.close().await;
        assert_eq!(read_all(dir.path()).await, Ok(2));
    }
}
