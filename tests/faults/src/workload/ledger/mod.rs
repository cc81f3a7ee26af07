//! Clients insert batches of rows, delete some, repeat old requests under their ids, and read accounts whole.
//!
//! No key is written by two batches, so every row that a read returns or lacks has exactly one explanation.

mod check;

use std::time::Duration;

use anyhow::Result;
use lockstep_client::{
    ColumnType, Consistency, Error, Op, OpResult, Position, QueryRequest, ReadOptions, TableSpec, Value, WriteRequest,
};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::Serialize;

use super::{Session, Workload, cells, columns, insist, integers, malformed, write_request};
use crate::history::Call;
use crate::members::Node;
use crate::verdict::Findings;

pub const TABLE: &str = "ledger";
const ROWS_PER_BATCH: usize = 3;
/// An account lives in one shard.
const BATCHES_PER_ACCOUNT: usize = 16;
const RECENT_BATCHES: usize = 24;
const FINAL_REPEATS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
enum Step {
    Insert,
    Delete,
}

/// One sending of a request.
#[derive(Clone, Debug, Serialize)]
struct Attempt {
    call: Call,
    results: Option<Vec<OpResult>>,
}

#[derive(Default, Serialize)]
struct Batch {
    inserts: Vec<Attempt>,
    /// Sent only once the insert is acknowledged.
    deletes: Vec<Attempt>,
    /// The token of the latest step that was acknowledged.
    #[serde(skip)]
    after: Option<(Step, String)>,
}

#[derive(Debug, Serialize)]
struct Read {
    call: Call,
    account: usize,
    /// For a local read, the one write that it must see.
    after: Option<(usize, Step)>,
    /// Each row's batch and version.
    rows: Vec<(usize, u64)>,
}

#[derive(Default, Serialize)]
struct Record {
    batches: Vec<Batch>,
    reads: Vec<Read>,
}

#[derive(Default, Serialize)]
pub struct Ledger(#[serde(serialize_with = "super::locked")] Mutex<Record>);

/// Its last op conflicts, so `all_or_nothing` must abort the others.
fn is_doomed(batch: usize) -> bool {
    batch % 7 == 6
}

fn deletes_by_filter(batch: usize) -> bool {
    batch.is_multiple_of(2)
}

fn account_of(batch: usize) -> usize {
    batch / BATCHES_PER_ACCOUNT
}

enum Choice {
    Write(usize, Step),
    Read(usize),
    ReadAfter(usize, Step, String),
}

impl Record {
    fn insert(&mut self) -> Choice {
        self.batches.push(Batch::default());
        Choice::Write(self.batches.len() - 1, Step::Insert)
    }

    fn choose(&mut self, rng: &mut StdRng) -> Choice {
        let count = self.batches.len();
        if count == 0 {
            return self.insert();
        }
        let oldest = if rng.random_bool(0.6) { count.saturating_sub(RECENT_BATCHES) } else { 0 };
        let batch = rng.random_range(oldest..count);
        match (rng.random_range(0..10), &self.batches[batch].after) {
            (0..3, _) => self.insert(),
            (3, Some(_)) if !is_doomed(batch) => Choice::Write(batch, Step::Delete),
            (3..5, _) => Choice::Write(batch, Step::Insert),
            (5, Some((step, token))) if !is_doomed(batch) => Choice::ReadAfter(batch, *step, token.clone()),
            _ => Choice::Read(account_of(batch)),
        }
    }
}

impl Workload for Ledger {
    const TABLE: &str = TABLE;
    const PAUSE: Duration = Duration::from_millis(4);

    async fn prepare(&self, session: &mut Session<'_>) -> Result<()> {
        let key = ["account", "batch", "row"];
        let spec = TableSpec {
            columns: columns(&key.map(|name| (name, ColumnType::Int64))),
            key: key.map(String::from).into(),
            shard_by: Some(vec!["account".into()]),
            shards: Some(2),
            history_seconds: Some(1),
            ..Default::default()
        };
        session.create(TABLE, spec).await
    }

    async fn step(&self, session: &mut Session<'_>) -> bool {
        let (node, choice) = (session.node(), self.0.lock().choose(&mut session.rng));
        let call = match choice {
            Choice::Write(batch, step) => self.write(session, &node, batch, step).await,
            Choice::Read(account) => self.read(session, &node, account, None, ReadOptions::default()).await,
            Choice::ReadAfter(batch, step, token) => {
                let options = ReadOptions { consistency: Consistency::Local, after: Some(token), ..Default::default() };
                self.read(session, &node, account_of(batch), Some((batch, step)), options).await
            }
        };
        call.succeeded()
    }

    async fn conclude(&self, session: &mut Session<'_>) -> Result<()> {
        let batches = self.0.lock().batches.len();
        let repeats = (0..batches).sample(&mut session.rng, FINAL_REPEATS);
        let session = &*session;
        for batch in repeats {
            let node = session.members.at(batch);
            insist("repeated writes resume", || self.write(session, &node, batch, Step::Insert)).await?;
        }
        for node in session.members.all() {
            for account in 0..=account_of(batches) {
                let options = || ReadOptions { replica: Some(node.name()), ..Default::default() };
                insist("every replica is read", || self.read(session, &node, account, None, options())).await?;
            }
        }
        Ok(())
    }

    fn check(&self, findings: &mut Findings) {
        check::check(&self.0.lock(), findings);
    }
}

impl Ledger {
    async fn write(&self, session: &Session<'_>, node: &Node, batch: usize, step: Step) -> Call {
        let (call, reply) = session.recorder.call(TABLE, node, node.client.write(TABLE, request(batch, step))).await;
        let batch = &mut self.0.lock().batches[batch];
        if let Some(reply) = reply.as_ref().filter(|_| batch.after.is_none() || step == Step::Delete) {
            batch.after = Some((step, reply.after.clone()));
        }
        let attempts = if step == Step::Insert { &mut batch.inserts } else { &mut batch.deletes };
        attempts.push(Attempt { call: call.clone(), results: reply.map(|reply| reply.results) });
        call
    }

    async fn read(
        &self,
        session: &Session<'_>,
        node: &Node,
        account: usize,
        after: Option<(usize, Step)>,
        options: ReadOptions,
    ) -> Call {
        let filter = Some(format!("account = {account}"));
        let query = QueryRequest {
            filter,
            select: Some(vec!["batch".into()]),
            limit: Some(1000),
            options,
            ..Default::default()
        };
        let row = |cells: &Vec<Value>| match cells[..] {
            [Value::Int(batch), Value::Int(version)] if account_of(batch as usize) == account => {
                Ok((batch as usize, version as u64))
            }
            _ => Err(malformed(cells)),
        };
        let rows = async {
            cells(&node.client.query(TABLE, query).await?.rows)?.iter().map(row).collect::<Result<_, Error>>()
        };
        let (call, rows) = session.recorder.call(TABLE, node, rows).await;
        self.0.lock().reads.extend(rows.map(|rows| Read { call: call.clone(), account, after, rows }));
        call
    }
}

/// The same every time, its id included.
fn request(batch: usize, step: Step) -> WriteRequest {
    let account = account_of(batch);
    let mut rows = integers([
        ("account", vec![account as i64; ROWS_PER_BATCH]),
        ("batch", vec![batch as i64; ROWS_PER_BATCH]),
        ("row", (0..ROWS_PER_BATCH as i64).collect()),
    ]);
    let mut ops = match step {
        Step::Insert => vec![Op::Upsert { if_version: None }; ROWS_PER_BATCH],
        Step::Delete if deletes_by_filter(batch) => {
            rows = rows.slice(0, 0);
            vec![Op::DeleteWhere { filter: format!("account = {account} AND batch = {batch}"), sequence: None }]
        }
        Step::Delete => vec![Op::Delete { if_version: None }; ROWS_PER_BATCH],
    };
    if is_doomed(batch) {
        ops[ROWS_PER_BATCH - 1] = Op::Upsert { if_version: Some(Position(1)) };
    }
    let request_id = Some(format!("{step:?}-{batch}"));
    WriteRequest { request_id, all_or_nothing: is_doomed(batch), ..write_request(ops, rows) }
}
