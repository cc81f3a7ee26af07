//! All that is not a user's read or write: what operators ask for, and the loops that keep the cluster in shape.
//!
//! | module | its job |
//! |---|---|
//! | `inference` | chooses the types of JSON indexes |
//! | `training` | gives vector indexes their codebooks |
//! | `splitting` | splits shards, and records their sizes |
//! | `tables` | creates, changes, clones, describes and drops tables, aliases and named snapshots |
//! | `backup` | backups and restores |
//! | `cleanup` | ends the work of requests whose node died |
//! | `cluster` | how a node gets in, where replicas go, and how the whole is doing |

pub mod backup;
pub mod cleanup;
pub mod cluster;
pub mod inference;
pub mod splitting;
pub mod tables;
pub mod training;
