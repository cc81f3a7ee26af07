//! What a shard replicates beside its rows: schema, clock, history horizon, snapshots, feeds and codebooks.
//!
//! Invariant: it is a function of the log alone, so it is the same on every replica at each position. The set of
//! readable past positions only shrinks. Cloning it is cheap, since every view holds a copy.

mod feeds;

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use lockstep_model::{Moment, Position, ShardId, ShardTime, SnapshotId, Stamp, Table, limits};
use serde::{Deserialize, Serialize};

use self::feeds::Feed;
use crate::codebook::Codebooks;

/// Only a `Tick` expires a position sooner than this, so a read of several steps survives the writes beside it.
const GRACE_MILLIS: u64 = 10_000;
/// The timeline has about this many moments at most, and at most one for each second.
const MOMENTS: u64 = 1024;
pub const REQUEST_MEMORY_MILLIS: u64 = limits::REQUEST_MEMORY.as_millis() as u64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// The position before this log's first entry.
    pub base: u64,
    /// How many more positions than entries the log has had, since each of an entry's small writes takes one.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub extra_positions: u64,
    pub position: Position,
    pub clock: ShardTime,
    pub table: Option<Arc<Table>>,
    pub dropped: bool,
    pub retention: Retention,
    pub codebooks: Codebooks,
    pub rows_written: u64,
    /// Nothing here changes once it is set, not even the position.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_split: bool,
    /// The shards that this one was split from, oldest first, each with its last position.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub ancestors: Arc<[(ShardId, Position)]>,
    /// The last entry that may have left something to expire.
    last_change: Option<Moment>,
    /// The moments within `history_seconds`, oldest first, but for the latest, which changes with each entry.
    timeline: Arc<VecDeque<Moment>>,
    latest: Option<Moment>,
    /// Where the horizon would be, while a feed holds it back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    overdue_horizon: Option<Position>,
}

/// Which positions can be read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Retention {
    pub horizon: Position,
    pub pins: Arc<BTreeMap<SnapshotId, Position>>,
    /// The named consumers of the change feed. The horizon passes none of them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub feeds: Arc<BTreeMap<String, Feed>>,
}

impl Retention {
    pub fn is_readable(&self, position: Position) -> bool {
        position >= self.horizon || self.pinned().any(|pin| pin == position)
    }

    /// Tells whether any position in `from..until` is readable, at a cost that hardly grows with the snapshots.
    pub fn needs(&self) -> impl Fn(Position, Position) -> bool {
        let pins = LazyCell::new(|| BTreeSet::from_iter(self.pinned()));
        move |from, until| from < until && (until > self.horizon || pins.range(from..until).next().is_some())
    }

    /// The oldest readable position, not counting pins before `from`.
    pub fn oldest_from(&self, from: Position) -> Position {
        self.pinned().filter(|&pin| pin >= from).fold(self.horizon, Position::min)
    }

    /// No position before this is readable, and every tombstone after it is kept until its key is written again.
    pub fn oldest(&self) -> Position {
        self.held_by_feeds().fold(self.oldest_from(Position(0)), Position::min)
    }

    fn pinned(&self) -> impl Iterator<Item = Position> {
        self.pins.values().copied().chain(self.feeds.values().filter_map(|feed| feed.pin))
    }

    fn held_by_feeds(&self) -> impl Iterator<Item = Position> {
        self.feeds.values().map(|feed| feed.place.needs_deletes_after())
    }
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl State {
    /// The index of the last applied entry.
    pub fn index(&self) -> u64 {
        self.position.0 - self.base - self.extra_positions
    }

    /// Moves the clock and the horizon for the entry at `self.position`.
    pub fn advance(&mut self, stamp: Stamp, is_tick: bool) {
        self.clock = self.clock.max(stamp.now);
        let (history, now) = (self.history_millis(), self.clock);
        let keep = if is_tick { history } else { history.max(GRACE_MILLIS) };
        // Where nothing is kept, it does not matter how long this entry waited.
        self.note_moment(if keep == 0 { Moment { time: now, position: self.position } } else { stamp.applied });

        let is_due = |moment: &Moment| moment.time.0.saturating_add(keep) <= now.0;
        let mut due = self.due_horizon();
        while let Some(&moment) = self.timeline.front().filter(|moment| is_due(moment)) {
            due = moment.position;
            Arc::make_mut(&mut self.timeline).pop_front();
        }
        if let Some(moment) = self.latest.take_if(|moment| is_due(moment)) {
            due = moment.position;
        }
        self.move_horizon(due);
    }

    /// The horizon by `history_seconds` alone. The timeline and ticks follow this one, so a feed adds to neither.
    fn due_horizon(&self) -> Position {
        self.overdue_horizon.unwrap_or(self.retention.horizon)
    }

    /// Moves the horizon as near to `due` as the feeds allow, and never back.
    fn move_horizon(&mut self, due: Position) {
        let horizon = self.retention.held_by_feeds().fold(due, Position::min).max(self.retention.horizon);
        self.overdue_horizon = (due > horizon).then_some(due);
        if self.retention.horizon != horizon {
            self.retention.horizon = horizon;
            self.codebooks.expire(&self.retention);
        }
    }

    /// Stamps may reach the log out of order, so one that tells nothing new is passed over.
    fn note_moment(&mut self, moment: Moment) {
        let last = self.latest.unwrap_or(Moment { time: ShardTime(0), position: self.due_horizon() });
        if moment.position <= last.position {
            return;
        }
        let moment = Moment { time: moment.time.max(last.time), position: moment.position.min(self.position) };
        let granule = (self.history_millis() / MOMENTS).max(1000);
        if let Some(earlier) = self.latest.replace(moment)
            && earlier.time.0 / granule != moment.time.0 / granule
        {
            Arc::make_mut(&mut self.timeline).push_back(earlier);
        }
    }

    /// Notes that the current entry leaves history or a remembered request behind.
    pub fn note_change(&mut self) {
        self.last_change = Some(Moment { time: self.clock, position: self.position });
        self.note_change_in_feeds();
    }

    pub fn wants_tick(&self, Stamp { now, applied }: Stamp) -> bool {
        let Some(change) = self.last_change.filter(|_| !self.dropped) else { return false };
        let forgotten_after = change.time.0.saturating_add(REQUEST_MEMORY_MILLIS);
        let frees_requests = (self.clock.0..now.0).contains(&forgotten_after);
        let first_covering = self.timeline.partition_point(|moment| moment.position < change.position);
        let mut moments = self.timeline.get(first_covering).into_iter().chain(&self.latest).chain([&applied]);
        let covering = moments.find(|moment| moment.position >= change.position);
        let keep = self.history_millis().max(GRACE_MILLIS);
        let frees_history = self.due_horizon() < change.position
            && covering.is_some_and(|moment| moment.time.0.saturating_add(keep) <= now.0);
        frees_requests || frees_history
    }

    /// Starts a new log whose entry `index` is `gap` positions past the old ones, none of which stays readable.
    pub fn rebase(&mut self, gap: u64, index: u64) {
        // What ended the old shard does not end the new one.
        (self.dropped, self.is_split, self.ancestors) = (false, false, Arc::default());
        (self.base, self.extra_positions) = (self.position.0 + gap, 0);
        self.position = Position(self.base + index);
        self.retention = Retention { horizon: self.position, ..Retention::default() };
        self.overdue_horizon = None;
        (self.last_change, self.timeline, self.latest) = (None, Arc::default(), None);
        self.codebooks.expire(&self.retention);
    }

    fn history_millis(&self) -> u64 {
        self.table.as_ref().map_or(0, |table| table.history_seconds.saturating_mul(1000))
    }
}
