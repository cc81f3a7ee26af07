//! One client publishes editions: it creates a table, writes the edition's number into it, points an alias at it, and
//! drops the table of the edition before. Two names take turns. The other clients read by the alias and by the names.

use std::time::Duration;

use anyhow::Result;
use lockstep_client::{Code, ColumnType, Op, TableSpec};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::Serialize;

use super::{Session, Workload, columns, insist, integers, read_integers, write_request};
use crate::history::Call;
use crate::members::Node;
use crate::verdict::{Check, Findings};

pub const ALIAS: &str = "latest";
const TABLES: [&str; 2] = ["even", "odd"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
enum Action {
    Create,
    Fill,
    Switch,
    Drop,
}

/// An action, and the edition that it is for.
type Step = (Action, i64);

#[derive(Serialize)]
struct Read {
    call: Call,
    name: &'static str,
    /// None if the name was unknown.
    editions: Vec<i64>,
}

#[derive(Default, Serialize)]
struct Record {
    /// Each step is tried until it is done.
    attempts: Vec<(Step, Call)>,
    reads: Vec<Read>,
}

#[derive(Default, Serialize)]
pub struct Names(#[serde(serialize_with = "super::locked")] Mutex<Record>);

fn table_of(edition: i64) -> &'static str {
    TABLES[edition as usize % 2]
}

fn is_not_found(call: &Call) -> bool {
    call.error.as_ref().is_some_and(|error| error.code == Code::NotFound)
}

impl Workload for Names {
    const TABLE: &str = ALIAS;
    const HAS_OPERATOR: bool = true;
    const PAUSE: Duration = Duration::from_millis(8);

    async fn prepare(&self, _: &mut Session<'_>) -> Result<()> {
        Ok(())
    }

    async fn step(&self, session: &mut Session<'_>) -> bool {
        if session.place == 0 {
            let node = session.any_node();
            return self.publish(session, &node).await.succeeded();
        }
        let name = [ALIAS, ALIAS, TABLES[0], TABLES[1]][session.rng.random_range(0..4)];
        self.read(session, &session.node(), name).await.succeeded()
    }

    async fn conclude(&self, session: &mut Session<'_>) -> Result<()> {
        let (session, node) = (&*session, session.node());
        loop {
            let (action, _) = self.0.lock().next_step();
            insist("editions are published again", || self.publish(session, &node)).await?;
            if action == Action::Switch {
                break;
            }
        }
        for node in session.members.all() {
            insist("the alias is read", || self.read(session, &node, ALIAS)).await?;
        }
        Ok(())
    }

    fn check(&self, findings: &mut Findings) {
        self.0.lock().check(findings);
    }
}

impl Names {
    async fn publish(&self, session: &Session<'_>, node: &Node) -> Call {
        let (action, edition) = self.0.lock().next_step();
        let (table, client) = (table_of(edition), &node.client);
        let request = async {
            match action {
                Action::Create => {
                    let (columns, key) = (columns(&[("edition", ColumnType::Int64)]), vec!["edition".into()]);
                    let spec = session.shaped(TableSpec { columns, key, ..Default::default() });
                    client.create_table(table, TableSpec { replicas: None, ..spec }).await
                }
                Action::Fill => {
                    let row = integers([("edition", vec![edition])]);
                    client.write(table, write_request(vec![Op::Upsert { if_version: None }], row)).await.map(drop)
                }
                Action::Switch => client.set_alias(ALIAS, table).await,
                Action::Drop => client.drop_table(table).await,
            }
        };
        let (call, _) = session.recorder.call(ALIAS, node, request).await;
        self.0.lock().attempts.push(((action, edition), call.clone()));
        call
    }

    async fn read(&self, session: &Session<'_>, node: &Node, name: &'static str) -> Call {
        let (call, editions) = session.recorder.call(ALIAS, node, read_integers(node, name, "edition")).await;
        if call.succeeded() || is_not_found(&call) {
            self.0.lock().reads.push(Read { call: call.clone(), name, editions: editions.unwrap_or_default() });
        }
        call
    }
}

impl Record {
    fn next_step(&self) -> Step {
        let Some(&(step, ref call)) = self.attempts.last() else { return (Action::Create, 0) };
        match step {
            (Action::Drop, edition) if call.succeeded() || is_not_found(call) => (Action::Create, edition + 2),
            _ if !call.succeeded() => step,
            (Action::Create, edition) => (Action::Fill, edition),
            (Action::Fill, edition) => (Action::Switch, edition),
            (_, 0) => (Action::Create, 1),
            (_, edition) => (Action::Drop, edition - 1),
        }
    }

    fn any(&self, step: Step, test: impl Fn(&Call) -> bool) -> bool {
        self.attempts.iter().any(|(attempted, call)| *attempted == step && test(call))
    }

    fn check(&self, findings: &mut Findings) {
        for (step, call) in &self.attempts {
            let was_tried = || self.any(*step, |earlier| earlier.end < call.start);
            let is_right = !is_not_found(call) || step.0 == Action::Drop && was_tried();
            findings.judge(Check::Names, is_right, || format!("{step:?} found no table {call}"));
        }
        for read @ Read { call, name, editions } in &self.reads {
            findings.judge(Check::Names, self.allows(read), || format!("{name} held {editions:?} {call}"));
        }
    }

    fn allows(&self, Read { call, name, editions }: &Read) -> bool {
        let is_done = |action, edition| self.any((action, edition), |it| it.succeeded() && it.end < call.start);
        let has_begun = |action, edition| self.any((action, edition), |it| it.start < call.end);
        // A switch without a reply may take effect after later ones.
        let may_return = |edition| self.any((Action::Switch, edition), |it| !it.succeeded() && it.start < call.end);
        let mut all = 0..=self.attempts.iter().map(|((_, edition), _)| *edition).max().unwrap_or(0);
        match editions[..] {
            [edition] if is_done(Action::Drop, edition) => false,
            [edition] if *name == ALIAS => {
                has_begun(Action::Switch, edition) && (!is_done(Action::Switch, edition + 1) || may_return(edition))
            }
            [edition] => *name == table_of(edition) && has_begun(Action::Fill, edition),
            [] if *name == ALIAS => {
                !is_done(Action::Switch, 0)
                    || all.any(|edition| may_return(edition) && has_begun(Action::Drop, edition))
            }
            [] => !all.any(|it| *name == table_of(it) && is_done(Action::Fill, it) && !has_begun(Action::Drop, it)),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(steps: i64, name: &'static str, editions: &[i64]) -> bool {
        let (mut record, at) =
            (Record::default(), |turn| Call { start: 2 * turn, end: 2 * turn + 1, ..Call::default() });
        for turn in 0..steps {
            record.attempts.push((record.next_step(), at(turn)));
        }
        record.allows(&Read { call: at(steps), name, editions: editions.into() })
    }

    #[test]
    fn a_name_leads_only_to_its_present_table() {
        // The sixth step switches to edition 1, the seventh drops edition 0, and the eighth creates its name again.
        assert!(allows(5, ALIAS, &[0]) && !allows(5, ALIAS, &[1]));
        assert!(allows(6, ALIAS, &[1]) && !allows(6, ALIAS, &[0]) && !allows(6, ALIAS, &[]));
        assert!(allows(6, "even", &[0]) && !allows(6, "even", &[]));
        assert!(allows(8, "even", &[]) && !allows(8, "even", &[0]));
        assert!(allows(9, "even", &[2]) && !allows(9, "even", &[0, 2]));
    }
}
