//! Checks the text of `json` cells without building a tree.

use std::fmt;
use std::sync::Arc;

use arrow_array::{ArrayRef, StringArray};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::Fault;
use crate::limits::JSON_DEPTH;

/// The same cells, with a bare `null` turned into NULL.
pub(super) fn check(cells: &StringArray) -> Result<ArrayRef, Fault> {
    let is_null = |text: &str| text.trim_ascii() == "null";
    for (row, text) in cells.iter().enumerate() {
        let Some(text) = text else { continue };
        check_json(text).map_err(|why| Fault::in_row(row, why))?;
    }
    if cells.iter().flatten().any(is_null) {
        return Ok(Arc::new(cells.iter().map(|text| text.filter(|text| !is_null(text))).collect::<StringArray>()));
    }
    Ok(Arc::new(cells.clone()))
}

/// Says why `text` cannot be a `json` cell, if it cannot.
pub fn check_json(text: &str) -> Result<(), String> {
    let mut parser = serde_json::Deserializer::from_str(text);
    parser.disable_recursion_limit();
    let parsed = Walk { levels_left: JSON_DEPTH }.deserialize(&mut parser).and_then(|()| parser.end());
    parsed.map_err(|error| format!("not usable JSON: {error}"))
}

/// Visits every value. Skipping them instead would let through `1e999` and lone surrogates.
#[derive(Clone, Copy)]
struct Walk {
    levels_left: usize,
}

impl Walk {
    fn inside<E: Error>(self) -> Result<Self, E> {
        let levels_left = self.levels_left.checked_sub(1);
        Ok(Self { levels_left: levels_left.ok_or_else(|| E::custom(format_args!("more than {JSON_DEPTH} levels")))? })
    }
}

impl<'de> DeserializeSeed<'de> for Walk {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($visit:ident($($ty:ty)?)),*) => {
        $(fn $visit<E: Error>(self $(, _: $ty)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Walk {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        let inside = self.inside()?;
        while elements.next_element_seed(inside)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let inside = self.inside()?;
        while entries.next_entry_seed(inside, inside)?.is_some() {}
        Ok(())
    }
}
