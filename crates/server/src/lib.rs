//! Lockstep's front ends: gRPC and HTTP/JSON on one port.
//!
//! A request goes one way, whatever its protocol. `listener` accepts its connection. `gate` finds its
//! `operation`, checks who sent it, reads its body within the bounds of `admission`, and measures it. `grpc`
//! or `http` decodes it and hands it to `call`, which applies the token's table limits and asks the node.

// Proving that a request's future is `Send` goes through every layer down to Raft.
#![recursion_limit = "256"]

mod admission;
mod call;
mod coalesce;
mod console;
mod gate;
mod grpc;
mod http;
mod listener;
mod operation;
mod options;
mod process;
mod repoll;
mod telemetry;
mod tls;
mod tokens;
mod waiting;

pub use lockstep_node::{Recovery, RecoveryPlan, ShardLoss, ShardRecovery, recover};
pub use options::{ServeOptions, size};
pub use process::serve;
