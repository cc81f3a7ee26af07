//! Turns encoded keys back into columns, since a tombstone stores its key in no other form.

use lockstep_model::{Column, ColumnType, Error, Table, Value};

use crate::source::gather::Chunk;

/// A row of the table's columns for each key, NULL outside the key.
pub fn cells<'a>(table: &Table, keys: impl Iterator<Item = &'a [u8]>) -> Result<Chunk, Error> {
    let (mut rests, mut chunk): (Vec<_>, Chunk) = (keys.collect(), vec![None; table.columns.len()]);
    for &Column { id, ty, .. } in table.key_columns() {
        let values: Option<Vec<_>> = rests.iter_mut().map(|rest| take_value(rest, ty)).collect();
        let values = values.ok_or_else(|| Error::internal("a tombstone's key does not fit the table's"))?;
        if let Some(place) = table.columns.iter().position(|column| column.id == id) {
            chunk[place] = Some(Value::to_array(ty, &values)?);
        }
    }
    Ok(chunk)
}

/// Takes one column off the front of a key: the reverse of [`Key::of_values`](lockstep_model::Key::of_values).
fn take_value(key: &mut &[u8], ty: ColumnType) -> Option<Value> {
    match ty {
        ColumnType::Bool => key.split_off_first().map(|&flag| Value::Bool(flag != 0)),
        ColumnType::Int64 => take_int(key).map(Value::Int),
        ColumnType::Timestamp => take_int(key).map(Value::Timestamp),
        ColumnType::String => String::from_utf8(take_bytes(key)?).ok().map(Value::String),
        ColumnType::Binary => take_bytes(key).map(Value::Binary),
        _ => None,
    }
}

fn take_int(key: &mut &[u8]) -> Option<i64> {
    Some((u64::from_be_bytes(key.split_off(..8)?.try_into().ok()?) ^ 1 << 63) as i64)
}

fn take_bytes(key: &mut &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let byte = *key.split_off_first()?;
        if byte == 0 && *key.split_off_first()? == 0 {
            return Some(bytes);
        }
        bytes.push(byte);
    }
}

#[cfg(test)]
mod tests {
    use lockstep_model::Key;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_key_decodes_to_its_values_and_a_cut_one_to_nothing() {
        use ColumnType::{Binary, Bool, Int64, String, Timestamp};
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let types: Vec<_> =
                (0..3).map(|_| *[Binary, Bool, Int64, String, Timestamp].choose(&mut rng).unwrap()).collect();
            let values = types.iter().map(|ty| {
                let (length, number) =
                    (rng.random_range(0..4), *[i64::MIN, -1, 0, 256, i64::MAX].choose(&mut rng).unwrap());
                match ty {
                    Binary => Value::Binary((0..length).map(|_| *[0, 1, 0xFF].choose(&mut rng).unwrap()).collect()),
                    String => Value::String((0..length).map(|_| *['\0', 'a', 'ÿ'].choose(&mut rng).unwrap()).collect()),
                    Bool => Value::Bool(rng.random()),
                    Int64 => Value::Int(number),
                    _ => Value::Timestamp(number),
                }
            });
            let values: Vec<_> = values.collect();
            let Key(key) = Key::of_values(&values).unwrap();
            let decode = |mut key: &[u8]| types.iter().map(|&ty| take_value(&mut key, ty)).collect::<Option<Vec<_>>>();
            assert_eq!(decode(&key), Some(values));
            assert_eq!(decode(&key[..rng.random_range(0..key.len())]), None);
        }
    }
}
