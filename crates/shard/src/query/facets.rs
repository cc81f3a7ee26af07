//! Counts the values that the selected rows hold.

use foldhash::HashMap;
use lockstep_filter::Scalar;
use lockstep_model::{Target, Value};

use super::field::{self, Field};
use super::selector::Selector;
use super::{Census, ReplyBytes};
use crate::ReadError;

/// For each target, every value but NULL with its count, by ascending value. A list counts once under each
/// distinct element.
pub fn facets(selector: &mut Selector<'_>, targets: &[Target]) -> Result<Vec<Vec<(Value, u64)>>, ReadError> {
    let fields = Field::all(selector.reader.table(), targets)?;
    let mut facets = vec![HashMap::<Vec<u8>, (Value, u64)>::default(); fields.len()];
    let (mut identity, mut bytes) = (Vec::new(), ReplyBytes::default());
    selector.for_each(|_, selected| {
        let mut values = Vec::new();
        for (field, counts) in fields.iter().zip(&mut facets) {
            let field = field.open(selected.source, selected.block)?;
            for place in selected.places.rows() {
                field.spread(place as usize, &mut values);
                for value in values.drain(..).filter(|value| !value.is_null()) {
                    identity.clear();
                    field::push_identity(&value, &mut identity);
                    if let Some((_, count)) = counts.get_mut(&identity) {
                        *count += 1;
                    } else {
                        bytes.add(identity.len() + size_of::<(Value, u64)>(), "distinct values of the facets")?;
                        counts.insert(identity.clone(), (value.into_value(), 1));
                    }
                }
            }
        }
        Ok(())
    })?;
    let sorted = |counts: HashMap<_, _>| {
        let mut counts: Vec<_> = counts.into_values().collect();
        counts.sort_unstable();
        counts
    };
    Ok(facets.into_iter().map(sorted).collect())
}

/// How many rows hold each kind of value, as it is written: `1.0` is a float.
pub fn census(mut selector: Selector<'_>, target: &Target) -> Result<Census, ReadError> {
    let (field, mut census) = (Field::new(selector.reader.table(), target)?, Census::default());
    selector.for_each(|_, selected| {
        let field = field.open(selected.source, selected.block)?;
        for place in selected.places.rows() {
            match field.raw(place as usize) {
                Scalar::Bool(_) => census.bools += 1,
                Scalar::Int(_) => census.ints += 1,
                Scalar::Float(_) => census.floats += 1,
                Scalar::String(_) => census.strings += 1,
                _ => {}
            }
        }
        Ok(())
    })?;
    Ok(census)
}
