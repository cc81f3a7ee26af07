//! Many Raft groups on one log store and one transport.
//!
//! A node opens one [`Host`], tells it where its peers are, and starts a [`Group`] for each replica that
//! it holds, each with a [`StateMachine`]. The host also carries the node's own calls to its peers. It takes time,
//! randomness, threads and files from an `Env`, and reaches its peers through a [`Network`], so the same code runs
//! under simulation.
//!
//! # How the protocol works here
//!
//! `openraft` replicates the log, counts votes and changes membership. This crate decides when those happen, and
//! supplies storage and transport. A node may hold hundreds of groups, so an idle one runs no timer and sends nothing.
//!
//! **Members.** Raft is safe only if a member never forgets its vote or its log. So a member is a node and an
//! incarnation (`ReplicaId`), and a replica that is destroyed must come back under a new incarnation, which the owner
//! chooses. A log stores its incarnation for life. Each request names the incarnation that it is for, and any other
//! answers as if the group did not run there.
//!
//! **Writes.** The leader appends a proposal and sends it on while it writes it. One thread syncs whatever all groups
//! have queued, as one batch. An entry is committed once it is on a majority's disks; each replica then applies it to
//! its machine, and the leader replies with the result.
//!
//! **Elections.** Each node pings each peer, and the ping carries a claim for every group that the node leads there.
//! A follower gives up on its leader when the claims stop, when they say that it reaches no majority, or at once when
//! its node cannot be dialled. It asks for pre-votes, which a replica with a live leader refuses, and campaigns only if
//! a majority grants them. A leader hands over by holding back proposals until its successor has caught up, and then
//! asking it to campaign.
//!
//! **Reads** use ReadIndex, on any replica. The leader takes its commit index, and hears from a majority that none has
//! voted for a later leader. The replica then waits until it has applied that index.
//!
//! **Compaction.** A machine makes its own state durable when it likes, along with a [`Mark`] of its place in the log.
//! The log is purged up to that mark and no further. A member that needs purged entries pulls the files of a
//! [`Checkpoint`] from the leader. A damaged machine is repaired in the same way from any peer, and keeps its log.
//!
//! **Membership.** A new member joins as a learner, and is made a voter once it has caught up. A change takes one
//! entry if every old majority meets every new one, and joint consensus if not.
//!
//! # What it leaves out
//!
//! - Leases. No clock bears on safety, so every read costs a round trip unless the group has one voter.
//! - Retries. A proposal that fails as [`ProposeError::Unknown`] may yet apply, and nothing here detects a repeat.
//! - Placement. The owner chooses members and incarnations, and destroys the replicas that were removed.
//! - Repair of the log. A node whose log is lost or damaged must come back as another node.
//! - Peers that lie.
//!
//! `raft/mod.rs` lists where this crate departs from `openraft`'s documentation, and why each departure is safe.
//!
//! # Modules
//!
//! | module | its job |
//! |---|---|
//! | `host` | one node's groups, log store and peers |
//! | `group` | one replica: proposals, reads, elections, membership, and how much log it keeps |
//! | `raft` | `openraft`'s types and settings, its network and state machine, and our wire format |
//! | `log` | every group's log and vote, with group commit, on `raft-engine` or in memory |
//! | `transport` | calls between nodes, multiplexed on a few connections of a [`Network`] |
//! | `service` | answers peers' requests |
//! | `ticker` | pings, and the other periodic work |
//! | `checkpoint` | copies a machine's files from one node to another |
//! | `recovery` | reads a stopped node's log |
//! | `machine`, `config`, `error` | what the owner supplies, and what it is told |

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
pub use group::{Group, Leadership, OpenRead, ProposeReply, Start, Status};
pub use host::{Call, Handler, Host, Incoming};
pub use lockstep_model::GroupId;
pub use log::MemoryLogs;
pub use machine::{Checkpoint, Entry, EntryKind, MachineError, Mark, StateMachine};
pub use recovery::{LogSummary, OfflineLog};
pub use transport::{Accepted, Acceptor, Admit, GrpcNetwork, Hello, Lane, Network, PROTOCOL_VERSION, Packets};

/// Whether this process was told to have `bug`: see `docs/testing.md`.
#[cfg(feature = "planted-bugs")]
pub fn planted(bug: &str) -> bool {
    const { assert!(cfg!(debug_assertions), "a release must not have planted bugs") };
    static CHOSEN: std::sync::OnceLock<Option<String>> = std::sync::OnceLock::new();
    CHOSEN.get_or_init(|| std::env::var("LOCKSTEP_PLANTED_BUG").ok()).as_deref() == Some(bug)
}
