//! Asks Porcupine whether one key's history is that of a versioned register.
//!
//! A write of unknown outcome never returns, so it may take effect at any later moment, or after all others.

use std::fmt::Write;
use std::time::Duration;

use porcupine_rs::{CheckResult, Model};

use super::{Operation, Reply, Request};
use crate::verdict::{Check, Findings};

pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    value: Option<i64>,
    /// The highest version that any reply has given.
    version: u64,
    /// The last write had no reply and has not been read, so the row's version is some higher one.
    version_is_unseen: bool,
}

#[derive(Clone)]
struct Register;

impl Model for Register {
    type State = State;
    type Op = (Request, Option<Reply>);
    type Metadata = ();

    fn init() -> State {
        State::default()
    }

    fn step(state: &State, &(request, reply): &Self::Op) -> (bool, State) {
        state.after(request, reply).map_or((false, *state), |next| (true, next))
    }
}

impl State {
    /// `None` if a register in this state could not have given `reply`.
    fn after(self, request: Request, reply: Option<Reply>) -> Option<Self> {
        let (value, if_version) = match (request, reply) {
            (Request::Get, Some(Reply::Absent)) => return self.value.is_none().then_some(self),
            (Request::Get, Some(Reply::Row { value, version })) => {
                let fits = if self.version_is_unseen { version > self.version } else { version == self.version };
                return (fits && self.value == Some(value)).then_some(Self {
                    version,
                    version_is_unseen: false,
                    ..self
                });
            }
            (Request::Get, _) => return None,
            (Request::Upsert { value, if_version }, _) => (Some(value), if_version),
            (Request::Delete { if_version }, _) => (None, if_version),
        };
        // A client names only versions that it has seen.
        let conflicts = if_version.is_some_and(|wanted| match self.value {
            Some(_) => self.version_is_unseen || wanted != self.version,
            None => wanted != 0,
        });
        let finds_nothing = value.is_none() && self.value.is_none();
        let applies = !conflicts && !finds_nothing;
        match reply {
            None if applies => Some(Self { value, version_is_unseen: true, ..self }),
            None => Some(self),
            Some(Reply::Applied { version }) if applies && version > self.version => {
                Some(Self { value, version, version_is_unseen: false })
            }
            Some(Reply::Conflict) if conflicts => Some(self),
            Some(Reply::Absent) if finds_nothing => Some(self),
            Some(_) => None,
        }
    }
}

pub fn check(key: usize, operations: &[Operation], patience: Duration, findings: &mut Findings) {
    let operations: Vec<_> = operations.iter().filter(|it| it.call.may_have_applied()).collect();
    let timed = |it: &&Operation| porcupine_rs::Operation::<Register> {
        client_id: None,
        call_time: it.call.start,
        return_time: if it.reply.is_some() { it.call.end } else { i64::MAX },
        op: (it.request, it.reply),
        metadata: None,
    };
    let history: Vec<_> = operations.iter().map(timed).collect();
    let started = std::time::Instant::now();
    match porcupine_rs::check_operations_timeout(&history, patience) {
        CheckResult::Ok => findings.checked += operations.iter().filter(|it| it.reply.is_some()).count(),
        CheckResult::Illegal if started.elapsed() < patience => {
            let (_, info) = porcupine_rs::check_operations_info_timeout(&history, patience);
            let longest = info.partial_linearizations.concat().into_iter().max_by_key(Vec::len).unwrap_or_default();
            findings.violation(Check::Linearizable, explain(key, &operations, &longest));
        }
        _ => findings.violation(Check::Conclusive, format!("the check of key {key} did not finish in {patience:?}")),
    }
}

/// Shows where the longest legal order gets stuck.
fn explain(key: usize, operations: &[&Operation], order: &[usize]) -> String {
    let describe = |it: &Operation| format!("{:?} gave {:?} {}", it.request, it.reply, it.call);
    let left = (0..operations.len()).filter(|at| !order.contains(at) && operations[*at].reply.is_some());
    let stuck = left.map(|at| operations[at]).min_by_key(|it| it.call.end).map(describe).unwrap_or_default();
    let mut text = format!("key {key}: no order allows that {stuck}\nThe longest legal order ends with:");
    for &at in &order[order.len().saturating_sub(6)..] {
        write!(text, "\n  {}", describe(operations[at])).ok();
    }
    text
}

#[cfg(test)]
mod tests {
    use lockstep_client::{Error, Outcome};

    use super::*;
    use crate::history::Call;

    /// Operations that follow each other in time.
    fn in_turn(steps: &[(Request, Option<Reply>)]) -> Vec<Operation> {
        let operation = |(turn, &(request, reply)): (i64, &(Request, Option<Reply>))| {
            let error = reply.is_none().then(|| Error::unavailable("no answer"));
            Operation { call: Call { start: 2 * turn, end: 2 * turn + 1, error, ..Call::default() }, request, reply }
        };
        (0..).zip(steps).map(operation).collect()
    }

    fn failed(operations: &[Operation], patience: Duration) -> Vec<Check> {
        let mut findings = Findings::default();
        check(0, operations, patience, &mut findings);
        findings.failed()
    }

    fn is_legal(steps: &[(Request, Option<Reply>)]) -> bool {
        failed(&in_turn(steps), PATIENCE).is_empty()
    }

    fn put(value: i64, if_version: Option<u64>, version: Option<u64>) -> (Request, Option<Reply>) {
        (Request::Upsert { value, if_version }, version.map(|version| Reply::Applied { version }))
    }

    fn got(value: i64, version: u64) -> (Request, Option<Reply>) {
        (Request::Get, Some(Reply::Row { value, version }))
    }

    #[test]
    fn stale_reads_reused_versions_and_wrong_conditions_are_illegal() {
        let first = put(1, Some(0), Some(5));
        let delete = (Request::Delete { if_version: Some(5) }, Some(Reply::Applied { version: 6 }));
        assert!(is_legal(&[first, got(1, 5), delete, put(2, Some(0), Some(7)), got(2, 7)]));
        assert!(!is_legal(&[first, put(2, None, Some(6)), got(1, 5)]));
        assert!(!is_legal(&[first, put(2, None, Some(5))]));
        assert!(!is_legal(&[first, put(2, Some(4), Some(6))]));
        assert!(!is_legal(&[first, (put(2, Some(5), None).0, Some(Reply::Conflict))]));
        assert!(!is_legal(&[first, delete, got(1, 5)]));
    }

    #[test]
    fn an_unknown_write_applies_late_or_never_but_not_twice() {
        let (first, unknown) = (put(1, None, Some(5)), put(2, None, None));
        assert!(is_legal(&[first, unknown, got(1, 5)]));
        assert!(is_legal(&[first, unknown, got(1, 5), got(2, 9), put(3, Some(9), Some(10))]));
        assert!(!is_legal(&[first, unknown, got(2, 9), put(3, None, Some(10)), got(2, 11)]));
        let mut refused = in_turn(&[first, unknown, got(2, 9)]);
        refused[1].call.error = Some(Error::unavailable("no leader").with_outcome(Outcome::NotApplied));
        assert_eq!(failed(&refused, PATIENCE), [Check::Linearizable]);
    }

    #[test]
    fn a_check_that_times_out_is_no_pass() {
        let mut steps: Vec<_> = (1..=60).map(|value| put(value, None, None)).collect();
        steps.push(got(0, 1));
        assert_eq!(failed(&in_turn(&steps), Duration::from_millis(20)), [Check::Conclusive]);
    }
}
