//! Clients contend for a few keys with get, upsert, delete and `if_version`. A request reads or writes several keys,
//! often in different shards, and is an operation in the history of each.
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
use crate::history::Call;
use crate::members::Node;
use crate::verdict::Findings;

pub const TABLE: &str = "registers";
const LIVE_KEYS: usize = 16;
const KEYS_PER_REQUEST: usize = 8;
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
    /// Only reads or only writes, of distinct keys.
    fn choose(&mut self, rng: &mut StdRng) -> Vec<(usize, Request)> {
        let has_room = |it: &Register| it.operations.len() < OPERATIONS_PER_KEY && it.unknowns < UNKNOWNS_PER_KEY;
        self.live.retain(|&key| has_room(&self.registers[key]));
        while self.live.len() < LIVE_KEYS {
            self.live.push(self.registers.len());
            self.registers.push(Register::default());
        }
        let (reads, count) = (rng.random_bool(0.6), rng.random_range(1..=KEYS_PER_REQUEST));
        self.live.shuffle(rng);
        let keys = self.live[..count].to_vec();
        keys.into_iter().map(|key| (key, if reads { Request::Get } else { self.write(key, rng) })).collect()
    }

    fn write(&mut self, key: usize, rng: &mut StdRng) -> Request {
        let seen = self.registers[key].last_seen;
        match rng.random_range(0..8) {
            0..3 => self.upsert(None),
            3..6 => self.upsert(Some(seen)),
            6 if seen > 0 => Request::Delete { if_version: Some(seen) },
            _ => Request::Delete { if_version: None },
        }
    }

    fn upsert(&mut self, if_version: Option<u64>) -> Request {
        self.values += 1;
        Request::Upsert { value: self.values, if_version }
    }
}

impl Workload for Registers {
    const TABLE: &str = TABLE;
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
        let requests = self.0.lock().choose(&mut session.rng);
        self.perform(session, &session.node(), requests).await.succeeded()
    }

    async fn conclude(&self, session: &mut Session<'_>) -> Result<()> {
        let (session, keys): (_, Vec<usize>) = (&*session, (0..self.0.lock().registers.len()).collect());
        for (place, keys) in keys.chunks(KEYS_PER_REQUEST).enumerate() {
            let node = session.members.at(place);
            let reads = || keys.iter().map(|&key| (key, Request::Get)).collect();
            insist("reads resume", || self.perform(session, &node, reads())).await?;
            let writes = || keys.iter().map(|&key| (key, self.0.lock().upsert(None))).collect();
            insist("writes resume", || self.perform(session, &node, writes())).await?;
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
    async fn perform(&self, session: &Session<'_>, node: &Node, requests: Vec<(usize, Request)>) -> Call {
        let (call, replies) = session.recorder.call(TABLE, node, send(node, &requests)).await;
        let mut state = self.0.lock();
        for (at, (key, request)) in requests.into_iter().enumerate() {
            let (register, reply) = (&mut state.registers[key], replies.as_ref().map(|replies| replies[at]));
            match (request, reply) {
                (Request::Delete { .. }, Some(Reply::Applied { .. })) | (_, Some(Reply::Absent)) => {
                    register.last_seen = 0
                }
                (_, Some(Reply::Row { version, .. } | Reply::Applied { version })) => register.last_seen = version,
                (_, Some(Reply::Conflict)) => {}
                (Request::Get, None) => continue,
                (_, None) if !call.may_have_applied() => continue,
                (_, None) => register.unknowns += 1,
            }
            register.operations.push(Operation { call: call.clone(), request, reply });
        }
        call
    }
}

/// Gives one reply for each request.
async fn send(node: &Node, requests: &[(usize, Request)]) -> Result<Vec<Reply>, Error> {
    let keys: Vec<i64> = requests.iter().map(|&(key, _)| key as i64).collect();
    let as_write = |&(_, request): &(usize, Request)| match request {
        Request::Get => None,
        Request::Upsert { value, if_version } => Some((Op::Upsert { if_version: if_version.map(Position) }, value)),
        Request::Delete { if_version } => Some((Op::Delete { if_version: if_version.map(Position) }, 0)),
    };
    let (ops, values): (Vec<Op>, Vec<i64>) = requests.iter().filter_map(as_write).unzip();
    let replies = if ops.is_empty() { get(node, keys).await? } else { write(node, ops, keys, values).await? };
    if replies.len() == requests.len() { Ok(replies) } else { Err(malformed(replies)) }
}

async fn get(node: &Node, keys: Vec<i64>) -> Result<Vec<Reply>, Error> {
    let request = GetRequest { keys: integers([("key", keys.clone())]), select: None, options: ReadOptions::default() };
    let reply = node.client.get(TABLE, request).await?;
    let mut rows = cells(&reply.rows)?.into_iter();
    let one = |(key, &found): (i64, &bool)| match found.then(|| rows.next().unwrap_or_default()).as_deref() {
        None => Ok(Reply::Absent),
        Some(&[Value::Int(own), Value::Int(value), Value::Int(version)]) if own == key => {
            Ok(Reply::Row { value, version: version as u64 })
        }
        Some(other) => Err(malformed(other)),
    };
    keys.into_iter().zip(&reply.found).map(one).collect()
}

async fn write(node: &Node, ops: Vec<Op>, keys: Vec<i64>, values: Vec<i64>) -> Result<Vec<Reply>, Error> {
    let reply = node.client.write(TABLE, write_request(ops, integers([("key", keys), ("value", values)]))).await?;
    let one = |result: OpResult| match result {
        OpResult::Applied(Position(version)) => Ok(Reply::Applied { version }),
        OpResult::NotFound => Ok(Reply::Absent),
        OpResult::Conflict => Ok(Reply::Conflict),
        other => Err(malformed(other)),
    };
    reply.results.into_iter().map(one).collect()
}
