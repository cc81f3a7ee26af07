//! Checks a gRPC request's one frame before it is decoded.
//!
//! Two bytes of protobuf can decode to sixty, so everything in a message but its rows has a lower limit.

use http::{HeaderMap, HeaderName, HeaderValue, Response};
use lockstep_model::{Code, Error, Result, limits};
use lockstep_proto::FIELD_BYTES;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tonic::Status;
use tonic::body::Body;

use crate::call::compute;

pub const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const ENCODINGS: &str = "identity,gzip,zstd";
/// A flag for compression, and the message's length.
pub const PREFIX_BYTES: usize = 5;
/// Where `Write` has its rows, and `Get` and `Contains` their keys. Other messages are small as a whole.
const ROWS_FIELD: u32 = 2;
/// The ops, and room for the other fields and the params.
const MAX_FIELDS: usize = limits::REQUEST_ROWS + (1 << 16);

/// The reply that gRPC's specification asks for, if the message's encoding is unknown.
pub fn refuse_encoding(headers: &HeaderMap) -> Option<Response<Body>> {
    let given = headers.get(ENCODING)?.as_bytes();
    if ENCODINGS.split(',').any(|known| known.as_bytes().eq_ignore_ascii_case(given)) {
        return None;
    }
    let mut response = Status::unimplemented(format!("grpc-encoding must be one of {ENCODINGS}")).into_http();
    response.headers_mut().insert("grpc-accept-encoding", HeaderValue::from_static(ENCODINGS));
    response.extensions_mut().insert(Code::InvalidArgument);
    Some(response)
}

pub fn is_compressed(frame: &[u8]) -> Result<bool> {
    match frame.split_first_chunk() {
        Some((&[flag @ (0 | 1), a, b, c, d], rest)) if u32::from_be_bytes([a, b, c, d]) as usize == rest.len() => {
            Ok(flag == 1)
        }
        _ => Err(Error::invalid_argument("the body is not exactly one gRPC message")),
    }
}

/// Fills in the prefix of an uncompressed frame.
pub fn write_prefix(frame: &mut [u8]) {
    let length = (frame.len() - PREFIX_BYTES) as u32;
    frame[1..PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
}

pub fn check_fields(message: &[u8]) -> Result<()> {
    // A field takes at least two bytes.
    if message.len() <= 2 * MAX_FIELDS { Ok(()) } else { compute(message.len(), || walk(message)) }
}

fn walk(mut message: &[u8]) -> Result<()> {
    let broken = |error: prost::DecodeError| Error::invalid_argument(error.to_string());
    let (mut fields, mut bytes) = (0, 0);
    while !message.is_empty() {
        let before = message.len();
        let (field, wire_type) = decode_key(&mut message).map_err(broken)?;
        skip_field(wire_type, field, &mut message, DecodeContext::default()).map_err(broken)?;
        fields += 1;
        bytes += if field == ROWS_FIELD { 0 } else { before - message.len() };
        if fields > MAX_FIELDS || bytes > FIELD_BYTES {
            let (ops, mib) = (limits::REQUEST_ROWS, FIELD_BYTES >> 20);
            return Err(Error::too_large(format!("a request has at most {ops} ops, and {mib} MiB beside its rows")));
        }
    }
    Ok(())
}
