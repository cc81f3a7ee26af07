//! The two threads that own `raft-engine`: one writes and syncs, the other reads and frees old files.
//!
//! Invariant: a write is reported done only after its `fdatasync` succeeded. After a failed one the page
//! cache cannot be trusted, so every later write fails too.

use std::fs::File;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use bytes::Bytes;
use lockstep_proto::peer as pb;
use prost::Message;
use protobuf::well_known_types::BytesValue;
use raft_engine::env::FileSystem;
use raft_engine::{Command, LogBatch, MessageExt, ReadableSize};
use tokio::sync::{SetOnce, oneshot};

use super::State;
use super::files::{self, Named, Watermark};
use crate::error::{damaged, storage};
use crate::raft::{self, Entry, wire};
use crate::{Error, GroupId};

const STATE_KEY: &[u8] = b"state";
/// Each batch ends by storing its own number under this key of group 0, for the [`Watermark`].
const BATCH_KEY: &[u8] = b"batch";
/// A batch takes no further write once it is this large.
const GROUP_COMMIT_BYTES: usize = 8 << 20;
const FULL_DISK_PAUSE: Duration = Duration::from_millis(200);

/// An atomic change to one group's log.
pub struct Write {
    pub group: GroupId,
    /// They replace any entries at or after the first one's index.
    pub entries: Vec<Entry>,
    pub purge_before: Option<u64>,
    /// `None` erases the group.
    pub state: Option<State>,
    pub done: Box<dyn FnOnce(io::Result<()>) + Send>,
}

enum ToWriter {
    Write(Write),
    Close(oneshot::Sender<()>),
}

enum ToReader {
    Read { group: GroupId, range: Range<u64>, max_bytes: usize, done: oneshot::Sender<io::Result<Vec<Entry>>> },
    Reclaim(oneshot::Sender<io::Result<Vec<GroupId>>>),
    Close,
}

/// The queues hold only what the proposal budget and the replication windows let in.
pub struct Disk {
    writer: mpsc::Sender<ToWriter>,
    reader: mpsc::Sender<ToReader>,
    closing: Arc<AtomicBool>,
    pub failure: Arc<SetOnce<Error>>,
}

impl Disk {
    pub fn open<F: FileSystem + 'static>(
        file_system: F,
        dir: &Path,
        log_bytes: u64,
    ) -> Result<(Self, Vec<(GroupId, State)>), Error> {
        let engine = Arc::new(Engine::open(file_system, files::prepare(dir)?, log_bytes)?);
        // `raft-engine` syncs its directory when it moves on to another file, but not when it makes its first ones.
        File::open(&engine.dir).and_then(|dir| dir.sync_all()).map_err(|error| storage(&engine.dir, error))?;
        let watermark = Watermark::open(dir)?;
        let batch = engine.inner.get(0, BATCH_KEY).as_deref().map_or(0, leading_number);
        if batch < watermark.get() {
            let newest =
                engine.files.last_scanned().into_iter().find(|path| path.extension() == Some("raftlog".as_ref()));
            let how = format!("it ends at batch {batch}, but {} were synced", watermark.get());
            return Err(engine.files.explain(damaged(newest.as_deref().unwrap_or(&engine.dir), how)));
        }
        let states = engine.states()?;

        let (writer, writes) = mpsc::channel();
        let (reader, reads) = mpsc::channel();
        let (closing, failure) = (Arc::new(AtomicBool::new(false)), Arc::new(SetOnce::new()));
        let no_thread = |error| storage(dir, error);
        // `raft-engine` caches blocks per thread by their place alone, so each engine needs a reader of its own.
        let (reading, failed) = (engine.clone(), failure.clone());
        let reading =
            thread::Builder::new().name("log-reader".into()).spawn(move || reading.serve_reads(reads, &failed));
        let reading = reading.map_err(no_thread)?;
        let writing = Writer { engine, watermark, batch, failure: failure.clone(), closing: closing.clone() };
        let write_until_closed = move || {
            let closed = writing.run(writes);
            reading.join().ok();
            drop(closed);
        };
        thread::Builder::new().name("log-writer".into()).spawn(write_until_closed).map_err(no_thread)?;
        Ok((Self { writer, reader, closing, failure }, states))
    }

    /// Gives the write back if the log is closed.
    pub fn write(&self, write: Write) -> Option<Write> {
        match self.writer.send(ToWriter::Write(write)) {
            Err(mpsc::SendError(ToWriter::Write(write))) => Some(write),
            _ => None,
        }
    }

    /// Reads a prefix of the range: at least one entry, and no more once it has `max_bytes`.
    pub async fn read(&self, group: GroupId, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let (done, result) = oneshot::channel();
        self.reader.send(ToReader::Read { group, range, max_bytes, done }).ok();
        result.await.map_err(|_| closed())?
    }

    pub async fn reclaim(&self) -> io::Result<Vec<GroupId>> {
        let (done, result) = oneshot::channel();
        self.reader.send(ToReader::Reclaim(done)).ok();
        result.await.map_err(|_| closed())?
    }

    pub async fn close(&self) {
        let (done, finished) = oneshot::channel();
        self.closing.store(true, Ordering::Relaxed);
        self.reader.send(ToReader::Close).ok();
        self.writer.send(ToWriter::Close(done)).ok();
        finished.await.ok();
    }
}

pub fn closed() -> io::Error {
    io::Error::other("the log is closed")
}

/// An entry as `raft-engine` holds it: its index in 8 bytes, then a [`pb::Entry`].
struct Record;

impl MessageExt for Record {
    type Entry = BytesValue;

    fn index(record: &BytesValue) -> u64 {
        leading_number(&record.value)
    }
}

impl Record {
    fn encode(entry: &Entry) -> BytesValue {
        let message = wire::put_entry(entry);
        let mut value = Vec::with_capacity(8 + message.encoded_len());
        value.extend(entry.log_id.index.to_le_bytes());
        message.encode(&mut value).expect("a vector takes any bytes");
        BytesValue { value, ..Default::default() }
    }

    fn decode(record: BytesValue) -> Result<Entry, wire::Malformed> {
        let bytes = Bytes::from(record.value);
        wire::get_entry(wire::decode(bytes.slice(bytes.len().min(8)..))?)
    }
}

fn leading_number(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |number| u64::from_le_bytes(*number))
}

/// `raft-engine` panics on a failed sync, and on some kinds of damage.
fn contained<T>(call: impl FnOnce() -> raft_engine::Result<T>) -> raft_engine::Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(io::Error::other(text.unwrap_or("raft-engine panicked")).into())
    })
}

struct Engine<F: FileSystem> {
    inner: raft_engine::Engine<Named<F>>,
    files: Arc<Named<F>>,
    dir: PathBuf,
}

impl<F: FileSystem> Drop for Engine<F> {
    fn drop(&mut self) {
        self.files.close();
    }
}

impl<F: FileSystem> Engine<F> {
    fn open(file_system: F, dir: PathBuf, log_bytes: u64) -> Result<Self, Error> {
        let file_bytes = (log_bytes / 16).clamp(4 << 10, 64 << 20);
        let config = raft_engine::Config {
            dir: dir.to_str().ok_or_else(|| storage(&dir, "the path is not UTF-8"))?.into(),
            // Files are then read in order, and the last one read is the one at fault.
            recovery_threads: 1,
            batch_compression_threshold: ReadableSize(0),
            target_file_size: ReadableSize(file_bytes),
            purge_threshold: ReadableSize(log_bytes.max(file_bytes)),
            ..Default::default()
        };
        let files = Arc::new(Named::new(file_system));
        match contained(|| raft_engine::Engine::open_with_file_system(config, files.clone())) {
            Ok(inner) => Ok(Self { inner, files, dir }),
            Err(error) => {
                let scanned: Vec<_> = files.last_scanned().iter().map(|path| path.display().to_string()).collect();
                // `Other` is a panic.
                let could_be_damage = [io::ErrorKind::Other, io::ErrorKind::UnexpectedEof, io::ErrorKind::InvalidData];
                let is_refusal =
                    matches!(&error, raft_engine::Error::Io(error) if !could_be_damage.contains(&error.kind()));
                if is_refusal || scanned.is_empty() && !matches!(error, raft_engine::Error::Corruption(_)) {
                    return Err(storage(&dir, error));
                }
                let place = if scanned.is_empty() { dir } else { scanned.join(" or ").into() };
                Err(files.explain(damaged(&place, error)))
            }
        }
    }

    fn damaged(&self, how: impl std::fmt::Display) -> Error {
        damaged(self.files.last_read().as_deref().unwrap_or(&self.dir), how)
    }

    fn states(&self) -> Result<Vec<(GroupId, State)>, Error> {
        let mut states = Vec::new();
        for group in self.inner.raft_groups() {
            let Some(bytes) = self.inner.get(group, STATE_KEY) else { continue };
            let state = State::from(wire::decode::<pb::LogState>(bytes.into()).map_err(|error| self.damaged(error))?);
            let needed = state.indexes();
            let first = self.inner.first_index(group).unwrap_or(u64::MAX);
            let last = self.inner.last_index(group).unwrap_or(0);
            if !needed.is_empty() && (first > needed.start || last + 1 < needed.end) {
                let how = format!("a file is missing or cut short: group {group} lacks some of entries {needed:?}");
                return Err(damaged(&self.dir, how));
            }
            states.push((GroupId(group), state));
        }
        Ok(states)
    }

    fn serve_reads(&self, requests: mpsc::Receiver<ToReader>, failure: &SetOnce<Error>) {
        for request in requests {
            match request {
                ToReader::Read { group, range, max_bytes, done } => {
                    done.send(self.read(group, range, max_bytes).map_err(io::Error::other)).ok();
                }
                ToReader::Reclaim(done) => {
                    done.send(self.reclaim(failure).map_err(io::Error::other)).ok();
                }
                ToReader::Close => return,
            }
        }
    }

    /// It rewrites live entries and then deletes their old files, so a failed sync here ends all writing too.
    fn reclaim(&self, failure: &SetOnce<Error>) -> Result<Vec<GroupId>, Error> {
        if let Some(failure) = failure.get() {
            return Err(failure.clone());
        }
        let pinning = contained(|| self.inner.purge_expired_files());
        metrics::gauge!("lockstep_raft_log_bytes").set(self.inner.get_used_size() as f64);
        if let Err(raft_engine::Error::Io(error)) = &pinning
            && error.kind() != io::ErrorKind::StorageFull
        {
            failure.set(storage(&self.dir, format!("cannot rewrite the log: {error}"))).ok();
        }
        Ok(pinning.map_err(|error| storage(&self.dir, error))?.into_iter().map(GroupId).collect())
    }

    fn read(&self, group: GroupId, range: Range<u64>, max_bytes: usize) -> Result<Vec<Entry>, Error> {
        let mut records = Vec::new();
        let (start, end) = (range.start, range.end.min(range.start + raft::BATCH_ENTRIES));
        contained(|| self.inner.fetch_entries_to::<Record>(group.0, start, end, Some(max_bytes), &mut records))
            .map_err(|error| self.damaged(format!("entry {start} of group {group}: {error}")))?;
        if records.is_empty() {
            return Err(self.damaged(format!("entry {start} of group {group} is missing")));
        }
        records.into_iter().map(|record| Record::decode(record).map_err(|error| self.damaged(error))).collect()
    }
}

struct Writer<F: FileSystem> {
    engine: Arc<Engine<F>>,
    watermark: Watermark,
    /// The number of the last batch on disk.
    batch: u64,
    failure: Arc<SetOnce<Error>>,
    closing: Arc<AtomicBool>,
}

impl<F: FileSystem> Writer<F> {
    /// Gives whoever waits for the close.
    fn run(mut self, requests: mpsc::Receiver<ToWriter>) -> Option<oneshot::Sender<()>> {
        let mut closer = None;
        while closer.is_none() {
            let (mut writes, mut bytes) = (Vec::new(), 0);
            for request in std::iter::once(requests.recv().ok()?).chain(requests.try_iter()) {
                match request {
                    ToWriter::Write(write) => {
                        bytes += write.entries.iter().map(raft::weight).sum::<usize>();
                        writes.push(write);
                    }
                    ToWriter::Close(done) => closer = Some(done),
                }
                if bytes >= GROUP_COMMIT_BYTES {
                    break;
                }
            }
            #[cfg(feature = "planted-bugs")]
            if crate::planted("ack-before-fsync") {
                writes.iter_mut().for_each(|write| std::mem::replace(&mut write.done, Box::new(drop))(Ok(())));
                // A kill spares the page cache, so the batch waits here, where a kill loses it as a power cut would.
                thread::sleep(Duration::from_millis(100));
            }
            if !self.failure.initialized()
                && !writes.is_empty()
                && let Err(failure) = self.commit(&writes)
            {
                self.failure.set(failure).ok();
            }
            for write in writes {
                (write.done)(self.failure.get().map_or(Ok(()), |failure| Err(io::Error::other(failure.clone()))));
            }
        }
        closer
    }

    fn commit(&mut self, writes: &[Write]) -> Result<(), Error> {
        let started = Instant::now();
        while let Err(error) = contained(|| self.engine.inner.write(&mut self.encode(writes)?, true)) {
            // A write that found no room has synced nothing, and is safe to repeat.
            let is_full = match &error {
                raft_engine::Error::Io(error) => error.kind() == io::ErrorKind::StorageFull,
                other => matches!(other, raft_engine::Error::TryAgain(_)),
            };
            if !is_full || self.closing.load(Ordering::Relaxed) {
                tracing::error!(%error, "the Raft log cannot be written; this node takes no more writes");
                return Err(storage(&self.engine.dir, format!("cannot write the log: {error}")));
            }
            metrics::counter!("lockstep_raft_log_full_waits_total").increment(1);
            thread::sleep(FULL_DISK_PAUSE);
        }
        self.batch += 1;
        self.watermark.set(self.batch);
        metrics::histogram!("lockstep_raft_fsync_seconds").record(started.elapsed());
        Ok(())
    }

    fn encode(&self, writes: &[Write]) -> raft_engine::Result<LogBatch> {
        let mut batch = LogBatch::with_capacity(2 * writes.len() + 1);
        for Write { group: GroupId(group), entries, purge_before, state, .. } in writes {
            batch.add_entries::<Record>(*group, &entries.iter().map(Record::encode).collect::<Vec<_>>())?;
            if let Some(index) = *purge_before {
                batch.add_command(*group, Command::Compact { index });
            }
            match *state {
                Some(state) => batch.put(*group, STATE_KEY.into(), pb::LogState::from(state).encode_to_vec())?,
                None => batch.add_command(*group, Command::Clean),
            }
        }
        batch.put(0, BATCH_KEY.into(), (self.batch + 1).to_le_bytes().into())?;
        Ok(batch)
    }
}
