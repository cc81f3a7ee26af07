//! Chooses the type of a JSON value index that was created without one.
//!
//! Invariant: the type is chosen once, from the whole table, and recorded in the catalog. Nothing that
//! rebuilds an index ever looks at the data to choose again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lockstep_catalog::Change;
use lockstep_env::{Env, Instant};
use lockstep_model::{Index, IndexId, IndexKind, Result, TableId, ValueType};
use lockstep_shard::query::Census;

use crate::coordinator::Coordinator;
use crate::metadata::Metadata;
use crate::replica::Replicas;

const ROUND: Duration = Duration::from_millis(500);
/// A census that finds nothing is repeated after this many times its own duration.
const REST_FACTOR: u32 = 50;
const LEAST_REST: Duration = Duration::from_secs(1);

pub struct TypeInference {
    pub env: Env,
    pub metadata: Arc<Metadata>,
    pub replicas: Arc<Replicas>,
    pub coordinator: Arc<Coordinator>,
}

/// When each untyped index is next looked at.
type Schedule = BTreeMap<(TableId, IndexId), Instant>;

impl TypeInference {
    pub async fn run(self: Arc<Self>) {
        let mut schedule = Schedule::new();
        loop {
            self.env.sleep(ROUND).await;
            schedule = self.round(&schedule).await;
        }
    }

    /// Whether `index` has no type yet, though there are values to choose one from. If there are, it is chosen now.
    pub async fn is_due(&self, table: TableId, index: &Index) -> bool {
        is_untyped(index) && self.record_type(table, index).await.unwrap_or(true)
    }

    /// The node that leads a table's first shard looks after its indexes.
    async fn round(&self, schedule: &Schedule) -> Schedule {
        let (catalog, mut waiting) = (self.metadata.catalog(), Schedule::new());
        for table in catalog.live_tables().map(|record| &record.table) {
            let leads =
                || self.replicas.get(table.id, table.shards.owner(0)).is_some_and(|replica| replica.is_leader());
            for index in table.indexes.iter().filter(|index| is_untyped(index) && leads()) {
                let started = self.env.now();
                let mut due = schedule.get(&(table.id, index.id)).copied().unwrap_or(started);
                if due <= started {
                    if let Err(error) = self.record_type(table.id, index).await {
                        tracing::debug!(table = table.name, index = index.name, %error, "cannot infer a type yet");
                        continue;
                    }
                    due = self.env.now() + (self.env.elapsed(started) * REST_FACTOR).max(LEAST_REST);
                }
                waiting.insert((table.id, index.id), due);
            }
        }
        waiting
    }

    /// False if the path has no values yet.
    async fn record_type(&self, table: TableId, index: &Index) -> Result<bool> {
        let Some(value_type) = commonest(&self.coordinator.census(table, &index.target).await?) else {
            return Ok(false);
        };
        self.metadata.commit(Change::RecordValueType { table, index: index.id, value_type }).await?;
        Ok(true)
    }
}

fn is_untyped(index: &Index) -> bool {
    !index.target.is_column() && index.kind == IndexKind::Value { value_type: None }
}

/// The commonest kind of value. Numbers are one kind, which is `float64` if any of them has a fraction.
fn commonest(shares: &[Census]) -> Option<ValueType> {
    let sum = |kind: fn(&Census) -> u64| shares.iter().map(kind).sum::<u64>();
    let floats = sum(|share| share.floats);
    let kinds = [
        (sum(|share| share.bools), ValueType::BOOL),
        (sum(|share| share.ints) + floats, if floats > 0 { ValueType::FLOAT64 } else { ValueType::INT64 }),
        (sum(|share| share.strings), ValueType::STRING),
    ];
    kinds.into_iter().filter(|&(count, _)| count > 0).max_by_key(|&(count, _)| count).map(|(_, kind)| kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_type_follows_the_whole_table() {
        let of = |ints, floats, strings| Census { bools: 0, ints, floats, strings };
        assert_eq!(commonest(&[of(0, 0, 0)]), None);
        assert_eq!(commonest(&[of(5, 0, 0), of(0, 0, 4)]), Some(ValueType::INT64));
        assert_eq!(commonest(&[of(3, 0, 0), of(0, 2, 4)]), Some(ValueType::FLOAT64));
        assert_eq!(commonest(&[of(3, 0, 2), of(0, 0, 2)]), Some(ValueType::STRING));
    }
}
