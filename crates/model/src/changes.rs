//! The change feed as a user asks for it, and what comes back.

use std::time::Duration;

use arrow_array::RecordBatch;
use serde::{Deserialize, Serialize};

use crate::{Key, Position};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChangesRequest {
    /// A token or a snapshot's name. Without one, the changes lead from an empty table to the present.
    pub since: Option<String>,
    pub limit: Option<u64>,
    /// How long to wait for a first change.
    pub wait: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ChangesReply {
    /// One for each change: every column, then `_version`. A delete has only its key and its version.
    pub rows: RecordBatch,
    /// For each of `rows`, whether it is a delete.
    pub deleted: Vec<bool>,
    /// The names of the key's columns.
    pub key: Vec<String>,
    /// The `since` of the next request. Unless there is `more`, it is the token of the snapshot that was reached.
    pub next: String,
    pub more: bool,
}

/// A named consumer.
#[derive(Clone, Debug, PartialEq)]
pub struct FeedInfo {
    pub name: String,
    /// The token from which it goes on.
    pub since: String,
    /// The log entries that it has yet to pass, over all shards.
    pub lag_entries: u64,
}

/// Where a consumer stands in one shard. It names no layout, so it holds on every replica and in the shard's children.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FeedPlace {
    /// The last change that it was given.
    pub given: ChangeMark,
    /// In a first copy, `given` is for rows only and this is for deletes. They run ahead of the rows, since a copy
    /// needs none from before it began, and can then take longer than the table keeps them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deletes: Option<ChangeMark>,
}

/// A point in the order of a shard's changes, which is by version and then by key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChangeMark {
    pub version: Position,
    /// `None` for the point after every change of this version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Key>,
}

impl FeedPlace {
    /// The place of a copy that equals the shard at `position`.
    pub fn at(position: Position) -> Self {
        Self { given: ChangeMark::after(position), deletes: None }
    }

    /// The place of an empty copy that begins while the shard is at `position`.
    pub fn empty_at(position: Position) -> Self {
        Self { given: ChangeMark::default(), deletes: Some(ChangeMark::after(position)) }
    }

    /// The position at which the shard equals the copy; `None` between two pages.
    pub fn snapshot(&self) -> Option<Position> {
        (self.given.key.is_none() && self.deletes.is_none()).then_some(self.given.version)
    }

    /// The last position whose deletes it does not need.
    pub fn needs_deletes_after(&self) -> Position {
        self.deletes.as_ref().unwrap_or(&self.given).passed()
    }

    /// The position that a replica must have applied to go on from here.
    pub fn furthest(&self) -> Position {
        self.deletes.iter().map(|mark| mark.version).fold(self.given.version, Position::max)
    }

    /// The log entries that it has yet to pass to reach the change at `newest`.
    pub fn entries_behind(&self, newest: Position) -> u64 {
        newest.0.saturating_sub(self.given.passed().0)
    }
}

impl ChangeMark {
    pub fn after(version: Position) -> Self {
        Self { version, key: None }
    }

    /// The last position whose changes all come before the mark.
    pub fn passed(&self) -> Position {
        Position(self.version.0.saturating_sub(self.key.is_some().into()))
    }

    /// Whether a change comes before the mark, or at it.
    pub fn covers(&self, version: Position, key: &[u8]) -> bool {
        version < self.version || version == self.version && self.key.as_ref().is_none_or(|last| key <= &last.0[..])
    }
}
