//! Tests of the shard as a whole.

mod files;
mod fixture;

pub use fixture::Fixture;
