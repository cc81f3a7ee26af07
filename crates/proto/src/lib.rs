//! Lockstep's wire formats: the gRPC messages and services generated from `proto/`, the JSON bodies of the HTTP
//! API, and the conversions between both and the model's types.

mod convert;
mod error;
pub mod json;

use std::time::Duration;

use lockstep_model::{Error, Result};

pub use error::{from_status, is_own_status, to_status};

/// The limit on what a request holds beside its rows or keys. Those fields take many times their size once decoded.
pub const FIELD_BYTES: usize = 8 << 20;

/// How long one request waits for a change on behalf of a stream or an iterator. It is below the minute after which
/// proxies commonly close a silent connection.
pub const FOLLOW_WAIT: Duration = Duration::from_secs(30);

/// Reads `wait_seconds`. The node checks its limit.
fn wait_of(seconds: f64) -> Result<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(Error::invalid_argument(format!("wait_seconds must be 0 or more, not {seconds}")))
    }
}

/// The public API.
pub mod v1 {
    tonic::include_proto!("lockstep.v1");
}

/// What nodes say to each other.
pub mod peer {
    tonic::include_proto!("lockstep.peer.v1");
}

/// The encoded `FileDescriptorSet` of everything under `proto/`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
