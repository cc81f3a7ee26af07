//! Counts the values that the selected rows hold.

use lockstep_filter::{Ranks, Scalar};
use lockstep_model::{Result, RowMask, Target};

use super::counts::Batch;
use super::field::{BlockField, Field};
use super::selector::Selector;
use super::{Census, Counts, Operand, ReplyBytes};
use crate::ReadError;

const COUNTED: &str = "distinct values of the facets or the collapse";

/// `what` names the counts, should they be too large.
fn count(counts: &mut Counts, batch: &mut Batch, bytes: &mut ReplyBytes, what: &str) -> Result<()> {
    let before = counts.bytes();
    counts.add_batch(batch);
    bytes.add(counts.bytes() - before, what)
}

/// Does what [`Counts::add_row`] would for each of these places of a block.
pub(super) fn count_rows(
    counts: &mut Counts,
    field: &BlockField<'_>,
    places: &RowMask,
    bytes: &mut ReplyBytes,
    what: &str,
) -> Result<()> {
    let (mut values, mut batch) = (Vec::new(), Batch::default());
    for place in places.rows() {
        field.spread(place as usize, &mut values);
        values.drain(..).filter(|value| !value.is_null()).for_each(|value| batch.push_element(value));
        if batch.is_full() {
            count(counts, &mut batch, bytes, what)?;
        }
    }
    count(counts, &mut batch, bytes, what)
}

/// For each operand, what [`Counts::add_row`] gives over the selected rows.
pub fn facets(selector: &mut Selector<'_>, operands: &[Operand]) -> Result<Vec<Counts>, ReadError> {
    let fields = Field::all(selector.reader.table(), operands)?;
    let (mut all, mut bytes) = (vec![Counts::default(); fields.len()], ReplyBytes::of(selector.reader));
    selector.for_each(|_, selected| {
        for (field, counts) in fields.iter().zip(&mut all) {
            count_rows(counts, &field.open(selected.source, selected.block)?, &selected.places, &mut bytes, COUNTED)?;
        }
        Ok(())
    })?;
    Ok(all)
}

/// Counts each row under its whole value, even if that is NULL or an array.
pub fn groups(selector: &mut Selector<'_>, operand: &Operand) -> Result<Counts, ReadError> {
    let field = Field::new(selector.reader.table(), operand)?;
    let (mut counts, mut batch, mut bytes) = (Counts::default(), Batch::default(), ReplyBytes::of(selector.reader));
    selector.for_each(|_, selected| {
        let field = field.open(selected.source, selected.block)?;
        for place in selected.places.rows() {
            batch.push_whole(field.get(place as usize, &Ranks::NONE));
            if batch.is_full() {
                count(&mut counts, &mut batch, &mut bytes, COUNTED)?;
            }
        }
        Ok(count(&mut counts, &mut batch, &mut bytes, COUNTED)?)
    })?;
    Ok(counts)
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
