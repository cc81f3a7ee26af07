//! Reads Parquet and Arrow files, giving every Arrow type the nearest cell: nested values become JSON.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef, RecordBatchReader};
use arrow_cast::cast;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{DataType, Field, TimeUnit};
use indicatif::ProgressBar;
use lockstep_model::{ColumnType, quoted};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::{Cell, DEFINITION_KEY, Event, Origin, Sink, json};

const BATCH_BYTES: i64 = 4 << 20;
const BATCH_ROWS: i64 = 2048;

/// The batches of a file, and their rows if the file states that.
type Batches = (Box<dyn RecordBatchReader>, Option<u64>);

/// The table definition that an export left in the file.
pub fn definition(file: File) -> Result<Option<String>> {
    let (batches, _) = guarded(|| open(file))?;
    Ok(batches.schema().metadata().get(DEFINITION_KEY).cloned())
}

pub fn read(file: File, progress: &ProgressBar, sink: Sink) -> Result<()> {
    let (start, bytes, mut cursor) = (progress.position(), file.metadata()?.len(), file.try_clone()?);
    let (mut batches, rows) = guarded(|| open(file))?;
    let schema = batches.schema();
    // pandas stores an unnamed index under such a name.
    let kept = || schema.fields().iter().enumerate().filter(|(_, field)| !field.name().starts_with("__index_level_"));
    let stated: Vec<_> = kept().map(|(_, field)| (field.name().clone(), stated_type(field))).collect();
    sink(Event::Columns { columns: &stated, text: None })?;
    let mut line = 0;
    while let Some(batch) = guarded(|| Ok(batches.next().transpose()?))? {
        let columns = kept().map(|(index, field)| {
            let column =
                Column::new(batch.column(index), field).with_context(|| format!("column {}", quoted(field.name())))?;
            Ok((field.name().as_str(), column))
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        for row in 0..batch.num_rows() {
            line += 1;
            let fields: Vec<_> = columns.iter().map(|(name, column)| ((*name).into(), column.cell(row))).collect();
            sink(Event::Record(Origin { line, text: None }, &fields))?;
        }
        let done = match rows {
            Some(rows) => (bytes as f64 * line as f64 / rows as f64) as u64,
            None => cursor.stream_position()?,
        };
        progress.set_position(start + done.min(bytes));
    }
    Ok(())
}

/// Arrow's readers assert on some damaged files instead of returning an error.
fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read))
        .unwrap_or_else(|_| Err(anyhow!("its metadata is malformed")))
        .context("the file is damaged or cut short")
}

fn open(mut file: File) -> Result<Batches> {
    let mut magic = [0; 4];
    file.read_exact(&mut magic)?;
    file.rewind()?;
    match &magic {
        b"PAR1" => {
            let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
            let groups = builder.metadata().row_groups().iter();
            let widest = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max().unwrap_or(0);
            let rows = u64::try_from(builder.metadata().file_metadata().num_rows()).ok();
            let schema = builder.schema().clone();
            let batches =
                builder.with_batch_size((BATCH_BYTES / widest.max(1)).clamp(1, BATCH_ROWS) as usize).build()?;
            // Only the builder's schema keeps the file's metadata.
            Ok((Box::new(arrow_array::RecordBatchIterator::new(batches, schema)), rows))
        }
        b"ARRO" => Ok((Box::new(FileReader::try_new_buffered(file, None)?), None)),
        _ => Ok((Box::new(StreamReader::try_new(BufReader::new(file), None)?), None)),
    }
}

fn stated_type(field: &Field) -> Option<ColumnType> {
    ColumnType::of_field(field).or(match field.data_type() {
        ty if ty.is_integer() => Some(ColumnType::Int64),
        ty if ty.is_numeric() => Some(ColumnType::Float64),
        DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 => Some(ColumnType::Timestamp),
        DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => Some(ColumnType::Binary),
        _ => None,
    })
}

/// An array cast to the one Arrow type that its `kind` reads.
struct Column {
    array: ArrayRef,
    kind: Kind,
}

enum Kind {
    Null,
    Bool,
    Int,
    Float,
    /// Decimals and uint64, as text: their values decide whether a number can hold them.
    Digits,
    String,
    Json,
    Binary,
    Time(TimeUnit),
    List(Box<Column>),
    Struct(Vec<(String, Column)>),
    Map(Box<Column>, Box<Column>),
}

impl Column {
    fn new(array: &ArrayRef, field: &Field) -> Result<Self> {
        use DataType as T;
        let of = |ty: T, kind| Ok(Self { array: cast(array, &ty)?, kind });
        let inner = |array: &ArrayRef| Self::new(array, &Field::new("", array.data_type().clone(), true));
        match array.data_type() {
            T::Null => of(T::Null, Kind::Null),
            T::Boolean => of(T::Boolean, Kind::Bool),
            T::Dictionary(_, values) => Self::new(&cast(array, values)?, field),
            T::UInt64 | T::Decimal32(..) | T::Decimal64(..) | T::Decimal128(..) | T::Decimal256(..) => {
                of(T::LargeUtf8, Kind::Digits)
            }
            ty if ty.is_integer() => of(T::Int64, Kind::Int),
            ty if ty.is_floating() => of(T::Float64, Kind::Float),
            T::Timestamp(unit, _) => of(T::Int64, Kind::Time(*unit)),
            T::Date32 | T::Date64 => inner(&cast(array, &T::Timestamp(TimeUnit::Millisecond, None))?),
            T::Binary | T::LargeBinary | T::BinaryView | T::FixedSizeBinary(_) => of(T::LargeBinary, Kind::Binary),
            T::List(item)
            | T::LargeList(item)
            | T::FixedSizeList(item, _)
            | T::ListView(item)
            | T::LargeListView(item) => {
                let array = cast(array, &T::LargeList(Arc::clone(item)))?;
                Ok(Self { kind: Kind::List(Box::new(Self::new(array.as_list::<i64>().values(), item)?)), array })
            }
            T::Struct(fields) => {
                let members = fields.iter().zip(array.as_struct().columns());
                let members = members.map(|(field, member)| Ok((field.name().clone(), Self::new(member, field)?)));
                Ok(Self { array: Arc::clone(array), kind: Kind::Struct(members.collect::<Result<_>>()?) })
            }
            T::Map(..) => {
                let (keys, values) = (inner(array.as_map().keys())?, inner(array.as_map().values())?);
                Ok(Self { array: Arc::clone(array), kind: Kind::Map(Box::new(keys), Box::new(values)) })
            }
            _ if field.extension_type_name() == Some("arrow.json") => of(T::LargeUtf8, Kind::Json),
            _ => of(T::LargeUtf8, Kind::String),
        }
    }

    fn cell(&self, row: usize) -> Cell<'_> {
        let int = || self.array.as_primitive::<Int64Type>().value(row);
        let text = || self.array.as_string::<i64>().value(row);
        match &self.kind {
            Kind::Null => Cell::Null,
            _ if self.array.is_null(row) => Cell::Null,
            Kind::Bool => Cell::Bool(self.array.as_boolean().value(row)),
            Kind::Int => Cell::Int(int()),
            Kind::Float => match self.array.as_primitive::<Float64Type>().value(row) {
                // NaN is how NumPy and pandas spell a missing number.
                number if number.is_nan() => Cell::Null,
                number => Cell::Float(number),
            },
            Kind::Digits => Cell::Text(text().into()),
            Kind::Json if json::is_valid(text()) => Cell::of_json(text().trim()),
            Kind::String | Kind::Json => Cell::String(text()),
            Kind::Binary => Cell::Binary(self.array.as_binary::<i64>().value(row)),
            Kind::Time(TimeUnit::Second) => Cell::Timestamp(int().saturating_mul(1_000_000)),
            Kind::Time(TimeUnit::Millisecond) => Cell::Timestamp(int().saturating_mul(1000)),
            Kind::Time(TimeUnit::Microsecond) => Cell::Timestamp(int()),
            Kind::Time(TimeUnit::Nanosecond) => Cell::Timestamp(int().div_euclid(1000)),
            Kind::List(items) => {
                let offsets = self.array.as_list::<i64>().value_offsets();
                let range = offsets[row] as usize..offsets[row + 1] as usize;
                match items.array.as_primitive_opt::<Float64Type>() {
                    Some(floats) if floats.null_count() == 0 || range.clone().all(|item| floats.is_valid(item)) => {
                        Cell::Floats(&floats.values()[range])
                    }
                    _ => nested('[', range.map(|item| items.json(item)), ']'),
                }
            }
            Kind::Struct(members) => nested('{', members.iter().map(|(name, value)| entry(name, value, row)), '}'),
            Kind::Map(keys, values) => {
                let offsets = self.array.as_map().value_offsets();
                let items = offsets[row] as usize..offsets[row + 1] as usize;
                nested('{', items.map(|item| entry(&keys.cell(item).to_text(), values, item)), '}')
            }
        }
    }

    fn json(&self, row: usize) -> String {
        match self.cell(row) {
            Cell::Text(digits) => digits.into_owned(),
            cell => cell.to_json().into_owned(),
        }
    }
}

fn entry(name: &str, values: &Column, row: usize) -> String {
    format!("{}:{}", json::quote(name), values.json(row))
}

fn nested(open: char, items: impl Iterator<Item = String>, close: char) -> Cell<'static> {
    Cell::Json(format!("{open}{}{close}", items.collect::<Vec<_>>().join(",")).into())
}

#[cfg(test)]
mod tests {
    use arrow_array::types::{Float32Type, Int8Type};
    use arrow_array::*;
    use parquet::arrow::ArrowWriter;

    use super::super::testing::events;
    use super::*;

    fn parquet_of_many_types() -> Vec<u8> {
        let point = StructArray::try_from(vec![("x", Arc::new(UInt8Array::from(vec![7])) as ArrayRef)]).unwrap();
        let columns: [(_, ArrayRef); 7] = [
            ("kind", Arc::new(DictionaryArray::<Int8Type>::from_iter(["a"]))),
            ("day", Arc::new(Date32Array::from(vec![1]))),
            ("at", Arc::new(TimestampNanosecondArray::from(vec![-1]).with_timezone("Europe/Oslo"))),
            ("price", Arc::new(Decimal128Array::from(vec![150]).with_precision_and_scale(9, 2).unwrap())),
            ("gap", Arc::new(Float32Array::from(vec![f32::NAN]))),
            ("emb", Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>([Some([Some(0.5), Some(2.0)])]))),
            ("point", Arc::new(point)),
        ];
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        writer.into_inner().unwrap()
    }

    #[test]
    fn every_type_has_a_cell_even_inside_gzip() {
        let expected = r#"1: kind="a" day="1970-01-02T00:00:00Z" at="1969-12-31T23:59:59.999999Z" price="1.50" gap=null emb=[0.5,2.0] point={"x":7}"#;
        let mut zipped = Vec::new();
        flate2::read::GzEncoder::new(&parquet_of_many_types()[..], Default::default())
            .read_to_end(&mut zipped)
            .unwrap();
        for bytes in [parquet_of_many_types(), zipped] {
            assert_eq!(events("file", bytes, &Default::default()).unwrap(), [expected]);
        }
    }

    #[test]
    fn a_file_that_was_cut_short_is_an_error() {
        let error = events("file", &parquet_of_many_types()[..100], &Default::default()).unwrap_err();
        assert!(format!("{error:#}").contains("damaged or cut short"));
    }
}
