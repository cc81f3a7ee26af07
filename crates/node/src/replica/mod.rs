//! The replicas that this node holds: each is a shard's storage joined to its Raft group.
//!
//! | module | its job |
//! |---|---|
//! | `clock` | the time that a leader stamps on entries |
//! | `machine` | a shard as a Raft state machine |
//! | `running` | one replica that is running |
//! | `notices` | which nodes say that they are short of something |
//! | `disk`, `back_pressure` | hold writes back from replicas that lack disk space, or memory |
//! | `registry` | all the replicas here, and what others may ask of them |
//! | `offspring` | makes the files of a split's children, and of clones |
//! | `members` | changes a Raft group's members |
//! | `lead` | what a shard's leader owes it: schema, ticks, moves, its split |
//! | `expiry` | a leader deletes the rows whose time has passed |
//! | `supervise` | one replica's life: open, run, repair, delete |
//! | `reconcile` | starts a supervisor for each replica that the catalog puts here |
//! | `maintenance` | the threads that flush, compact and scrub |
//! | `leases`, `reads` | answers the steps of reads |

mod back_pressure;
mod clock;
mod disk;
mod expiry;
mod lead;
mod leases;
mod machine;
pub mod maintenance;
pub mod members;
mod notices;
mod offspring;
mod reads;
pub mod reconcile;
mod registry;
mod running;
mod supervise;

pub use self::machine::seeded_mark;
pub use self::reads::{OpenReader, ReadService, SchemaPublisher, UNANNOUNCED_BYTES};
pub use self::registry::{Replicas, Slot};
pub use self::running::Replica;
