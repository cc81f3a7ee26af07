//! Ranked search over the sources of one shard.

pub mod text;
pub mod vector;
