//! A primary key as bytes, and the shard that it belongs to.
//!
//! Invariant: comparing two encoded keys as bytes compares them column by column, and the encoding of
//! a key's leading columns is a prefix of the key's. The encoding and the hash are part of the format.

use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, BinaryArray, BooleanArray, RecordBatch, StringArray};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::{ColumnType, Error, Result, ShardId, Table, Value, quoted};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Key(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Key {
    /// The key, or key prefix, of these values; `None` if one is NULL or of a kind that no key has.
    pub fn of_values<'a>(values: impl IntoIterator<Item = &'a Value>) -> Option<Self> {
        let mut key = Vec::new();
        for value in values {
            match value {
                Value::Bool(flag) => key.push(u8::from(*flag)),
                Value::Int(number) | Value::Timestamp(number) => push_int(&mut key, *number),
                Value::String(text) => push_bytes(&mut key, text.as_bytes()),
                Value::Binary(bytes) => push_bytes(&mut key, bytes),
                _ => return None,
            }
        }
        Some(Self(key))
    }
}

impl Table {
    /// The shard whose hash range holds these encoded `shard_by` columns.
    pub fn shard_of(&self, encoded_shard_by: &[u8]) -> ShardId {
        self.shards.owner(xxh3_64(encoded_shard_by))
    }

    /// Gives the hash that picks the shard of a whole encoded key.
    pub fn key_hasher(&self) -> impl Fn(&[u8]) -> u64 + use<> {
        let is_whole = self.shard_by == self.key.len();
        let types = Vec::from_iter(self.key_columns().take(self.shard_by).map(|column| column.ty));
        move |key| match is_whole {
            true => xxh3_64(key),
            false => xxh3_64(&key[..types.iter().fold(0, |end, &ty| end + encoded_length(&key[end..], ty))]),
        }
    }
}

/// Encodes the keys of a batch that has passed [`conform`](crate::rows::conform).
pub struct KeyEncoder<'a> {
    table: &'a Table,
    columns: Vec<KeyColumn<'a>>,
}

enum KeyColumn<'a> {
    Bool(&'a BooleanArray),
    Int(&'a [i64]),
    String(&'a StringArray),
    Binary(&'a BinaryArray),
}

impl<'a> KeyEncoder<'a> {
    pub fn new(table: &'a Table, rows: &'a RecordBatch) -> Result<Self> {
        let columns = table.key_columns().map(|column| {
            let typed = rows.column_by_name(&column.name).and_then(|array| KeyColumn::new(array, column.ty));
            typed.ok_or_else(|| Error::invalid_argument(format!("key column {} is missing", quoted(&column.name))))
        });
        Ok(Self { table, columns: columns.collect::<Result<_>>()? })
    }

    /// Appends the key of `row` to `out`.
    pub fn encode(&self, row: usize, out: &mut Vec<u8>) {
        self.columns.iter().for_each(|column| column.push(row, out));
    }

    pub fn key(&self, row: usize) -> Key {
        let mut key = Vec::new();
        self.encode(row, &mut key);
        Key(key)
    }

    /// The shard of `row`. `scratch` only saves an allocation.
    pub fn shard(&self, row: usize, scratch: &mut Vec<u8>) -> ShardId {
        scratch.clear();
        self.columns.iter().take(self.table.shard_by).for_each(|column| column.push(row, scratch));
        self.table.shard_of(scratch)
    }
}

impl<'a> KeyColumn<'a> {
    fn new(array: &'a dyn Array, ty: ColumnType) -> Option<Self> {
        Some(match ty {
            ColumnType::Bool => Self::Bool(array.as_boolean_opt()?),
            ColumnType::Int64 => Self::Int(array.as_primitive_opt::<Int64Type>()?.values()),
            ColumnType::Timestamp => Self::Int(array.as_primitive_opt::<TimestampMicrosecondType>()?.values()),
            ColumnType::String => Self::String(array.as_string_opt()?),
            ColumnType::Binary => Self::Binary(array.as_binary_opt()?),
            _ => return None,
        })
    }

    fn push(&self, row: usize, out: &mut Vec<u8>) {
        match self {
            Self::Bool(array) => out.push(u8::from(array.value(row))),
            Self::Int(values) => push_int(out, values[row]),
            Self::String(array) => push_bytes(out, array.value(row).as_bytes()),
            Self::Binary(array) => push_bytes(out, array.value(row)),
        }
    }
}

fn push_int(out: &mut Vec<u8>, number: i64) {
    out.extend((number as u64 ^ 1 << 63).to_be_bytes());
}

/// A zero byte becomes `00 FF` and the end is `00 00`, so a string sorts before its extensions.
fn push_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    for piece in bytes.split_inclusive(|&byte| byte == 0) {
        out.extend_from_slice(piece);
        if piece.ends_with(&[0]) {
            out.push(0xFF);
        }
    }
    out.extend([0, 0]);
}

/// The length of the value with which `key` begins.
fn encoded_length(key: &[u8], ty: ColumnType) -> usize {
    key.len().min(match ty {
        ColumnType::Bool => 1,
        ColumnType::Int64 | ColumnType::Timestamp => 8,
        _ => key.windows(2).position(|pair| pair == [0, 0]).map_or(key.len(), |end| end + 2),
    })
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn encoded_keys_sort_like_their_values() {
        let mut rng = StdRng::seed_from_u64(1);
        let mut draw = || {
            let mut bytes = || (0..rng.random_range(0..3)).map(|_| *[0, 1, 0xFF].choose(&mut rng).unwrap()).collect();
            let (first, second) = (Value::Binary(bytes()), Value::Binary(bytes()));
            [first, second, Value::Int(*[i64::MIN, -1, 0, 1, i64::MAX].choose(&mut rng).unwrap())]
        };
        for _ in 0..20_000 {
            let (a, b) = (draw(), draw());
            assert_eq!(Key::of_values(&a).cmp(&Key::of_values(&b)), a.cmp(&b), "{a:?} {b:?}");
        }
    }
}
