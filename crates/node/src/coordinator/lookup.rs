//! `get` and `contains`: reads by primary key.

use std::sync::Arc;
use std::sync::OnceLock;

use arrow_array::RecordBatch;
use lockstep_env::Cost;
use lockstep_model::rows::conform;
use lockstep_model::{
    Consistency, ContainsRequest, Error, GetReply, GetRequest, Key, KeyEncoder, Result, ShardId, Table, limits, quoted,
};
use lockstep_shard::query::ShardRead;

use super::Coordinator;
use super::attempt::{Attempt, TableRef};
use super::plan::select;
use super::session::{Session, covered, expecting};

impl Coordinator {
    /// `build` makes the request under a schema, and is called again if that schema was out of date.
    pub async fn get(
        self: &Arc<Self>,
        table: &str,
        build: impl Fn(&Table) -> Result<GetRequest> + Send + Sync,
    ) -> Result<GetReply> {
        let (build, consistency) = (&build, &OnceLock::new());
        let get = |attempt: Attempt| async move {
            let request = build(&attempt.table)?;
            consistency.get_or_init(|| request.options.consistency);
            let keys = attempt
                .env()
                .compute(Cost::Rows(request.keys.num_rows()), || encode_keys(&attempt.table, &request.keys))?;
            let columns = select(&attempt.table, request.select.as_deref(), |_| true)?;
            let rows = Session::open(attempt, &request.options).await?.fetch(keys, &columns, None).await?;
            Ok(GetReply { found: rows.found, rows: rows.rows })
        };
        self.attempt(|| (TableRef::Name(table), known(consistency)), get).await
    }

    /// `build` is as for [`Self::get`].
    pub async fn contains(
        self: &Arc<Self>,
        table: &str,
        build: impl Fn(&Table) -> Result<ContainsRequest> + Send + Sync,
    ) -> Result<Vec<bool>> {
        let (build, consistency) = (&build, &OnceLock::new());
        let contains = |attempt: Attempt| async move {
            let request = build(&attempt.table)?;
            consistency.get_or_init(|| request.options.consistency);
            let keys = attempt
                .env()
                .compute(Cost::Rows(request.keys.num_rows()), || encode_keys(&attempt.table, &request.keys))?;
            let mut session = Session::open(attempt, &request.options).await?;
            let since = match &request.since {
                Some(since) => Some(session.positions_of(since).await?),
                None => None,
            };
            since.iter().flatten().for_each(|(&shard, &position)| session.read_at_least(shard, position));
            let read = |shard, keys| {
                let since = since.as_ref().map(|since| covered(since, shard)).transpose()?;
                Ok(ShardRead::Contains { keys, since })
            };
            session.ask_by_key(keys, read, expecting!(Flags)).await
        };
        self.attempt(|| (TableRef::Name(table), known(consistency)), contains).await
    }
}

/// A request's consistency is known only once it has been built.
fn known(consistency: &OnceLock<Consistency>) -> Consistency {
    consistency.get().copied().unwrap_or_default()
}

fn encode_keys(table: &Table, keys: &RecordBatch) -> Result<Vec<(ShardId, Key)>> {
    if keys.num_rows() > limits::REQUEST_ROWS {
        return Err(Error::too_large(format!("a request has at most {} keys", limits::REQUEST_ROWS)));
    }
    let keys = conform(table, keys, |row| format!("key {row}"))?;
    let is_key = |name: &str| table.key_columns().any(|column| column.name == name);
    if let Some(field) = keys.schema_ref().fields().iter().find(|field| !is_key(field.name())) {
        return Err(Error::invalid_argument(format!("column {} is not part of the key", quoted(field.name()))));
    }
    if keys.num_rows() == 0 {
        return Ok(Vec::new());
    }
    let (encoder, mut scratch) = (KeyEncoder::new(table, &keys)?, Vec::new());
    Ok((0..keys.num_rows()).map(|row| (encoder.shard(row, &mut scratch), encoder.key(row))).collect())
}
