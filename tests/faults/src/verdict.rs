//! What the checkers concluded about one seed.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::history::{Call, Fault};

/// A property that every run must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Linearizable,
    NoLostWrite,
    NoReturnedRow,
    AppliedOnce,
    AtomicBatch,
    TextAnswers,
    VectorAnswers,
    AggregateAnswers,
    ReplicasAgree,
    Pages,
    Feed,
    Sequences,
    Names,
    Backups,
    ExpectedErrors,
    NoCrash,
    Recovery,
    Conclusive,
}

impl Check {
    /// Those of the workloads that only the simulation runs.
    pub const SIMULATED_ONLY: [Self; 3] = [Self::Sequences, Self::Names, Self::Backups];

    pub const ALL: [(Self, &str); 18] = [
        (Self::Linearizable, "Get, upsert, delete and if_version are linearizable for each key"),
        (Self::NoLostWrite, "No acknowledged write is lost"),
        (Self::NoReturnedRow, "No deleted or refused row appears"),
        (Self::AppliedOnce, "No request id applies twice"),
        (Self::AtomicBatch, "A batch in one shard is all or nothing"),
        (Self::TextAnswers, "Text search equals the model"),
        (Self::VectorAnswers, "Vector search equals the model"),
        (Self::AggregateAnswers, "Aggregates equal the model"),
        (Self::ReplicasAgree, "Replicas answer alike, to the bit"),
        (Self::Pages, "Pages never repeat or skip"),
        (Self::Feed, "A copy that follows the change feed equals the table"),
        (Self::Sequences, "The write with the highest sequence wins"),
        (Self::Names, "A name never leads to a table that it has left"),
        (Self::Backups, "A backup holds all that was acknowledged before it, and nothing that came after"),
        (Self::ExpectedErrors, "Every error is one that a fault explains"),
        (Self::NoCrash, "No node panics or exits by itself"),
        (Self::Recovery, "After healing, writes resume and verify says identical"),
        (Self::Conclusive, "Enough requests succeeded, and every check finished"),
    ];
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Violation {
    pub check: Check,
    pub evidence: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    /// The successful operations that a checker examined. A request to the registers is one for each of its keys.
    pub checked: usize,
    pub violations: Vec<Violation>,
}

impl Findings {
    pub fn violation(&mut self, check: Check, evidence: impl Into<String>) {
        self.violations.push(Violation { check, evidence: evidence.into() });
    }

    /// Counts one operation as checked, and as a violation unless it is right.
    pub fn judge(&mut self, check: Check, is_right: bool, evidence: impl FnOnce() -> String) {
        self.checked += 1;
        if !is_right {
            self.violation(check, evidence());
        }
    }

    pub fn of(&self, check: Check) -> impl Iterator<Item = &str> {
        self.violations.iter().filter(move |it| it.check == check).map(|it| it.evidence.as_str())
    }

    #[cfg(test)]
    pub fn failed(&self) -> Vec<Check> {
        Check::ALL.into_iter().map(|(check, _)| check).filter(|&check| self.of(check).next().is_some()).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub seed: u64,
    pub faults: BTreeMap<String, usize>,
    pub answered: usize,
    /// The requests that failed, or whose outcome is unknown.
    pub unanswered: usize,
    #[serde(flatten)]
    pub findings: Findings,
}

impl Verdict {
    pub fn new(seed: u64, faults: &[Fault], calls: &[Call], findings: Findings) -> Self {
        let mut counts = BTreeMap::new();
        faults.iter().for_each(|fault| *counts.entry(fault.kind.clone()).or_default() += 1);
        let unanswered = calls.iter().filter(|call| !call.succeeded()).count();
        Self { seed, faults: counts, answered: calls.len() - unanswered, unanswered, findings }
    }

    pub fn passed(&self) -> bool {
        self.findings.violations.is_empty()
    }

    pub fn fault_count(&self) -> usize {
        self.faults.values().sum()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = if self.passed() { "pass" } else { "FAIL" };
        write!(
            f,
            "seed {}: {word}, {} faults, {} checked operations",
            self.seed,
            self.fault_count(),
            self.findings.checked
        )?;
        for (check, _) in Check::ALL {
            if let Some(first) = self.findings.of(check).next() {
                let first = first.lines().next().unwrap_or_default();
                write!(f, "\n  {check:?} ({}): {first:.400}", self.findings.of(check).count())?;
            }
        }
        Ok(())
    }
}
