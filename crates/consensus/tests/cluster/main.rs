//! Hosts on real sockets, each on a runtime of its own, so that one can be killed or frozen.

mod calls;
mod chaos;
mod harness;
mod incarnations;
mod leaders;
mod long_entries;
mod replicas;
mod simulated;
