//! Clients insert rows, each once. One client backs the table up, restores backups as new tables, reads those and drops
//! them, and deletes old backups.

use std::time::Duration;

use anyhow::Result;
use lockstep_client::{BackupInfo, Code, ColumnType, Op, TableSpec};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::Serialize;

use super::{Session, Workload, columns, insist, integers, read_integers, write_request};
use crate::history::Call;
use crate::members::Node;
use crate::verdict::{Check, Findings};

pub const TABLE: &str = "archive";
const BACKUPS_KEPT: usize = 2;
/// A read takes no more.
const MOST_ROWS: usize = 1000;

#[derive(Serialize)]
struct Backup {
    call: Call,
    info: BackupInfo,
    /// Whether a client has asked for that.
    deleted: bool,
    /// What each table that was restored from it held.
    restored: Vec<Vec<i64>>,
}

#[derive(Default, Serialize)]
struct Record {
    /// By the key that they insert; `None` while under way.
    inserts: Vec<Option<Call>>,
    backups: Vec<Backup>,
    restores: usize,
    /// The calls that did not find a backup or a table that had been acknowledged.
    missing: Vec<Call>,
}

#[derive(Default, Serialize)]
pub struct Backups(#[serde(serialize_with = "super::locked")] Mutex<Record>);

impl Workload for Backups {
    const TABLE: &str = TABLE;
    const HAS_OPERATOR: bool = true;
    const PAUSE: Duration = Duration::from_millis(10);

    async fn prepare(&self, session: &mut Session<'_>) -> Result<()> {
        let (columns, key) = (columns(&[("id", ColumnType::Int64)]), vec!["id".into()]);
        session.create(TABLE, TableSpec { columns, key, ..Default::default() }).await
    }

    async fn step(&self, session: &mut Session<'_>) -> bool {
        if session.place > 0 {
            return self.insert(session).await;
        }
        let (node, kept) = (session.any_node(), self.0.lock().kept());
        let call = match kept.choose(&mut session.rng) {
            Some(&backup) if kept.len() > BACKUPS_KEPT => self.delete(session, &node, backup).await,
            Some(&backup) if session.rng.random_ratio(1, 3) => self.restore(session, &node, backup).await,
            _ => self.back_up(session, &node).await,
        };
        call.succeeded()
    }

    async fn conclude(&self, session: &mut Session<'_>) -> Result<()> {
        let (session, node, kept) = (&*session, session.node(), self.0.lock().kept());
        for backup in kept {
            insist("a backup is restored", || self.restore(session, &node, backup)).await?;
        }
        Ok(())
    }

    fn check(&self, findings: &mut Findings) {
        self.0.lock().check(findings);
    }
}

impl Backups {
    async fn insert(&self, session: &Session<'_>) -> bool {
        let (node, id) = (session.node(), self.0.lock().inserts.len());
        if id == MOST_ROWS {
            return true;
        }
        self.0.lock().inserts.push(None);
        let request = write_request(vec![Op::Upsert { if_version: None }], integers([("id", vec![id as i64])]));
        let (call, reply) = self.call(session, &node, node.client.write(TABLE, request)).await;
        self.0.lock().inserts[id] = Some(call);
        reply.is_some()
    }

    async fn back_up(&self, session: &Session<'_>, node: &Node) -> Call {
        let (call, info) = self.call(session, node, node.client.create_backup(TABLE)).await;
        let backup = info.map(|info| Backup { call: call.clone(), info, deleted: false, restored: Vec::new() });
        self.0.lock().backups.extend(backup);
        call
    }

    async fn delete(&self, session: &Session<'_>, node: &Node, backup: usize) -> Call {
        let id = {
            let backup = &mut self.0.lock().backups[backup];
            backup.deleted = true;
            backup.info.backup.clone()
        };
        self.call(session, node, node.client.delete_backup(&id)).await.0
    }

    /// Gives the first call that failed, or the last. A table that is left behind is verified with the others.
    async fn restore(&self, session: &Session<'_>, node: &Node, backup: usize) -> Call {
        let (id, table) = {
            let mut record = self.0.lock();
            record.restores += 1;
            (record.backups[backup].info.backup.clone(), format!("restored-{}", record.restores))
        };
        let (call, restored) = self.call(session, node, node.client.restore_backup(&id, &table)).await;
        let Some(()) = restored else { return call };
        let reader = session.members.at(backup);
        let (call, rows) = self.call(session, &reader, read_integers(&reader, &table, "id")).await;
        let Some(rows) = rows else { return call };
        self.0.lock().backups[backup].restored.push(rows);
        self.call(session, node, node.client.drop_table(&table)).await.0
    }

    async fn call<T>(
        &self,
        session: &Session<'_>,
        node: &Node,
        request: impl Future<Output = lockstep_client::Result<T>>,
    ) -> (Call, Option<T>) {
        let (call, reply) = session.recorder.call(TABLE, node, request).await;
        if call.error.as_ref().is_some_and(|error| error.code == Code::NotFound) {
            self.0.lock().missing.push(call.clone());
        }
        (call, reply)
    }
}

impl Record {
    fn kept(&self) -> Vec<usize> {
        (0..self.backups.len()).filter(|&backup| !self.backups[backup].deleted).collect()
    }

    fn check(&self, findings: &mut Findings) {
        for call in &self.missing {
            findings.violation(Check::Backups, format!("{:?} {call}", call.error));
        }
        for Backup { call, info, restored, .. } in &self.backups {
            for rows in restored {
                let is_misplaced = |&(id, insert): &(i64, &Option<Call>)| match insert {
                    Some(insert) if rows.contains(&id) => !insert.may_have_applied() || insert.start > call.end,
                    Some(insert) => insert.succeeded() && insert.end < call.start,
                    None => false,
                };
                let misplaced = (0..).zip(&self.inserts).find(is_misplaced);
                let is_right = misplaced.is_none() && rows.len() as u64 == info.rows && *rows == restored[0];
                findings.judge(Check::Backups, is_right, || {
                    format!("{info:?}, made {call}, is wrong about {misplaced:?}: it gave {rows:?}")
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Row 0 is inserted before the backup, row 1 during it, and row 2 after it.
    fn is_legal(rows: &[i64], reported: u64) -> bool {
        let at = |start, end| Call { start, end, ..Call::default() };
        let (backup, table) = Default::default();
        let info = BackupInfo { backup, table, created_at: 0, rows: reported, bytes: 0, bytes_uploaded: 0 };
        let record = Record {
            inserts: vec![Some(at(0, 1)), Some(at(3, 4)), Some(at(6, 7))],
            backups: vec![Backup { call: at(2, 5), info, deleted: false, restored: vec![rows.into()] }],
            ..Record::default()
        };
        let mut findings = Findings::default();
        record.check(&mut findings);
        findings.violations.is_empty()
    }

    #[test]
    fn a_backup_has_the_rows_from_before_it_and_none_from_after() {
        assert!(is_legal(&[0], 1) && is_legal(&[0, 1], 2));
        assert!(!is_legal(&[1], 1) && !is_legal(&[0, 2], 2) && !is_legal(&[0], 2));
    }
}
