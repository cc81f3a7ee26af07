//! What is asked of every engine, and what it answers.

use anyhow::Result;
use serde::Deserialize;

/// The engines take turns after this many queries, so that a noisy moment falls on both.
pub const TURN: usize = 100;
/// A row's bucket is its id modulo this. A filter keeps bucket 0.
pub const BUCKETS: usize = 10;

/// How the words of a query are searched.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Kind {
    pub operator: Operator,
    pub k: usize,
    pub counts: bool,
    pub is_filtered: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Operator {
    Or,
    And,
    Phrase,
}

pub const TOP_TEN: Kind = Kind { operator: Operator::Or, k: 10, counts: false, is_filtered: false };

/// Ids and scores, best first.
pub type Answer = Vec<(usize, f64)>;

#[derive(Default, Deserialize)]
pub struct Timed {
    pub seconds: f64,
    /// Of a search.
    pub answers: Vec<Answer>,
    /// Of a search that counts.
    #[serde(default)]
    pub totals: Vec<u64>,
}

impl Timed {
    pub fn add(&mut self, more: Self) {
        self.seconds += more.seconds;
        self.answers.extend(more.answers);
        self.totals.extend(more.totals);
    }
}

pub trait Engine {
    /// Returns once the rows can be found.
    fn upsert(&mut self, rows: &[(usize, &str)]) -> Result<Timed>;

    /// Leaves one segment on disk.
    fn compact(&mut self) -> Result<Timed>;

    /// Runs whole queries for the [`TOP_TEN`] one by one, from the text to the hits.
    fn search(&mut self, queries: &[String]) -> Result<Timed>;
}
