//! Applies log entries: the only code that changes what a shard holds.
//!
//! Invariant: what an entry does depends on the entries before it alone, never on how they were batched or on the
//! layout of the sources. It reads no clock. A local failure is never an outcome: it halts the replica.

mod allowance;
mod ascending;
mod bulk_delete;
mod incoming;
mod matches;
pub mod requests;
mod sequences;
mod staging;
mod update;
mod write;

use std::sync::Arc;

use bytes::Bytes;
use lockstep_env::Instant;
use lockstep_model::{Applied, Command, Error, IndexId, Position, SchemaVersion, ShardWrite, SmallWrite, Table};

use self::incoming::Incoming;
use self::requests::Requests;
use self::staging::{Place, Staging};
use self::write::WriteError;
use crate::maintain::policy;
use crate::source::merge::{self, History, Replacement};
use crate::state::State;
use crate::store::dir::Dir;
use crate::{Halt, Mark, Resources, Source, SourceId, StorageError, View};

/// Apply itself merges runs that come to no more than this, so that one-row writes never pile up.
const INLINE_MERGE_BYTES: usize = 256 << 10;
/// It merges no indexes, so the next read would have to build them. While runs are being searched, it therefore
/// leaves all but the smallest to the background, unless that falls this many runs behind.
const SEARCHED_MERGE_BYTES: usize = 16 << 10;
const MOST_SEARCHED_RUNS: usize = 40;
/// Staged rows take more memory than a run does, so a batch is sealed early once its copies of stored rows come to this.
const STAGED_COPY_BYTES: usize = 16 << 20;

/// The changing side of a shard. Whoever holds it publishes a new [`View`] before letting go.
pub struct Writer {
    pub state: State,
    pub sources: Vec<Arc<Source>>,
    pub requests: Requests,
    pub mark: Option<Mark>,
    /// The runs that a background merge or a flush is reading.
    pub claimed: Vec<SourceId>,
    /// The size of the entries that a restart would replay.
    pub replay_bytes: usize,
    /// For scheduling background work only.
    pub applied_at: Instant,
    pub halted: Option<Halt>,
    pub resources: Arc<Resources>,
    pub dir: Arc<Dir>,
}

impl Writer {
    pub fn view(&self) -> Arc<View> {
        Arc::new(View { state: self.state.clone(), sources: self.sources.clone(), resources: self.resources.clone() })
    }

    pub fn runs(&self) -> impl Iterator<Item = &Arc<Source>> {
        self.sources.iter().filter(|source| source.is_run())
    }

    pub fn unclaimed_runs(&self) -> impl Iterator<Item = &Arc<Source>> {
        self.runs().filter(|run| !self.claimed.contains(&run.id()))
    }

    pub fn memtable_bytes(&self) -> usize {
        self.runs().map(|run| run.bytes()).sum::<usize>() + self.requests.unflushed_bytes()
    }

    /// After an error the writer is half changed, and must halt.
    pub fn apply(
        &mut self,
        entries: impl Iterator<Item = (u64, Option<Bytes>)>,
    ) -> Result<Vec<Option<Applied>>, StorageError> {
        let (mut outcomes, mut staging) = (Vec::with_capacity(entries.size_hint().0), None);
        for (index, entry) in entries {
            if self.state.is_split {
                outcomes.push(entry.map(|entry| self.answer_after_split(&entry)).transpose()?);
                continue;
            }
            let position = Position(self.state.base + self.state.extra_positions + index);
            if position <= self.state.position {
                return Err(StorageError::Internal(Error::internal(format!("log entry {index} came twice"))));
            }
            self.state.position = position;
            self.replay_bytes += entry.as_ref().map_or(0, Bytes::len);
            outcomes.push(entry.map(|entry| self.apply_entry(&entry, &mut staging)).transpose()?);
            self.seal(staging.take_if(|staging| must_be_sealed(staging)))?;
        }
        self.seal(staging)?;
        self.merge_small_runs()?;
        Ok(outcomes)
    }

    /// Puts the outputs of a merge in the place of its inputs.
    pub fn replace(&mut self, replacement: &mut Replacement<'_>) {
        replacement.carry_hides(self.state.position);
        let is_input = |source: &Arc<Source>| replacement.inputs.iter().any(|input| input.id() == source.id());
        let place = self.sources.iter().position(is_input).unwrap_or(self.sources.len());
        self.sources.retain(|source| !is_input(source));
        self.sources.splice(place..place, replacement.outputs().cloned());
    }

    fn apply_entry(&mut self, entry: &Bytes, staging: &mut Option<Staging>) -> Result<Applied, StorageError> {
        let (stamp, command) = Command::decode(entry).map_err(StorageError::Internal)?;
        self.state.advance(stamp, matches!(command, Command::Tick));
        let mut since = self.state.position;
        match command {
            Command::Drop => self.state.dropped = true,
            _ if self.state.dropped => return Ok(Applied::Dropped),
            Command::Write(write) => {
                let take_rows = |staging: &mut Staging| Incoming::new(staging, &write.rows);
                return self.write(&write, 0, staging, &mut None, take_rows);
            }
            Command::SmallWrites(writes) => return self.write_each(&writes, staging).map(Applied::Each),
            Command::SetSchema(table) => {
                self.seal(staging.take())?;
                self.set_schema(*table);
            }
            Command::Tick => {}
            Command::Split => self.state.is_split = true,
            Command::Expire { before, schema, most } => {
                self.seal(staging.take())?;
                return self.expire(before, schema, most as usize);
            }
            Command::SetFeed { name, place } => {
                if let Err(error) = self.state.set_feed(name, place) {
                    return Ok(Applied::Refused(error));
                }
            }
            Command::PinSnapshot(id) => {
                since = *Arc::make_mut(&mut self.state.retention.pins).entry(id).or_insert(since)
            }
            Command::ReleaseSnapshot(id) => {
                Arc::make_mut(&mut self.state.retention.pins).remove(&id);
                self.state.codebooks.expire(&self.state.retention);
            }
            Command::StageCodebook { index, epoch, codebook } => {
                return Ok(self.stage(index, epoch, (0, 1), &codebook));
            }
            Command::StageCodebookPiece { index, epoch, number, pieces, bytes } => {
                return Ok(self.stage(index, epoch, (number, pieces), &bytes));
            }
            Command::ActivateCodebook { index, epoch } => {
                let Some(from) = self.state.codebooks.activate(index, epoch, since) else {
                    return Ok(Applied::Refused(Error::not_found(format!("index {index} has no codebook {epoch}"))));
                };
                since = from;
                self.state.note_change();
            }
        }
        Ok(Applied::Done(since))
    }

    /// A repeat is still recalled, so that `Applied::Split` proves that no attempt of a write has applied here.
    fn answer_after_split(&self, entry: &Bytes) -> Result<Applied, StorageError> {
        let answer = |write: &ShardWrite| {
            Ok(self.requests.recall(write.id, write.digest, &self.state)?.unwrap_or(Applied::Split))
        };
        match Command::decode(entry).map_err(StorageError::Internal)?.1 {
            Command::Write(write) => answer(&write),
            Command::SmallWrites(writes) => {
                writes.iter().map(|small| answer(&small.write)).collect::<Result<_, _>>().map(Applied::Each)
            }
            _ => Ok(Applied::Split),
        }
    }

    fn stage(&mut self, index: IndexId, epoch: u64, piece: (u32, u32), bytes: &[u8]) -> Applied {
        if self.state.table.as_ref().is_none_or(|table| table.index_by_id(index).is_none()) {
            return Applied::Refused(Error::not_found(format!("the shard has no index {index}")));
        }
        self.state.codebooks.stage(index, epoch, piece, bytes);
        Applied::Done(self.state.position)
    }

    fn set_schema(&mut self, table: Table) {
        if self.state.table.as_ref().is_none_or(|current| current.version < table.version) {
            self.state.codebooks.retain_indexes(|index| table.index_by_id(index).is_some());
            self.state.table = Some(Arc::new(table));
        }
    }

    fn write_each(
        &mut self,
        writes: &[SmallWrite],
        staging: &mut Option<Staging>,
    ) -> Result<Vec<Applied>, StorageError> {
        let (mut outcomes, mut incoming, mut first_row) = (Vec::with_capacity(writes.len()), None, 0);
        for SmallWrite { write, .. } in writes {
            if !outcomes.is_empty() {
                self.state.position.0 += 1;
                self.state.extra_positions += 1;
            }
            if let Some(full) = staging.take_if(|staging| must_be_sealed(staging)) {
                self.seal(Some(full))?;
                incoming = None;
            }
            let take_rows = |staging: &mut Staging| Incoming::new(staging, &SmallWrite::rows(&staging.table, writes)?);
            outcomes.push(self.write(write, first_row, staging, &mut incoming, take_rows)?);
            first_row += write.ops.len();
        }
        Ok(outcomes)
    }

    /// Its rows are those of `incoming` from `first_row` on. The first write that needs them calls `take_rows`.
    fn write(
        &mut self,
        write: &ShardWrite,
        first_row: usize,
        staging: &mut Option<Staging>,
        incoming: &mut Option<Result<Incoming, Error>>,
        take_rows: impl FnOnce(&mut Staging) -> Result<Incoming, Error>,
    ) -> Result<Applied, StorageError> {
        if let Some(first) = self.requests.recall(write.id, write.digest, &self.state)? {
            return Ok(first);
        }
        let table = match &self.state.table {
            Some(table) if table.version == write.schema => table,
            other => return Ok(Applied::OtherSchema(other.as_ref().map(|table| table.version).unwrap_or_default())),
        };
        let staging = staging.get_or_insert_with(|| Staging::new(table.clone()));
        let before = staging.len();
        let rows = incoming.get_or_insert_with(|| take_rows(staging)).as_ref().map_err(|error| error.clone().into());
        let outcome = match rows.and_then(|rows| write::apply(self, staging, write, rows, first_row)) {
            Ok(written) => {
                self.state.rows_written += written.rows;
                Ok(written.results)
            }
            Err(WriteError::Refused(error)) => {
                staging.roll_back(before);
                Err(error)
            }
            Err(WriteError::Local(error)) => return Err(error),
        };
        self.state.note_change();
        Ok(self.requests.remember(write.id, write.digest, &self.state, outcome))
    }

    /// Deletes the first `most` rows that are due, by time and then by key. Nothing may be staged.
    fn expire(&mut self, before: i64, schema: SchemaVersion, most: usize) -> Result<Applied, StorageError> {
        let table = match &self.state.table {
            Some(table) if table.version == schema => table,
            other => return Ok(Applied::OtherSchema(other.as_ref().map(|table| table.version).unwrap_or_default())),
        };
        let position = self.state.position;
        let Some(column) = table.expires else { return Ok(Applied::Done(position)) };
        let mut lists = Vec::with_capacity(self.sources.len());
        for (number, source) in self.sources.iter().enumerate() {
            let with_key = move |(time, row)| Ok((time, source.key(row)?, Place::Stored { source: number, row }));
            lists.push(source.due(column, before, most)?.into_iter().map(with_key));
        }
        let mut staging = Staging::new(table.clone());
        for due in ascending::merge(lists).take(most) {
            let (_, key, place) = due?;
            staging.put(Bytes::copy_from_slice(key), staging.at(self, place)?, position, None, None);
        }
        if staging.len() > 0 {
            self.state.note_change();
            self.seal(Some(staging))?;
        }
        Ok(Applied::Done(position))
    }

    fn seal(&mut self, staging: Option<Staging>) -> Result<(), StorageError> {
        if let Some(staging) = staging {
            let runs = staging.seal(self)?;
            self.sources.extend(runs);
        }
        Ok(())
    }

    fn merge_small_runs(&mut self) -> Result<(), StorageError> {
        let spares_reads = self.runs().any(|run| !run.sides.is_empty()) && self.runs().count() <= MOST_SEARCHED_RUNS;
        let most_bytes = if spares_reads { SEARCHED_MERGE_BYTES } else { INLINE_MERGE_BYTES };
        loop {
            let Some(inputs) = policy::runs_to_merge(self.unclaimed_runs(), most_bytes) else { return Ok(()) };
            let mut replacement = Replacement::new(&inputs);
            for selection in merge::select(&inputs, &self.state, History::Together)? {
                let run = selection.to_run(self.resources.settings.block_rows)?;
                replacement.push(selection, Arc::new(run));
            }
            self.replace(&mut replacement);
        }
    }
}

fn must_be_sealed(staging: &Staging) -> bool {
    staging.has_bulk_deletes() || staging.copied_bytes > STAGED_COPY_BYTES
}
