//! The change feed, and its named consumers.

use lockstep_model::{ChangesReply, ChangesRequest, Error, Result, ipc};

use super::struct_pair;
use crate::{v1, wait_of};

struct_pair!(FeedInfo, Feed, name, since, lag_entries);

impl v1::ChangesRequest {
    pub fn new(table: &str, ChangesRequest { since, limit, wait }: ChangesRequest) -> Self {
        Self { table: table.to_owned(), since, limit, wait_seconds: wait.as_secs_f64() }
    }
}

impl TryFrom<v1::ChangesRequest> for ChangesRequest {
    type Error = Error;

    fn try_from(request: v1::ChangesRequest) -> Result<Self> {
        Ok(Self { since: request.since, limit: request.limit, wait: wait_of(request.wait_seconds)? })
    }
}

impl TryFrom<ChangesReply> for v1::ChangesResponse {
    type Error = Error;

    fn try_from(ChangesReply { rows, deleted, key, next, more }: ChangesReply) -> Result<Self> {
        Ok(Self { rows: ipc::encode(&rows)?, deleted, key, next, more })
    }
}

impl TryFrom<v1::ChangesResponse> for ChangesReply {
    type Error = Error;

    fn try_from(v1::ChangesResponse { rows, deleted, key, next, more }: v1::ChangesResponse) -> Result<Self> {
        Ok(Self { rows: ipc::decode(rows)?, deleted, key, next, more })
    }
}
