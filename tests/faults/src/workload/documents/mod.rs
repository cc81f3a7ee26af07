//! Some clients keep replacing documents. The others read a snapshot whole, and put the same questions about it
//! to every replica, each with another page size, at once and again later.

mod check;
mod document;
mod model;
mod question;

use std::time::Duration;

use anyhow::Result;
use lockstep_client::{
    Code, Consistency, Error, IndexKindSpec, IndexSpec, Metric, Op, QueryRequest, ReadOptions, TableChange, TableSpec,
    Value,
};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::Serialize;

use super::{Session, Workload, cells, columns, insist, write_request};
use crate::history::{Call, Micros};
use crate::members::{Node, eventually};
use crate::verdict::Findings;
use document::{COLUMNS, Document};
use question::{DEPTH, Question};

pub const TABLE: &str = "documents";
const HISTORY: Duration = Duration::from_secs(3);
const SMALL_TABLE: i64 = 300;
/// Enough for a codebook to be trained, so that approximate search is approximate.
pub const LARGE_TABLE: i64 = 4400;
const QUESTIONS_PER_SNAPSHOT: usize = 12;

#[derive(Serialize)]
struct Snapshot {
    token: String,
    /// When its first page was asked for.
    taken: Micros,
    pages: usize,
    rows: Vec<Document>,
    inquiries: Vec<Inquiry>,
}

#[derive(Serialize)]
struct Inquiry {
    question: Question,
    answers: Vec<Answer>,
    /// The calls that were told that the snapshot had expired.
    expired: Vec<Call>,
}

#[derive(Serialize)]
struct Answer {
    replica: usize,
    /// One for each page.
    calls: Vec<Call>,
    rows: Vec<Vec<Value>>,
    /// For an approximate search, which other shards may answer otherwise: its reply's token, which names the shards.
    shards: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Documents {
    /// By how much the fastest monotonic clock gains, as a share of the time that passes.
    #[serde(skip)]
    drift: f64,
    #[serde(skip)]
    keys: Mutex<i64>,
    #[serde(serialize_with = "super::locked")]
    snapshots: Mutex<Vec<Snapshot>>,
}

/// The index on `title` comes and goes, and the checker judges each expiry.
pub fn explains(error: &Error) -> bool {
    error.code == Code::SnapshotExpired
        || error.message.contains("\"title\" has no text index")
        // It was dropped and built again between two pages.
        || error.message.starts_with("a search of title: the cursor belongs to another query")
}

/// Builds or drops an index, and says which.
pub fn index_change(rng: &mut StdRng) -> (String, TableChange) {
    let index = match rng.random_range(0..3) {
        0 => index("title", IndexKindSpec::Text { analyzer: None }),
        1 => index("price", IndexKindSpec::Value { value_type: None }),
        _ => index("tag", IndexKindSpec::Value { value_type: None }),
    };
    if rng.random_bool(0.7) {
        (format!("build {}", index.name), TableChange::AddIndex(index))
    } else {
        (format!("drop {}", index.name), TableChange::DropIndex(index.name))
    }
}

fn index(column: &str, kind: IndexKindSpec) -> IndexSpec {
    IndexSpec { name: column.into(), column: column.into(), path: None, kind }
}

impl Workload for Documents {
    const TABLE: &str = TABLE;
    const PAUSE: Duration = Duration::from_millis(15);

    async fn prepare(&self, session: &mut Session<'_>) -> Result<()> {
        let spec = TableSpec {
            columns: columns(&COLUMNS),
            key: vec!["id".into()],
            shards: Some(session.rng.random_range(1..=3)),
            history_seconds: Some(HISTORY.as_secs()),
            indexes: vec![
                index("body", IndexKindSpec::Text { analyzer: None }),
                index("embedding", IndexKindSpec::Vector { metric: Some(Metric::L2) }),
            ],
            ..Default::default()
        };
        session.create(TABLE, spec).await?;
        let keys = if session.rng.random_ratio(1, 5) { LARGE_TABLE } else { SMALL_TABLE };
        let keys = session.shape.documents.unwrap_or(keys);
        *self.keys.lock() = keys;
        let rows = Document::batch(&(0..keys).map(|id| Document::random(id, &mut session.rng)).collect::<Vec<_>>());
        let request = write_request(vec![Op::Upsert { if_version: None }; rows.num_rows()], rows);
        eventually("the documents are loaded", || async {
            Ok(session.node().client.write(TABLE, request.clone()).await?)
        })
        .await
        .map(drop)
    }

    async fn step(&self, session: &mut Session<'_>) -> bool {
        if session.place.is_multiple_of(2) {
            return self.write(session).await.succeeded();
        }
        let (count, is_spent) = {
            let snapshots = self.snapshots.lock();
            (snapshots.len(), snapshots.last().is_none_or(|last| last.inquiries.len() >= QUESTIONS_PER_SNAPSHOT))
        };
        let node = session.any_node();
        if is_spent {
            return self.take_snapshot(session, &node).await.succeeded();
        }
        let age = if session.rng.random_ratio(1, 4) { session.rng.random_range(0..count.min(8)) } else { 0 };
        self.inquire(session, count - 1 - age).await
    }

    async fn conclude(&self, session: &mut Session<'_>) -> Result<()> {
        let node = session.members.at(session.place + 1);
        insist("the documents are read", || self.take_snapshot(session, &node)).await?;
        let last = self.snapshots.lock().len() - 1;
        for _ in 0..QUESTIONS_PER_SNAPSHOT {
            self.inquire(session, last).await;
        }
        Ok(())
    }

    fn check(&self, findings: &mut Findings) {
        self.snapshots.lock().iter().for_each(|snapshot| check::check(snapshot, self.drift, findings));
    }
}

impl Documents {
    pub fn with_drift(drift: f64) -> Self {
        Self { drift, ..Self::default() }
    }

    async fn write(&self, session: &mut Session<'_>) -> Call {
        let (keys, rng) = (*self.keys.lock(), &mut session.rng);
        let documents: Vec<_> =
            (0..rng.random_range(1..=8)).map(|_| Document::random(rng.random_range(0..keys), rng)).collect();
        let op = |_| match rng.random_range(0..10) {
            0..2 => Op::Delete { if_version: None },
            2..4 => Op::Patch { columns: vec!["body".into(), "price".into()], create: false, if_version: None },
            _ => Op::Upsert { if_version: None },
        };
        let request = write_request(documents.iter().map(op).collect(), Document::batch(&documents));
        let node = session.node();
        session.recorder.call(TABLE, &node, node.client.write(TABLE, request)).await.0
    }

    /// Reads every row, in pages that alternate between nodes. Gives the last call.
    async fn take_snapshot(&self, session: &Session<'_>, first: &Node) -> Call {
        let select = Some(COLUMNS.map(|(name, _)| name.to_owned()).into());
        let mut query = QueryRequest { select, limit: Some(*self.keys.lock() as u64 / 2), ..Default::default() };
        let taken = session.recorder.now();
        let mut snapshot = Snapshot { token: String::new(), taken, pages: 0, rows: Vec::new(), inquiries: Vec::new() };
        loop {
            let node = if snapshot.pages.is_multiple_of(2) { first.clone() } else { session.node() };
            let page = async {
                let page = node.client.query(TABLE, query.clone()).await?;
                Ok((cells(&page.rows)?.iter().map(|row| Document::of(row)).collect::<Result<Vec<_>, _>>()?, page))
            };
            let (call, page) = session.recorder.call(TABLE, &node, page).await;
            let Some((rows, page)) = page else { return call };
            snapshot.rows.extend(rows);
            (snapshot.token, snapshot.pages, query.cursor) = (page.snapshot, snapshot.pages + 1, page.cursor);
            if query.cursor.is_none() {
                self.snapshots.lock().push(snapshot);
                return call;
            }
        }
    }

    /// Puts a new question to every replica. False if none answered.
    async fn inquire(&self, session: &mut Session<'_>, snapshot: usize) -> bool {
        let (question, token) = (Question::random(&mut session.rng), self.snapshots.lock()[snapshot].token.clone());
        let mut page_sizes = [DEPTH, DEPTH / 2, DEPTH / 3, DEPTH];
        page_sizes.shuffle(&mut session.rng);
        let members = session.members.all();
        let ask = |(replica, page_size): (&Node, u64)| {
            let consistency = if session.rng.random() { Consistency::Local } else { Consistency::Linearizable };
            let options =
                ReadOptions { consistency, snapshot: Some(token.clone()), replica: Some(replica.name()), after: None };
            let node = if session.rng.random_ratio(3, 4) {
                replica
            } else {
                &members[session.rng.random_range(0..members.len())]
            };
            question.ask(session.recorder, node.clone(), replica.number, options, page_size)
        };
        let outcomes = futures::future::join_all(members.iter().zip(page_sizes.into_iter().cycle()).map(ask)).await;
        let mut inquiry = Inquiry { question: question.clone(), answers: Vec::new(), expired: Vec::new() };
        for outcome in outcomes {
            match outcome {
                Ok(answer) => inquiry.answers.push(answer),
                Err(call) if call.error.as_ref().is_some_and(|error| question.is_ended_by_a_split(error)) => {}
                Err(call) if call.error.as_ref().is_some_and(|it| it.code == Code::SnapshotExpired) => {
                    inquiry.expired.push(call)
                }
                Err(_) => {}
            }
        }
        let answered = !inquiry.answers.is_empty();
        self.snapshots.lock()[snapshot].inquiries.push(inquiry);
        answered
    }
}
