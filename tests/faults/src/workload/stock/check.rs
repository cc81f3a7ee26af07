//! Holds each reading of the counters between the increments that must have come before it and those that may have.

use lockstep_client::OpResult;

use super::{COUNTERS, Increment, Reading, Record};
use crate::history::Call;
use crate::verdict::{Check, Findings};

pub fn check(record: &Record, findings: &mut Findings) {
    for (number, Increment { counters, by_filter, attempts }) in record.increments.iter().enumerate() {
        let mut answers = attempts.iter().filter_map(|(call, results)| Some((call, results.as_ref()?))).peekable();
        let Some(&(_, first)) = answers.peek() else { continue };
        let is_whole = match by_filter {
            true => *first == [OpResult::Updated(counters.len() as u64)],
            false => first.iter().all(|result| matches!(result, OpResult::Applied(_))),
        };
        findings.judge(Check::NoLostWrite, is_whole, || format!("increment {number} of {counters:?} gave {first:?}"));
        for (call, results) in answers {
            findings.judge(Check::AppliedOnce, results == first, || {
                format!("increment {number} gave {first:?}, and {results:?} {call}")
            });
        }
    }
    for Reading { call, rows } in &record.readings {
        for counter in 0..COUNTERS {
            let count = |test: &dyn Fn(&Call) -> bool| {
                let increments = record.increments.iter().filter(|it| it.counters.contains(&counter));
                increments.filter(|it| it.attempts.iter().any(|(attempt, _)| test(attempt))).count() as i64
            };
            let least = count(&|attempt| attempt.succeeded() && attempt.end < call.start);
            let most = count(&|attempt| attempt.start < call.end);
            let found = rows.get(&counter).map(|&(count, _)| count);
            let check = if found < Some(least) { Check::NoLostWrite } else { Check::AppliedOnce };
            findings.judge(check, found.is_some_and(|found| (least..=most).contains(&found)), || {
                format!("counter {counter} was {found:?}, not {least} to {most}, {call}")
            });
        }
    }
}
