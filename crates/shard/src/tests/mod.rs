//! Tests of the shard as a whole.

mod crash;
mod damage;
mod fixture;
mod history;
mod layout;
mod leaks;
mod model;
mod offspring;
mod random;
mod reads;
mod small_writes;
mod writes;

pub use fixture::{Fixture, INCOMING};
