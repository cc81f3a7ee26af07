//! One member of a Lockstep cluster: it holds replicas, and coordinates any request.
//!
//! The `catalog` says what should exist. Everything else is level-triggered: loops in `replica` and
//! `cluster` compare the catalog with what does exist and close the gap, so work that a crash interrupts
//! resumes without a record of its progress. A request only does the same work sooner, and waits for it.

mod backup;
mod catalog;
mod cluster;
mod config;
mod coordinator;
mod data_dir;
mod disk;
mod files;
mod identity;
mod node;
mod peer;
mod propose;
mod recover;
mod replica;
mod sealed;
mod startup;
mod tables;
mod training;

pub use config::{Bootstrap, NodeConfig, TraceHooks};
pub use coordinator::Scan;
pub use lockstep_consensus::TlsFiles;
pub use node::Node;
pub use recover::{Recovery, RecoveryPlan, ShardLoss, ShardRecovery, recover};
