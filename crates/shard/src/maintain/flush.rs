//! Turns the memtable's runs into larger runs, and into generations.
//!
//! Invariant: a flush stores the shard as of one instant, taken under the writer's lock. Apply goes on meanwhile,
//! into new runs, and merges leave the claimed ones in place.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use lockstep_model::Blob;
use parking_lot::MutexGuard;

use super::{Lane, policy};
use crate::apply::Writer;
use crate::source::merge::{self, History, Replacement};
use crate::source::{Family, aligned};
use crate::store::Durable;
use crate::{Shard, Source, SourceId, StorageError};

/// Keeps other merges away from some runs while it lives.
struct Claim<'a>(&'a Shard, Vec<SourceId>);

impl<'a> Claim<'a> {
    /// Takes the writer's guard, and releases it, since dropping a claim needs it again.
    fn new(shard: &'a Shard, mut writer: MutexGuard<'_, Writer>, runs: &[Arc<Source>]) -> Self {
        let ids = Vec::from_iter(runs.iter().map(|run| run.id()));
        writer.claimed.extend(&ids);
        Self(shard, ids)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.writer.lock().claimed.retain(|id| !self.1.contains(id));
    }
}

impl Shard {
    /// Makes everything that was applied before the call durable.
    pub fn flush(&self) -> Result<(), StorageError> {
        self.flush_in(&mut self.flushing.lock())
    }

    pub(super) fn flush_in(&self, lane: &mut Lane) -> Result<(), StorageError> {
        self.proceed()?;
        let requested = self.flush_requested.swap(false, Ordering::Relaxed);
        let flushed = self.flush_memtable();
        match flushed {
            Ok(()) => (lane.dirty_since, lane.due_since) = (None, None),
            Err(_) => drop(self.flush_requested.fetch_or(requested, Ordering::Relaxed)),
        }
        flushed
    }

    fn flush_memtable(&self) -> Result<(), StorageError> {
        let started = self.resources.env.now();
        // A flush takes every run, so a merge that is under way must end first.
        let merging = self.merging.lock();
        let mut writer = self.running_writer()?;
        if writer.mark == self.durable() {
            return Ok(());
        }
        let (state, mark, replay_bytes) = (writer.state.clone(), writer.mark.clone(), writer.replay_bytes);
        let requests = writer.requests.freeze();
        let runs: Vec<_> = writer.runs().cloned().collect();
        let _claim = Claim::new(self, writer, &runs);
        drop(merging);

        let (rows, tombstones): (Vec<_>, Vec<_>) = runs.into_iter().partition(|run| run.family == Family::Rows);
        let (mut lease, mut replacements, mut generations) = (self.dir.lease(), Vec::new(), Vec::new());
        let most_bytes = self.resources.settings.generation_bytes;
        for runs in [&rows, &tombstones].into_iter().flat_map(|runs| policy::in_merges_of(runs, most_bytes)) {
            let _turn = self.resources.flushes.take(policy::merge_bytes(runs));
            let (mut replacement, written) = self.write_generations(&mut lease, runs, &state)?;
            replacement.carry_hides(state.position);
            replacements.push(replacement);
            generations.extend(written);
        }

        let _committing = self.committing.lock();
        let previous = self.durable.load_full();
        let mut next = Durable::clone(&previous);
        (next.state, next.mark) = (state, mark);
        next.generations.extend(generations);
        next.save_hides(&mut lease, &previous)?;
        next.save_requests(&mut lease, &requests)?;
        next.save_codebooks(&mut lease)?;
        let buckets = next.buckets();
        self.commit(next)?;

        self.swap_in(&mut replacements, |writer| {
            writer.requests.set_buckets(buckets);
            writer.replay_bytes -= replay_bytes;
        });
        metrics::histogram!("lockstep_flush_seconds").record(self.resources.env.elapsed(started));
        Ok(())
    }

    /// Merges one tier of the runs that are too large for apply to merge, if one is full.
    pub(super) fn merge_runs(&self) -> Result<bool, StorageError> {
        let (writer, settings) = (self.running_writer()?, &self.resources.settings);
        let Some(inputs) = policy::runs_to_merge(writer.unclaimed_runs(), settings.flush_bytes / 2) else {
            return Ok(false);
        };
        let view = writer.view();
        let _claim = Claim::new(self, writer, &inputs);

        let mut replacement = Replacement::new(&inputs);
        for selection in merge::select(&inputs, &view.state, History::Together)? {
            let run = selection.to_run(settings.block_rows)?;
            for index in view.side_indexes() {
                let key = index.side_key();
                match selection.merge_side(&*index, &run)? {
                    Some(bytes) => run.sides.put(key, Blob::in_memory(aligned(&bytes))),
                    // Reads are using it, and the next would have to wait for it.
                    None if inputs.iter().any(|input| input.sides.has(key)) => drop(index.ensure(&run)?),
                    None => {}
                }
            }
            replacement.push(selection, Arc::new(run));
        }
        self.swap_in(&mut [replacement], |_| {});
        Ok(true)
    }

    /// Puts outputs in the place of their inputs, makes any other `change`, and publishes the result.
    pub(super) fn swap_in(&self, replacements: &mut [Replacement<'_>], change: impl FnOnce(&mut Writer)) {
        // Most hides are carried before apply has to wait.
        let applied = self.view().position();
        replacements.iter_mut().for_each(|replacement| replacement.carry_hides(applied));
        let mut writer = self.writer.lock();
        replacements.iter_mut().for_each(|replacement| writer.replace(replacement));
        change(&mut writer);
        self.publish(&writer);
    }

    fn running_writer(&self) -> Result<MutexGuard<'_, Writer>, StorageError> {
        let writer = self.writer.lock();
        writer.halted.clone().map_or(Ok(writer), |halt| Err(halt.0))
    }
}
