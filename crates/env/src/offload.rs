//! The one decision of what leaves the async threads.
//!
//! Handing work to another thread costs a wake-up each way, which is more than small work takes. But large work that
//! stays holds up every other task of its thread.

use std::time::Duration;

/// The size of a piece of work, in the measure that predicts its time.
#[derive(Clone, Copy, Debug)]
pub enum Cost {
    /// Compiling a filter of this many bytes.
    Filter(usize),
    /// Validating, encoding or decoding this many bytes.
    Bytes(usize),
    /// Parsing or encoding the body of a request or reply, perhaps as JSON, of this many bytes.
    Body(usize),
    /// Copying this many rows.
    Rows(usize),
    /// Looking up this many keys.
    Keys(usize),
    /// Applying log entries of this many bytes.
    Entries(usize),
    /// Work like that which last took this long.
    LastTook(Duration),
    /// Work that grows with the table, not with the request.
    Unbounded,
}

impl Cost {
    pub fn is_heavy(self) -> bool {
        match self {
            Self::Filter(bytes) => bytes > 16 << 10,
            Self::Bytes(bytes) => bytes > 256 << 10,
            Self::Body(bytes) => bytes > 128 << 10,
            Self::Rows(rows) => rows > 1000,
            Self::Keys(keys) => keys > 32,
            Self::Entries(bytes) => bytes > 16 << 10,
            Self::LastTook(time) => time >= Duration::from_millis(2),
            Self::Unbounded => true,
        }
    }
}
