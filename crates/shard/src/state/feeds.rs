//! The named consumers of a shard's changes, and which places the shard can go on from.
//!
//! Invariant: a place is accepted only if no tombstone that it needs can have gone on any replica. That follows from
//! the log alone, whatever this replica has compacted.

use std::sync::Arc;

use lockstep_model::{Error, FeedPlace, Moment, Position, ShardTime, limits};
use serde::{Deserialize, Serialize};

use super::State;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Feed {
    pub place: FeedPlace,
    /// Its place, if that was a readable snapshot when it was recorded. It stays one, even behind the horizon.
    pub pin: Option<Position>,
    /// About when the first change was made that it lacks.
    pub behind_since: Option<ShardTime>,
}

impl State {
    /// Refuses a place whose deletes may be gone. One that nothing has happened after is good at any age, so ticks
    /// do not expire a consumer that waits on an idle table.
    pub fn check_followable(&self, place: &FeedPlace) -> Result<(), Error> {
        let from = place.needs_deletes_after();
        if from >= self.retention.oldest() || self.is_unchanged_since(from) {
            return Ok(());
        }
        Err(Error::snapshot_expired(
            "\"since\" is older than the table's history_seconds, and no feed has kept it; copy the table again",
        ))
    }

    /// The reason why [`State::set_feed`] would refuse this place, if there is one.
    pub fn check_feed(&self, name: &str, place: &FeedPlace) -> Result<(), Error> {
        let feeds = &self.retention.feeds;
        if feeds.len() >= limits::FEEDS && !feeds.contains_key(name) {
            return Err(Error::invalid_argument(format!("a table has at most {} feeds", limits::FEEDS)));
        }
        self.check_followable(place)
    }

    /// Records a feed's place, or without one forgets the feed.
    pub fn set_feed(&mut self, name: String, place: Option<FeedPlace>) -> Result<(), Error> {
        match place {
            Some(place) => {
                self.check_feed(&name, &place)?;
                let pin = place.snapshot().filter(|&position| self.retention.is_readable(position));
                let behind_since = self.first_change_after(place.given.passed(), self.retention.feeds.get(&name));
                Arc::make_mut(&mut self.retention.feeds).insert(name, Feed { place, pin, behind_since });
            }
            None => drop(Arc::make_mut(&mut self.retention.feeds).remove(&name)),
        }
        self.move_horizon(self.due_horizon());
        self.codebooks.expire(&self.retention);
        Ok(())
    }

    /// The feeds that had every change are behind from now on.
    pub(super) fn note_change_in_feeds(&mut self) {
        if self.retention.feeds.values().any(|feed| feed.behind_since.is_none()) {
            for feed in Arc::make_mut(&mut self.retention.feeds).values_mut() {
                feed.behind_since.get_or_insert(self.clock);
            }
        }
    }

    fn is_unchanged_since(&self, position: Position) -> bool {
        self.last_change.map_or(Position(self.base), |change| change.position) <= position
    }

    /// About when the first change after `position` was made. The timeline goes back only `history_seconds`. Before
    /// that, entries are taken to have come at an even pace since the feed's `earlier` place.
    fn first_change_after(&self, position: Position, earlier: Option<&Feed>) -> Option<ShardTime> {
        if self.is_unchanged_since(position) {
            return None;
        }
        let time = ShardTime(self.clock.0.saturating_sub(self.history_millis()));
        let horizon = Moment { time, position: self.due_horizon() };
        if position >= horizon.position {
            let next = self.timeline.iter().chain(&self.latest).find(|moment| moment.position > position);
            return Some(next.map_or(self.clock, |moment| moment.time));
        }
        let earlier = earlier.and_then(|feed| Some((feed.behind_since?, feed.place.given.passed())));
        let Some((since, from)) = earlier.filter(|&(_, from)| from <= position) else { return Some(horizon.time) };
        let (done, all) = (position.0 - from.0, horizon.position.0 - from.0);
        let millis = u128::from(horizon.time.0.saturating_sub(since.0)) * u128::from(done) / u128::from(all);
        Some(ShardTime(since.0 + millis as u64))
    }
}
