//! The change feed as a user asks for it, and what comes back.

use std::time::Duration;

use arrow_array::RecordBatch;
use serde::{Deserialize, Serialize};

use crate::Position;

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

/// Where a consumer stands in one shard.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FeedPlace {
    pub position: Position,
}
