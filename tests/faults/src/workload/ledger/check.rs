//! Holds every reply about a batch against what was known of that batch when the request began.

use lockstep_client::OpResult;

use super::{Attempt, BATCHES_PER_ACCOUNT, Batch, ROWS_PER_BATCH, Read, Record, Step, deletes_by_filter, is_doomed};
use crate::history::Micros;
use crate::verdict::{Check, Findings};

const NEVER: Micros = Micros::MAX;

pub fn check(record: &Record, findings: &mut Findings) {
    let mut reads_of = vec![Vec::new(); record.batches.len() / BATCHES_PER_ACCOUNT + 1];
    for read in &record.reads {
        reads_of[read.account].push(read);
        if let Some((batch, _)) = read.rows.iter().find(|&&(batch, _)| batch >= record.batches.len()) {
            findings
                .violation(Check::NoReturnedRow, format!("batch {batch} was never written, but read {}", read.call));
        }
    }
    findings.checked += record.reads.len();
    for (number, batch) in record.batches.iter().enumerate() {
        findings.checked += answered(&batch.inserts).chain(answered(&batch.deletes)).count();
        let reads = &reads_of[number / BATCHES_PER_ACCOUNT];
        let mut report = |check, what: String| findings.violation(check, format!("batch {number}: {what}"));
        check_replies(number, batch, &mut report);
        check_reads(number, batch, reads, &mut report);
    }
}

fn answered(attempts: &[Attempt]) -> impl Iterator<Item = (&Attempt, &[OpResult])> {
    attempts.iter().filter_map(|attempt| Some((attempt, attempt.results.as_deref()?)))
}

/// The version of a batch whose ops all applied together.
fn common_version(results: &[OpResult]) -> Option<u64> {
    match results {
        [OpResult::Applied(version), ..] if results == [results[0]; ROWS_PER_BATCH] => Some(version.0),
        _ => None,
    }
}

fn check_replies(number: usize, batch: &Batch, report: &mut impl FnMut(Check, String)) {
    for (step, attempts) in [(Step::Insert, &batch.inserts), (Step::Delete, &batch.deletes)] {
        let Some((first, results)) = answered(attempts).next() else { continue };
        let (check, is_right) = match step {
            Step::Insert if is_doomed(number) => {
                (Check::AtomicBatch, results == [OpResult::Aborted, OpResult::Aborted, OpResult::Conflict])
            }
            Step::Insert => (Check::AtomicBatch, common_version(results).is_some()),
            Step::Delete if deletes_by_filter(number) => {
                (Check::NoLostWrite, results == [OpResult::Deleted(ROWS_PER_BATCH as u64)])
            }
            Step::Delete => (Check::NoLostWrite, common_version(results).is_some()),
        };
        if !is_right {
            report(check, format!("{step:?} {} gave {results:?}", first.call));
        }
        if let Some((repeat, other)) = answered(attempts).find(|(_, other)| *other != results) {
            let (first, repeat) = (&first.call, &repeat.call);
            report(Check::AppliedOnce, format!("{step:?} gave {results:?} {first}, and {other:?} {repeat}"));
        }
    }
}

/// When a step may first have taken effect, and when it was first known to have.
#[derive(Clone, Copy)]
struct Window {
    possible: Micros,
    certain: Micros,
}

impl Window {
    fn of(attempts: &[Attempt]) -> Self {
        let open = attempts.iter().filter(|attempt| attempt.call.may_have_applied());
        Self {
            possible: open.map(|attempt| attempt.call.start).min().unwrap_or(NEVER),
            certain: answered(attempts).map(|(attempt, _)| attempt.call.end).min().unwrap_or(NEVER),
        }
    }
}

/// `reads` are in the order in which they ended. What one of them saw binds those that start later.
fn check_reads(number: usize, batch: &Batch, reads: &[&Read], report: &mut impl FnMut(Check, String)) {
    let mut insert = if is_doomed(number) { Window::of(&[]) } else { Window::of(&batch.inserts) };
    let mut delete = Window::of(&batch.deletes);
    let mut version = answered(&batch.inserts).find_map(|(_, results)| common_version(results));
    for Read { call, after, rows, .. } in reads {
        let must_see =
            |step, window: Window| after.map_or(window.certain < call.start, |after| after == (number, step));
        let found: Vec<u64> = rows.iter().filter(|row| row.0 == number).map(|row| row.1).collect();
        let Some(&seen) = found.first() else {
            if must_see(Step::Insert, insert) {
                if call.end < delete.possible {
                    return report(Check::NoLostWrite, format!("it was acknowledged or read, and is missing {call}"));
                }
                delete.certain = delete.certain.min(call.end);
            }
            continue;
        };
        if found != [seen; ROWS_PER_BATCH] {
            return report(Check::AtomicBatch, format!("its rows have the versions {found:?} {call}"));
        }
        let first = *version.get_or_insert(seen);
        if first != seen {
            return report(Check::AppliedOnce, format!("it was inserted as version {first}, and is {seen} {call}"));
        }
        if call.end < insert.possible || must_see(Step::Delete, delete) {
            return report(Check::NoReturnedRow, format!("it was refused or deleted, and is there {call}"));
        }
        insert.certain = insert.certain.min(call.end);
    }
}

#[cfg(test)]
mod tests {
    use lockstep_client::{Error, Position};

    use super::*;
    use crate::history::Call;

    fn at(start: Micros) -> Call {
        Call { start, end: start + 1, ..Call::default() }
    }

    fn applied(start: Micros, version: u64) -> Attempt {
        Attempt { call: at(start), results: Some(vec![OpResult::Applied(Position(version)); ROWS_PER_BATCH]) }
    }

    fn unknown(start: Micros) -> Attempt {
        Attempt { call: Call { error: Some(Error::unavailable("no answer")), ..at(start) }, results: None }
    }

    /// Checks batch 1, given when it was read and the versions of the rows that were found.
    fn failed(inserts: &[Attempt], deletes: &[Attempt], reads: &[(Micros, &[u64])]) -> Vec<Check> {
        let batch = Batch { inserts: inserts.into(), deletes: deletes.into(), after: None };
        let read = |&(start, versions): &(Micros, &[u64])| {
            let rows = versions.iter().map(|&version| (1, version)).collect();
            Read { call: at(start), account: 0, after: None, rows }
        };
        let mut findings = Findings::default();
        check(
            &Record { batches: vec![Batch::default(), batch], reads: reads.iter().map(read).collect() },
            &mut findings,
        );
        findings.failed()
    }

    #[test]
    fn each_anomaly_is_named() {
        let (insert, delete) = ([applied(10, 5)], [applied(30, 8)]);
        assert_eq!(failed(&insert, &delete, &[(0, &[]), (20, &[5; 3]), (40, &[])]), []);
        assert_eq!(failed(&insert, &delete, &[(20, &[])]), [Check::NoLostWrite]);
        assert_eq!(failed(&insert, &delete, &[(40, &[5; 3])]), [Check::NoReturnedRow]);
        assert_eq!(failed(&insert, &delete, &[(0, &[5; 3])]), [Check::NoReturnedRow]);
        assert_eq!(failed(&insert, &delete, &[(20, &[5; 2])]), [Check::AtomicBatch]);
        assert_eq!(failed(&insert, &delete, &[(20, &[6; 3])]), [Check::AppliedOnce]);
        assert_eq!(failed(&[applied(10, 5), applied(20, 6)], &[], &[]), [Check::AppliedOnce]);
    }

    #[test]
    fn an_unknown_outcome_is_open_until_a_read_settles_it() {
        assert_eq!(failed(&[unknown(10)], &[], &[(20, &[]), (30, &[5; 3])]), []);
        assert_eq!(failed(&[unknown(10)], &[], &[(20, &[5; 3]), (30, &[])]), [Check::NoLostWrite]);
        let (insert, delete) = ([applied(0, 5)], [unknown(10)]);
        assert_eq!(failed(&insert, &delete, &[(20, &[5; 3]), (30, &[])]), []);
        assert_eq!(failed(&insert, &delete, &[(20, &[]), (30, &[5; 3])]), [Check::NoReturnedRow]);
    }
}
