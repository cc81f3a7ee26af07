//! How many rows have each value. Facets, ranges, the totals of a collapsed search and distinct counts are all this.
//!
//! Invariant: counts are exact and values have one form each, so merging shares in any order gives the same result.

use std::collections::BTreeMap;

use lockstep_model::Value;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, Default)]
pub struct Counts {
    rows: BTreeMap<Value, u64>,
    bytes: usize,
}

impl Counts {
    pub fn add(&mut self, value: Value, rows: u64) {
        let new = self.rows.entry(value).or_insert_with_key(|value| {
            self.bytes += value.bytes() + size_of::<u64>();
            0
        });
        *new += rows;
    }

    /// Counts one row as a facet does: a list once under each distinct element, and NULL not at all.
    pub fn add_row(&mut self, value: Value) {
        let mut values = if let Value::List(elements) = value { elements } else { vec![value] };
        values.sort_unstable();
        values.dedup();
        values.into_iter().filter(|value| !value.is_null()).for_each(|value| self.add(value, 1));
    }

    pub fn merge(&mut self, other: Self) {
        if self.is_empty() {
            *self = other;
        } else {
            other.rows.into_iter().for_each(|(value, rows)| self.add(value, rows));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn distinct(&self) -> usize {
        self.rows.len()
    }

    pub fn of(&self, value: &Value) -> u64 {
        self.rows.get(value).copied().unwrap_or(0)
    }

    /// The number of rows, if no value counts more than `most`.
    pub fn total_capped_at(&self, most: u64) -> u64 {
        self.rows.values().map(|&rows| rows.min(most)).sum()
    }

    /// Ties go by value.
    pub fn most_frequent(self, limit: usize) -> Vec<(Value, u64)> {
        let mut counts = Vec::from_iter(self.rows);
        counts.sort_by_key(|&(_, rows)| std::cmp::Reverse(rows));
        counts.truncate(limit);
        counts
    }

    /// About what it takes in memory.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl PartialEq for Counts {
    fn eq(&self, other: &Self) -> bool {
        self.rows == other.rows
    }
}

impl FromIterator<(Value, u64)> for Counts {
    fn from_iter<I: IntoIterator<Item = (Value, u64)>>(pairs: I) -> Self {
        let mut counts = Self::default();
        pairs.into_iter().for_each(|(value, rows)| counts.add(value, rows));
        counts
    }
}

/// As a list of pairs, which is how the first release sends a facet.
impl Serialize for Counts {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(&self.rows)
    }
}

impl<'de> Deserialize<'de> for Counts {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Vec::<(Value, u64)>::deserialize(input).map(Self::from_iter)
    }
}
