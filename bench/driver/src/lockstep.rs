//! Lockstep through its Rust client, with the default consistency and no retries.

use std::sync::Arc;
use std::time::Duration;

use lockstep_bench::Fault;
use lockstep_client::arrow::cast::AsArray;
use lockstep_client::arrow::types::{Float64Type, Int64Type};
use lockstep_client::arrow::{ArrayRef, Int64Array, RecordBatch, StringArray};
use lockstep_client::{Client, GetRequest, OpResult, Options, QueryRequest, ReadOptions, TextQuery};

use crate::failed;
use crate::keys::KeyStore;
use crate::text::{Hits, TOP, TextSearch, TextStore};

const TABLE: &str = "bench";

pub struct Lockstep(Client);

impl Lockstep {
    pub fn new(url: &str) -> anyhow::Result<Self> {
        Ok(Self(Client::with_options(url, Options { retry_for: Duration::ZERO, ..Options::default() })?))
    }

    async fn write(&self, columns: [(&str, ArrayRef); 2]) -> Result<(), Fault> {
        let reply = self.0.upsert(TABLE, RecordBatch::try_from_iter(columns).map_err(failed)?).await.map_err(failed)?;
        match reply.results.iter().find(|result| !matches!(result, OpResult::Applied(_))) {
            Some(other) => Err(Fault::Wrong(format!("an upsert gave {other:?}"))),
            None => Ok(()),
        }
    }
}

fn one(text: &str) -> ArrayRef {
    Arc::new(StringArray::from_iter_values([text]))
}

impl KeyStore for Lockstep {
    async fn put(&self, key: &str, value: &str) -> Result<(), Fault> {
        self.write([("key", one(key)), ("value", one(value))]).await
    }

    async fn holds(&self, key: &str, value: &str) -> Result<bool, Fault> {
        let keys = RecordBatch::try_from_iter([("key", one(key))]).map_err(failed)?;
        let request = GetRequest { keys, select: None, options: ReadOptions::default() };
        let rows = self.0.get(TABLE, request).await.map_err(failed)?.rows;
        let values = rows.column_by_name("value").and_then(|column| column.as_string_opt::<i32>());
        Ok(values.is_some_and(|values| values.iter().eq([Some(value)])))
    }
}

impl TextStore for Lockstep {
    async fn upsert(&self, rows: &[(i64, &str)]) -> Result<(), Fault> {
        let ids = Int64Array::from_iter_values(rows.iter().map(|row| row.0));
        let texts = StringArray::from_iter_values(rows.iter().map(|row| row.1));
        self.write([("id", Arc::new(ids)), ("body", Arc::new(texts))]).await
    }
}

impl TextSearch for Lockstep {
    async fn search(&self, words: &str) -> Result<Hits, Fault> {
        let request = QueryRequest {
            text: Some(TextQuery { query: words.into(), ..TextQuery::default() }),
            select: Some(vec!["id".into()]),
            limit: Some(TOP),
            ..QueryRequest::default()
        };
        let rows = self.0.query(TABLE, request).await.map_err(failed)?.rows;
        let ids = rows.column_by_name("id").and_then(|column| column.as_primitive_opt::<Int64Type>());
        let scores = rows.column_by_name("_score").and_then(|column| column.as_primitive_opt::<Float64Type>());
        let (ids, scores) = ids.zip(scores).ok_or_else(|| Fault::Wrong("the reply lacks ids or scores".into()))?;
        Ok(ids.values().iter().copied().zip(scores.values().iter().copied()).collect())
    }
}
