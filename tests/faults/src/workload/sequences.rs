//! Clients upsert and delete a few keys of a table with a sequence column, out of order, and read them.
//!
//! No sequence is used twice. So whatever order writes arrive in, a key holds the one with the highest sequence.

use std::time::Duration;

use anyhow::Result;
use lockstep_client::{ColumnType, GetRequest, Op, OpResult, ReadOptions, TableSpec, Value};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::Serialize;

use super::{Session, Workload, cells, columns, insist, integers, malformed, write_request};
use crate::history::Call;
use crate::members::Node;
use crate::verdict::{Check, Findings};

pub const TABLE: &str = "sequences";
const KEYS: usize = 3;
/// By how many writes one may be overtaken.
const DISORDER: i64 = 12;

#[derive(Serialize)]
struct Write {
    call: Call,
    sequence: i64,
    deletes: bool,
    /// `None` without a reply.
    stale: Option<bool>,
}

#[derive(Serialize)]
struct Read {
    call: Call,
    /// `None` if the row was absent.
    sequence: Option<i64>,
}

#[derive(Default, Serialize)]
struct Key {
    writes: Vec<Write>,
    reads: Vec<Read>,
}

#[derive(Default, Serialize)]
pub struct Sequences {
    #[serde(serialize_with = "super::locked")]
    keys: Mutex<[Key; KEYS]>,
    #[serde(skip)]
    drawn: Mutex<i64>,
}

impl Workload for Sequences {
    const TABLE: &str = TABLE;
    const PAUSE: Duration = Duration::from_millis(4);

    async fn prepare(&self, session: &mut Session<'_>) -> Result<()> {
        let spec = TableSpec {
            columns: columns(&[("key", ColumnType::Int64), ("sequence", ColumnType::Int64)]),
            key: vec!["key".into()],
            sequence: Some("sequence".into()),
            // So that compaction soon drops all that it may, which a tombstone's sequence must outlast.
            history_seconds: Some(0),
            ..Default::default()
        };
        session.create(TABLE, spec).await
    }

    async fn step(&self, session: &mut Session<'_>) -> bool {
        let (key, delay) = (session.rng.random_range(0..KEYS), session.rng.random_range(0..DISORDER));
        let call = match session.rng.random_range(0..5) {
            0..2 => self.read(session, &session.node(), key).await,
            choice => self.write(session, key, delay, choice == 2).await,
        };
        call.succeeded()
    }

    async fn conclude(&self, session: &mut Session<'_>) -> Result<()> {
        let session = &*session;
        for key in 0..KEYS {
            insist("writes with a sequence resume", || self.write(session, key, DISORDER, false)).await?;
            let node = session.members.at(key);
            insist("rows with a sequence are read", || self.read(session, &node, key)).await?;
        }
        Ok(())
    }

    fn check(&self, findings: &mut Findings) {
        self.keys.lock().iter().enumerate().for_each(|(number, key)| key.check(number, findings));
    }
}

impl Sequences {
    async fn write(&self, session: &Session<'_>, key: usize, delay: i64, deletes: bool) -> Call {
        let sequence = {
            let mut drawn = self.drawn.lock();
            *drawn += 1;
            (*drawn + DISORDER - delay) << 20 | *drawn
        };
        let op = if deletes { Op::Delete { if_version: None } } else { Op::Upsert { if_version: None } };
        let request = write_request(vec![op], integers([("key", vec![key as i64]), ("sequence", vec![sequence])]));
        let node = session.node();
        let (call, reply) = session.recorder.call(TABLE, &node, node.client.write(TABLE, request)).await;
        let stale = reply.map(|reply| reply.results == [OpResult::Stale]);
        self.keys.lock()[key].writes.push(Write { call: call.clone(), sequence, deletes, stale });
        call
    }

    async fn read(&self, session: &Session<'_>, node: &Node, key: usize) -> Call {
        let keys = integers([("key", vec![key as i64])]);
        let request = GetRequest { keys, select: Some(vec!["sequence".into()]), options: ReadOptions::default() };
        let sequence = async {
            match cells(&node.client.get(TABLE, request).await?.rows)?.first().map(Vec::as_slice) {
                None => Ok(None),
                Some(&[Value::Int(sequence), _]) => Ok(Some(sequence)),
                Some(row) => Err(malformed(row)),
            }
        };
        let (call, sequence) = session.recorder.call(TABLE, node, sequence).await;
        self.keys.lock()[key].reads.extend(sequence.map(|sequence| Read { call: call.clone(), sequence }));
        call
    }
}

impl Key {
    /// The highest sequence that was known to have reached the key when `call` began.
    fn floor(&self, call: &Call) -> Option<i64> {
        let written = self.writes.iter().filter(|write| write.stale.is_some() && write.call.end < call.start);
        let read = self.reads.iter().filter(|read| read.call.end < call.start);
        written.map(|write| write.sequence).chain(read.filter_map(|read| read.sequence)).max()
    }

    /// The writes that the key may have held at some time during `call`.
    fn candidates(&self, call: &Call) -> impl Iterator<Item = &Write> {
        let floor = self.floor(call);
        self.writes.iter().filter(move |write| {
            let may_have_won = write.call.may_have_applied() && write.stale != Some(true);
            may_have_won && write.call.start < call.end && Some(write.sequence) >= floor
        })
    }

    fn check(&self, number: usize, findings: &mut Findings) {
        for Write { call, sequence, stale, .. } in &self.writes {
            let Some(stale) = *stale else { continue };
            let is_right = match stale {
                true => self.candidates(call).any(|other| other.sequence > *sequence),
                false => self.floor(call) < Some(*sequence),
            };
            findings.judge(Check::Sequences, is_right, || {
                format!("key {number}: stale is {stale} for {sequence}, after {:?}, {call}", self.floor(call))
            });
        }
        for Read { call, sequence } in &self.reads {
            let is_right = self.candidates(call).any(|write| (!write.deletes).then_some(write.sequence) == *sequence)
                || sequence.or(self.floor(call)).is_none();
            findings.judge(Check::Sequences, is_right, || {
                format!("key {number}: {sequence:?} was read after {:?}, {call}", self.floor(call))
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes in turn, each as its sequence, whether it deletes and whether it was stale; then one read.
    fn is_legal(writes: &[(i64, bool, Option<bool>)], sequence: Option<i64>) -> bool {
        let at = |turn: i64| Call { start: 2 * turn, end: 2 * turn + 1, ..Call::default() };
        let write = |(turn, &(sequence, deletes, stale))| Write { call: at(turn), sequence, deletes, stale };
        let key = Key { writes: (0..).zip(writes).map(write).collect(), reads: vec![Read { call: at(9), sequence }] };
        let mut findings = Findings::default();
        key.check(0, &mut findings);
        findings.violations.is_empty()
    }

    #[test]
    fn only_the_highest_sequence_or_a_later_unknown_one_may_be_read() {
        let (upsert, delete) = ((5, false, Some(false)), (7, true, Some(false)));
        assert!(is_legal(&[upsert, delete, (6, false, Some(true))], None));
        assert!(!is_legal(&[upsert, delete, (6, false, Some(false))], None));
        assert!(!is_legal(&[upsert, (6, false, Some(true))], Some(5)));
        assert!(!is_legal(&[upsert, delete], Some(5)));
        assert!(!is_legal(&[upsert], None));
        assert!(is_legal(&[upsert, (6, false, None)], Some(5)) && is_legal(&[upsert, (6, false, None)], Some(6)));
        assert!(!is_legal(&[upsert, (4, false, None)], Some(4)));
    }
}
