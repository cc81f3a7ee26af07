//! Reads JSON objects straight into the Arrow buffers of a batch.
//!
//! Invariant: a row that is refused leaves no trace, and the batch never outgrows its budget. A NULL vector
//! takes as much room as any other, so a small input could otherwise describe a huge batch.

use std::cell::OnceCell;
use std::fmt;
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_schema::Schema;
use lockstep_model::{Column, Error, NameIndex, Result, limits, nearest_hint, quoted};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, Visitor};

use super::cells::Cells;
use super::parse::cause;

/// Applies to the text of the rows, and separately to their cells of fixed width, NULLs included.
const BATCH_BYTES: usize = 2 * limits::REQUEST_BYTES;

pub struct RowReader<'a> {
    slots: Vec<Slot<'a>>,
    /// Made by the first row that has its columns in another order.
    by_name: OnceCell<NameIndex<'a>>,
    /// The slots that the last row named, in its order.
    named: Vec<usize>,
    rows: usize,
    text_bytes: usize,
    /// The width of the columns that have cells.
    row_width: usize,
    /// The slot whose value is being read.
    current: Option<usize>,
    /// A fault that has a better message or code than serde's error can carry.
    fault: Option<Error>,
}

struct Slot<'a> {
    column: &'a Column,
    /// Made by the first value that is not NULL.
    cells: Option<Box<Cells>>,
    named: bool,
}

impl<'a> RowReader<'a> {
    pub fn new(columns: impl IntoIterator<Item = &'a Column>) -> Self {
        let slots = columns.into_iter().map(|column| Slot { column, cells: None, named: false }).collect();
        Self {
            slots,
            by_name: OnceCell::new(),
            named: Vec::new(),
            rows: 0,
            text_bytes: 0,
            row_width: 0,
            current: None,
            fault: None,
        }
    }

    /// Appends one JSON object. An error names the column; the caller knows the row.
    pub fn push(&mut self, json: &str) -> Result<()> {
        for index in self.named.drain(..) {
            self.slots[index].named = false;
        }
        self.check_budget(json.len(), 0)?;
        let mut input = serde_json::Deserializer::from_str(json);
        if let Err(error) = input.deserialize_map(&mut *self).and_then(|()| input.end()) {
            for &index in &self.named {
                self.slots[index].cells.iter_mut().for_each(|cells| cells.resize(self.rows));
            }
            return Err(self.explain(&error));
        }
        self.rows += 1;
        self.text_bytes += json.len();
        Ok(())
    }

    /// The columns that the last row named, those that it set to NULL included.
    pub fn last_columns(&self) -> impl Iterator<Item = &'a Column> {
        self.named.iter().map(|&index| self.slots[index].column)
    }

    /// The rows so far. A column that never had a value is left out, which means that it is all NULL.
    pub fn finish(self) -> Result<RecordBatch> {
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for slot in self.slots {
            let Some(mut cells) = slot.cells else { continue };
            cells.resize(self.rows);
            // Vectors are read as `f32` whatever their column's element, and are rounded with all other rows' vectors.
            let array = cells.finish()?;
            fields.push(slot.column.field().with_data_type(array.data_type().clone()));
            arrays.push(array);
        }
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options)?)
    }

    fn check_budget(&self, more_text: usize, more_width: usize) -> Result<()> {
        let cell_bytes = (self.rows + 1).saturating_mul(self.row_width + more_width);
        if cell_bytes.max(self.text_bytes + more_text) > BATCH_BYTES {
            let mib = BATCH_BYTES >> 20;
            return Err(Error::too_large(format!(
                "with their NULLs, the rows take over {mib} MiB; send fewer at once"
            )));
        }
        Ok(())
    }

    fn find(&self, name: &str) -> Result<usize> {
        // Rows mostly list their columns in the table's order.
        let next = self.named.last().map_or(0, |last| last + 1);
        let found = match self.slots.get(next) {
            Some(slot) if slot.column.name == name => Some(next),
            _ => {
                self.by_name.get_or_init(|| NameIndex::new(self.slots.iter().map(|slot| &slot.column.name))).place(name)
            }
        };
        let Some(index) = found else {
            let hint = nearest_hint(name, self.slots.iter().map(|slot| slot.column.name.as_str()));
            return Err(Error::invalid_argument(format!("unknown column {}{hint}", quoted(name))));
        };
        if self.slots[index].named {
            return Err(Error::invalid_argument(format!("column {} is given twice", quoted(name))));
        }
        Ok(index)
    }

    /// The column's cells, with NULLs up to the row that is being read.
    fn cells(&mut self, index: usize) -> Result<&mut Cells> {
        let ty = self.slots[index].column.ty;
        if self.slots[index].cells.is_none() {
            self.check_budget(0, Cells::width(ty))?;
            self.row_width += Cells::width(ty);
        }
        let cells = self.slots[index].cells.get_or_insert_with(|| Box::new(Cells::new(ty)));
        cells.resize(self.rows);
        Ok(cells)
    }

    fn stop<E: de::Error>(&mut self, fault: Error) -> E {
        self.fault = Some(fault);
        E::custom("stopped")
    }

    fn explain(&mut self, error: &serde_json::Error) -> Error {
        let fault = self.fault.take().unwrap_or_else(|| Error::invalid_argument(cause(error)));
        match self.current.take() {
            Some(index) => fault.at(format_args!("column {}", quoted(&self.slots[index].column.name))),
            None => fault,
        }
    }
}

impl<'de> Visitor<'de> for &mut RowReader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object of columns")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(found) = map.next_key_seed(Name(self))? {
            let index = found.map_err(|fault| self.stop(fault))?;
            self.slots[index].named = true;
            self.named.push(index);
            self.current = Some(index);
            map.next_value_seed(NullableCell(self, index))?;
            self.current = None;
        }
        Ok(())
    }
}

/// Looks a key up without copying it.
struct Name<'r, 'a>(&'r RowReader<'a>);

impl<'de> DeserializeSeed<'de> for Name<'_, '_> {
    type Value = Result<usize>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Name<'_, '_> {
    type Value = Result<usize>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a column's name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        Ok(self.0.find(name))
    }
}

struct NullableCell<'r, 'a>(&'r mut RowReader<'a>, usize);

impl<'de> DeserializeSeed<'de> for NullableCell<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for NullableCell<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value or null")
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match self.0.cells(self.1) {
            Ok(cells) => cells.read(deserializer),
            Err(fault) => Err(self.0.stop(fault)),
        }
    }
}
