//! Rows as an Arrow IPC stream: how they travel from clients, between nodes and through the log.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::reader::read_record_batch;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use arrow_ipc::{Message, MetadataVersion, root_as_message_with_opts};
use arrow_schema::{ArrowError, DataType, Schema, SchemaRef};
use bytes::Bytes;
use flatbuffers::VerifierOptions;

use crate::{Error, Result, limits};

const RECALLED_SCHEMAS: usize = 8;
const RECALLED_SCHEMA_BYTES: usize = 4 << 10;

/// A batch with no columns and no rows.
pub fn no_rows() -> RecordBatch {
    static NO_ROWS: LazyLock<RecordBatch> = LazyLock::new(|| RecordBatch::new_empty(Arc::new(Schema::empty())));
    NO_ROWS.clone()
}

pub fn encode(rows: &RecordBatch) -> Result<Bytes> {
    let mut bytes = Vec::new();
    encode_into(&mut bytes, rows)?;
    Ok(bytes.into())
}

pub fn encode_into(out: &mut Vec<u8>, rows: &RecordBatch) -> Result<()> {
    let options = IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?;
    let mut writer = StreamWriter::try_new_with_options(out, rows.schema_ref(), options)?;
    writer.write(rows)?;
    Ok(writer.finish()?)
}

/// Reads a whole stream as one batch, without copying where the bytes are aligned. No bytes are no rows.
///
/// The bytes may be anyone's: what is allocated is bounded by their length, since compressed and
/// dictionary-encoded streams are refused.
pub fn decode(bytes: Bytes) -> Result<RecordBatch> {
    // Arrow's reader asserts on some malformed metadata instead of returning an error.
    match catch_unwind(AssertUnwindSafe(|| read_stream(bytes))) {
        Ok(Ok(rows)) => Ok(rows),
        Ok(Err(error)) => Err(Error::invalid_argument(format!("rows are not a usable Arrow IPC stream: {error}"))),
        Err(_) => Err(Error::invalid_argument("rows are not a usable Arrow IPC stream: its metadata is malformed")),
    }
}

fn read_stream(bytes: Bytes) -> Result<RecordBatch, ArrowError> {
    let stream = Buffer::from(bytes);
    let (mut rest, mut schema, mut batches) = (stream.as_slice(), None, Vec::new());
    let (mut rows, mut held) = (0_usize, 0_usize);
    while let Some(metadata) = take_metadata(&mut rest)? {
        let Some(schema) = &schema else {
            schema = Some(recall_or_read_schema(metadata)?);
            continue;
        };
        let message = verify(metadata)?;
        if message.header_as_dictionary_batch().is_some() {
            return Err(refuse("it has a dictionary; cast that column to the table's type"));
        }
        let batch = message.header_as_record_batch().ok_or_else(|| refuse("a later message is not a batch"))?;
        if batch.compression().is_some() {
            return Err(refuse("its buffers are compressed"));
        }
        if let Some(field) = schema.fields().iter().find(|field| !is_flat(field.data_type())) {
            let (name, ty) = (crate::quoted(field.name()), field.data_type());
            return Err(refuse(&format!("column {name} is {ty}; cast it to the table's type")));
        }
        // Buffers may overlap, so a small stream could otherwise describe a huge batch.
        rows = rows.saturating_add(batch.length() as usize);
        held =
            batch.buffers().iter().flatten().fold(held, |held, buffer| held.saturating_add(buffer.length() as usize));
        if rows > limits::REQUEST_ROWS || held > 2 * stream.len() {
            return Err(refuse(&format!("it has over {} rows, or shares buffers", limits::REQUEST_ROWS)));
        }
        let start = stream.len() - rest.len();
        let length = rest.split_off(..message.bodyLength() as usize).ok_or_else(cut_short)?.len();
        let body = stream.slice_with_length(start, length);
        batches.push(read_record_batch(&body, batch, schema.clone(), &HashMap::new(), None, &message.version())?);
    }
    if !rest.is_empty() {
        return Err(refuse("bytes follow its end"));
    }
    match (batches.len(), schema) {
        (1, _) => Ok(batches.remove(0)),
        (2.., Some(schema)) => arrow_select::concat::concat_batches(&schema, &batches),
        _ => Ok(no_rows()),
    }
}

/// `None` at the end of the stream, whether or not it is marked.
fn take_metadata<'a>(rest: &mut &'a [u8]) -> Result<Option<&'a [u8]>, ArrowError> {
    if rest.is_empty() {
        return Ok(None);
    }
    let (length, after) = rest.strip_prefix(&[0xFF; 4]).unwrap_or(rest).split_first_chunk().ok_or_else(cut_short)?;
    *rest = after;
    let metadata = rest.split_off(..u32::from_le_bytes(*length) as usize).ok_or_else(cut_short)?;
    Ok(Some(metadata).filter(|metadata| !metadata.is_empty()))
}

/// For a few rows the schema costs more to read than they do, and it is nearly always one that came before.
fn recall_or_read_schema(metadata: &[u8]) -> Result<SchemaRef, ArrowError> {
    thread_local! {
        static RECENT: RefCell<VecDeque<(Box<[u8]>, SchemaRef)>> = const { RefCell::new(VecDeque::new()) };
    }
    RECENT.with_borrow_mut(|recent| {
        if let Some((_, schema)) = recent.iter().find(|(known, _)| **known == *metadata) {
            return Ok(schema.clone());
        }
        let message = verify(metadata)?;
        let schema = message.header_as_schema().filter(|_| message.bodyLength() == 0);
        let schema = Arc::new(try_fb_to_schema(schema.ok_or_else(|| refuse("it does not begin with a schema"))?)?);
        if metadata.len() <= RECALLED_SCHEMA_BYTES {
            recent.truncate(RECALLED_SCHEMAS - 1);
            recent.push_front((metadata.into(), schema.clone()));
        }
        Ok(schema)
    })
}

/// Parts of a message may be named many times over, and each mention becomes a copy.
fn verify(metadata: &[u8]) -> Result<Message<'_>, ArrowError> {
    let (max_tables, max_apparent_size) = (16 * limits::COLUMNS, 4 * metadata.len() + 256);
    let bounds = VerifierOptions { max_tables, max_apparent_size, ..VerifierOptions::default() };
    root_as_message_with_opts(&bounds, metadata).map_err(|_| refuse("a message is malformed, or repeats its parts"))
}

fn refuse(reason: &str) -> ArrowError {
    ArrowError::IpcError(reason.into())
}

fn cut_short() -> ArrowError {
    refuse("it is cut short")
}

/// Types whose size in memory follows from their size on the wire.
fn is_flat(ty: &DataType) -> bool {
    use DataType::{Binary, Boolean, FixedSizeList, LargeBinary, LargeList, LargeUtf8, List, Null, Utf8};
    match ty {
        List(item) | LargeList(item) | FixedSizeList(item, _) => {
            item.data_type().is_primitive() || matches!(item.data_type(), Utf8 | LargeUtf8)
        }
        _ => ty.is_primitive() || matches!(ty, Null | Boolean | Utf8 | LargeUtf8 | Binary | LargeBinary),
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::internal(error.to_string())
    }
}

/// `#[serde(with = "lockstep_model::ipc::field")]` for a batch inside a peer message.
pub mod field {
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    use super::{Bytes, RecordBatch};

    pub fn serialize<S: Serializer>(rows: &RecordBatch, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&super::encode(rows).map_err(ser::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RecordBatch, D::Error> {
        super::decode(Bytes::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
