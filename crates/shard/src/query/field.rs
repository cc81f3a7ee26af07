//! A column or a JSON path as something to sort, group or count by.
//!
//! Invariant: values that are equal come out identical (−0.0 as 0.0, and JSON's `1.0` as `1`), so it never
//! shows which of two rows a replica met first.

use std::cmp::Ordering;

use lockstep_filter::{Cells, Scalar, json};
use lockstep_model::{Column, ColumnId, ColumnType, Corrupt, Error, Result, Table, Target, Value, quoted};
use serde::{Deserialize, Serialize};

use crate::Source;

/// Refuses what has no order: a list or a vector.
pub fn check_sortable(table: &Table, target: &Target) -> Result<()> {
    Field::new(table, target)?.check("has no order", |ty| ty != ColumnType::StringList && ty.dimensions().is_none())
}

/// Refuses what cannot be counted by value: a vector.
pub fn check_facet(table: &Table, target: &Target) -> Result<()> {
    Field::new(table, target)?.check("cannot be grouped", |ty| ty.dimensions().is_none())
}

pub fn column_of(table: &Table, id: ColumnId) -> Result<&Column> {
    table.column_by_id(id).ok_or_else(|| Error::invalid_argument(format!("column number {id} was dropped")))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Field {
    pub column: Column,
    path: Vec<String>,
}

impl Field {
    pub fn new(table: &Table, target: &Target) -> Result<Self> {
        Ok(Self { column: column_of(table, target.column)?.clone(), path: target.path.clone() })
    }

    pub fn all<'a>(table: &Table, targets: impl IntoIterator<Item = &'a Target>) -> Result<Vec<Self>> {
        targets.into_iter().map(|target| Self::new(table, target)).collect()
    }

    pub fn check(&self, flaw: &str, allowed: impl Fn(ColumnType) -> bool) -> Result<()> {
        let Column { name, ty, .. } = &self.column;
        allowed(*ty)
            .then_some(())
            .ok_or_else(|| Error::invalid_argument(format!("{} is {ty}, which {flaw}", quoted(name))))
    }

    pub fn open<'a>(&'a self, source: &'a Source, block: usize) -> Result<BlockField<'a>, Corrupt> {
        let cells = source.stored_column(block, self.column.id)?.map(|array| Cells::new(array, self.column.ty));
        Ok(BlockField { field: self, cells })
    }
}

/// A field in one block.
pub struct BlockField<'a> {
    field: &'a Field,
    cells: Option<Cells<'a>>,
}

impl<'a> BlockField<'a> {
    /// The value as it is stored.
    #[inline]
    pub fn raw(&self, place: usize) -> Scalar<'a> {
        self.cells.as_ref().map_or(Scalar::Null, |cells| cells.get(place, &self.field.path))
    }

    /// The value in its one form.
    #[inline]
    pub fn get(&self, place: usize) -> Scalar<'a> {
        match self.raw(place) {
            Scalar::Float(number) if self.field.column.ty == ColumnType::Float64 => Scalar::Float(number + 0.0),
            value => whole_as_int(value),
        }
    }

    /// Replaces `out` by the distinct elements of a list or a JSON array, or by any other value itself.
    #[inline]
    pub fn spread(&self, place: usize, out: &mut Vec<Scalar<'a>>) {
        out.clear();
        match self.get(place) {
            list @ Scalar::List(..) => out.extend(list.list().map(|text| Scalar::String(text.into()))),
            Scalar::Json(text) => match json::elements(text) {
                Some(elements) => out.extend(elements.map(whole_as_int)),
                None => out.push(Scalar::Json(text)),
            },
            value => out.push(value),
        }
        if out.len() > 1 {
            let order =
                |a: &Scalar<'_>, b: &Scalar<'_>| a.compare(b).unwrap_or_else(|| a.cmp_total(&b.clone().into_value()));
            out.sort_unstable_by(order);
            out.dedup_by(|a, b| order(a, b).is_eq());
        }
    }
}

fn whole_as_int(value: Scalar<'_>) -> Scalar<'_> {
    value.exact_int().map_or(value, Scalar::Int)
}

/// A value of [`BlockField::get`] as a reply carries it, where a JSON array is a list.
pub fn to_value(value: Scalar<'_>) -> Value {
    match value {
        Scalar::Json(text) if let Some(elements) = json::elements(text) => {
            Value::List(elements.map(|element| whole_as_int(element).into_value()).collect())
        }
        value => value.into_value(),
    }
}

/// `to_value(value).cmp_directed(other, descending)`, without the copy.
#[inline]
pub fn cmp_directed(value: &Scalar<'_>, other: &Value, descending: bool) -> Ordering {
    let ascending = match value {
        Scalar::Json(_) => to_value(value.clone()).cmp(other),
        _ => value.cmp_total(other),
    };
    if descending && !value.is_null() && !other.is_null() { ascending.reverse() } else { ascending }
}

/// About what these values take in memory.
pub fn bytes_of(values: &[Value]) -> usize {
    let heap = |value: &Value| match value {
        Value::String(text) | Value::Json(text) => text.len(),
        Value::Binary(bytes) => bytes.len(),
        Value::List(elements) => bytes_of(elements),
        _ => 0,
    };
    size_of_val(values) + values.iter().map(heap).sum::<usize>()
}

/// Appends bytes that are equal for two sequences of canonical values exactly if the values are.
#[inline]
pub fn push_identity(value: &Scalar<'_>, out: &mut Vec<u8>) {
    let mut push = |tag: u8, word: u64, bytes: &[u8]| {
        out.push(tag);
        out.extend(word.to_le_bytes());
        out.extend_from_slice(bytes);
    };
    match value {
        Scalar::Null | Scalar::List(..) | Scalar::Opaque => push(0, 0, &[]),
        Scalar::Bool(flag) => push(1, u64::from(*flag), &[]),
        Scalar::Int(number) | Scalar::Timestamp(number) => push(2, *number as u64, &[]),
        Scalar::Float(number) => push(3, number.to_bits(), &[]),
        Scalar::String(text) => push(4, text.len() as u64, text.as_bytes()),
        Scalar::Binary(bytes) => push(5, bytes.len() as u64, bytes),
        Scalar::Json(text) => push(6, text.len() as u64, text.as_bytes()),
    }
}
