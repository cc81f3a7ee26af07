//! Feeds committed entries and checkpoints to the owner's machine, off the async threads unless they are quick.
//!
//! Invariant: what `openraft` takes for the latest snapshot is the machine's durable mark, so it can purge
//! no further. Taking a snapshot therefore costs nothing.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use lockstep_env::Env;
use openraft::storage::{ApplyResponder, EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, LogIdOptionExt, RaftSnapshotBuilder};
use parking_lot::Mutex;
use tokio::sync::{RwLock, watch};

use super::Stalls;
use super::{BATCH_BYTES, BATCH_ENTRIES, LogId, Snapshot, SnapshotData, SnapshotMeta, StoredMembership, Types, wire};
use crate::{Entry, EntryKind, MachineError, Mark, StateMachine};

/// The owner's machine, for as long as its group runs.
pub struct MachineHandle {
    env: Env,
    stalls: Arc<Stalls>,
    inner: Arc<RwLock<Option<Arc<dyn StateMachine>>>>,
    pub applied: watch::Sender<u64>,
    /// The last two long entries that it has begun. A checkpoint may end with one, and so counts as one.
    long_entries: Mutex<[u64; 2]>,
    /// The error that halted it, in its own words.
    pub failure: OnceLock<String>,
}

impl MachineHandle {
    pub fn new(env: Env, stalls: Arc<Stalls>, machine: Arc<dyn StateMachine>, applied: u64) -> Arc<Self> {
        let inner = Arc::new(RwLock::new(Some(machine)));
        let (long_entries, applied) = (Mutex::new([applied; 2]), watch::Sender::new(applied));
        Arc::new(Self { env, stalls, inner, applied, long_entries, failure: OnceLock::new() })
    }

    pub fn kind(&self, entry: &super::Entry) -> EntryKind {
        let EntryPayload::Normal(payload) = &entry.payload else { return EntryKind::Urgent };
        self.peek(|machine| machine.kind(&payload.0)).unwrap_or(EntryKind::Urgent)
    }

    /// No long entry lies after this index and up to `applied`.
    pub fn last_long_entry(&self, applied: u64) -> u64 {
        self.long_entries.lock().iter().copied().rfind(|&index| index <= applied).unwrap_or(applied)
    }

    fn begin_long_entry(&self, index: u64) {
        let mut last_two = self.long_entries.lock();
        *last_two = [last_two[1], index];
    }

    /// Calls a method that does not block, unless the machine is being released.
    pub fn peek<T>(&self, call: impl FnOnce(&dyn StateMachine) -> T) -> Option<T> {
        self.inner.try_read().ok()?.as_deref().map(call)
    }

    pub async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn StateMachine) -> Result<T, MachineError> + Send + 'static,
    ) -> Result<T, MachineError> {
        let machine = self.inner.clone().read_owned().await;
        self.env.blocking(move || call(machine.as_deref().ok_or("the replica is stopped")?)).await?
    }

    async fn apply(&self, entries: Vec<Entry>, mark: Mark) -> Result<Vec<Bytes>, MachineError> {
        let is_quick = self.peek(|machine| machine.is_quick(&entries)) == Some(true);
        let (env, stalls) = (self.env.clone(), self.stalls.clone());
        let apply = move |machine: &dyn StateMachine| {
            let (started, replies) = (env.now(), machine.apply(&entries, &mark));
            if is_quick {
                stalls.note(started, env.now());
            }
            replies
        };
        if is_quick
            && !self.stalls.are_recent(self.env.now())
            && let Some(replies) = self.peek(|machine| catch_unwind(AssertUnwindSafe(|| apply(machine))))
        {
            return replies.unwrap_or_else(|_| Err("apply panicked".into()));
        }
        self.run(apply).await
    }

    /// Waits for the calls under way, and lets no other begin.
    pub async fn release(&self) {
        let machine = self.inner.write().await.take();
        // Dropping the last handle may close files and join threads.
        self.env.blocking(move || drop(machine)).await.ok();
    }

    fn halt(&self, error: MachineError) -> io::Error {
        self.failure.get_or_init(|| error.to_string());
        io::Error::other(error)
    }
}

pub struct Applier {
    machine: Arc<MachineHandle>,
    state: SnapshotMeta,
}

#[derive(Default)]
struct Batch {
    entries: Vec<Entry>,
    proposers: Vec<Option<ApplyResponder<Types>>>,
    bytes: usize,
}

impl Applier {
    pub fn new(machine: Arc<MachineHandle>, state: SnapshotMeta) -> Self {
        Self { machine, state }
    }

    async fn apply_batch(&self, batch: Batch) -> io::Result<()> {
        let Some(last) = self.state.last_log_id.filter(|_| !batch.entries.is_empty()) else { return Ok(()) };
        let mark = wire::put_mark(last, &self.state.last_membership);
        let replies = self.machine.apply(batch.entries, mark).await.map_err(|error| self.machine.halt(error))?;
        if replies.len() != batch.proposers.len() {
            let mismatch = format!("{} replies to {} entries", replies.len(), batch.proposers.len());
            return Err(self.machine.halt(mismatch.into()));
        }
        self.machine.applied.send_replace(last.index);
        for (proposer, reply) in batch.proposers.into_iter().zip(replies) {
            if let Some(proposer) = proposer {
                proposer.send(reply);
            }
        }
        Ok(())
    }

    fn durable(&self) -> io::Result<Option<SnapshotMeta>> {
        let mark = self.machine.peek(|machine| machine.durable()).flatten();
        mark.map(|Mark { bytes, .. }| wire::get_mark(bytes).map_err(io::Error::other)).transpose()
    }
}

impl RaftStateMachine<Types> for Applier {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = DurableMark;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.state.last_log_id, self.state.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut batch = Batch::default();
        while let Some((entry, proposer)) = entries.try_next().await? {
            assert_eq!(entry.log_id.index, self.state.last_log_id.next_index(), "entries are applied out of order");
            let is_long = self.machine.kind(&entry) == EntryKind::Long;
            if is_long {
                // Reads may be waiting for the entries before it.
                self.apply_batch(std::mem::take(&mut batch)).await?;
                self.machine.begin_long_entry(entry.log_id.index);
            }
            batch.bytes += super::weight(&entry);
            self.state.last_log_id = Some(entry.log_id);
            if let EntryPayload::Membership(membership) = &entry.payload {
                self.state.last_membership = StoredMembership::new(Some(entry.log_id), membership.clone());
            }
            // Entry 0 is the founding membership. Machines count from 1, so that 0 can mean "nothing".
            if entry.log_id.index > 0 {
                batch.entries.push(Entry { is_own: proposer.is_some(), ..super::for_machine(entry) });
                batch.proposers.push(proposer);
            }
            if is_long || batch.bytes >= BATCH_BYTES || batch.entries.len() as u64 >= BATCH_ENTRIES {
                self.apply_batch(std::mem::take(&mut batch)).await?;
            }
        }
        self.apply_batch(batch).await
    }

    async fn get_snapshot_builder(&mut self) -> DurableMark {
        DurableMark(self.durable().ok().flatten().unwrap_or_default())
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, staged: SnapshotData) -> io::Result<()> {
        let staged = staged.ok_or_else(|| io::Error::other("the machine is behind its own durable mark"))?;
        let index = staged.mark.index;
        self.machine.begin_long_entry(index);
        let installed = self.machine.run(move |machine| machine.install(staged.dir(), &staged.mark));
        installed.await.map_err(|error| self.machine.halt(error))?;
        self.state = meta.clone();
        self.machine.applied.send_replace(index);
        metrics::counter!("lockstep_raft_snapshots_installed_total").increment(1);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.durable()?.map(|meta| Snapshot { meta, snapshot: None }))
    }
}

pub struct DurableMark(SnapshotMeta);

impl RaftSnapshotBuilder<Types> for DurableMark {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        Ok(Snapshot { meta: self.0.clone(), snapshot: None })
    }
}
