//! The demo and the Rust client, against real `lockstep serve` processes. One binary, so that it links once.

mod changes;
mod cluster;
mod demo;
mod failover;
mod notes;
mod reads;
