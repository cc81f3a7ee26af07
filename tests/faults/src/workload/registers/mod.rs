//! Clients contend for a few keys with get, upsert, delete and `if_version`.
//!
//! A key is retired after some operations, or a few of unknown outcome, so that its check stays quick.

mod check;

use std::time::Duration;

use anyhow::Result;
use lockstep_client::{ColumnType, Error, GetRequest, Op, OpResult, Position, ReadOptions, TableSpec, Value};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::Serialize;

use super::{Session, Workload, cells, columns, insist, integers, malformed, write_request};
use crate::cluster::Node;
use crate::history::Call;
use crate::verdict::Findings;

pub const TABLE: &str = "registers";
const LIVE_KEYS: usize = 4;
const OPERATIONS_PER_KEY: usize = 200;
const UNKNOWNS_PER_KEY: usize = 3;

#[derive(Clone, Copy, Debug, Serialize)]
enum Request {
    Get,
    /// No value is written twice.
    Upsert {
        value: i64,
        if_version: Option<u64>,
    },
    Delete {
        if_version: Option<u64>,
    },
}

#[derive(Clone, Copy, Debug, Serialize)]
enum Reply {
    Row { value: i64, version: u64 },
    Applied { version: u64 },
    Absent,
    Conflict,
}

#[derive(Clone, Debug, Serialize)]
struct Operation {
    call: Call,
    request: Request,
    reply: Option<Reply>,
}

#[derive(Default, Serialize)]
struct Register {
    operations: Vec<Operation>,
    /// The version in the latest reply; 0 if the row was absent.
    #[serde(skip)]
    last_seen: u64,
    #[serde(skip)]
    unknowns: usize,
}

#[derive(Default, Serialize)]
pub struct Registers(#[serde(serialize_with = "super::locked")] Mutex<State>);

#[derive(Default, Serialize)]
struct State {
    /// By key.
    registers: Vec<Register>,
    #[serde(skip)]
    live: Vec<usize>,
    #[serde(skip)]
    values: i64,
}

impl State {
    fn choose(&mut self, rng: &mut StdRng) -> (usize, Request) {
        let has_room = |it: &Register| it.operations.len() < OPERATIONS_PER_KEY && it.unknowns < UNKNOWNS_PER_KEY;
        self.live.retain(|&key| has_room(&self.registers[key]));
        while self.live.len() < LIVE_KEYS {
            self.live.push(self.registers.len());
            self.registers.push(Register::default());
        }
        let key = self.live[rng.random_range(0..LIVE_KEYS)];
        let seen = self.registers[key].last_seen;
        let request = match rng.random_range(0..20) {
            0..12 => Request::Get,
            12..15 => self.upsert(None),
            15..18 => self.upsert(Some(seen)),
            18 if seen > 0 => Request::Delete { if_version: Some(seen) },
            _ => Request::Delete { if_version: None },
        };
        (key, request)
    }

    fn upsert(&mut self, if_version: Option<u64>) -> Request {
        self.values += 1;
        Request::Upsert { value: self.values, if_version }
    }
}

impl Workload for Registers {
    const TABLE: &str = TABLE;
    const CLIENTS: usize = 8;
    const PAUSE: Duration = Duration::from_millis(3);

    async fn prepare(&self, session: &mut Session<'_>) -> Result<()> {
        let spec = TableSpec {
            columns: columns(&[("key", ColumnType::Int64), ("value", ColumnType::Int64)]),
            key: vec!["key".into()],
            shards: Some(2),
            history_seconds: Some(0),
            ..Default::default()
        };
        session.create(TABLE, spec).await
    }

    async fn step(&self, session: &mut Session<'_>) -> bool {
        let (key, request) = self.0.lock().choose(&mut session.rng);
        self.perform(session, &session.node(), key, request).await.succeeded()
    }

    async fn conclude(&self, session: &mut Session<'_>) -> Result<()> {
        let (session, keys) = (&*session, self.0.lock().registers.len());
        for key in 0..keys {
            let node = session.cluster.member(key);
            insist("reads resume", || self.perform(session, &node, key, Request::Get)).await?;
            let upsert = || {
                let request = self.0.lock().upsert(None);
                self.perform(session, &node, key, request)
            };
            insist("writes resume", upsert).await?;
        }
        Ok(())
    }

    fn check(&self, findings: &mut Findings) {
        for (key, register) in self.0.lock().registers.iter().enumerate() {
            check::check(key, &register.operations, check::PATIENCE, findings);
        }
    }
}

impl Registers {
    async fn perform(&self, session: &Session<'_>, node: &Node, key: usize, request: Request) -> Call {
        let (call, reply) = session.recorder.call(TABLE, node, send(node, key as i64, request)).await;
        let register = &mut self.0.lock().registers[key];
        match (request, reply) {
            (Request::Delete { .. }, Some(Reply::Applied { .. })) | (_, Some(Reply::Absent)) => register.last_seen = 0,
            (_, Some(Reply::Row { version, .. } | Reply::Applied { version })) => register.last_seen = version,
            (_, Some(Reply::Conflict)) => {}
            (Request::Get, None) => return call,
            (_, None) => register.unknowns += 1,
        }
        register.operations.push(Operation { call: call.clone(), request, reply });
        call
    }
}

async fn send(node: &Node, key: i64, request: Request) -> Result<Reply, Error> {
    let keys = integers([("key", vec![key])]);
    let (op, rows) = match request {
        Request::Get => {
            let reply =
                node.client.get(TABLE, GetRequest { keys, select: None, options: ReadOptions::default() }).await?;
            return match cells(&reply.rows)?.concat()[..] {
                [] => Ok(Reply::Absent),
                [Value::Int(found), Value::Int(value), Value::Int(version)] if found == key => {
                    Ok(Reply::Row { value, version: version as u64 })
                }
                _ => Err(malformed(reply)),
            };
        }
        Request::Upsert { value, if_version } => (
            Op::Upsert { if_version: if_version.map(Position) },
            integers([("key", vec![key]), ("value", vec![value])]),
        ),
        Request::Delete { if_version } => (Op::Delete { if_version: if_version.map(Position) }, keys),
    };
    let reply = node.client.write(TABLE, write_request(vec![op], rows)).await?;
    match reply.results[..] {
        [OpResult::Applied(Position(version))] => Ok(Reply::Applied { version }),
        [OpResult::NotFound] => Ok(Reply::Absent),
        [OpResult::Conflict] => Ok(Reply::Conflict),
        _ => Err(malformed(reply)),
    }
}
