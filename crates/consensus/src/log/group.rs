//! One group's log: its state and its tail in memory, and the rest on disk.
//!
//! Invariant: the tail ends at the last entry, and an entry leaves it only once it is on disk.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use lockstep_model::Incarnation;
use lockstep_proto::peer as pb;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::disk::closed;
use super::engine::Change;
use super::{StoreCore, take_batch};
use crate::GroupId;
use crate::raft::{BATCH_BYTES, Entry, LogId, MachineHandle, Types, Vote, weight, wire};

/// Stored with every write. `raft-engine` cannot truncate, so `last` says where the log ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogMeta {
    /// Of the replica whose log this is.
    pub incarnation: Incarnation,
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
    /// Where the log last began from empty.
    first: u64,
    pub last: Option<LogId>,
    pub committed: Option<LogId>,
}

impl LogMeta {
    pub fn empty(incarnation: Incarnation) -> Self {
        Self { incarnation, ..Self::default() }
    }

    pub fn indexes(&self) -> Range<u64> {
        self.purged.next_index().max(self.first)..self.last.next_index()
    }
}

impl From<pb::LogState> for LogMeta {
    fn from(state: pb::LogState) -> Self {
        let [purged, last, committed] = [state.purged, state.last, state.committed].map(|id| id.map(wire::get_id));
        let (incarnation, vote) = (Incarnation(state.incarnation), state.vote.map(wire::get_vote));
        Self { incarnation, vote, first: state.first, purged, last, committed }
    }
}

impl From<LogMeta> for pb::LogState {
    fn from(state: LogMeta) -> Self {
        let [purged, last, committed] = [state.purged, state.last, state.committed].map(|id| id.map(wire::put_id));
        let (incarnation, vote) = (state.incarnation.0, state.vote.map(wire::put_vote));
        Self { incarnation, vote, first: state.first, purged, last, committed }
    }
}

#[derive(Clone)]
pub struct GroupLog(Arc<GroupLogCore>);

struct GroupLogCore {
    id: GroupId,
    shared: Arc<StoreCore>,
    memory: Mutex<Volatile>,
}

#[derive(Default)]
struct Volatile {
    /// As of the last write submitted, but for `committed`, which waits for the next.
    state: LogMeta,
    commit_is_saved: bool,
    /// The highest commit that this replica has acted on or told anyone of.
    announced: Option<LogId>,
    /// Each entry with the number of the write that carries it.
    tail: VecDeque<(u64, Entry)>,
    submitted: u64,
    synced: u64,
    /// Counts truncations and purges, which may pull entries from under a read.
    cuts: u64,
    /// The group's place on disk may now be its next incarnation's, which a handle that lingers must not touch.
    is_erased: bool,
    /// The machine that this log feeds, while its group runs.
    machine: Weak<MachineHandle>,
}

impl GroupLogCore {
    /// Drops entries from the front of the tail while they pass the test.
    fn evict(&self, memory: &mut Volatile, mut is_unwanted: impl FnMut(u64, &Entry) -> bool) {
        while let Some((_, entry)) = memory.tail.pop_front_if(|(write, entry)| is_unwanted(*write, entry)) {
            self.shared.cached_bytes.fetch_sub(weight(&entry), Ordering::Relaxed);
        }
    }
}

impl GroupLog {
    pub(super) fn new(id: GroupId, shared: Arc<StoreCore>, state: LogMeta) -> Self {
        let memory = Mutex::new(Volatile { state, commit_is_saved: true, ..Volatile::default() });
        Self(Arc::new(GroupLogCore { id, shared, memory }))
    }

    /// Lets each purge be checked against the machine's durable mark.
    pub fn attach(&self, machine: &Arc<MachineHandle>) {
        self.0.memory.lock().machine = Arc::downgrade(machine);
    }

    /// A vote shows here before it is acted on, which is what lets a read trust it.
    pub fn state(&self) -> LogMeta {
        self.0.memory.lock().state
    }

    /// No replica has applied past this on this one's word.
    pub fn committed(&self) -> Option<LogId> {
        let memory = self.0.memory.lock();
        memory.announced.max(memory.state.committed).max(memory.state.purged)
    }

    pub fn note_committed(&self, committed: Option<LogId>) {
        let mut memory = self.0.memory.lock();
        memory.announced = memory.announced.max(committed);
    }

    /// Frees the memory of the entries up to `index` that are on disk.
    pub fn evict_through(&self, index: u64) {
        let mut memory = self.0.memory.lock();
        let synced = memory.synced;
        self.0.evict(&mut memory, |write, entry| write <= synced && entry.log_id.index <= index);
        if memory.tail.is_empty() {
            memory.tail.shrink_to_fit();
        }
    }

    /// Writes the commit index if no append has carried it, so that a restart can replay without a leader.
    pub fn save_commit_soon(&self) {
        if !self.0.memory.lock().commit_is_saved {
            self.submit(Vec::new(), |_| {}, |_| {});
        }
    }

    /// Appends, changes the state, and waits until both, and all before them, are on disk.
    pub async fn write(&self, entries: Vec<Entry>, change: impl FnOnce(&mut LogMeta)) -> io::Result<()> {
        let (done, result) = oneshot::channel();
        self.submit(entries, change, |outcome| drop(done.send(outcome)));
        result.await.map_err(|_| closed())?
    }

    /// Purges through a committed entry, if it can tell without a read that it holds that entry. It may be damaged.
    pub async fn purge_unread(&self, committed: LogId) -> io::Result<()> {
        let purge = |state: &mut LogMeta| {
            let holds_later = |id: &LogId| id.index >= committed.index;
            let last_is_of_its_term =
                state.last.filter(holds_later).is_some_and(|id| id.leader_id == committed.leader_id);
            if last_is_of_its_term || state.committed.min(state.last).filter(holds_later).is_some() {
                state.purged = state.purged.max(Some(committed));
            }
        };
        self.write(Vec::new(), purge).await
    }

    pub(super) async fn erase(&self) -> io::Result<()> {
        {
            let mut memory = self.0.memory.lock();
            (memory.is_erased, memory.cuts) = (true, memory.cuts + 1);
            self.0.evict(&mut memory, |_, _| true);
        }
        let (done, result) = oneshot::channel();
        let done = Box::new(|outcome| drop(done.send(outcome)));
        self.0
            .shared
            .disk
            .write(Change { group: self.0.id, entries: Vec::new(), purge_before: None, state: None }, done);
        result.await.map_err(|_| closed())?
    }

    pub(super) fn submit(
        &self,
        entries: Vec<Entry>,
        change: impl FnOnce(&mut LogMeta),
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        let GroupLogCore { id, shared, memory } = &*self.0;
        let mut memory = memory.lock();
        if memory.is_erased {
            drop(memory);
            return done(Err(closed()));
        }
        let before = memory.state;
        change(&mut memory.state);
        assert!(
            memory.state.vote >= before.vote,
            "group {id}: the vote goes back from {before:?} to {:?}",
            memory.state
        );
        assert!(memory.state.purged >= before.purged, "group {id}: purged entries come back after {before:?}");
        memory.commit_is_saved = true;
        memory.submitted += 1;
        let (number, kept) = (memory.submitted, memory.state.indexes());

        let end = entries.first().map_or(kept.end, |first| first.log_id.index);
        while let Some((_, entry)) = memory.tail.pop_back_if(|(_, entry)| entry.log_id.index >= end) {
            shared.cached_bytes.fetch_sub(weight(&entry), Ordering::Relaxed);
        }
        self.0.evict(&mut memory, |_, entry| entry.log_id.index < kept.start);
        let purge_before = (memory.state.purged != before.purged).then_some(kept.start);
        memory.cuts += u64::from(purge_before.is_some() || end < before.indexes().end);
        if let Some(last) = entries.last() {
            if kept.is_empty() {
                memory.state.first = end;
            }
            memory.state.last = Some(last.log_id);
            shared.cached_bytes.fetch_add(entries.iter().map(weight).sum(), Ordering::Relaxed);
            memory.tail.extend(entries.iter().map(|entry| (number, entry.clone())));
        }

        let log = self.0.clone();
        let done = Box::new(move |outcome: io::Result<()>| {
            if outcome.is_ok() {
                let mut memory = log.memory.lock();
                memory.synced = number;
                log.evict(&mut memory, |write, _| write <= number && log.shared.cache_is_full());
            }
            done(outcome);
        });
        // Queued under the lock, so that states reach the disk in the order in which they arose.
        let refused = shared.disk.write(Change { group: *id, entries, purge_before, state: Some(memory.state) }, done);
        drop(memory);
        if let Some(done) = refused {
            done(Err(closed()));
        }
    }

    /// The entries of a range, if all are in memory.
    pub fn cached(&self, range: Range<u64>) -> Option<Vec<Entry>> {
        let tail = &self.0.memory.lock().tail;
        let start = range.start.checked_sub(tail.front()?.1.log_id.index)? as usize;
        let end = start + (range.end - range.start) as usize;
        (end <= tail.len()).then(|| tail.range(start..end).map(|(_, entry)| entry.clone()).collect())
    }

    /// Reads a batch from the start of the range. It is empty only if the log does not hold that entry.
    pub async fn read_batch(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        loop {
            let (on_disk, cuts) = {
                let memory = self.0.memory.lock();
                let held = memory.state.indexes();
                if memory.is_erased || range.is_empty() || !held.contains(&range.start) {
                    return Ok(Vec::new());
                }
                let tail_start = memory.tail.front().map_or(held.end, |(_, entry)| entry.log_id.index);
                if range.start >= tail_start {
                    let wanted = memory.tail.iter().skip((range.start - tail_start) as usize).map(|(_, entry)| entry);
                    return Ok(take_batch(wanted, range.end, max_bytes));
                }
                (range.start..range.end.min(tail_start), memory.cuts)
            };
            let entries = self.0.shared.disk.read(self.0.id, on_disk, max_bytes).await;
            if self.0.memory.lock().cuts == cuts {
                return entries;
            }
        }
    }

    /// The part of the range that the log holds, a batch at a time.
    fn stream(&self, bounds: impl RangeBounds<u64>) -> stream::BoxStream<'static, io::Result<Entry>> {
        let start = match bounds.start_bound() {
            Bound::Included(&index) => index,
            Bound::Excluded(&index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match bounds.end_bound() {
            Bound::Included(&index) => index.saturating_add(1),
            Bound::Excluded(&index) => index,
            Bound::Unbounded => u64::MAX,
        };
        let start = start.max(self.state().indexes().start);
        let batches = stream::try_unfold((self.clone(), start), move |(log, start)| async move {
            let batch = log.read_batch(start..end, BATCH_BYTES).await?;
            let next = batch.last().map(|entry| entry.log_id.index + 1);
            io::Result::Ok(next.map(|next| (stream::iter(batch).map(Ok), (log, next))))
        });
        batches.try_flatten().boxed()
    }
}

impl RaftLogReader<Types> for GroupLog {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.stream(range).try_collect().await
    }

    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.stream(range)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read_batch(start..end, BATCH_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.state().vote)
    }
}

impl RaftLogStorage<Types> for GroupLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.state();
        Ok(LogState { last_purged_log_id: state.purged, last_log_id: state.last })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.write(Vec::new(), |state| state.vote = Some(*vote)).await
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        let mut memory = self.0.memory.lock();
        assert!(committed.index() >= memory.state.committed.index(), "group {}: the commit index goes back", self.0.id);
        memory.state.committed = committed;
        memory.commit_is_saved = false;
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.state().committed)
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let entries: Vec<Entry> = entries.into_iter().collect();
        let next = self.state().last.next_index();
        let is_consecutive = entries.iter().zip(next..).all(|(entry, index)| entry.log_id.index == index);
        assert!(is_consecutive, "group {}: an append does not go on from entry {next}", self.0.id);
        self.submit(entries, |_| {}, |outcome| callback.io_completed(outcome));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let truncate = |state: &mut LogMeta| {
            let (id, committed) = (self.0.id, state.committed);
            assert!(last.index() >= committed.index(), "group {id}: a truncation drops committed entry {committed:?}");
            if last.next_index() < state.last.next_index() {
                state.last = last.max(state.purged);
            }
        };
        self.write(Vec::new(), truncate).await
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        let machine = self.0.memory.lock().machine.upgrade();
        if let Some(durable) = machine.and_then(|machine| machine.peek(|it| it.durable().map_or(0, |mark| mark.index)))
        {
            assert!(
                through.index <= durable,
                "group {}: a purge through {through} passes durable entry {durable}",
                self.0.id
            );
        }
        let purge = |state: &mut LogMeta| {
            state.purged = state.purged.max(Some(through));
            if state.last.next_index() <= state.purged.next_index() {
                state.last = state.purged;
            }
        };
        // After a checkpoint the leader is told that this log reaches `through`, so the log must never say less.
        if self.committed() < Some(through) {
            return self.write(Vec::new(), purge).await;
        }
        // Any other purge need not wait for the disk: if a crash loses it, it is simply done again.
        self.submit(Vec::new(), purge, |_| {});
        Ok(())
    }
}
