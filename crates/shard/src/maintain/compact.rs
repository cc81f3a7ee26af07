//! Merges generations.
//!
//! Invariant: rows are judged as of the manifest, not of the live shard, because a restart goes back to the
//! manifest and must find every row that was visible or readable there.

use std::sync::Arc;

use super::{Lane, Progress, policy};
use crate::store::Durable;
use crate::turns::Turn;
use crate::{Shard, Source, StorageError};

impl Shard {
    /// Flushes, then merges all generations into as few as their size limit allows. It leaves only the hidden rows
    /// that a readable position needs, so apply a `Tick` first.
    pub fn compact(&self) -> Result<(), StorageError> {
        self.flush()?;
        let _lane = self.compacting.lock();
        for kind in policy::KINDS {
            for inputs in policy::full_merges(&self.durable.load_full(), kind, self.resources.settings.generation_bytes)
            {
                self.merge_generations(&inputs)?;
            }
        }
        Ok(())
    }

    /// Does one merge that is due, if there is one and other shards leave room for it.
    pub(super) fn compact_once(&self, lane: &mut Lane) -> Result<Progress, StorageError> {
        let durable = self.durable.load_full();
        let due = policy::due_merges(&durable, self.resources.settings.generation_bytes).next();
        let Some(inputs) = due.filter(|_| self.compacts_by_itself()) else { return Ok(Progress::NothingDue) };
        drop(durable);
        let Some(turn) = self.try_turn(lane, &inputs) else { return Ok(Progress::Waiting) };
        self.merge_in_turn(&inputs, &turn).map(|()| Progress::Worked)
    }

    pub(crate) fn merge_generations(&self, inputs: &[Arc<Source>]) -> Result<(), StorageError> {
        self.merge_in_turn(inputs, &self.resources.compactions.take(policy::merge_bytes(inputs)))
    }

    fn merge_in_turn(&self, inputs: &[Arc<Source>], _: &Turn<'_>) -> Result<(), StorageError> {
        self.proceed()?;
        let (started, mut lease) = (self.resources.env.now(), self.dir.lease());
        let state = self.durable.load().state.clone();
        let (mut replacement, outputs) = self.write_generations(&mut lease, inputs, &state)?;

        let _committing = self.committing.lock();
        let previous = self.durable.load_full();
        #[cfg(feature = "planted-bugs")]
        if crate::planted("compaction-loses-bitmap") {
            replacement.skip_hides(self.view().position());
        }
        // A flush may have moved the manifest on meanwhile.
        replacement.carry_hides(previous.state.position);
        let mut next = Durable::clone(&previous);
        next.generations.retain(|generation| inputs.iter().all(|input| input.id() != generation.source.id()));
        next.generations.extend(outputs);
        next.save_hides(&mut lease, &previous)?;
        self.commit(next)?;
        self.swap_in(&mut [replacement], |_| {});
        metrics::histogram!("lockstep_compaction_seconds").record(self.resources.env.elapsed(started));
        Ok(())
    }
}
