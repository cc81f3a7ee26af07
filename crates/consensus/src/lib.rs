//! Many Raft groups on one log store and one transport.
//!
//! A node opens one [`Host`], tells it where its peers are, and starts a [`Group`] for each replica that
//! it holds, each with a [`StateMachine`]. The host also carries the node's own calls to its peers.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod checkpoint;
mod config;
mod error;
mod group;
mod host;
mod log;
mod machine;
mod raft;
mod recovery;
mod service;
mod ticker;
mod transport;

pub use config::{ClusterId, Config, LogBackend, TlsFiles};
pub use error::{CallError, Error, ProposeError};
pub use group::{Group, Leadership, ProposeReply, Start, Status};
pub use host::{Call, Handler, Host, Incoming};
pub use lockstep_model::GroupId;
pub use log::MemoryLogs;
pub use machine::{Checkpoint, Entry, MachineError, Mark, StateMachine};
pub use recovery::{LogSummary, OfflineLog};
pub use transport::{Accepted, Acceptor, GrpcNetwork, Hello, Lane, Network, PROTOCOL_VERSION, Packets};

/// Whether this process was told to have `bug`: see `docs/testing.md`.
#[cfg(feature = "planted-bugs")]
pub fn planted(bug: &str) -> bool {
    const { assert!(cfg!(debug_assertions), "a release must not have planted bugs") };
    static CHOSEN: std::sync::OnceLock<Option<String>> = std::sync::OnceLock::new();
    CHOSEN.get_or_init(|| std::env::var("LOCKSTEP_PLANTED_BUG").ok()).as_deref() == Some(bug)
}
