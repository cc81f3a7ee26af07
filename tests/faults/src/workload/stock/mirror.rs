//! A consumer of the change feed. Whenever there is no more, its copy must equal the snapshot that it has reached.

use std::time::Duration;

use lockstep_client::{ChangesReply, ChangesRequest, Error, Value};
use serde::Serialize;

use super::{Rows, Stock, TABLE, at_snapshot, read_rows};
use crate::history::Call;
use crate::members::Node;
use crate::verdict::{Check, Findings};
use crate::workload::{Session, cells, malformed};

pub const FEED: &str = "mirror";

#[derive(Default, Serialize)]
pub struct Mirror {
    copy: Rows,
    #[serde(skip)]
    since: Option<String>,
    /// Each time that it was compared: the call that read the snapshot, the copy, and the snapshot.
    comparisons: Vec<(Call, Rows, Rows)>,
    /// Keys whose version went back.
    disorder: Vec<i64>,
}

impl Mirror {
    fn apply(&mut self, reply: &ChangesReply) -> Result<(), Error> {
        for (row, &deleted) in cells(&reply.rows)?.iter().zip(&reply.deleted) {
            let (id, version, earlier) = match (&row[..], deleted) {
                (&[Value::Int(id), .., Value::Int(version)], true) => (id, version, self.copy.remove(&id)),
                (&[Value::Int(id), Value::Int(count), .., Value::Int(version)], false) => {
                    (id, version, self.copy.insert(id, (count, version)))
                }
                _ => return Err(malformed(row)),
            };
            self.disorder.extend(earlier.filter(|&(_, earlier)| earlier >= version).map(|_| id));
        }
        self.since = Some(reply.next.clone());
        Ok(())
    }

    pub fn check(&self, findings: &mut Findings) {
        findings
            .judge(Check::Feed, self.disorder.is_empty(), || format!("the versions of {:?} went back", self.disorder));
        for (call, copy, snapshot) in &self.comparisons {
            findings.judge(Check::Feed, copy == snapshot, || {
                let only = |one: &Rows, other: &Rows| {
                    Rows::from_iter(one.clone().into_iter().filter(|(id, row)| other.get(id) != Some(row)))
                };
                format!(
                    "only the copy has {:?}, and only the table {:?}, {call}",
                    only(copy, snapshot),
                    only(snapshot, copy)
                )
            });
        }
    }
}

impl Stock {
    /// Takes one page. Gives the last call, and whether the copy was compared with the table.
    pub(super) async fn follow(&self, session: &Session<'_>, node: &Node, limit: u64) -> (Call, bool) {
        let (recorder, since) = (session.recorder, self.0.lock().mirror.since.clone());
        let request = ChangesRequest { since, limit: Some(limit), wait: Duration::from_millis(300) };
        let page = async {
            let reply = node.client.changes(TABLE, request).await?;
            self.0.lock().mirror.apply(&reply).map(|()| reply)
        };
        let (call, reply) = recorder.call(TABLE, node, page).await;
        let Some(ChangesReply { next, more: false, .. }) = reply else { return (call, false) };
        let (call, rows) = recorder.call(TABLE, node, read_rows(node, TABLE, at_snapshot(&next))).await;
        let Some(rows) = rows else { return (call, false) };
        {
            let mirror = &mut self.0.lock().mirror;
            mirror.comparisons.push((call, mirror.copy.clone(), rows));
        }
        (recorder.call(TABLE, node, node.client.set_feed(TABLE, FEED, Some(&next))).await.0, true)
    }
}
