//! One member of a Lockstep cluster. It holds replicas of some shards, and coordinates any request.
//!
//! # How a node works
//!
//! The *catalog* says what should exist: members, tables, and which nodes hold each shard. One Raft group replicates
//! it, and every node has a copy, which may lag. Each shard is a Raft group of its own.
//!
//! A request is planned against the local copy. A write becomes one log entry for each shard that it touches, and goes
//! to that shard's leader. A read goes to any replica, which first catches up with its leader. Both carry the schema
//! version that they were planned for. A shard with another version refuses them, so a stale catalog costs a retry and
//! never a wrong answer.
//!
//! Everything else is done by loops that compare the catalog with what exists and close the gap: they start and delete
//! replicas, carry a schema into each shard's log, move replicas and train codebooks. Work that a crash interrupts
//! therefore resumes with no record of its progress. An operator's request only does the same work sooner, and waits.
//!
//! This crate knows nothing of gRPC, HTTP or tokens, which are `lockstep-server`'s. The catalog's rules are in
//! `lockstep-catalog`, Raft is in `lockstep-consensus`, and rows are in `lockstep-shard`.
//!
//! # Layers
//!
//! Each layer owns its state, and uses only those above it in this table. `tests/layers.rs` holds that.
//!
//! | layer | owns |
//! |---|---|
//! | `budget` | how a node's memory is divided |
//! | `config` | what a node is told when it starts |
//! | `env` | this process: its tasks, its state of health and its data directory |
//! | `peers` | typed calls to other nodes, the calling side only |
//! | `metadata` | this node's identity and its copy of the catalog: read, refresh, commit |
//! | `replica` | the replicas here: supervising, leading, disk space, and serving reads |
//! | `routing` | getting an entry to a shard's leader |
//! | `coordinator` | users' reads and writes |
//! | `control` | tables, membership, moves, backups and training |
//! | `startup`, `recover` | opening a data directory; making a new cluster of one that has lost its majority |
//! | `node` | construction, the dispatch of peers' calls, and the public face |

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod budget;
mod config;
mod control;
mod coordinator;
mod env;
mod metadata;
mod node;
mod peers;
mod recover;
mod replica;
mod routing;
mod startup;

pub use budget::{MemoryBudget, REPLY_ALLOWANCE};
pub use config::{Bootstrap, NodeConfig, Simulated, TraceHooks};
pub use coordinator::Scan;
pub use lockstep_consensus::TlsFiles;
pub use node::Node;
pub use recover::{Recovery, RecoveryPlan, ShardLoss, ShardRecovery, recover};
