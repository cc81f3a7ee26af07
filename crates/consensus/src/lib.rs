//! Many Raft groups on one log store and one transport.
//!
//! A node opens one [`Host`], tells it where its peers are, and starts a [`Group`] for each replica that
//! it holds, each with a [`StateMachine`]. The host also carries the node's own calls to its peers.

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

pub use config::{ClusterId, Config, TlsFiles};
pub use error::{CallError, Error, ProposeError};
pub use group::{Applied, Group, Leadership, Start, Status};
pub use host::{Call, Handler, Host, Incoming};
pub use lockstep_model::GroupId;
pub use machine::{Checkpoint, Entry, MachineError, Mark, StateMachine};
pub use recovery::{LogSummary, OfflineLog};
pub use transport::PROTOCOL_VERSION;

/// Whether this process was told to have `bug`: see `docs/testing.md`.
#[cfg(feature = "planted-bugs")]
fn planted(bug: &str) -> bool {
    const { assert!(cfg!(debug_assertions), "a release must not have planted bugs") };
    std::env::var_os("LOCKSTEP_PLANTED_BUG").is_some_and(|chosen| chosen == bug)
}
