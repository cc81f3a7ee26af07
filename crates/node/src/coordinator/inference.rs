//! Chooses the type of a JSON value index that was created without one.
//!
//! Invariant: the type is chosen once, from the whole table, and recorded in the catalog. Nothing that
//! rebuilds an index ever looks at the data to choose again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use lockstep_model::{Consistency, Index, IndexId, IndexKind, ReadOptions, Result, ShardId, TableId, ValueType};
use lockstep_shard::query::{Census, ShardRead};

use super::attempt::{Attempt, TableRef};
use super::session::{Session, expecting};
use crate::Node;
use crate::catalog::{Change, TableRecord};

/// A census that finds nothing is repeated after this many times its own duration.
const REST_FACTOR: u32 = 50;
const LEAST_REST: Duration = Duration::from_secs(1);

/// When each untyped index is next looked at.
#[derive(Default)]
pub(super) struct Inference(BTreeMap<(TableId, IndexId), Instant>);

impl Inference {
    /// The node that leads a table's first shard looks after its indexes.
    pub async fn step(&mut self, node: &Node) {
        let catalog = node.catalog();
        let mut waiting = BTreeMap::new();
        for table in catalog.live_tables().map(|record| &record.table) {
            let leads = || node.replica(table.id, ShardId(0)).is_some_and(|replica| replica.is_leader());
            for index in table.indexes.iter().filter(|index| is_untyped(index) && leads()) {
                let started = Instant::now();
                let mut due = self.0.get(&(table.id, index.id)).copied().unwrap_or(started);
                if due <= started {
                    if let Err(error) = record_type(node, table.id, index).await {
                        tracing::debug!(table = table.name, index = index.name, %error, "cannot infer a type yet");
                        continue;
                    }
                    due = Instant::now() + (started.elapsed() * REST_FACTOR).max(LEAST_REST);
                }
                waiting.insert((table.id, index.id), due);
            }
        }
        self.0 = waiting;
    }
}

/// Whether `index` has no type yet, though there are values to choose one from. If there are, it is chosen now.
pub(crate) async fn inference_due(node: &Node, record: &TableRecord, index: &Index) -> bool {
    is_untyped(index) && record_type(node, record.table.id, index).await.unwrap_or(true)
}

fn is_untyped(index: &Index) -> bool {
    !index.target.path.is_empty() && index.kind == IndexKind::Value { value_type: None }
}

/// False if the path has no values yet.
async fn record_type(node: &Node, table: TableId, index: &Index) -> Result<bool> {
    let census = |attempt: Attempt| async move {
        let shards: Vec<ShardId> = attempt.table.shard_ids().collect();
        let mut session = Session::open(attempt, &ReadOptions::default()).await?;
        session.ask_all(&shards, ShardRead::Census(index.target.clone()), expecting!(Census)).await
    };
    let shares = node.attempt(|| (TableRef::Id(table), Consistency::Linearizable), census).await?;
    let Some(value_type) = commonest(&shares) else { return Ok(false) };
    node.commit(Change::RecordValueType { table, index: index.id, value_type }).await?;
    Ok(true)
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
