//! A loss of power at every step of appends, truncations, purges, rewrites and erasures.
//!
//! One run is watched. Before each change to a file, the directory is copied as a restart could find it, with each
//! file's unsynced writes dropped or torn. Every copy must hold the log as it was before or after the write in flight.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use openraft::RaftLogReader;
use openraft::storage::RaftLogStorage;
use parking_lot::Mutex;
use raft_engine::env::{DefaultFileSystem, FileSystem, Handle, Permission, WriteExt};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{LEADER, entry};
use crate::GroupId;
use crate::log::LogStore;
use crate::raft::{Entry, LeaderId, Vote};

const SMALL_LOG_BYTES: u64 = 12 << 10;

/// Each group's vote and entries.
type Contents = BTreeMap<GroupId, (Option<Vote>, Vec<Entry>)>;
type RealFile = <DefaultFileSystem as FileSystem>::Handle;

#[derive(Clone, Default)]
struct Watched(Arc<Mutex<Disk>>);

#[derive(Default)]
struct Disk {
    names: BTreeMap<PathBuf, usize>,
    files: Vec<Stored>,
    /// What a restart could have found, since the last were taken.
    losses: Vec<BTreeMap<PathBuf, Vec<u8>>>,
    steps: BTreeSet<&'static str>,
}

#[derive(Default)]
struct Stored {
    synced: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
}

struct WatchedFile {
    disk: Watched,
    number: usize,
    inner: Arc<RealFile>,
}

struct WatchedWriter(Arc<WatchedFile>, usize);

impl Stored {
    /// With the leading `share` of each unsynced write.
    fn content(&self, share: f64) -> Vec<u8> {
        let mut content = self.synced.clone();
        for (offset, bytes) in &self.unsynced {
            let kept = &bytes[..(bytes.len() as f64 * share) as usize];
            if !kept.is_empty() {
                content.resize(content.len().max(offset + kept.len()), 0);
                content[*offset..][..kept.len()].copy_from_slice(kept);
            }
        }
        content
    }
}

impl Watched {
    fn step<T>(&self, step: &'static str, change: impl FnOnce(&mut Disk) -> T) -> T {
        let disk = &mut *self.0.lock();
        for share in [0.0, StdRng::seed_from_u64(disk.losses.len() as u64 + disk.files.len() as u64).random()] {
            let loss = disk.names.iter().map(|(path, &file)| (path.clone(), disk.files[file].content(share))).collect();
            if !disk.losses.contains(&loss) {
                disk.losses.push(loss);
            }
        }
        disk.steps.insert(step);
        change(disk)
    }

    fn wrap(&self, path: &Path, inner: RealFile) -> WatchedFile {
        WatchedFile { disk: self.clone(), number: self.0.lock().names[path], inner: Arc::new(inner) }
    }
}

impl FileSystem for Watched {
    type Handle = WatchedFile;
    type Reader = <DefaultFileSystem as FileSystem>::Reader;
    type Writer = WatchedWriter;

    fn create<P: AsRef<Path>>(&self, path: P) -> io::Result<WatchedFile> {
        self.step("create", |disk| {
            disk.names.insert(path.as_ref().into(), disk.files.len());
            disk.files.push(Stored::default());
        });
        Ok(self.wrap(path.as_ref(), DefaultFileSystem.create(&path)?))
    }

    fn open<P: AsRef<Path>>(&self, path: P, permission: Permission) -> io::Result<WatchedFile> {
        Ok(self.wrap(path.as_ref(), DefaultFileSystem.open(&path, permission)?))
    }

    fn delete<P: AsRef<Path>>(&self, path: P) -> io::Result<()> {
        self.step("delete", |disk| disk.names.remove(path.as_ref()));
        DefaultFileSystem.delete(path)
    }

    fn rename<P: AsRef<Path>>(&self, from: P, to: P) -> io::Result<()> {
        self.step("rename", |disk| {
            let file = disk.names.remove(from.as_ref()).unwrap();
            disk.names.insert(to.as_ref().into(), file)
        });
        DefaultFileSystem.rename(from, to)
    }

    fn new_reader(&self, handle: Arc<WatchedFile>) -> io::Result<Self::Reader> {
        DefaultFileSystem.new_reader(handle.inner.clone())
    }

    fn new_writer(&self, handle: Arc<WatchedFile>) -> io::Result<WatchedWriter> {
        Ok(WatchedWriter(handle, 0))
    }
}

impl Handle for WatchedFile {
    fn truncate(&self, length: usize) -> io::Result<()> {
        self.disk.step("truncate", |disk| disk.files[self.number].synced.truncate(length));
        self.inner.truncate(length)
    }

    fn file_size(&self) -> io::Result<usize> {
        self.inner.file_size()
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.step("sync", |disk| {
            let file = &mut disk.files[self.number];
            *file = Stored { synced: file.content(1.0), unsynced: Vec::new() };
        });
        Ok(())
    }
}

impl Write for WatchedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self(file, offset) = self;
        file.disk.step("write", |disk| disk.files[file.number].unsynced.push((*offset, bytes.into())));
        file.inner.write(*offset, bytes)?;
        *offset += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for WatchedWriter {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(offset) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.1 = offset as usize;
        Ok(offset)
    }
}

impl WriteExt for WatchedWriter {
    fn truncate(&mut self, length: usize) -> io::Result<()> {
        self.1 = length;
        self.0.truncate(length)
    }

    fn allocate(&mut self, _: usize, _: usize) -> io::Result<()> {
        Ok(())
    }
}

async fn contents(store: &LogStore) -> Contents {
    let mut contents = Contents::new();
    for id in store.groups() {
        let mut log = store.get_or_create(id);
        contents.insert(id, (log.state().vote, log.try_get_log_entries(..).await.unwrap()));
    }
    contents
}

/// One write, acknowledged. Group 1 is busy and purges; 2 is idle, so its entries are rewritten; 3 comes and goes.
async fn write(store: &LogStore, step: u64) {
    let id = GroupId(if step < 2 { 2 } else { [1, 1, 3, 1, 1][step as usize % 5] });
    let mut log = store.get_or_create(id);
    let (held, term) = (log.try_get_log_entries(..).await.unwrap(), step + 1);
    let last_but_one = held.iter().nth_back(1).map(|entry| entry.log_id);
    match (step % 15, last_but_one) {
        (12, _) => store.remove(id).await.unwrap(),
        (3, _) => {
            log.save_vote(&Vote { leader_id: LeaderId { term, node_id: LEADER }, committed: false }).await.unwrap()
        }
        (6, Some(kept)) => log.truncate_after(Some(kept)).await.unwrap(),
        (10, Some(purged)) => {
            log.purge(purged).await.unwrap();
            log.write(Vec::new(), |_| {}).await.unwrap();
        }
        _ => log.write(vec![entry(term, log.state().indexes().end, 1000)], |_| {}).await.unwrap(),
    }
}

#[tokio::test]
async fn a_power_loss_at_any_step_keeps_every_acknowledged_write() {
    let (dir, files) = (tempfile::tempdir().unwrap(), Watched::default());
    let store = LogStore::open_on(files.clone(), dir.path(), SMALL_LOG_BYTES, 0).unwrap();
    let mut before = Contents::new();
    for step in 0..45 {
        let watermark = fs::read(dir.path().join("synced")).unwrap();
        write(&store, step).await;
        let after = contents(&store).await;
        store.reclaim().await.unwrap();

        let losses = std::mem::take(&mut files.0.lock().losses);
        for (number, loss) in losses.into_iter().enumerate() {
            let left = tempfile::tempdir().unwrap();
            fs::create_dir(left.path().join("log")).unwrap();
            fs::copy(dir.path().join("format"), left.path().join("format")).unwrap();
            fs::write(left.path().join("synced"), &watermark).unwrap();
            for (path, bytes) in loss {
                fs::write(left.path().join("log").join(path.file_name().unwrap()), bytes).unwrap();
            }
            let survivor = LogStore::open_on(DefaultFileSystem, left.path(), SMALL_LOG_BYTES, 0);
            let survivor = survivor.unwrap_or_else(|error| panic!("step {step}, loss {number}: {error}"));
            let found = contents(&survivor).await;
            assert!(found == before || found == after, "step {step}, loss {number}");
            survivor.get_or_create(GroupId(9)).write(vec![entry(1, 0, 10)], |_| {}).await.unwrap();
            survivor.close().await;
        }
        before = after;
    }
    let disk = files.0.lock();
    assert!(disk.steps.contains("rename") || disk.steps.contains("delete"), "no file was freed: {:?}", disk.steps);
    let was_rewritten = |(path, &file): (&PathBuf, &usize)| {
        let used = disk.files[file].synced.iter().filter(|&&byte| byte != 0).count();
        path.extension().is_some_and(|kind| kind == "rewrite") && used > 2000
    };
    assert!(disk.names.iter().any(was_rewritten));
}
