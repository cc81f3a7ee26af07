//! The cells of a vector column, in either of the two forms that its arrays take.
//!
//! The *padded* form is the column's own Arrow type, a fixed-size list, in which a NULL is as wide as a vector. Replies
//! have it. The *packed* form is a plain list, in which a NULL takes no room. Stored rows have it where some lack a vector.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float16Type, Float32Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, FixedSizeListArray, ListArray, PrimitiveArray};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{ArrowError, DataType};
pub use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::schema::item;
use crate::{ColumnType, FeatureLevel};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vector<'a> {
    F32(&'a [f32]),
    /// The bits of half-precision floats.
    F16(&'a [u16]),
}

impl<'a> Vector<'a> {
    /// Loses nothing.
    pub fn widened(self) -> Cow<'a, [f32]> {
        match self {
            Self::F32(values) => Cow::Borrowed(values),
            Self::F16(bits) => bits.iter().map(|&bits| f16::from_bits(bits).to_f32()).collect(),
        }
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(values),
            Self::F16(bits) => bytemuck::cast_slice(bits),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Padded,
    Packed,
}

impl Form {
    /// The form of arrays with NULLs in a log or a file. The first release reads only the padded one.
    pub fn stored_at(level: FeatureLevel) -> Self {
        if level >= FeatureLevel::SECOND { Self::Packed } else { Self::Padded }
    }

    /// The Arrow type of any column in this form.
    pub fn data_type(self, ty: ColumnType) -> DataType {
        match (self, ty.data_type()) {
            (Self::Packed, DataType::FixedSizeList(item, _)) => DataType::List(item),
            (_, own) => own,
        }
    }
}

/// An array of vectors.
#[derive(Clone, Copy)]
pub struct Vectors<'a> {
    values: Vector<'a>,
    nulls: Option<&'a NullBuffer>,
    spacing: Spacing<'a>,
}

#[derive(Clone, Copy)]
enum Spacing<'a> {
    Even(usize),
    Offsets(&'a [i32]),
}

impl<'a> Vectors<'a> {
    /// `None` if it is an array of something else.
    #[inline]
    pub fn of(array: &'a dyn Array) -> Option<Self> {
        let (values, nulls, spacing) = match array.as_fixed_size_list_opt() {
            Some(padded) => (padded.values(), padded.nulls(), Spacing::Even(padded.value_length() as usize)),
            None => {
                let packed = array.as_list_opt::<i32>()?;
                (packed.values(), packed.nulls(), Spacing::Offsets(packed.value_offsets()))
            }
        };
        let values = match values.as_primitive_opt::<Float32Type>() {
            Some(values) => Vector::F32(values.values()),
            None => Vector::F16(values.as_primitive_opt::<Float16Type>()?.values().reinterpret_cast()),
        };
        Some(Self { values, nulls, spacing })
    }

    /// `None` for NULL.
    #[inline]
    pub fn get(&self, row: usize) -> Option<Vector<'a>> {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return None;
        }
        let span = match self.spacing {
            Spacing::Even(dimensions) => row * dimensions..(row + 1) * dimensions,
            Spacing::Offsets(offsets) => offsets[row] as usize..offsets[row + 1] as usize,
        };
        match self.values {
            Vector::F32(values) => values.get(span).map(Vector::F32),
            Vector::F16(bits) => bits.get(span).map(Vector::F16),
        }
    }
}

/// One cell of an array of vectors; `None` for NULL.
#[inline]
pub fn cell(array: &dyn Array, row: usize) -> Option<Vector<'_>> {
    Vectors::of(array)?.get(row)
}

/// An array for a column of type `ty`, to whose elements the values are rounded. It has `form` only if it has a NULL.
pub fn collect(ty: ColumnType, form: Form, cells: &[Option<Vector>]) -> Result<ArrayRef, ArrowError> {
    let dimensions = ty.dimensions().unwrap_or(0) as usize;
    let nulls = cells.iter().any(Option::is_none).then(|| cells.iter().map(Option::is_some).collect::<NullBuffer>());
    let is_packed = form == Form::Packed && nulls.is_some();
    let width = |cell: &Option<Vector>| if is_packed && cell.is_none() { 0 } else { dimensions };
    let values = match ty {
        ColumnType::HalfVector { .. } => concatenate::<Float16Type>(cells, width, |values, vector| match vector {
            Vector::F32(wide) => values.extend(wide.iter().map(|&value| f16::from_f32(value))),
            Vector::F16(bits) => values.extend(bits.iter().map(|&bits| f16::from_bits(bits))),
        }),
        _ => concatenate::<Float32Type>(cells, width, |values, vector| values.extend_from_slice(&vector.widened())),
    };
    let item = item(values.data_type().clone());
    Ok(match is_packed {
        true => Arc::new(ListArray::try_new(item, OffsetBuffer::from_lengths(cells.iter().map(width)), values, nulls)?),
        false => Arc::new(FixedSizeListArray::try_new(item, dimensions as i32, values, nulls)?),
    })
}

fn concatenate<T: ArrowPrimitiveType>(
    cells: &[Option<Vector>],
    width: impl Fn(&Option<Vector>) -> usize,
    append: impl Fn(&mut Vec<T::Native>, Vector),
) -> ArrayRef {
    let mut values = Vec::with_capacity(cells.iter().map(&width).sum());
    for cell in cells {
        match cell {
            Some(vector) => append(&mut values, *vector),
            None => values.resize(values.len() + width(cell), T::Native::default()),
        }
    }
    Arc::new(PrimitiveArray::<T>::new(values.into(), None))
}

/// The same vectors in the packed form, without a copy. NULLs that were padded keep their room.
pub fn pack(array: ArrayRef) -> ArrayRef {
    match array.as_fixed_size_list_opt() {
        Some(padded) => Arc::new(ListArray::from(padded.clone())),
        None => array,
    }
}

/// Whether `array` is a column of type `ty`, in either form.
pub fn fits(array: &dyn Array, ty: ColumnType) -> bool {
    let Some((dimensions, packed)) = ty.dimensions().zip(array.as_list_opt::<i32>()) else {
        return *array.data_type() == ty.data_type();
    };
    let is_whole = |(row, length)| length == dimensions as usize || packed.is_null(row);
    *array.data_type() == Form::Packed.data_type(ty) && packed.offsets().lengths().enumerate().all(is_whole)
}
