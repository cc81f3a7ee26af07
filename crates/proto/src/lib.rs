//! Lockstep's wire formats: the gRPC messages and services generated from `proto/`, the JSON bodies of the HTTP
//! API, and the conversions between both and the model's types.

mod convert;
mod error;
pub mod json;

pub use error::{from_status, is_own_status, to_status};

/// The limit on what a request holds beside its rows or keys. Those fields take many times their size once decoded.
pub const FIELD_BYTES: usize = 8 << 20;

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
