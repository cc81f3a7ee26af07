//! One column's Arrow buffers while they are filled from JSON.
//!
//! Arrow's own builders cannot take a row back, which a reader must do when a later cell of that row is bad.

use std::fmt;
use std::sync::Arc;

use arrow_array::{
    ArrayRef, BinaryArray, BooleanArray, FixedSizeListArray, Float32Array, Float64Array, Int64Array, ListArray,
    StringArray, TimestampMicrosecondArray,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Field};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lockstep_model::{ColumnType, Result, limits, timestamp};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, SeqAccess, Unexpected, Visitor};
use serde_json::value::RawValue;

/// Strings, one after another.
struct Strings {
    offsets: Vec<i32>,
    bytes: Vec<u8>,
}

impl Strings {
    fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The reader's budget keeps the offsets far below `i32::MAX`.
    fn close(&mut self) {
        self.offsets.push(self.bytes.len() as i32);
    }

    fn push(&mut self, text: &str) {
        self.bytes.extend_from_slice(text.as_bytes());
        self.close();
    }

    fn resize(&mut self, len: usize) {
        self.bytes.truncate(resize_offsets(&mut self.offsets, len));
    }

    fn into_text(self, nulls: Option<NullBuffer>) -> Result<StringArray> {
        Ok(StringArray::try_new(OffsetBuffer::new(self.offsets.into()), self.bytes.into(), nulls)?)
    }
}

/// Cuts to `len` items, or adds empty ones, and gives the offset at which the last one ends.
fn resize_offsets(offsets: &mut Vec<i32>, len: usize) -> usize {
    let end = offsets[len.min(offsets.len() - 1)];
    offsets.resize(len + 1, end);
    end as usize
}

/// Uses the buffers that its type needs; the others stay empty.
pub(super) struct Cells {
    ty: ColumnType,
    valid: Vec<bool>,
    bools: Vec<bool>,
    ints: Vec<i64>,
    floats: Vec<f64>,
    coordinates: Vec<f32>,
    strings: Strings,
    list_offsets: Vec<i32>,
}

impl Cells {
    pub fn new(ty: ColumnType) -> Self {
        Self {
            ty,
            valid: Vec::new(),
            bools: Vec::new(),
            ints: Vec::new(),
            floats: Vec::new(),
            coordinates: Vec::new(),
            strings: Strings { offsets: vec![0], bytes: Vec::new() },
            list_offsets: vec![0],
        }
    }

    /// The bytes that a cell takes even if it is NULL.
    pub fn width(ty: ColumnType) -> usize {
        ty.dimensions().map_or(8, |dimensions| 4 * dimensions as usize)
    }

    /// Cuts to `len` cells, with any cell that was half read, or adds NULLs.
    pub fn resize(&mut self, len: usize) {
        self.valid.resize(len, false);
        match self.ty {
            ColumnType::Bool => self.bools.resize(len, false),
            ColumnType::Int64 | ColumnType::Timestamp => self.ints.resize(len, 0),
            ColumnType::Float64 => self.floats.resize(len, 0.0),
            ColumnType::String | ColumnType::Binary | ColumnType::Json => self.strings.resize(len),
            ColumnType::StringList => self.strings.resize(resize_offsets(&mut self.list_offsets, len)),
            ColumnType::Vector { dimensions } | ColumnType::HalfVector { dimensions } => {
                self.coordinates.resize(len * dimensions as usize, 0.0)
            }
        }
    }

    /// Appends a value that is not NULL.
    pub fn read<'de, D: Deserializer<'de>>(&mut self, input: D) -> Result<(), D::Error> {
        if self.ty == ColumnType::Json {
            minify(<&RawValue>::deserialize(input)?.get(), &mut self.strings.bytes)?;
            self.strings.close();
        } else {
            input.deserialize_any(&mut *self)?;
        }
        self.valid.push(true);
        Ok(())
    }

    pub fn finish(self) -> Result<ArrayRef> {
        let nulls = self.valid.contains(&false).then(|| NullBuffer::from(self.valid));
        let item = |ty| Arc::new(Field::new_list_field(ty, true));
        Ok(match self.ty {
            ColumnType::Bool => Arc::new(BooleanArray::new(self.bools.into(), nulls)),
            ColumnType::Int64 => Arc::new(Int64Array::try_new(self.ints.into(), nulls)?),
            ColumnType::Float64 => Arc::new(Float64Array::try_new(self.floats.into(), nulls)?),
            ColumnType::Timestamp => {
                Arc::new(TimestampMicrosecondArray::try_new(self.ints.into(), nulls)?.with_timezone("UTC"))
            }
            ColumnType::String | ColumnType::Json => Arc::new(self.strings.into_text(nulls)?),
            ColumnType::Binary => {
                let Strings { offsets, bytes } = self.strings;
                Arc::new(BinaryArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls)?)
            }
            ColumnType::StringList => {
                let (offsets, values) = (OffsetBuffer::new(self.list_offsets.into()), self.strings.into_text(None)?);
                Arc::new(ListArray::try_new(item(DataType::Utf8), offsets, Arc::new(values), nulls)?)
            }
            ColumnType::Vector { dimensions } | ColumnType::HalfVector { dimensions } => {
                let values = Arc::new(Float32Array::from(self.coordinates));
                Arc::new(FixedSizeListArray::try_new(item(DataType::Float32), dimensions as i32, values, nulls)?)
            }
        })
    }

    fn read_vector<'de, A: SeqAccess<'de>>(&mut self, mut seq: A, dimensions: usize) -> Result<(), A::Error> {
        let mut count = 0;
        while let Some(x) = seq.next_element::<f32>()? {
            if !x.is_finite() {
                return Err(de::Error::custom(format_args!("element {count} is not finite as a 32-bit float")));
            }
            if count < dimensions {
                self.coordinates.push(x);
            }
            count += 1;
        }
        if count != dimensions {
            return Err(de::Error::custom(format_args!("expected a vector of {dimensions} numbers, got {count}")));
        }
        Ok(())
    }
}

/// Copies valid JSON without the space between its tokens, so that numbers keep their spelling.
fn minify<E: de::Error>(json: &str, out: &mut Vec<u8>) -> Result<(), E> {
    let (mut depth, mut in_string, mut escaped) = (0, false, false);
    out.reserve(json.len());
    for byte in json.bytes() {
        match byte {
            _ if escaped => escaped = false,
            b'"' => in_string = !in_string,
            _ if in_string => escaped = byte == b'\\',
            b' ' | b'\t' | b'\n' | b'\r' => continue,
            b'[' | b'{' if depth == limits::JSON_DEPTH => {
                return Err(E::custom(format_args!("JSON is nested more than {depth} levels deep")));
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        out.push(byte);
    }
    Ok(())
}

impl<'de> Visitor<'de> for &mut Cells {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.ty {
            ColumnType::Binary => f.write_str("binary, as a base64 string"),
            ColumnType::Timestamp => f.write_str("a timestamp, as an RFC 3339 string"),
            ty => write!(f, "{ty}"),
        }
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        match self.ty {
            ColumnType::Bool => self.bools.push(value),
            _ => return Err(E::invalid_type(Unexpected::Bool(value), &self)),
        }
        Ok(())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        match self.ty {
            ColumnType::Int64 => self.ints.push(value),
            ColumnType::Float64 => self.floats.push(value as f64),
            _ => return Err(E::invalid_type(Unexpected::Signed(value), &self)),
        }
        Ok(())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        match (i64::try_from(value), self.ty) {
            (Ok(value), _) => self.visit_i64(value),
            (_, ColumnType::Float64) => self.visit_f64(value as f64),
            _ => Err(E::invalid_value(Unexpected::Unsigned(value), &self)),
        }
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        match self.ty {
            ColumnType::Float64 => self.floats.push(value),
            _ => return Err(E::invalid_type(Unexpected::Float(value), &self)),
        }
        Ok(())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        match self.ty {
            ColumnType::String => self.strings.push(text),
            ColumnType::Timestamp => self.ints.push(timestamp::parse(text).map_err(E::custom)?),
            ColumnType::Binary => {
                let decoded = STANDARD.decode_vec(text, &mut self.strings.bytes);
                decoded.map_err(|error| E::custom(format_args!("expected padded base64: {error}")))?;
                self.strings.close();
            }
            _ => return Err(E::invalid_type(Unexpected::Str(text), &self)),
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<(), A::Error> {
        match self.ty {
            ColumnType::Vector { dimensions } | ColumnType::HalfVector { dimensions } => {
                self.read_vector(seq, dimensions as usize)
            }
            ColumnType::StringList => {
                while seq.next_element_seed(&mut self.strings)?.is_some() {}
                self.list_offsets.push(self.strings.len() as i32);
                Ok(())
            }
            _ => Err(de::Error::invalid_type(Unexpected::Seq, &self)),
        }
    }
}

impl<'de> DeserializeSeed<'de> for &mut Strings {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for &mut Strings {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string in the list")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.push(text);
        Ok(())
    }
}
