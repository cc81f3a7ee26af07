//! Counts the values that the selected rows hold.

use lockstep_filter::{Ranks, Scalar};
use lockstep_model::{Result, Target, Value};

use super::buckets::Buckets;
use super::field::{self, Field};
use super::selector::Selector;
use super::{Census, Counts, Operand, ReplyBytes};
use crate::ReadError;

type Counter = Buckets<(Value, u64)>;

#[inline]
fn count<'a>(
    counter: &mut Counter,
    value: Scalar<'a>,
    copy: fn(Scalar<'a>) -> Value,
    bytes: &mut ReplyBytes,
) -> Result<()> {
    let (_, rows) = counter.of([&value], |_| {
        let value = copy(value.clone());
        bytes.add(value.bytes() + size_of::<u64>(), "distinct values of the facets or the collapse")?;
        Ok((value, 0))
    })?;
    *rows += 1;
    Ok(())
}

/// For each operand, what [`Counts::add_row`] gives over the selected rows.
pub fn facets(selector: &mut Selector<'_>, operands: &[Operand]) -> Result<Vec<Counts>, ReadError> {
    let fields = Field::all(selector.reader.table(), operands)?;
    let (mut counters, mut bytes) = (Vec::from_iter(fields.iter().map(|_| Counter::default())), ReplyBytes::default());
    selector.for_each(|_, selected| {
        let mut values = Vec::new();
        for (field, counter) in fields.iter().zip(&mut counters) {
            let field = field.open(selected.source, selected.block)?;
            for place in selected.places.rows() {
                field.spread(place as usize, &mut values);
                for value in values.drain(..).filter(|value| !value.is_null()) {
                    count(counter, value, Scalar::into_value, &mut bytes)?;
                }
            }
        }
        Ok(())
    })?;
    Ok(counters.into_iter().map(Counter::finish).collect())
}

/// Counts each row under its whole value, even if that is NULL or an array.
pub fn groups(selector: &mut Selector<'_>, operand: &Operand) -> Result<Counts, ReadError> {
    let field = Field::new(selector.reader.table(), operand)?;
    let (mut counter, mut bytes) = (Counter::default(), ReplyBytes::default());
    selector.for_each(|_, selected| {
        let field = field.open(selected.source, selected.block)?;
        for place in selected.places.rows() {
            count(&mut counter, field.get(place as usize, &Ranks::NONE), field::to_value, &mut bytes)?;
        }
        Ok(())
    })?;
    Ok(counter.finish())
}

/// How many rows hold each kind of value, as it is written: `1.0` is a float.
pub fn census(mut selector: Selector<'_>, target: &Target) -> Result<Census, ReadError> {
    let (field, mut census) = (Field::stored(selector.reader.table(), target)?, Census::default());
    selector.for_each(|_, selected| {
        let field = field.open(selected.source, selected.block)?;
        for place in selected.places.rows() {
            field.for_each_indexed(place as usize, |value| match value {
                Scalar::Bool(_) => census.bools += 1,
                Scalar::Int(_) => census.ints += 1,
                Scalar::Float(_) | Scalar::BigInt(_) => census.floats += 1,
                Scalar::String(_) => census.strings += 1,
                _ => {}
            });
        }
        Ok(())
    })?;
    Ok(census)
}
