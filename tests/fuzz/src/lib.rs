//! What any bytes must do in each parser and decoder. `mutations` tries seeded inputs as a plain test, and the
//! binary lets libFuzzer search for more.

mod forge;
#[cfg(test)]
mod mutations;
mod sample;
mod targets;
// The node keeps it private, and linking the node would triple the build.
#[allow(dead_code)]
#[path = "../../../crates/node/src/coordinator/token.rs"]
mod token;

pub use targets::{CHECKS, Check};
