//! Keeps side indexes in step with the schema and the codebooks, so that reads seldom have to build one.

use std::time::Duration;

use super::{Lane, Progress};
use crate::source::Family;
use crate::store::Durable;
use crate::store::generation::Generation;
use crate::{Shard, SideKey, SideKind, StorageError};

/// Smaller runs are soon merged away, and a read indexes one in no time.
const INDEXED_RUN_BYTES: usize = 64 << 10;
/// A shard that has applied nothing for this long is not being loaded.
const QUIET: Duration = Duration::from_millis(250);

impl Shard {
    /// Removes the side indexes that nothing uses, and builds what one generation lacks.
    pub(super) fn update_side_indexes(&self, lane: &mut Lane) -> Result<Progress, StorageError> {
        let (view, durable) = (self.view(), self.durable.load_full());
        let wanted = view.side_indexes();
        // Codes outlive their codebook's turn for as long as a readable position has it.
        let has_codebook =
            |key: SideKey| view.state.codebooks.iter().any(|c| (c.index, c.epoch) == (key.index, key.variant));
        let is_used = |key: SideKey| {
            wanted.iter().any(|index| index.side_key() == key) || key.kind == SideKind::Codes && has_codebook(key)
        };
        view.sources.iter().for_each(|source| source.sides.retain(is_used));

        let has_unused = |generation: &Generation| generation.files.sides.iter().any(|(key, _)| !is_used(*key));
        let Some(due) =
            durable.generations.iter().find(|generation| generation.lacks_any(&wanted) || has_unused(generation))
        else {
            return Ok(Progress::NothingDue);
        };
        let Some(_turn) = self.try_turn(lane, std::slice::from_ref(&due.source)) else { return Ok(Progress::Waiting) };
        let (mut updated, mut lease) = (due.clone(), self.dir.lease());
        updated.files.sides.retain(|(key, _)| is_used(*key));
        for index in wanted.iter().filter(|index| !due.has_side(index.side_key())) {
            self.proceed()?;
            updated.build_side(&mut lease, &**index)?;
        }

        let _committing = self.committing.lock();
        let mut next = Durable::clone(&self.durable.load());
        if let Some(generation) = next.generations.iter_mut().find(|other| other.source.id() == due.source.id()) {
            *generation = updated;
        }
        self.commit(next).map(|()| Progress::Worked)
    }

    /// Builds one missing index of a run, unless the shard is being loaded and nobody searches it. Vector codes do
    /// not wait even then: they are slow to make, and a flush only copies them.
    pub(super) fn index_a_run(&self) -> Result<bool, StorageError> {
        let view = self.view();
        let runs = || view.sources.iter().filter(|source| source.is_run() && source.family == Family::Rows);
        let is_quiet = self.resources.env.elapsed(self.writer.lock().applied_at) >= QUIET;
        for index in view.side_indexes() {
            let key = index.side_key();
            if (is_quiet || key.kind == SideKind::Codes || runs().any(|run| run.sides.has(key)))
                && let Some(run) = runs().find(|run| run.bytes() >= INDEXED_RUN_BYTES && !run.sides.has(key))
            {
                index.ensure(run)?;
                return Ok(true);
            }
        }
        Ok(false)
    }
}
