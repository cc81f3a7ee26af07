//! Clients add to counters with `update` and `update_where`, repeat those requests, and write rows that expire. One
//! keeps a copy of the table from its change feed, and another clones the table and renames the clones.

mod check;
mod mirror;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use lockstep_client::arrow::{ArrayRef, Int64Array, RecordBatch, TimestampMicrosecondArray};
use lockstep_client::{ColumnType, Error, Op, OpResult, QueryRequest, ReadOptions, TableSpec, Value, WriteRequest};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::Serialize;

use self::mirror::Mirror;
use super::{Session, Workload, cells, columns, insist, integers, malformed, write_request};
use crate::history::Call;
use crate::members::{Node, eventually};
use crate::verdict::Findings;

pub const TABLE: &str = "stock";
/// The keys below this are counters, which are never deleted. Those from here to `KEYS` come and go.
const COUNTERS: i64 = 8;
const KEYS: i64 = 40;
/// Each is verified at the end if it was left behind.
const MOST_CLONES: usize = 4;
/// In microseconds since 1970: before and after any time that a fault sets a clock to.
const PAST: i64 = 1;
const FUTURE: i64 = 1 << 55;

/// By key: the count, and the version.
type Rows = BTreeMap<i64, (i64, i64)>;

/// A request that adds one to some counters. It keeps its id however often it is sent.
#[derive(Serialize)]
struct Increment {
    counters: Vec<i64>,
    by_filter: bool,
    attempts: Vec<(Call, Option<Vec<OpResult>>)>,
}

/// The counters as they were at some time during `call`: in the table, or in a clone that the call made.
#[derive(Serialize)]
struct Reading {
    call: Call,
    rows: Rows,
}

#[derive(Default, Serialize)]
struct Record {
    increments: Vec<Increment>,
    readings: Vec<Reading>,
    clones: usize,
    mirror: Mirror,
}

#[derive(Default, Serialize)]
pub struct Stock(#[serde(serialize_with = "super::locked")] Mutex<Record>);

impl Workload for Stock {
    const TABLE: &str = TABLE;
    const PAUSE: Duration = Duration::from_millis(6);

    async fn prepare(&self, session: &mut Session<'_>) -> Result<()> {
        let spec = TableSpec {
            columns: columns(&[("id", ColumnType::Int64), ("n", ColumnType::Int64), ("until", ColumnType::Timestamp)]),
            key: vec!["id".into()],
            expires: Some("until".into()),
            // So that only the named feed keeps what its consumer needs.
            history_seconds: Some(0),
            ..Default::default()
        };
        session.create(TABLE, spec).await?;
        let node = session.node();
        let mut counters = upserts(&Vec::from_iter((0..COUNTERS).map(|id| (id, Some(FUTURE)))));
        counters.request_id = Some("counters".into());
        eventually("the counters are made", || async { Ok(node.client.write(TABLE, counters.clone()).await?) }).await?;
        eventually("the feed is named", || async { Ok(node.client.set_feed(TABLE, mirror::FEED, None).await?) })
            .await?;
        Ok(())
    }

    async fn step(&self, session: &mut Session<'_>) -> bool {
        let node = session.node();
        let call = match (session.place, session.rng.random_range(0..20)) {
            (0, _) => {
                let (node, limit) = (session.any_node(), *[1, 3, 20, 1000].choose(&mut session.rng).expect("some"));
                self.follow(session, &node, limit).await.0
            }
            (1, 0) if self.0.lock().clones < MOST_CLONES => self.branch(session, &node).await,
            (_, 0..9) => {
                let number = self.0.lock().choose_increment(&mut session.rng);
                self.increment(session, &node, number).await
            }
            (_, 9..12) => self.read(session, &node).await,
            _ => session.recorder.call(TABLE, &node, node.client.write(TABLE, churn(&mut session.rng))).await.0,
        };
        call.succeeded()
    }

    async fn conclude(&self, session: &mut Session<'_>) -> Result<()> {
        let (session, node) = (&*session, session.node());
        // Each has then been applied exactly once, so the last reading has only one right answer.
        let count = self.0.lock().increments.len();
        for number in 0..count {
            insist("increments are repeated", || self.increment(session, &node, number)).await?;
        }
        insist("the counters are read", || self.read(session, &node)).await?;
        let filter = || Some("until < TIMESTAMP '1971-01-01'".to_owned());
        eventually("every row that is due has expired", || async {
            let due = read_rows(&node, TABLE, QueryRequest { filter: filter(), ..Default::default() }).await?;
            ensure!(due.is_empty(), "{due:?} are left");
            Ok(())
        })
        .await?;
        eventually("the copy catches up", || async {
            let (call, is_compared) = self.follow(session, &node, 1000).await;
            ensure!(is_compared, "{:?}", call.error);
            Ok(())
        })
        .await
    }

    fn check(&self, findings: &mut Findings) {
        let record = self.0.lock();
        check::check(&record, findings);
        record.mirror.check(findings);
    }
}

impl Record {
    /// One in four is a repeat.
    fn choose_increment(&mut self, rng: &mut StdRng) -> usize {
        if !self.increments.is_empty() && rng.random_ratio(1, 4) {
            return rng.random_range(0..self.increments.len());
        }
        let count = rng.random_range(1..5);
        let counters = (0..COUNTERS).sample(rng, count);
        self.increments.push(Increment { counters, by_filter: rng.random_ratio(1, 3), attempts: Vec::new() });
        self.increments.len() - 1
    }
}

impl Increment {
    fn request(&self, number: usize) -> WriteRequest {
        let (set, rows) = (BTreeMap::from([("n".into(), "n + 1".into())]), integers([("id", self.counters.clone())]));
        let request = if self.by_filter {
            // With `+ 0` it goes to every shard.
            let filter = Vec::from_iter(self.counters.iter().map(|id| format!("id + 0 = {id}"))).join(" OR ");
            write_request(vec![Op::UpdateWhere { filter, set, sequence: None }], rows.slice(0, 0))
        } else {
            write_request(vec![Op::Update { set, if_version: None, sequence: None }; self.counters.len()], rows)
        };
        WriteRequest { request_id: Some(format!("increment-{number}")), ..request }
    }
}

impl Stock {
    async fn increment(&self, session: &Session<'_>, node: &Node, number: usize) -> Call {
        let request = self.0.lock().increments[number].request(number);
        let (call, reply) = session.recorder.call(TABLE, node, node.client.write(TABLE, request)).await;
        self.0.lock().increments[number].attempts.push((call.clone(), reply.map(|reply| reply.results)));
        call
    }

    async fn read(&self, session: &Session<'_>, node: &Node) -> Call {
        let (call, rows) = session.recorder.call(TABLE, node, read_rows(node, TABLE, QueryRequest::default())).await;
        self.0.lock().readings.extend(rows.map(|rows| Reading { call: call.clone(), rows }));
        call
    }

    /// Gives the first call that failed, or the last.
    async fn branch(&self, session: &Session<'_>, node: &Node) -> Call {
        let [clone, renamed] = {
            let mut record = self.0.lock();
            record.clones += 1;
            ["clone", "renamed"].map(|stem| format!("{stem}-{}", record.clones))
        };
        let (recorder, other) = (session.recorder, session.members.at(session.place + 1));
        let (cloning, Some(())) = recorder.call(TABLE, node, node.client.clone_table(TABLE, &clone)).await else {
            return self.read(session, node).await;
        };
        let (call, done) = recorder.call(TABLE, &other, other.client.rename_table(&clone, &renamed)).await;
        let Some(()) = done else { return call };
        let (call, rows) = recorder.call(TABLE, node, read_rows(node, &renamed, QueryRequest::default())).await;
        let Some(rows) = rows else { return call };
        self.0.lock().readings.push(Reading { call: cloning, rows });
        call
    }
}

/// Deletes a few rows that are no counters, or writes them with a time that has passed, has not, or is NULL.
fn churn(rng: &mut StdRng) -> WriteRequest {
    let ids = (COUNTERS..KEYS).sample(rng, 3);
    if rng.random_ratio(1, 3) {
        return write_request(vec![Op::Delete { if_version: None }; ids.len()], integers([("id", ids)]));
    }
    upserts(&Vec::from_iter(ids.into_iter().map(|id| (id, [Some(PAST), Some(FUTURE), None][rng.random_range(0..3)]))))
}

fn upserts(rows: &[(i64, Option<i64>)]) -> WriteRequest {
    let until = TimestampMicrosecondArray::from_iter(rows.iter().map(|&(_, until)| until)).with_timezone("UTC");
    let columns: [(_, ArrayRef); _] = [
        ("id", Arc::new(Int64Array::from_iter_values(rows.iter().map(|&(id, _)| id)))),
        ("n", Arc::new(Int64Array::from(vec![0; rows.len()]))),
        ("until", Arc::new(until)),
    ];
    let batch = RecordBatch::try_from_iter(columns).expect("the columns have one length");
    write_request(vec![Op::Upsert { if_version: None }; rows.len()], batch)
}

fn at_snapshot(token: &str) -> QueryRequest {
    QueryRequest { options: ReadOptions { snapshot: Some(token.into()), ..Default::default() }, ..Default::default() }
}

async fn read_rows(node: &Node, table: &str, query: QueryRequest) -> Result<Rows, Error> {
    let query = QueryRequest { select: Some(vec!["id".into(), "n".into()]), limit: Some(1000), ..query };
    let rows = cells(&node.client.query(table, query).await?.rows)?;
    let row = |cells: &Vec<Value>| match cells[..] {
        [Value::Int(id), Value::Int(count), Value::Int(version)] => Ok((id, (count, version))),
        _ => Err(malformed(cells)),
    };
    let by_key: Rows = rows.iter().map(row).collect::<Result<_, _>>()?;
    if by_key.len() == rows.len() { Ok(by_key) } else { Err(malformed(rows)) }
}
