//! What the clients do. Each workload has a table, a record of what it asked and was told, and a checker of that record.

pub mod documents;
pub mod ledger;
pub mod registers;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use lockstep_client::arrow::{ArrayRef, Int64Array, RecordBatch};
use lockstep_client::{Code, ColumnSpec, ColumnType, Error, Op, Params, TableSpec, Value, WriteRequest};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use serde::{Serialize, Serializer};

use crate::cluster::{Cluster, Node, eventually};
use crate::history::{Call, Recorder, is_outage};
use crate::verdict::Findings;

pub const TABLES: [&str; 3] = [registers::TABLE, ledger::TABLE, documents::TABLE];

pub trait Workload {
    const TABLE: &str;
    const CLIENTS: usize;
    /// A client's rest between steps.
    const PAUSE: Duration;

    /// Creates the table.
    async fn prepare(&self, session: &mut Session) -> Result<()>;
    /// Makes a request, or a few, under faults. False if one failed.
    async fn step(&self, session: &mut Session) -> bool;
    /// After healing, writes again and reads everything back. An error means that the cluster did not recover.
    async fn conclude(&self, session: &mut Session) -> Result<()>;
    fn check(&self, findings: &mut Findings);
}

/// One client.
pub struct Session<'a> {
    pub cluster: &'a Cluster,
    pub recorder: &'a Recorder,
    pub place: usize,
    pub rng: StdRng,
}

impl Session<'_> {
    /// The node that this client speaks to.
    fn node(&self) -> Node {
        self.cluster.member(self.place)
    }

    async fn create(&self, table: &str, spec: TableSpec) -> Result<()> {
        let create = || async { Ok(self.node().client.create_table(table, spec.clone()).await?) };
        eventually(&format!("{table} is created"), create).await
    }
}

/// Repeats a recorded request until it succeeds.
async fn insist<F: Future<Output = Call>>(what: &str, attempt: impl Fn() -> F) -> Result<()> {
    eventually(what, || async { attempt().await.error.map_or(Ok(()), |error| Err(error.into())) }).await
}

/// Whether the faults explain the error of a call.
pub fn is_expected(call: &Call, error: &Error) -> bool {
    is_outage(error) || names_no_member(error) || (call.workload == documents::TABLE && documents::explains(error))
}

/// A request may name a node that is not admitted yet, or has just been removed.
pub fn names_no_member(error: &Error) -> bool {
    matches!(error.code, Code::InvalidArgument | Code::NotFound) && error.message.contains("unknown node")
}

fn columns(columns: &[(&str, ColumnType)]) -> Vec<ColumnSpec> {
    columns.iter().map(|&(name, ty)| ColumnSpec { name: name.into(), ty }).collect()
}

fn integers<const N: usize>(columns: [(&str, Vec<i64>); N]) -> RecordBatch {
    let columns = columns.map(|(name, values)| (name, Arc::new(Int64Array::from(values)) as ArrayRef));
    RecordBatch::try_from_iter(columns).expect("the columns have one length")
}

fn write_request(ops: Vec<Op>, rows: RecordBatch) -> WriteRequest {
    WriteRequest { request_id: None, ops, rows, params: Params::new(), all_or_nothing: false }
}

/// The cells of a reply, row by row.
fn cells(batch: &RecordBatch) -> Result<Vec<Vec<Value>>, Error> {
    let types = batch.schema_ref().fields().iter().map(|field| ColumnType::of_field(field)).collect::<Option<Vec<_>>>();
    let types = types.ok_or_else(|| malformed(batch.schema()))?;
    let row = |row| batch.columns().iter().zip(&types).map(|(array, &ty)| Value::of_cell(array, ty, row)).collect();
    Ok((0..batch.num_rows()).map(row).collect())
}

fn malformed(reply: impl std::fmt::Debug) -> Error {
    Error::internal(format!("a reply of the wrong shape: {reply:?}"))
}

fn locked<T: Serialize, S: Serializer>(value: &Mutex<T>, serializer: S) -> Result<S::Ok, S::Error> {
    value.lock().serialize(serializer)
}
