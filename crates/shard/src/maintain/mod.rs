//! Background work, and when it is due. None of it changes an answer, so it may follow the wall clock.
//!
//! There are three lanes: one flushes, one merges runs, and one compacts and builds side indexes. So a flush never waits
//! for a long compaction, and the runs that reads must pass do not pile up during a flush.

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
use crate::turns::{Ticket, Turn};
use crate::{Shard, Source, StorageError};

/// How long a lane rests after finding the disk full, or the system out of something else.
const REST: Duration = Duration::from_secs(2);
/// A memtable is flushed at this age at the latest.
const FLUSH_AGE: Duration = Duration::from_secs(300);
/// Compaction sees only what was flushed, so waste that came later causes a flush, but no more often than this.
const RECLAIM_AGE: Duration = Duration::from_secs(10);
/// A restart replays at most this many memtables' worth of log, however little of it is still visible.
const REPLAY_MEMTABLES: usize = 4;
/// Compaction that keeps up leaves fewer, unless the shard is very large.
const MANY_GENERATIONS: usize = 24;

#[derive(Default)]
pub struct Lane {
    resting_until: Option<Instant>,
    /// When the flush lane first saw something to flush.
    dirty_since: Option<Instant>,
    /// When it first found a flush due, and how long it puts off one that can wait.
    due_since: Option<Instant>,
    delay: Duration,
    /// The compaction lane's place among the shards that wait for a turn.
    ticket: Option<Ticket>,
}

/// What came of looking for one kind of work.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    NothingDue,
    /// Other shards leave no room for it yet.
    Waiting,
    Worked,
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
                false => Ok(false),
            };
            if lane.run(&self.resources.env, step)? {
                return Ok(true);
            }
        }
        if let Some(mut lane) = self.merging.try_lock()
            && lane.run(&self.resources.env, |_| self.merge_runs())?
        {
            return Ok(true);
        }
        // A shard that has been split is about to go.
        let Some(mut lane) = self.compacting.try_lock().filter(|_| !self.view().is_split()) else { return Ok(false) };
        lane.run(&self.resources.env, |lane| {
            Ok(self.rewrite_a_generation(lane)? == Progress::Worked || self.index_a_run()?)
        })
    }

    /// An index that waits for its turn keeps the shard's place, or smaller merges would take it time after time.
    fn rewrite_a_generation(&self, lane: &mut Lane) -> Result<Progress, StorageError> {
        let progress = match self.update_side_indexes(lane) {
            Ok(Progress::NothingDue) => self.compact_once(lane)?,
            Err(StorageError::DiskFull { .. }) if self.compact_once(lane)? == Progress::Worked => Progress::Worked,
            other => other?,
        };
        if let Some(ticket) = lane.ticket.take_if(|_| progress == Progress::NothingDue) {
            self.resources.compactions.leave(ticket);
        }
        Ok(progress)
    }

    /// A turn for a merge or an index build that reads `sources`.
    fn try_turn(&self, lane: &mut Lane, sources: &[Arc<Source>]) -> Option<Turn<'_>> {
        self.resources.compactions.try_take(policy::merge_bytes(sources), &mut lane.ticket, self.resources.env.now())
    }

    /// Whether its work should no longer wait for spare time: memory or the log is short, reads pass many generations, or
    /// they may be waiting for an index.
    pub fn is_behind(&self) -> bool {
        let generations = &self.durable.load().generations;
        let lacks_an_index = || {
            let wanted = self.view().side_indexes();
            generations.iter().any(|generation| generation.lacks_any(&wanted))
        };
        self.is_flush_overdue() || generations.len() > MANY_GENERATIONS || lacks_an_index()
    }

    fn is_flush_overdue(&self) -> bool {
        let (bytes, flush_bytes) = (self.memtable_bytes.load(Ordering::Relaxed), self.resources.settings.flush_bytes);
        self.flush_requested.load(Ordering::Relaxed)
            || bytes > 0 && self.resources.wants_back(bytes)
            || bytes >= flush_bytes + flush_bytes / 2
            || self.replay_bytes.load(Ordering::Relaxed) / REPLAY_MEMTABLES >= flush_bytes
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
        if self.replay_bytes.load(Ordering::Relaxed) == 0 {
            return self.flush_requested.load(Ordering::Relaxed);
        }
        let now = self.resources.env.now();
        let (view, age) = (self.view(), now - *lane.dirty_since.get_or_insert(now));
        let memtable_bytes = self.memtable_bytes.load(Ordering::Relaxed);
        let is_waste = |source: &Arc<Source>| !source.is_run() && policy::is_mostly_waste(source, &view.state);
        let is_due = memtable_bytes >= self.resources.settings.flush_bytes
            || age >= FLUSH_AGE
            || age >= RECLAIM_AGE && self.compacts_by_itself() && view.sources.iter().any(is_waste);
        self.is_flush_overdue() || is_due && now - *lane.due_since.get_or_insert(now) >= lane.delay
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
