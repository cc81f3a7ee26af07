//! Bytes that start on a cache line, so that no 64-byte load of them straddles two.

use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::kernel::CACHE_LINE;

pub(crate) struct AlignedBytes {
    /// Never grows, and so never moves.
    buffer: Vec<u8>,
    start: usize,
}

impl AlignedBytes {
    pub fn filled(value: u8, len: usize) -> Self {
        let mut buffer = vec![value; len + CACHE_LINE];
        let start = buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        buffer.truncate(start + len);
        Self { buffer, start }
    }

    pub fn truncate(&mut self, len: usize) {
        self.buffer.truncate(self.start + len);
    }
}

impl Deref for AlignedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.start..]
    }
}

impl DerefMut for AlignedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.start..]
    }
}

impl Serialize for AlignedBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for AlignedBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        let mut aligned = Self::filled(0, bytes.len());
        aligned.copy_from_slice(bytes);
        Ok(aligned)
    }
}
