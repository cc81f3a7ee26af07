//! The bodies of the change feed, and of its named consumers.

use lockstep_model::{self as model, Error, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Row, Rows};
use crate::wait_of;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangesRequest {
    /// A token, a snapshot's name, or a page's `next`. Without one, the changes lead from an empty table to the present.
    since: Option<String>,
    /// The most changes to give. Default: 1,000.
    limit: Option<u64>,
    /// How long to wait for a first change: 0, the default, to 300.
    wait_seconds: Option<f64>,
}

impl TryFrom<ChangesRequest> for model::ChangesRequest {
    type Error = Error;

    fn try_from(ChangesRequest { since, limit, wait_seconds }: ChangesRequest) -> Result<Self> {
        Ok(Self { since, limit, wait: wait_of(wait_seconds.unwrap_or_default())? })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ChangesReply<'a> {
    /// To apply in order to a copy of the table as of `since`.
    pub changes: Vec<Change<'a>>,
    /// The `since` of the next request.
    next: &'a str,
    /// If false, the copy now equals the table at the snapshot whose token is `next`.
    more: bool,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Change<'a> {
    /// Every column, and `_version`.
    Upsert(Row<'a>),
    /// The key, and `_version`.
    Delete(Row<'a>),
}

impl<'a> ChangesReply<'a> {
    /// `rows` wraps `reply.rows`.
    pub fn new(reply: &'a model::ChangesReply, rows: &'a Rows) -> Self {
        let change = |(row, &deleted): (Row<'a>, _)| {
            if deleted { Change::Delete(row.only_key(&reply.key)) } else { Change::Upsert(row) }
        };
        Self { changes: rows.iter().zip(&reply.deleted).map(change).collect(), next: &reply.next, more: reply.more }
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FeedPlace {
    /// A token or a snapshot's name. Default: the present.
    pub since: Option<String>,
}

/// A named consumer of a table's changes.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Feed {
    name: String,
    /// The token from which it goes on.
    since: String,
    /// The log entries that it has yet to pass, over all shards.
    lag_entries: u64,
}

impl From<model::FeedInfo> for Feed {
    fn from(model::FeedInfo { name, since, lag_entries }: model::FeedInfo) -> Self {
        Self { name, since, lag_entries }
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct FeedList {
    feeds: Vec<Feed>,
}

impl From<Vec<model::FeedInfo>> for FeedList {
    fn from(feeds: Vec<model::FeedInfo>) -> Self {
        Self { feeds: feeds.into_iter().map(Into::into).collect() }
    }
}
