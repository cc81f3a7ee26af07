//! A node's journal: its starts, elections, moves, repairs, schema changes and slow queries.
//!
//! The journal is for people. No answer depends on it, so nothing that happens to it may stop or slow the node.
//! The events are therefore held in memory (`retained`), where they are recorded and read, and one thread
//! (`writer`) copies them to a sled database (`store`), from which the next start reads them back. Only that thread
//! ever calls sled. If sled fails, panics or hangs, the journal goes on in memory.
//!
//! sled hands its writes to the operating system without an `fsync`. An event survives a kill a moment later, and
//! may not survive a power loss.

mod retained;
mod store;
#[cfg(test)]
mod tests;
mod writer;

use std::path::Path;
use std::sync::Arc;

use lockstep_model::{Event, EventKind};

use crate::writer::Writer;

/// Longer messages are cut.
const MESSAGE_BYTES: usize = 1024;

/// A handle on the journal. Dropping the last one ends its thread, without waiting for it.
#[derive(Clone)]
pub struct Journal(Option<Arc<Open>>);

struct Open {
    node: String,
    writer: Writer,
}

impl Journal {
    /// Reads what `dir` holds, or as much of it as is undamaged. Blocks, for a few seconds at most.
    pub fn open(dir: &Path, node: &str) -> Self {
        Self(Some(Arc::new(Open { node: node.to_owned(), writer: Writer::start(dir) })))
    }

    /// A journal that keeps nothing.
    pub fn none() -> Self {
        Self(None)
    }

    /// Never waits for the disk. `at` is in microseconds since 1970.
    pub fn record(&self, at: i64, kind: EventKind, message: String) {
        if let Some(open) = &self.0 {
            open.writer.push(Event { at, node: open.node.clone(), kind: kind.name().into(), message: cut(message) });
        }
    }

    /// The last events that were recorded, the last one first, whatever their times say.
    pub fn newest(&self, limit: usize) -> Vec<Event> {
        let entries = self.0.as_ref().map(|open| open.writer.entries()).unwrap_or_default();
        entries.values().rev().take(limit).map(|event| Event::clone(event)).collect()
    }

    /// Writes what is left and closes the files. Blocks, for a few seconds at most. Later events stay in memory.
    pub fn close(&self) {
        if let Some(open) = &self.0 {
            open.writer.close();
        }
    }
}

fn cut(mut message: String) -> String {
    const MARK: char = '…';
    if message.len() > MESSAGE_BYTES {
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES - MARK.len_utf8()));
        message.push(MARK);
    }
    message.shrink_to_fit();
    message
}
