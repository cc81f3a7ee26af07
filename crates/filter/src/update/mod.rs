//! The `set` of an update: a formula for each column, evaluated on rows as they were before.
//!
//! Invariant: a value that comes out fits its column, as one that has passed [`rows::conform`] does. Where a query
//! would take NULL for an overflow or the like, an update gives an error.
//!
//! [`rows::conform`]: lockstep_model::rows::conform

mod builder;
mod target;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;

use arrow_array::{Array, ArrayRef};
use lockstep_model::{Column, ColumnType, Error, FeatureLevel, Params, Result, Table, Value, limits, quoted};

use self::builder::Builder;
pub(crate) use self::target::Target;
use self::target::cell_bytes;
use crate::bind::Binder;
use crate::expr::{Expr, Field};
use crate::json::{self, Integers};
use crate::scalar::Typed;
use crate::{Bound, Cells, row};

#[derive(Debug)]
pub struct Update {
    assignments: Vec<(Target, Formula)>,
    columns: Vec<Column>,
    bound: Bound,
}

#[derive(Debug)]
pub(crate) enum Formula {
    /// Already fitted to the column.
    Constant(Value),
    Computed(Expr),
    /// The vector column in this slot.
    Vector(usize),
    /// JSON as it is written, so that its numbers keep their digits.
    JsonText(Field),
    /// A string that is cast to JSON.
    Parsed(Expr),
    List(Vec<Expr>),
    Coalesce(Vec<Formula>),
    /// As [`Expr::Case`].
    Case(Expr, Vec<(Expr, Formula)>, Box<Formula>),
}

impl Update {
    /// `sequence`, if given, is stored in the table's sequence column. An error names the column and the cause.
    pub fn compile(
        table: &Table,
        set: &BTreeMap<String, String>,
        sequence: Option<i64>,
        params: &Params,
    ) -> Result<Self> {
        table.level.allow(FeatureLevel::SECOND, "an update")?;
        if set.is_empty() {
            return Err(Error::invalid_argument("\"set\" names no column"));
        }
        let (mut binder, mut assignments) = (Binder::for_update(table, params), Vec::with_capacity(set.len() + 1));
        for (name, sql) in set {
            let column = table.column(name)?;
            if table.key.contains(&column.id) {
                return Err(Error::invalid_argument(format!("key column {} cannot be set", quoted(name))));
            }
            if table.sequence == Some(column.id) && sequence.is_some() {
                let cause = format!("column {} gets the op's \"sequence\", so leave it out of \"set\"", quoted(name));
                return Err(Error::invalid_argument(cause));
            }
            let target = Target::new(table, column);
            let formula = binder
                .compile(&format!("value of {}", quoted(name)), sql, |binder, node| binder.formula(node, &target))?;
            assignments.push((target, formula));
        }
        if let Some((column, sequence)) = table.sequence_column().zip(sequence) {
            let target = Target::new(table, column);
            let value = if column.ty == ColumnType::Timestamp { Value::Timestamp(sequence) } else { sequence.into() };
            let value = target.fit(value).map_err(|error| error.at("\"sequence\""))?;
            assignments.push((target, Formula::Constant(value)));
        }
        Ok(Self { assignments, columns: binder.columns, bound: binder.bound })
    }

    /// The columns that it reads, each once.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The columns that it sets, each once.
    pub fn targets(&self) -> impl Iterator<Item = &Column> {
        self.assignments.iter().map(|(target, _)| &target.column)
    }

    pub fn bound(&self) -> &Bound {
        &self.bound
    }

    /// Starts on a block of `rows` rows. `arrays` has one for each of [`Update::columns`], or `None` if it is all NULL.
    pub fn start<'a>(&'a self, arrays: &'a [Option<ArrayRef>], rows: usize) -> NewCells<'a> {
        let cells = self.columns.iter().zip(arrays).map(|(column, array)| {
            array.as_ref().map_or(Cells::NULL, |array| Cells::new(array, column.ty, Integers::Exact))
        });
        let builders = self.targets().map(|column| Builder::new(column.ty, rows)).collect();
        NewCells { update: self, arrays, cells: cells.collect(), builders, row: 0 }
    }
}

/// What an update has made of the first rows of a block.
pub struct NewCells<'a> {
    update: &'a Update,
    arrays: &'a [Option<ArrayRef>],
    cells: Vec<Cells<'a>>,
    builders: Vec<Builder>,
    row: usize,
}

impl<'a> NewCells<'a> {
    /// Evaluates the next row, whose other cells come to `kept_bytes`, and gives the size of its new cells.
    /// After an error the block is of no use.
    pub fn push(&mut self, kept_bytes: usize) -> Result<usize> {
        let mut bytes = 0;
        for (number, (target, formula)) in self.update.assignments.iter().enumerate() {
            let at_column = |error: Error| error.at(format_args!("column {}", quoted(&target.column.name)));
            let value = self.evaluate(formula, target).map_err(at_column)?;
            if target.is_sequence && value.is_null() {
                return Err(at_column(Error::invalid_argument("a sequence cannot be NULL")));
            }
            bytes += cell_bytes(&value, target.column.ty);
            check_row_bytes(kept_bytes + bytes).map_err(at_column)?;
            self.builders[number].append(&value);
        }
        self.row += 1;
        Ok(bytes)
    }

    /// An array for each of [`Update::targets`].
    pub fn finish(self) -> Result<Vec<ArrayRef>> {
        self.builders.into_iter().map(Builder::finish).collect()
    }

    fn evaluate(&self, formula: &'a Formula, target: &Target) -> Result<Cow<'a, Value>> {
        let scalar = |expr| {
            row::evaluate_strictly(expr, &self.cells, self.row)
                .map_err(|fault| Error::invalid_argument(fault.message()))
        };
        let value = match formula {
            Formula::Constant(value) => return Ok(Cow::Borrowed(value)),
            Formula::Computed(expr) => scalar(expr)?.into_value(),
            Formula::Vector(slot) => match &self.arrays[*slot] {
                Some(array) => Value::of_cell(array, self.update.columns[*slot].ty, self.row),
                None => Value::Null,
            },
            Formula::JsonText(field) => match self.cells[field.slot].values {
                Typed::Json(array, _) if array.is_valid(self.row) => {
                    json::find(array.value(self.row), &field.path).map_or(Value::Null, |text| Value::Json(text.into()))
                }
                _ => Value::Null,
            },
            Formula::Parsed(expr) => scalar(expr)?.as_str().map_or(Value::Null, |text| Value::Json(text.into())),
            Formula::List(elements) => {
                let (mut values, mut bytes) = (Vec::with_capacity(elements.len()), 0);
                for element in elements {
                    let value = scalar(element)?.into_value();
                    // A short list of long cells could otherwise fill the memory before it is measured.
                    bytes += value.bytes() - size_of::<Value>();
                    check_row_bytes(bytes)?;
                    values.push(value);
                }
                Value::List(values)
            }
            Formula::Coalesce(choices) => {
                let mut values = choices.iter().map(|choice| self.evaluate(choice, target));
                let first = values.find(|value| !value.as_ref().is_ok_and(|value| value.is_null()));
                return first.unwrap_or(Ok(Cow::Owned(Value::Null)));
            }
            Formula::Case(subject, branches, otherwise) => {
                let subject = scalar(subject)?;
                for (when, then) in branches {
                    if row::equal(&subject, &scalar(when)?) == Some(true) {
                        return self.evaluate(then, target);
                    }
                }
                return self.evaluate(otherwise, target);
            }
        };
        target.fit(value).map(Cow::Owned)
    }
}

fn check_row_bytes(bytes: usize) -> Result<()> {
    if bytes > limits::ROW_BYTES {
        return Err(Error::too_large(format!("the row would pass the limit of {} MiB", limits::ROW_BYTES >> 20)));
    }
    Ok(())
}
