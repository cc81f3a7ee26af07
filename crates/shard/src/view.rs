//! A shard as of one applied entry. Apply and maintenance publish a new view; no view ever changes.

use std::sync::Arc;
use std::time::Duration;

use lockstep_model::{Corrupt, Error, IndexId, Key, Position, ShardTime, SnapshotId, Stamp, Table};

use crate::query::FeedLag;
use crate::source::keys::HashedKey;
use crate::state::State;
use crate::{AnySideIndex, ReadError, Reader, Resources, Source, StoredCodebook, query, search};

pub struct View {
    pub(crate) state: State,
    /// Generations and runs, of rows and of tombstones; roughly oldest first.
    pub(crate) sources: Vec<Arc<Source>>,
    pub(crate) resources: Arc<Resources>,
}

impl View {
    /// The index of the last applied log entry.
    pub fn index(&self) -> u64 {
        self.state.index()
    }

    /// The position of the last applied log entry.
    pub fn position(&self) -> Position {
        self.state.position
    }

    /// `None` before the first schema is applied.
    pub fn table(&self) -> Option<&Arc<Table>> {
        self.state.table.as_ref()
    }

    pub fn is_dropped(&self) -> bool {
        self.state.dropped
    }

    /// Whether it has been split. It then stays as it is, and its children have the present.
    pub fn is_split(&self) -> bool {
        self.state.is_split
    }

    /// The greatest stamp so far.
    pub fn clock(&self) -> ShardTime {
        self.state.clock
    }

    /// The oldest position that is readable without a pin.
    pub fn horizon(&self) -> Position {
        self.state.retention.horizon
    }

    /// Whether any source has a row or a tombstone of this key, visible or not. It depends on the layout.
    pub fn has_stored(&self, key: &Key) -> Result<bool, Corrupt> {
        let key = HashedKey::new(&key.0);
        for source in &self.sources {
            if source.keys.newest(key, self.position())?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn pinned(&self, snapshot: SnapshotId) -> Option<Position> {
        self.state.retention.pins.get(&snapshot).copied()
    }

    pub fn pins(&self) -> impl Iterator<Item = (SnapshotId, Position)> {
        self.state.retention.pins.iter().map(|(&snapshot, &position)| (snapshot, position))
    }

    /// How far behind each named feed is, when the shard's clock says `now`.
    pub fn feed_lags(&self, now: ShardTime) -> impl Iterator<Item = (&str, FeedLag)> {
        let newest = self.newest_change();
        self.state.retention.feeds.iter().map(move |(name, feed)| {
            let entries = feed.place.entries_behind(newest);
            let millis = feed.behind_since.filter(|_| entries > 0).map_or(0, |since| now.0.saturating_sub(since.0));
            (name.as_str(), FeedLag { entries, time: Duration::from_millis(millis) })
        })
    }

    /// The version of the newest row or tombstone.
    pub(crate) fn newest_change(&self) -> Position {
        self.sources.iter().map(|source| *source.keys.versions().end()).max().unwrap_or_default()
    }

    /// Whether a `Tick` with this stamp would free history or remembered requests. False for good once an idle
    /// shard holds neither, and false while writes keep moving the clock.
    pub fn wants_tick(&self, stamp: Stamp) -> bool {
        self.state.wants_tick(stamp)
    }

    /// How many upserts, and patches of a vector, were ever applied. The same on every replica.
    pub fn rows_written(&self) -> u64 {
        self.state.rows_written
    }

    pub fn active_codebook(&self, index: IndexId) -> Option<&Arc<StoredCodebook>> {
        self.state.codebooks.active_at(index, self.position())
    }

    /// The codebook that was handed out and is not active yet.
    pub fn staged_codebook(&self, index: IndexId) -> Option<&Arc<StoredCodebook>> {
        self.state.codebooks.staged(index)
    }

    pub fn latest(self: &Arc<Self>) -> Result<Reader, ReadError> {
        self.at(self.position())
    }

    /// `snapshot_expired` behind the horizon unless pinned, `unavailable` if not applied here yet.
    pub fn at(self: &Arc<Self>, position: Position) -> Result<Reader, ReadError> {
        if self.is_dropped() {
            return Err(Error::not_found("the table was dropped").into());
        }
        let table = self.table().ok_or_else(|| Error::unavailable("the shard has no schema yet"))?;
        if position > self.position() {
            let message = format!("position {position} is ahead of this replica, which is at {}", self.position());
            return Err(Error::unavailable(message).into());
        }
        self.check_readable(position)?;
        Ok(Reader::new(self.clone(), table.clone(), position)?)
    }

    pub(crate) fn check_readable(&self, position: Position) -> Result<(), Error> {
        if self.state.retention.is_readable(position) {
            return Ok(());
        }
        Err(Error::snapshot_expired("the snapshot is older than the table's history_seconds; start the read again"))
    }

    /// The side indexes that every source of rows should have.
    pub(crate) fn side_indexes(&self) -> Vec<Box<dyn AnySideIndex>> {
        let mut wanted = query::side_indexes(self);
        wanted.extend(search::text::side_indexes(self));
        wanted.extend(search::vector::side_indexes(self));
        wanted
    }
}
