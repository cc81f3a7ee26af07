//! The encoding of every struct that is stored or sent to a peer: MessagePack with field names.
//!
//! Names make a format extensible: a new field with `#[serde(default)]` reads old bytes, and an old
//! build skips it. So the names of serialised fields and variants are part of the format.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    encode_into(&mut bytes, value);
    bytes
}

pub fn encode_into<T: Serialize + ?Sized>(bytes: &mut Vec<u8>, value: &T) {
    rmp_serde::encode::write_named(bytes, value).expect("our own types encode, and a vector takes any bytes");
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|error| Error::internal(format!("cannot decode a {}: {error}", std::any::type_name::<T>())))
}
