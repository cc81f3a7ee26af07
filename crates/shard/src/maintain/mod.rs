//! Background work, and when it is due. None of it changes an answer, so it may follow the wall clock.
//!
//! There are two lanes, so that a flush never waits for a long compaction: one flushes and merges runs, the other
//! compacts and builds side indexes.

mod compact;
mod flush;
mod indexes;
pub mod policy;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use lockstep_env::{Env, Instant};
use lockstep_model::vectors::Form;

use crate::source::Family;
use crate::source::merge::{self, History, Replacement};
use crate::state::State;
use crate::store::dir::Lease;
use crate::store::generation::Generation;
use crate::{Shard, Source, StorageError};

/// How long a lane rests after finding the disk full, or the system out of something else.
const REST: Duration = Duration::from_secs(2);
/// A memtable is flushed at this age at the latest.
const FLUSH_AGE: Duration = Duration::from_secs(300);
/// Compaction sees only what was flushed, so waste that came later causes a flush, but no more often than this.
const RECLAIM_AGE: Duration = Duration::from_secs(10);
/// A restart replays at most this many memtables' worth of log, however little of it is still visible.
const REPLAY_MEMTABLES: usize = 4;

#[derive(Default)]
pub struct Lane {
    resting_until: Option<Instant>,
    /// When the flush lane first saw something to flush.
    dirty_since: Option<Instant>,
    /// When it first found a flush due, and how long it puts off one that can wait.
    due_since: Option<Instant>,
    delay: Duration,
}

impl Lane {
    fn run(
        &mut self,
        env: &Env,
        step: impl FnOnce(&mut Self) -> Result<bool, StorageError>,
    ) -> Result<bool, StorageError> {
        if self.resting_until.is_some_and(|until| env.now() < until) {
            return Ok(false);
        }
        let worked = step(self);
        self.resting_until = matches!(worked, Err(StorageError::DiskFull { .. } | StorageError::Exhausted { .. }))
            .then(|| env.now() + REST);
        worked
    }
}

impl Shard {
    /// Takes one step of whatever work is due and not under way, and tells whether there was one.
    pub fn maintain(&self) -> Result<bool, StorageError> {
        if self.proceed().is_err() || self.view().is_dropped() {
            return Ok(false);
        }
        if let Some(mut lane) = self.flushing.try_lock() {
            let step = |lane: &mut Lane| match self.is_flush_due(lane) {
                true => self.flush_in(lane).map(|()| true),
                false => self.merge_runs(),
            };
            if lane.run(&self.resources.env, step)? {
                return Ok(true);
            }
        }
        // A shard that has been split is about to go.
        let Some(mut lane) = self.compacting.try_lock().filter(|_| !self.view().is_split()) else { return Ok(false) };
        lane.run(&self.resources.env, |_| match self.update_side_indexes() {
            Ok(worked) => Ok(worked || self.compact_once()? || self.index_a_run()?),
            Err(StorageError::DiskFull { .. }) if self.compact_once()? => Ok(true),
            Err(error) => Err(error),
        })
    }

    /// Whether [`Shard::make_room`] would wait for a flush.
    pub fn needs_room(&self) -> bool {
        self.resources.is_overdrawn_by(self.memtable_bytes.load(Ordering::Relaxed))
    }

    /// Flushes if the node's memtables are far over their budget, and this is among the larger.
    pub fn make_room(&self) -> Result<(), StorageError> {
        let flush = |lane: &mut Lane| if self.needs_room() { self.flush_in(lane).map(|()| true) } else { Ok(false) };
        self.flushing.lock().run(&self.resources.env, flush).map(drop)
    }

    /// Asks [`Shard::maintain`] to make everything that is applied durable.
    pub fn request_flush(&self) {
        self.flush_requested.store(true, Ordering::Relaxed);
    }

    /// Replicas find a flush due at the same entry. With different delays they take turns at it, and at the
    /// compactions that follow, so that a majority is never busy at once.
    pub fn delay_flushes(&self, delay: Duration) {
        self.flushing.lock().delay = delay;
    }

    /// Starts no compaction, and builds no index, for this long.
    pub fn put_off_compaction(&self, delay: Duration) {
        self.compacting.lock().resting_until = Some(self.resources.env.now() + delay);
    }

    fn is_flush_due(&self, lane: &mut Lane) -> bool {
        let replay_bytes = self.writer.lock().replay_bytes;
        if self.flush_requested.load(Ordering::Relaxed) {
            return true;
        }
        if replay_bytes == 0 {
            return false;
        }
        let now = self.resources.env.now();
        let (view, age) = (self.view(), now - *lane.dirty_since.get_or_insert(now));
        let memtable_bytes = self.memtable_bytes.load(Ordering::Relaxed);
        let is_waste = |source: &Arc<Source>| !source.is_run() && policy::is_mostly_waste(source, &view.state);
        let flush_bytes = self.resources.settings.flush_bytes;
        let cannot_wait = memtable_bytes > 0 && self.resources.wants_back(memtable_bytes)
            || memtable_bytes >= flush_bytes + flush_bytes / 2
            || replay_bytes / REPLAY_MEMTABLES >= flush_bytes;
        let is_due = memtable_bytes >= flush_bytes
            || age >= FLUSH_AGE
            || age >= RECLAIM_AGE && self.compacts_by_itself() && view.sources.iter().any(is_waste);
        cannot_wait || is_due && now - *lane.due_since.get_or_insert(now) >= lane.delay
    }

    fn compacts_by_itself(&self) -> bool {
        self.view().table().is_some_and(|table| table.auto_compact)
    }

    /// Merges sources of one family into generations, as of `state`, each with all its side indexes.
    fn write_generations<'a>(
        &self,
        lease: &mut Lease,
        inputs: &'a [Arc<Source>],
        state: &State,
    ) -> Result<(Replacement<'a>, Vec<Generation>), StorageError> {
        let (mut replacement, mut generations) = (Replacement::new(inputs), Vec::new());
        let form = Form::stored_at(state.table.as_ref().map(|table| table.level).unwrap_or_default());
        for selection in merge::select(inputs, state, History::Apart)? {
            let mut generation =
                Generation::write(lease, &selection, form, self.resources.settings.block_rows, || self.proceed())?;
            let source = generation.source.clone();
            let wanted = if source.family == Family::Rows { self.view().side_indexes() } else { Vec::new() };
            for index in wanted {
                self.proceed()?;
                match selection.merge_side(&*index, &source)? {
                    Some(bytes) => generation.write_side(lease, index.side_key(), &bytes)?,
                    None => generation.build_side(lease, &*index)?,
                }
            }
            replacement.push(selection, source);
            generations.push(generation);
        }
        Ok((replacement, generations))
    }
}
