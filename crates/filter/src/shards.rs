//! Projects a condition onto the columns that pick a shard.
//!
//! Invariant: a row that passes the filter lives in one of the shards named. Under `AND` any part may fix a
//! column; under `OR` every branch must.

use std::collections::BTreeSet;

use lockstep_model::{Column, ColumnType, Key, ShardId, Table, Value};

use crate::{Condition, Scalar, Test};

/// Past this many combinations of several columns' values, hashing them costs more than it can save.
const MAX_COMBINATIONS: usize = 4096;

/// `None` if the condition does not fix the `shard_by` columns.
pub(crate) fn project(condition: &Condition, table: &Table) -> Option<BTreeSet<ShardId>> {
    if let Condition::Any(branches) = condition {
        return union(branches.iter().map(|branch| project(branch, table)));
    }
    // Taking each column by itself would pair the values of different branches.
    let parts = if let Condition::All(parts) = condition { &parts[..] } else { &[] };
    let of_branches = parts.iter().filter(|part| matches!(part, Condition::Any(_))).map(|part| project(part, table));
    intersection(of_branches.chain([combinations(condition, table)]))
}

fn combinations(condition: &Condition, table: &Table) -> Option<BTreeSet<ShardId>> {
    let mut prefixes = vec![Vec::new()];
    for column in table.key_columns().take(table.shard_by) {
        let values = values_of(condition, column)?;
        if prefixes.len() > 1 && prefixes.len() * values.len() > MAX_COMBINATIONS {
            return None;
        }
        let extend = |prefix: &Vec<u8>| values.iter().map(|value| [&prefix[..], &value.0].concat()).collect::<Vec<_>>();
        prefixes = prefixes.iter().flat_map(extend).collect();
    }
    Some(prefixes.iter().map(|prefix| table.shard_of(prefix)).collect())
}

/// The encodings of the values that a key column can have, if the condition lists them.
fn values_of(condition: &Condition, column: &Column) -> Option<BTreeSet<Key>> {
    match condition {
        Condition::All(parts) => intersection(parts.iter().map(|part| values_of(part, column))),
        Condition::Any(parts) => union(parts.iter().map(|part| values_of(part, column))),
        Condition::Test(target, test) if target.column == column.id => match test {
            Test::Null => Some(BTreeSet::new()),
            Test::OneOf(values) => Some(values.iter().filter_map(|value| encode(value, column.ty)).collect()),
            Test::NotNull | Test::Range(..) => None,
        },
        _ => None,
    }
}

/// `7.0` names the key 7, and `7.5` names none.
fn encode(value: &Value, ty: ColumnType) -> Option<Key> {
    let key = match ty {
        ColumnType::Int64 => Key::of_values([&Value::Int(Scalar::from(value).exact_int()?)]),
        _ => Key::of_values([value]),
    };
    // No row has a longer key, and a long value must not be copied for each combination.
    key.filter(|key| key.0.len() <= 4 * lockstep_model::limits::KEY_BYTES)
}

/// `None` stands for everything, here and in [`intersection`].
fn union<T: Ord>(mut sets: impl Iterator<Item = Option<BTreeSet<T>>>) -> Option<BTreeSet<T>> {
    sets.try_fold(BTreeSet::new(), |mut all, set| {
        all.extend(set?);
        Some(all)
    })
}

fn intersection<T: Ord>(sets: impl Iterator<Item = Option<BTreeSet<T>>>) -> Option<BTreeSet<T>> {
    sets.flatten().reduce(|mut common, set| {
        common.retain(|member| set.contains(member));
        common
    })
}
