//! What the clients do. Each workload has a table, a record of what it asked and was told, and a checker of that record.

pub mod backups;
pub mod documents;
pub mod ledger;
pub mod names;
pub mod registers;
pub mod sequences;
pub mod stock;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use lockstep_client::arrow::{ArrayRef, Int64Array, RecordBatch};
use lockstep_client::{Code, ColumnSpec, ColumnType, Error, Op, Params, QueryRequest, TableSpec, Value, WriteRequest};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::{Serialize, Serializer};
use tokio::sync::SetOnce;
use tokio::time::timeout;

use crate::history::{Call, Recorder, is_outage};
use crate::members::{Members, Node, eventually};
use crate::verdict::{Check, Findings};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(40);

/// Those of the workloads that both harnesses run.
pub const TABLES: [&str; 4] = [registers::TABLE, ledger::TABLE, documents::TABLE, stock::TABLE];

pub trait Workload: Serialize {
    const TABLE: &str;
    /// Whether the first client changes tables, and takes no part in what the others do.
    const HAS_OPERATOR: bool = false;
    /// The mean of a client's rest between steps.
    const PAUSE: Duration;

    /// Creates the table.
    async fn prepare(&self, session: &mut Session) -> Result<()>;
    /// Makes a request, or a few, under faults. False if one failed.
    async fn step(&self, session: &mut Session) -> bool;
    /// After healing, writes again and reads everything back. An error means that the cluster did not recover.
    async fn conclude(&self, session: &mut Session) -> Result<()>;
    fn check(&self, findings: &mut Findings);

    /// Takes steps until `done` is set.
    async fn work(&self, mut session: Session<'_>, pause: Duration, done: &SetOnce<()>) {
        while !done.initialized() {
            let answered = self.step(&mut session).await;
            let pause = pause.mul_f64(session.rng.random_range(0.0..2.0));
            timeout(if answered { pause } else { pause.max(PAUSE_AFTER_FAILURE) }, done.wait()).await.ok();
        }
    }
}

/// What a harness chooses of a table, in place of its workload's defaults.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    pub shards: Option<u32>,
    pub replicas: Option<u32>,
    /// How many keys the documents have.
    pub documents: Option<i64>,
}

/// One client.
pub struct Session<'a> {
    pub members: &'a Members,
    pub recorder: &'a Recorder,
    pub shape: Shape,
    pub place: usize,
    pub rng: StdRng,
}

impl Session<'_> {
    /// Each client keeps to one node, so that a node which hangs does not soon hold them all.
    fn node(&self) -> Node {
        self.members.at(self.place)
    }

    fn any_node(&mut self) -> Node {
        self.members.at(self.rng.random::<u16>().into())
    }

    fn shaped(&self, spec: TableSpec) -> TableSpec {
        TableSpec { shards: self.shape.shards.or(spec.shards), replicas: self.shape.replicas, ..spec }
    }

    async fn create(&self, table: &str, spec: TableSpec) -> Result<()> {
        let spec = self.shaped(spec);
        let create = || async { Ok(self.node().client.create_table(table, spec.clone()).await?) };
        eventually(&format!("{table} is created"), create).await
    }
}

/// Repeats a recorded request until it succeeds.
async fn insist<F: Future<Output = Call>>(what: &str, attempt: impl Fn() -> F) -> Result<()> {
    eventually(what, || async { attempt().await.error.map_or(Ok(()), |error| Err(error.into())) }).await
}

/// Reports each error that the faults do not explain.
pub fn check_errors(calls: &[Call], findings: &mut Findings) {
    let is_expected = |call: &Call, error: &Error| match call.workload {
        _ if is_outage(error) || names_no_member(error) => true,
        documents::TABLE => documents::explains(error),
        // Their checkers judge whether it should have been found.
        names::ALIAS | backups::TABLE => error.code == Code::NotFound,
        _ => false,
    };
    for call in calls {
        if let Some(error) = call.error.as_ref().filter(|error| !is_expected(call, error)) {
            let evidence = format!("{} {call}: {}: {error}", call.workload, error.code.name());
            findings.violation(Check::ExpectedErrors, evidence);
        }
    }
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

/// The first column of the rows that a query finds, which must hold integers.
async fn read_integers(node: &Node, table: &str, column: &str) -> Result<Vec<i64>, Error> {
    let query = QueryRequest { select: Some(vec![column.into()]), limit: Some(1000), ..Default::default() };
    let first =
        |row: &Vec<Value>| if let Some(&Value::Int(value)) = row.first() { Ok(value) } else { Err(malformed(row)) };
    cells(&node.client.query(table, query).await?.rows)?.iter().map(first).collect()
}

fn malformed(reply: impl std::fmt::Debug) -> Error {
    Error::internal(format!("a reply of the wrong shape: {reply:?}"))
}

fn locked<T: Serialize, S: Serializer>(value: &Mutex<T>, serializer: S) -> Result<S::Ok, S::Error> {
    value.lock().serialize(serializer)
}
