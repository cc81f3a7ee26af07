//! A generation's rows as an Arrow IPC file: one record batch for each block, `_version` as the last column.
//!
//! Arrow's own reader wants a whole batch. This one maps a single column of a single block, so a read checks and
//! pages in only the bytes that it uses. Each array is validated once, at first use.

use std::io::Write;
use std::sync::{Arc, OnceLock};

use arrow_array::{ArrayRef, Int64Array, RecordBatch, make_array, new_null_array};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_ipc::FieldNode;
use arrow_ipc::reader::read_footer_length;
use arrow_ipc::writer::FileWriter;
use arrow_schema::{ArrowError, DataType, Field, Schema};
use lockstep_model::vectors::{self, Form};
use lockstep_model::{Blob, Column, ColumnId, ColumnType, Corrupt, VERSION_COLUMN};

use super::gather::Chunk;

/// In the footer's metadata.
pub const FORMAT_KEY: &str = "lockstep:format";
/// The footer's length and the magic number.
const TRAILER_BYTES: usize = 10;
/// The continuation mark and the length, before a message.
const MESSAGE_PREFIX_BYTES: usize = 8;

/// A file has one type for a column, so one that is `packed` has that form even in blocks without a NULL.
fn stored_type(column: &Column, packed: &[ColumnId]) -> DataType {
    if packed.contains(&column.id) { Form::Packed } else { Form::Padded }.data_type(column.ty)
}

pub struct ArrowWriter<W: Write>(FileWriter<W>);

impl<W: Write> ArrowWriter<W> {
    pub fn new(out: W, columns: &[Column], packed: &[ColumnId], format: u32) -> Result<Self, ArrowError> {
        let fields = columns.iter().map(|column| column.field().with_data_type(stored_type(column, packed)));
        let fields = fields.chain([Field::new(VERSION_COLUMN, DataType::Int64, false)]);
        let mut writer = FileWriter::try_new(out, &Schema::new(fields.collect::<Vec<_>>()))?;
        writer.write_metadata(FORMAT_KEY, format.to_string());
        Ok(Self(writer))
    }

    pub fn write(&mut self, block: Chunk, versions: Int64Array) -> Result<(), ArrowError> {
        let (schema, rows) = (self.0.schema().clone(), versions.len());
        let arrays = block.into_iter().zip(schema.fields());
        let arrays = arrays.map(|(array, field)| match array {
            Some(array) if array.data_type() != field.data_type() => vectors::pack(array),
            Some(array) => array,
            None => new_null_array(field.data_type(), rows),
        });
        let arrays = arrays.chain([Arc::new(versions) as ArrayRef]).collect();
        self.0.write(&RecordBatch::try_new(schema, arrays)?)
    }

    pub fn finish(mut self) -> Result<(), ArrowError> {
        self.0.finish()
    }
}

pub struct ArrowFile {
    blob: Blob,
    types: Vec<(ColumnType, DataType)>,
    blocks: Vec<MappedBlock>,
}

struct MappedBlock {
    message: Blob,
    body: Blob,
    arrays: Box<[OnceLock<ArrayRef>]>,
}

impl ArrowFile {
    pub fn open(blob: Blob, blocks: usize, columns: &[Column], packed: &[ColumnId]) -> Result<Self, Corrupt> {
        let malformed = || blob.corrupt("its Arrow footer is malformed");
        let end = blob.len().checked_sub(TRAILER_BYTES).ok_or_else(malformed)?;
        let length = read_footer_length(blob.read(end..blob.len())?.as_chunks().0[0]).map_err(|_| malformed())?;
        let footer = blob.read(end.checked_sub(length).ok_or_else(malformed)?..end)?;
        let listed = arrow_ipc::root_as_footer(footer).ok().and_then(|footer| footer.recordBatches());
        let listed = listed.filter(|listed| listed.len() == blocks).ok_or_else(malformed)?;
        let blocks = listed.iter().map(|block| {
            let message = section(&blob, block.offset(), block.metaDataLength().into())?;
            Ok(MappedBlock {
                body: section(&blob, block.offset() + i64::from(block.metaDataLength()), block.bodyLength())?,
                message: message.slice(MESSAGE_PREFIX_BYTES..message.len())?,
                arrays: columns.iter().map(|_| OnceLock::new()).collect(),
            })
        });
        let types = columns.iter().map(|column| (column.ty, stored_type(column, packed))).collect();
        Ok(Self { blocks: blocks.collect::<Result<_, Corrupt>>()?, types, blob })
    }

    pub fn blob(&self) -> &Blob {
        &self.blob
    }

    /// Column number `place`, in a block that has `rows` rows.
    #[inline]
    pub fn column(&self, block: usize, place: usize, rows: usize) -> Result<&ArrayRef, Corrupt> {
        let block = &self.blocks[block];
        if let Some(array) = block.arrays[place].get() {
            return Ok(array);
        }
        let array = block.decode(&self.types, place, rows)?;
        Ok(block.arrays[place].get_or_init(|| array))
    }
}

impl MappedBlock {
    #[cold]
    fn decode(&self, types: &[(ColumnType, DataType)], place: usize, rows: usize) -> Result<ArrayRef, Corrupt> {
        let message = arrow_ipc::root_as_message(self.message.read(0..self.message.len())?).ok();
        let batch = message.and_then(|message| message.header_as_record_batch());
        let lists = batch.and_then(|batch| batch.nodes().zip(batch.buffers()));
        let (nodes, buffers) = lists.ok_or_else(|| self.body.corrupt("a block's Arrow metadata is malformed"))?;
        let mut cursor = Cursor { body: &self.body, nodes: nodes.iter(), buffers: buffers.iter() };
        types[..place].iter().for_each(|(_, stored)| cursor.skip(stored));
        let data = cursor.array(&types[place].1)?;
        if data.len() != rows {
            return Err(self.body.corrupt(format!("a block of {rows} rows has a column of {}", data.len())));
        }
        let array = Some(make_array(data)).filter(|array| vectors::fits(array, types[place].0));
        array.ok_or_else(|| self.body.corrupt("a block has a vector of another length"))
    }
}

/// Walks a batch's nodes and buffers, which list its arrays depth first.
struct Cursor<'a, N, B> {
    body: &'a Blob,
    nodes: N,
    buffers: B,
}

impl<'a, N: Iterator<Item = &'a FieldNode>, B: Iterator<Item = &'a arrow_ipc::Buffer>> Cursor<'a, N, B> {
    fn skip(&mut self, ty: &DataType) {
        let (buffers, child) = shape(ty);
        self.nodes.next();
        self.buffers.nth(buffers);
        child.into_iter().for_each(|child| self.skip(child));
    }

    fn array(&mut self, ty: &DataType) -> Result<ArrayData, Corrupt> {
        let (buffers, child) = shape(ty);
        let node = self.nodes.next().ok_or_else(|| self.body.corrupt("a block lacks a column"))?;
        let validity = self.next_buffer()?;
        let share = |blob: Blob| blob.share(0..blob.len()).map(Buffer::from);
        let validity = (node.null_count() > 0).then(|| share(validity)).transpose()?;
        let buffers = (0..buffers).map(|_| share(self.next_buffer()?)).collect::<Result<_, _>>()?;
        let children = child.into_iter().map(|child| self.array(child)).collect::<Result<_, _>>()?;
        let rows = node.length() as usize;
        if validity.as_ref().is_some_and(|validity| validity.len() < rows.div_ceil(8)) {
            return Err(self.body.corrupt("a block's NULL bitmap is too short"));
        }
        let builder = ArrayData::builder(ty.clone()).len(rows).null_bit_buffer(validity).align_buffers(true);
        builder.buffers(buffers).child_data(children).build().map_err(|error| self.body.corrupt(error.to_string()))
    }

    fn next_buffer(&mut self) -> Result<Blob, Corrupt> {
        let buffer = self.buffers.next().ok_or_else(|| self.body.corrupt("a block lacks a buffer"))?;
        section(self.body, buffer.offset(), buffer.length())
    }
}

/// How many buffers an array of one of our types has beside its NULL bitmap, and its child's type.
fn shape(ty: &DataType) -> (usize, Option<&DataType>) {
    match ty {
        DataType::Utf8 | DataType::Binary => (2, None),
        DataType::List(item) => (1, Some(item.data_type())),
        DataType::FixedSizeList(item, _) => (0, Some(item.data_type())),
        _ => (1, None),
    }
}

fn section(blob: &Blob, offset: i64, length: i64) -> Result<Blob, Corrupt> {
    blob.slice(offset as usize..(offset as usize).saturating_add(length as usize))
}
