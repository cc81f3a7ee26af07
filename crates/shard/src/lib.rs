//! One replica of one shard: its rows, their history, and the reads that they answer. Synchronous, no network.
//!
//! Reads see one kind of thing, an immutable key-sorted *source*. Applying a batch of log entries makes a small
//! source in memory, a *run*, and marks the rows that it replaces as hidden from its position on. One merge turns
//! runs into larger runs, runs into a *generation* on disk (a flush), and generations into fewer (a compaction).
//! A [`Reader`] masks each source down to the rows visible at one position, so no read ever merges versions.
//!
//! | module | its job |
//! |---|---|
//! | `shard` | the handle that a node holds |
//! | `apply` | log entries to runs, hides and outcomes |
//! | `expiry` | finds the rows whose time has passed |
//! | `state` | what is replicated beside the rows: schema, clock, horizon, snapshots, codebooks |
//! | `source` | rows, keys, visibility and side indexes of one source, and the merge |
//! | `view`, `reader` | the shard at one instant, and at one position |
//! | `resources`, `query_memory`, `turns` | the memory that a node's shards, queries and compactions share |
//! | `parsed_text` | the text query that the steps of one read share |
//! | `maintain` | when and how to flush, compact and build indexes |
//! | `derive` | makes the children of a split, and clones, from a shard's files |
//! | `store` | files, checksums, the manifest and checkpoints |
//! | [`query`], [`search`] | answers |

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod apply;
mod codebook;
mod derive;
mod error;
mod expiry;
mod filters;
mod maintain;
mod parsed_text;
pub mod query;
mod query_memory;
mod reader;
mod resources;
pub mod search;
mod shard;
mod source;
mod state;
mod store;
#[cfg(test)]
mod tests;
mod turns;
mod view;

pub use codebook::StoredCodebook;
pub use error::{Halt, ReadError, StorageError};
pub use query_memory::{Charge, QueryId, QueryMemory, Reservation};
pub use reader::{Cancel, Reader};
pub(crate) use reader::{Part, RowAddress};
pub(crate) use resources::CacheKey;
pub use resources::{Resources, Settings};
pub use shard::{Mark, Shard, Stats};
pub(crate) use source::side::{AnySideIndex, DROPPED, MergeInput, SideIndex, SideKey, SideKind};
pub(crate) use source::{Source, SourceId};
pub use store::checkpoint::{Checkpoint, CheckpointFile, Restore};
pub use store::file::{TRAILER_PROBE_BYTES, Trailer};
pub use store::is_replica_file;
pub use view::View;

/// Whether this process was told to have `bug`: see `docs/testing.md`.
#[cfg(feature = "planted-bugs")]
fn planted(bug: &str) -> bool {
    const { assert!(cfg!(debug_assertions), "a release must not have planted bugs") };
    static CHOSEN: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    CHOSEN.get_or_init(|| std::env::var("LOCKSTEP_PLANTED_BUG").unwrap_or_default()) == bug
}
