//! The table that the client's tests use. A row is a function of its id.

use std::sync::Arc;

use lockstep_client::arrow::cast::AsArray;
use lockstep_client::arrow::types::{Float32Type, Int64Type};
use lockstep_client::arrow::{ArrayRef, FixedSizeListArray, Int64Array, RecordBatch, StringArray};
use lockstep_client::{
    Client, ColumnSpec, ColumnType, ContainsRequest, IndexKindSpec, IndexSpec, Metric, Op, Params, TableSpec,
    WriteRequest,
};

pub const TABLE: &str = "notes";
const BODIES: [&str; 3] = ["raft log", "delete bitmap", "log bitmap index"];

pub async fn create(client: &Client, shards: u32, ids: std::ops::Range<i64>) {
    let columns =
        [("id", ColumnType::Int64), ("body", ColumnType::String), ("emb", ColumnType::Vector { dimensions: 2 })];
    let spec = TableSpec {
        columns: columns.map(|(name, ty)| ColumnSpec { name: name.into(), ty }).into(),
        key: vec!["id".into()],
        shards: Some(shards),
        indexes: vec![
            index("text", "body", IndexKindSpec::Text { analyzer: None }),
            index("near", "emb", IndexKindSpec::Vector { metric: Some(Metric::L2) }),
        ],
        ..TableSpec::default()
    };
    client.create_table(TABLE, spec).await.unwrap();
    client.upsert(TABLE, rows(&Vec::from_iter(ids))).await.unwrap();
}

pub fn index(name: &str, column: &str, kind: IndexKindSpec) -> IndexSpec {
    IndexSpec { name: name.into(), column: column.into(), path: None, kind }
}

pub fn rows(ids: &[i64]) -> RecordBatch {
    let bodies = StringArray::from_iter_values(ids.iter().map(|&id| BODIES[id as usize % BODIES.len()]));
    let vectors = ids.iter().map(|&id| Some([Some(id as f32), Some(0.0)]));
    let vectors = FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(vectors, 2);
    let ids: ArrayRef = Arc::new(Int64Array::from(ids.to_vec()));
    RecordBatch::try_from_iter([("id", ids), ("body", Arc::new(bodies)), ("emb", Arc::new(vectors))]).unwrap()
}

pub fn keys(ids: &[i64]) -> RecordBatch {
    rows(ids).project(&[0]).unwrap()
}

pub fn write(ops: Vec<Op>, ids: &[i64]) -> WriteRequest {
    WriteRequest { request_id: None, ops, rows: rows(ids), params: Params::new(), all_or_nothing: false }
}

pub fn integers(rows: &RecordBatch, column: &str) -> Vec<i64> {
    rows[column].as_primitive::<Int64Type>().values().to_vec()
}

pub async fn contains(client: &Client, ids: &[i64], since: Option<&str>) -> Vec<bool> {
    let request = ContainsRequest { keys: keys(ids), since: since.map(Into::into), options: Default::default() };
    client.contains(TABLE, request).await.unwrap()
}
