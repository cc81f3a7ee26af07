//! Rows as an Arrow IPC stream: how they travel from clients, between nodes and through the log.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use arrow_ipc::{MetadataVersion, root_as_message};
use arrow_schema::{ArrowError, DataType, Schema};
use bytes::Bytes;

use crate::{Error, Result, limits};

/// A batch with no columns and no rows.
pub fn no_rows() -> RecordBatch {
    RecordBatch::new_empty(Arc::new(Schema::empty()))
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

/// Walks the stream's messages before any is decoded, since decoding allocates what a message claims.
fn check_messages(mut rest: &[u8]) -> Result<(), ArrowError> {
    let refuse = |reason: &str| ArrowError::IpcError(reason.into());
    let cut_short = || refuse("it is cut short");
    while !rest.is_empty() {
        let (length, after) =
            rest.strip_prefix(&[0xFF; 4]).unwrap_or(rest).split_first_chunk().ok_or_else(cut_short)?;
        let (metadata, body) = after.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or_else(cut_short)?;
        if metadata.is_empty() {
            break;
        }
        let message = root_as_message(metadata).map_err(|_| refuse("a message is malformed"))?;
        if message.header_as_dictionary_batch().is_some() {
            return Err(refuse("it has a dictionary; cast that column to the table's type"));
        }
        match message.header_as_record_batch() {
            Some(batch) if batch.compression().is_some() => return Err(refuse("its buffers are compressed")),
            // Arrow's reader passes over a message of no type, and a damaged batch would be lost in silence.
            None if message.header_as_schema().is_none() => return Err(refuse("a message is not a schema or a batch")),
            _ => {}
        }
        rest =
            usize::try_from(message.bodyLength()).ok().and_then(|length| body.get(length..)).ok_or_else(cut_short)?;
    }
    Ok(())
}

fn read_stream(bytes: Bytes) -> Result<RecordBatch, ArrowError> {
    check_messages(&bytes)?;
    let (length, mut buffer) = (bytes.len(), Buffer::from(bytes));
    let mut decoder = StreamDecoder::new();
    let (mut batches, mut rows, mut held) = (Vec::new(), 0_usize, 0_usize);
    while !buffer.is_empty() {
        let Some(batch) = decoder.decode(&mut buffer)? else { continue };
        if let Some(field) = batch.schema_ref().fields().iter().find(|field| !is_flat(field.data_type())) {
            let (name, ty) = (crate::quoted(field.name()), field.data_type());
            return Err(ArrowError::IpcError(format!("column {name} is {ty}; cast it to the table's type")));
        }
        rows = rows.saturating_add(batch.num_rows());
        for column in batch.columns() {
            held = held.saturating_add(column.to_data().get_slice_memory_size()?);
        }
        // Buffers may overlap, so a small stream could otherwise describe a huge batch.
        if rows > limits::REQUEST_ROWS || held > 2 * length + 4096 {
            return Err(ArrowError::IpcError(format!("it has over {} rows, or shares buffers", limits::REQUEST_ROWS)));
        }
        batches.push(batch);
    }
    if length > 0 {
        decoder.finish()?;
    }
    match (batches.len(), decoder.schema()) {
        (1, _) => Ok(batches.remove(0)),
        (_, Some(schema)) if !batches.is_empty() => arrow_select::concat::concat_batches(&schema, &batches),
        _ => Ok(no_rows()),
    }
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
