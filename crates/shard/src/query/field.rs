//! A column, a JSON path or an expression as something to sort, group or count by.
//!
//! Invariant: values that are equal come out identical (−0.0 as 0.0, and JSON's `1.0` as `1`), so it never
//! shows which of two rows a replica met first.

use std::cmp::Ordering;

use lockstep_filter::json::Integers;
use lockstep_filter::{Cells, Expression, Rank, Ranks, Scalar};
use lockstep_model::{Column, ColumnId, ColumnType, Corrupt, Error, Result, Table, Target, Value};

use super::Operand;
use crate::Source;

/// Whole floats up to this size come out as integers, and integers above it as floats if they are exactly one.
const LARGEST_SPELLED_OUT: f64 = u128::MAX as f64;

pub fn column_of(table: &Table, id: ColumnId) -> Result<&Column> {
    table.column_by_id(id).ok_or_else(|| Error::invalid_argument(format!("column number {id} was dropped")))
}

/// An [`Operand`], ready to be read.
pub struct Field {
    origin: Origin,
    pub ty: ColumnType,
    pub integers: Integers,
    /// If there are any, a value stands for the number of the last one that it reaches.
    bounds: Vec<Value>,
}

enum Origin {
    Stored(Column, Target),
    Computed(Expression),
}

impl Field {
    pub fn stored(table: &Table, target: &Target) -> Result<Self> {
        let column = column_of(table, target.column)?;
        Ok(Self::of(table, Origin::Stored(column.clone(), target.clone()), column.ty))
    }

    pub fn new(table: &Table, operand: &Operand) -> Result<Self> {
        match operand {
            Operand::Stored(target) => Self::stored(table, target),
            Operand::Computed(text) => {
                let expression = Expression::compile(table, &text.sql, &text.params, &Rank::ALL)?;
                let ty = expression.ty();
                Ok(Self::of(table, Origin::Computed(expression), ty))
            }
            Operand::Ranges { of, bounds } => Ok(Self { bounds: bounds.clone(), ..Self::new(table, of)? }),
        }
    }

    fn of(table: &Table, origin: Origin, ty: ColumnType) -> Self {
        Self { origin, ty, integers: Integers::at(table.level), bounds: Vec::new() }
    }

    pub fn all(table: &Table, operands: &[Operand]) -> Result<Vec<Self>> {
        operands.iter().map(|operand| Self::new(table, operand)).collect()
    }

    /// The column whose zone maps bound its values.
    pub fn stored_in(&self) -> Option<ColumnId> {
        if let Origin::Stored(column, _) = &self.origin { Some(column.id) } else { None }
    }

    pub fn open<'a>(&'a self, source: &'a Source, block: usize) -> Result<BlockField<'a>, Corrupt> {
        let columns = match &self.origin {
            Origin::Stored(column, _) => std::slice::from_ref(column),
            Origin::Computed(expression) => expression.columns(),
        };
        let cells = |column: &Column| {
            let array = source.stored_column(block, column.id)?;
            Ok(array.map_or(Cells::NULL, |array| Cells::new(array, column.ty, self.integers)))
        };
        Ok(BlockField { field: self, cells: columns.iter().map(cells).collect::<Result<_, Corrupt>>()? })
    }
}

/// A field in one block.
pub struct BlockField<'a> {
    field: &'a Field,
    cells: Vec<Cells<'a>>,
}

impl<'a> BlockField<'a> {
    /// The value as it is stored or computed.
    #[inline]
    pub fn raw(&self, place: usize) -> Scalar<'a> {
        self.raw_with(place, &Ranks::NONE)
    }

    /// Calls `visit` with what a value index holds for a row: each element of a list, or the one value, unless NULL.
    #[inline]
    pub fn for_each_indexed(&self, place: usize, mut visit: impl FnMut(Scalar<'a>)) {
        match self.raw(place) {
            Scalar::Null => {}
            list @ Scalar::List(..) => list.list().for_each(|text| visit(Scalar::String(text.into()))),
            found @ Scalar::Found(..) => _ = found.for_each_element(visit),
            value => visit(value),
        }
    }

    #[inline]
    fn raw_with(&self, place: usize, ranks: &Ranks) -> Scalar<'a> {
        match &self.field.origin {
            Origin::Stored(_, target) if target.steps.is_empty() => self.cells[0].get(place, &target.path),
            Origin::Stored(_, target) => self.cells[0].get(place, &target.path).descend(&target.steps),
            Origin::Computed(expression) => expression.evaluate(&self.cells, place, ranks),
        }
    }

    /// The value in its one form.
    #[inline]
    pub fn get(&self, place: usize, ranks: &Ranks) -> Scalar<'a> {
        match self.raw_with(place, ranks) {
            Scalar::Float(number) if self.field.ty == ColumnType::Float64 => Scalar::Float(number + 0.0),
            value => canonical(value, self.field.integers),
        }
    }

    /// The value as a reply carries it. For ranges, that is a list of their numbers.
    pub fn value(&self, place: usize, ranks: &Ranks) -> Value {
        if self.field.bounds.is_empty() {
            return to_value(self.get(place, ranks));
        }
        let mut ranges = Vec::new();
        self.spread(place, &mut ranges);
        Value::List(ranges.into_iter().map(Scalar::into_value).collect())
    }

    /// Replaces `out` by the distinct elements of a list or a JSON array, or by any other value itself.
    #[inline]
    pub fn spread(&self, place: usize, out: &mut Vec<Scalar<'a>>) {
        out.clear();
        let value = self.get(place, &Ranks::NONE);
        if !value.for_each_element(|element| out.push(canonical(element, self.field.integers))) {
            out.push(value);
        }
        if !self.field.bounds.is_empty() {
            out.retain_mut(|value| {
                let reaches = |bound: &Value| value.compare(&bound.into()).is_some_and(Ordering::is_ge);
                let reached = self.field.bounds.partition_point(reaches);
                *value = Scalar::Int(reached as i64 - 1);
                reached > 0
            });
        }
        if out.len() > 1 {
            let order =
                |a: &Scalar<'_>, b: &Scalar<'_>| a.compare(b).unwrap_or_else(|| a.cmp_total(&b.clone().into_value()));
            out.sort_unstable_by(order);
            out.dedup_by(|a, b| order(a, b).is_eq());
        }
    }
}

/// One form for each number.
#[inline]
fn canonical(value: Scalar<'_>, integers: Integers) -> Scalar<'_> {
    match value {
        Scalar::Float(_) if let Some(number) = value.exact_int() => Scalar::Int(number),
        Scalar::Float(number)
            if integers == Integers::Exact && (i64::MAX as f64..LARGEST_SPELLED_OUT).contains(&number.abs()) =>
        {
            Scalar::BigInt(format!("{number:.0}").into())
        }
        Scalar::BigInt(_) => {
            let float = value.as_float().filter(|number| number.abs() >= LARGEST_SPELLED_OUT).map(Scalar::Float);
            float.filter(|float| value.compare(float) == Some(Ordering::Equal)).unwrap_or(value)
        }
        _ => value,
    }
}

/// A value of [`BlockField::get`] as a reply carries it, where a JSON array is a list.
pub fn to_value(value: Scalar<'_>) -> Value {
    match value {
        Scalar::Json(_, integers) | Scalar::Found(_, integers) if let Some(elements) = value.elements() => {
            Value::List(elements.into_iter().map(|element| canonical(element, integers).into_value()).collect())
        }
        value => value.into_value(),
    }
}

/// `to_value(value).cmp_directed(other, descending)`, without the copy.
#[inline]
pub fn cmp_directed(value: &Scalar<'_>, other: &Value, descending: bool) -> Ordering {
    let ascending = match value {
        Scalar::Json(..) | Scalar::Found(..) => to_value(value.clone()).cmp(other),
        _ => value.cmp_total(other),
    };
    if descending && !value.is_null() && !other.is_null() { ascending.reverse() } else { ascending }
}

/// About what these values take in memory.
pub fn bytes_of(values: &[Value]) -> usize {
    values.iter().map(Value::bytes).sum()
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
        Scalar::Null | Scalar::List(..) | Scalar::Interval(_) | Scalar::Opaque => push(0, 0, &[]),
        Scalar::Bool(flag) => push(1, u64::from(*flag), &[]),
        Scalar::Int(number) | Scalar::Timestamp(number) => push(2, *number as u64, &[]),
        Scalar::Float(number) => push(3, number.to_bits(), &[]),
        Scalar::String(text) => push(4, text.len() as u64, text.as_bytes()),
        Scalar::Binary(bytes) => push(5, bytes.len() as u64, bytes),
        Scalar::Json(text, _) => push(6, text.len() as u64, text.as_bytes()),
        Scalar::BigInt(digits) => push(7, digits.len() as u64, digits.as_bytes()),
        Scalar::Found(texts, _) => {
            push(8, texts.len() as u64, &[]);
            texts.iter().for_each(|text| push(6, text.len() as u64, text.as_bytes()));
        }
    }
}
