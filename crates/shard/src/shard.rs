//! The handle on one replica's storage. Every method may be called from any thread, and may block.
//!
//! Reads take no lock. The others are taken in this order: `compacting`, `flushing`, `merging`, `committing`, `writer`. Only
//! `writer` is shared with apply, and background work holds it just long enough to swap sources.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use bytes::Bytes;
use lockstep_model::Applied;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::apply::Writer;
use crate::apply::requests::Requests;
use crate::maintain::{Lane, policy};
use crate::source::Family;
use crate::store::dir::{Dir, Lease};
use crate::store::file::Folder;
use crate::store::{CommitError, Durable};
use crate::{Checkpoint, Halt, Resources, Restore, StorageError, View};

/// A place in the log, stored with the state that the shard had there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub index: u64,
    /// Opaque to the shard.
    pub bytes: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// Visible rows.
    pub rows: u64,
    /// Stored rows that are no longer visible.
    pub hidden_rows: u64,
    pub generations: u64,
    /// On disk.
    pub bytes: u64,
    /// About what the visible rows take, with their indexes where they are on disk.
    #[serde(default)]
    pub visible_bytes: u64,
    pub memtable_bytes: u64,
    /// The bytes of the generations that are due for compaction.
    pub compaction_debt: u64,
    /// Side indexes that generations still lack.
    pub pending_index_builds: u64,
    /// The last log entry that a restart would not replay.
    pub durable_index: u64,
}

pub struct Shard {
    pub(crate) dir: Arc<Dir>,
    pub(crate) resources: Arc<Resources>,
    view: ArcSwap<View>,
    pub(crate) durable: ArcSwap<Durable>,
    /// Held by whatever replaces or adds to generations.
    pub(crate) compacting: Mutex<Lane>,
    /// Held by whatever turns runs into generations.
    pub(crate) flushing: Mutex<Lane>,
    /// Held by whatever merges runs in the background.
    pub(crate) merging: Mutex<Lane>,
    /// Held from reading the manifest until its successor is in use.
    pub(crate) committing: Mutex<()>,
    pub(crate) writer: Mutex<Writer>,
    /// What this shard has charged to the node's budget.
    pub(crate) memtable_bytes: AtomicUsize,
    /// The writer's, for those who must not wait for its lock.
    pub(crate) replay_bytes: AtomicUsize,
    pub(crate) flush_requested: AtomicBool,
    /// How many callers want background work to stop.
    interrupts: AtomicUsize,
}

impl Shard {
    /// Opens the shard in `dir`, in the state of its last flush, or creates an empty one. Nothing else may use `dir`.
    pub fn open(dir: &Path, resources: Arc<Resources>) -> Result<Self, StorageError> {
        let dir = Dir::new(resources.env.clone(), dir);
        let durable = Durable::open_or_create(&dir)?;
        let writer = writer_at(&durable, &dir, &resources);
        Ok(Self {
            dir,
            resources,
            view: ArcSwap::new(writer.view()),
            durable: ArcSwap::from_pointee(durable),
            compacting: Mutex::default(),
            flushing: Mutex::default(),
            merging: Mutex::default(),
            committing: Mutex::default(),
            writer: Mutex::new(writer),
            memtable_bytes: AtomicUsize::new(0),
            replay_bytes: AtomicUsize::new(0),
            flush_requested: AtomicBool::new(false),
            interrupts: AtomicUsize::new(0),
        })
    }

    /// Opens `dir`, which holds a checkpoint's files or a closed shard, as the start of a new log. Rows, versions and
    /// lasting tombstones stay; history, snapshots and remembered requests do not.
    pub fn restore(dir: &Path, resources: Arc<Resources>, restore: Restore) -> Result<Self, StorageError> {
        Durable::restore(&Dir::new(resources.env.clone(), dir), restore)?;
        Self::open(dir, resources)
    }

    /// The shard as of the last applied batch.
    pub fn view(&self) -> Arc<View> {
        self.view.load_full()
    }

    /// The mark of the state that would survive a power loss. Never blocks.
    pub fn durable(&self) -> Option<Mark> {
        self.durable.load().mark.clone()
    }

    /// Applies entries by ascending log index, and makes them visible together. An entry without bytes only moves
    /// the position, and has no outcome. `mark` is that of the last.
    pub fn apply(
        &self,
        entries: impl IntoIterator<Item = (u64, Option<Bytes>)>,
        mark: Mark,
    ) -> Result<Vec<Option<Applied>>, Halt> {
        let mut writer = self.writer.lock();
        // Set meanwhile, so that a panic leaves the shard halted too.
        if let Some(halt) = writer.halted.replace(Halt(StorageError::Interrupted)) {
            return Err(writer.halted.insert(halt).clone());
        }
        let earlier = writer.state.position;
        let outcomes = writer.apply(entries.into_iter()).map_err(Halt);
        writer.halted = outcomes.as_ref().err().cloned();
        if outcomes.is_ok() {
            (writer.mark, writer.applied_at) = (Some(mark), self.resources.env.now());
            self.publish(&writer);
            drop(writer);
            crate::search::vector::keep_up(&self.view(), earlier);
        }
        outcomes
    }

    /// Flushes, and gives the durable state.
    pub fn checkpoint(&self) -> Result<Checkpoint, StorageError> {
        self.flush()?;
        let (durable, lease) = self.lease_durable();
        durable.checkpoint(lease)
    }

    /// Replaces the whole shard, halted or not, by the checkpoint in `from`, whose synced files it moves away.
    /// A crash leaves the old shard or the new one.
    pub fn install(&self, from: &Path) -> Result<(), StorageError> {
        let incoming = Durable::verified(Folder { path: from, ..self.dir.folder() })?;
        self.interrupts.fetch_add(1, Ordering::Relaxed);
        let _locks = (self.compacting.lock(), self.flushing.lock(), self.merging.lock(), self.committing.lock());
        self.interrupts.fetch_sub(1, Ordering::Relaxed);
        self.proceed()?;

        let mut lease = self.dir.lease();
        let durable = incoming.move_in(from, &mut lease)?;
        let fresh = writer_at(&durable, &self.dir, &self.resources);
        self.commit(durable)?;
        let mut writer = self.writer.lock();
        *writer = fresh;
        self.publish(&writer);
        Ok(())
    }

    /// Reads every stored page and checks it.
    pub fn scrub(&self) -> Result<(), StorageError> {
        let (durable, _lease) = self.lease_durable();
        durable.scrub(self.dir.folder(), || self.proceed())
    }

    pub fn stats(&self) -> Stats {
        let (view, durable) = (self.view(), self.durable.load());
        let mut stats = Stats {
            bytes: durable.files().map(|file| file.bytes).sum(),
            memtable_bytes: self.memtable_bytes(),
            compaction_debt: policy::debt(&durable, self.resources.settings.generation_bytes) as u64,
            durable_index: durable.mark.as_ref().map_or(0, |mark| mark.index),
            ..Stats::default()
        };
        let wanted = view.side_indexes();
        for source in view.sources.iter().filter(|source| source.family == Family::Rows) {
            let hidden = source.hides.counts(view.position()).hidden;
            stats.rows += (source.rows() - hidden) as u64;
            stats.hidden_rows += hidden as u64;
            let stored = durable.generations.iter().find(|generation| generation.source.id() == source.id());
            let bytes = stored.map_or(source.bytes() as u64, |it| it.files.entries().map(|file| file.bytes).sum());
            stats.visible_bytes += bytes / source.rows() as u64 * (source.rows() - hidden) as u64;
            if !source.is_run() {
                stats.generations += 1;
                let missing = wanted.iter().filter(|index| !source.sides.has(index.side_key()));
                stats.pending_index_builds += missing.count() as u64;
            }
        }
        stats
    }

    /// Whether it applies nothing more until it is opened again.
    pub fn has_halted(&self) -> bool {
        self.writer.lock().halted.is_some()
    }

    pub fn memtable_bytes(&self) -> u64 {
        self.memtable_bytes.load(Ordering::Relaxed) as u64
    }

    /// Stops background work and waits for it. The directory is left alone from then on, and may be removed or
    /// opened again. Nothing is flushed; views stay readable.
    pub fn close(&self) {
        self.interrupts.fetch_add(1, Ordering::Relaxed);
        let _locks = (self.compacting.lock(), self.flushing.lock(), self.merging.lock(), self.committing.lock());
        self.dir.freeze();
        self.writer.lock().halted.get_or_insert(Halt(StorageError::Interrupted));
        self.resources.resize_memtable(self.memtable_bytes.swap(0, Ordering::Relaxed), 0);
    }

    /// Fails once the shard is closing or being replaced. Background work asks this between its steps.
    pub fn proceed(&self) -> Result<(), StorageError> {
        if self.interrupts.load(Ordering::Relaxed) > 0 { Err(StorageError::Interrupted) } else { Ok(()) }
    }

    /// Shows readers what `writer` holds, unless it has halted halfway through a batch.
    pub(crate) fn publish(&self, writer: &Writer) {
        if writer.halted.is_none() {
            self.view.store(writer.view());
            self.replay_bytes.store(writer.replay_bytes, Ordering::Relaxed);
            let bytes = writer.memtable_bytes();
            self.resources.resize_memtable(self.memtable_bytes.swap(bytes, Ordering::Relaxed), bytes);
        }
    }

    /// Replaces the manifest. The caller holds `committing`.
    pub(crate) fn commit(&self, durable: Durable) -> Result<(), StorageError> {
        match durable.commit(&self.dir) {
            Ok(()) => {
                self.durable.store(Arc::new(durable));
                Ok(())
            }
            Err(CommitError::Before(error)) => Err(error),
            Err(CommitError::InDoubt(error)) => {
                self.writer.lock().halted = Some(Halt(error.clone()));
                Err(error)
            }
        }
    }

    pub(crate) fn lease_durable(&self) -> (Arc<Durable>, Lease) {
        let _committing = self.committing.lock();
        let durable = self.durable.load_full();
        let lease = durable.lease_files(&self.dir);
        (durable, lease)
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.close();
    }
}

fn writer_at(durable: &Durable, dir: &Arc<Dir>, resources: &Arc<Resources>) -> Writer {
    let mut requests = Requests::default();
    requests.set_buckets(durable.buckets());
    Writer {
        state: durable.state.clone(),
        sources: durable.generations.iter().map(|generation| generation.source.clone()).collect(),
        requests,
        mark: durable.mark.clone(),
        claimed: Vec::new(),
        replay_bytes: 0,
        applied_at: resources.env.now(),
        halted: None,
        resources: resources.clone(),
        dir: dir.clone(),
    }
}
