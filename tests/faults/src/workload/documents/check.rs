//! Holds each answer about a snapshot against the model, and against the other replicas' answers.

use std::collections::HashSet;

use lockstep_client::Value;

use super::model::{self, Ranked};
use super::question::{DEPTH, Question, Subject};
use super::{Answer, HISTORY, Inquiry, Snapshot};
use crate::history::Micros;
use crate::verdict::{Check, Findings};

/// The server scores in single precision and the model in double. Replicas get no such allowance.
const SCORE_TOLERANCE: f64 = 1e-5;

type Rows = [Vec<Value>];

pub fn check(snapshot: &Snapshot, drift: f64, findings: &mut Findings) {
    let expiry = snapshot.taken + HISTORY.div_f64(1.0 + drift).as_micros() as Micros;
    findings.checked += snapshot.pages;
    if let Some(pair) = snapshot.rows.windows(2).find(|pair| pair[0].id >= pair[1].id) {
        let evidence = format!("a scan of {} has key {} after {}", snapshot.token, pair[1].id, pair[0].id);
        findings.violation(Check::Pages, evidence);
    }
    for Inquiry { question, answers, expired } in &snapshot.inquiries {
        findings.checked += answers.iter().map(|answer| answer.calls.len()).sum::<usize>();
        let mut report = |check, answer: &Answer, what: String| {
            let (replica, call, token) = (answer.replica, &answer.calls[0], &snapshot.token);
            findings.violation(check, format!("n{replica}, {call}: {what}\n{question:?} at {token}"));
        };
        // Answers that are alike need the model only once.
        for (number, answer) in answers.iter().enumerate() {
            if let Some(first) = answers[..number].iter().find(|earlier| earlier.shards == answer.shards) {
                let Err(what) = identical(&answer.rows, &first.rows) else { continue };
                report(Check::ReplicasAgree, answer, format!("{what} as on n{}", first.replica));
            }
            if let Err((check, what)) = judge(snapshot, question, &answer.rows) {
                report(check, answer, what);
            }
        }
        for call in expired.iter().filter(|call| call.end < expiry) {
            findings.violation(Check::ExpectedErrors, format!("{} expired within {HISTORY:?}, {call}", snapshot.token));
        }
    }
}

fn judge(snapshot: &Snapshot, question: &Question, rows: &Rows) -> Result<(), (Check, String)> {
    let (all, filter) = (&snapshot.rows[..], question.filter);
    let mut keys = HashSet::new();
    if let Some(row) = rows.iter().find(|row| !keys.insert(format!("{:?}", row.first()))) {
        return Err((Check::Pages, format!("{row:?} comes twice")));
    }
    let (check, judged) = match &question.subject {
        Subject::Totals => (Check::AggregateAnswers, identical(rows, &model::totals(all, filter))),
        Subject::Dearest => (Check::Pages, identical(rows, &top(&model::dearest(all, filter), false))),
        Subject::Nearest { near, exact: true } => {
            (Check::VectorAnswers, identical(rows, &top(&model::nearest(all, filter, near), true)))
        }
        Subject::Nearest { near, exact: false } => (
            Check::VectorAnswers,
            drawn_from(rows, &model::nearest(all, filter, near), 0.0, |distance| distance).map(drop),
        ),
        Subject::Text(text) => (Check::TextAnswers, best_of(rows, &model::best_matches(all, filter, text))),
        // The model knows which rows match. Their scores are held against the other replicas' alone.
        Subject::Mistyped(text) => {
            let matches = model::best_matches(all, filter, text);
            (Check::TextAnswers, drawn_from(rows, &matches, f64::INFINITY, |score| -score).map(drop))
        }
        Subject::BestOfEachTag(most) => {
            (Check::Pages, identical(rows, &top(&model::best_of_each_tag(all, filter, *most), true)))
        }
    };
    judged.map_err(|what| (check, what))
}

fn top(ranking: &[Ranked], with_rank: bool) -> Vec<Vec<Value>> {
    let row = |&(row, rank): &Ranked| {
        [Value::Int(row.id), Value::Int(row.version)]
            .into_iter()
            .chain(with_rank.then_some(Value::Float(rank)))
            .collect()
    };
    ranking.iter().take(DEPTH as usize).map(row).collect()
}

fn identical(rows: &Rows, expected: &Rows) -> Result<(), String> {
    let same_cell = |cells| match cells {
        (&Value::Float(a), &Value::Float(b)) => a.to_bits() == b.to_bits(),
        (a, b) => a == b && std::mem::discriminant(a) == std::mem::discriminant(b),
    };
    let same = |at: usize| {
        rows.get(at).zip(expected.get(at)).is_some_and(|(a, b)| a.len() == b.len() && a.iter().zip(b).all(same_cell))
    };
    match (0..rows.len().max(expected.len())).find(|&at| !same(at)) {
        Some(at) => Err(format!("row {at} is {:?}, and not {:?}", rows.get(at), expected.get(at))),
        None => Ok(()),
    }
}

/// Checks that `rows` are as many matches as there should be, each with its own rank, in order. Gives their ranks.
fn drawn_from(rows: &Rows, ranking: &[Ranked], tolerance: f64, order: fn(f64) -> f64) -> Result<Vec<f64>, String> {
    if rows.len() != ranking.len().min(DEPTH as usize) {
        return Err(format!("{} rows came, of {} matches", rows.len(), ranking.len()));
    }
    let (mut ranks, mut before) = (Vec::new(), (f64::MIN, i64::MIN));
    for row in rows {
        let [Value::Int(id), Value::Int(version), Value::Float(rank)] = row[..] else {
            return Err(format!("{row:?} has the wrong shape"));
        };
        let found = ranking.iter().find(|(row, _)| (row.id, row.version) == (id, version));
        let (_, expected) = found.ok_or_else(|| format!("{row:?} is no match in the snapshot"))?;
        if !(0.0..=tolerance * expected).contains(&(rank - expected).abs()) {
            return Err(format!("key {id} ranks at {rank}, and not {expected}"));
        }
        if std::mem::replace(&mut before, (order(rank), id)) >= before {
            return Err(format!("key {id} is out of order"));
        }
        ranks.push(rank);
    }
    Ok(ranks)
}

fn best_of(rows: &Rows, ranking: &[Ranked]) -> Result<(), String> {
    let scores = drawn_from(rows, ranking, SCORE_TOLERANCE, |score| -score)?;
    match scores.iter().zip(ranking).find(|&(score, (_, best))| *score < best * (1.0 - SCORE_TOLERANCE)) {
        Some((_, (row, score))) => Err(format!("a match that scores {score}, such as key {}, is left out", row.id)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::super::document::Document;
    use super::super::question::{Filter, Matching, Text};
    use super::*;
    use crate::history::Call;

    fn documents() -> Vec<Document> {
        let mut rng = StdRng::seed_from_u64(1);
        (0..200).map(|id| Document::random(id, &mut rng)).collect()
    }

    fn failed(subject: &Subject, answers: &[&Rows]) -> Vec<Check> {
        let answer =
            |rows: &&Rows| Answer { replica: 1, calls: vec![Call::default()], rows: rows.to_vec(), shards: None };
        let question = Question { subject: subject.clone(), filter: Filter::None };
        let inquiries = vec![Inquiry { question, answers: answers.iter().map(answer).collect(), expired: Vec::new() }];
        let mut findings = Findings::default();
        check(&Snapshot { token: String::new(), taken: 0, pages: 1, rows: documents(), inquiries }, 0.0, &mut findings);
        findings.failed()
    }

    #[test]
    fn a_skipped_row_a_repeated_row_and_one_bit_of_a_score_are_noticed() {
        let (documents, text) =
            (documents(), Text { column: "body", words: vec!["raft", "vote"], matching: Matching::Any });
        let ranking = model::best_matches(&documents, Filter::None, &text);
        let (subject, right) = (Subject::Text(text), top(&ranking, true));
        assert_eq!(failed(&subject, &[&right, &right]), []);
        assert_eq!(failed(&subject, &[&top(&ranking[1..], true)]), [Check::TextAnswers]);
        let mut wrong = right.clone();
        wrong[0][2] = Value::Float(ranking[0].1.next_up());
        assert_eq!(failed(&subject, &[&right, &wrong]), [Check::ReplicasAgree]);
        wrong[0][2] = Value::Float(ranking[0].1 * 1.001);
        assert_eq!(failed(&subject, &[&wrong]), [Check::TextAnswers]);
        wrong[0] = right[1].clone();
        assert_eq!(failed(&subject, &[&wrong]), [Check::Pages]);
    }

    #[test]
    fn only_an_approximate_search_may_miss_a_neighbour_and_totals_must_be_exact() {
        let documents = documents();
        let near = documents[0].embedding.clone();
        let without_first = top(&model::nearest(&documents, Filter::None, &near)[1..], true);
        let [exact, approximate] = [true, false].map(|exact| Subject::Nearest { near: near.clone(), exact });
        assert_eq!(failed(&exact, &[&without_first]), [Check::VectorAnswers]);
        assert_eq!(failed(&approximate, &[&without_first]), []);
        assert_eq!(failed(&approximate, &[&without_first[1..]]), [Check::VectorAnswers]);
        assert_eq!(
            failed(&Subject::Totals, &[&model::totals(&documents[1..], Filter::None)]),
            [Check::AggregateAnswers]
        );
    }
}
