//! The cluster's membership: how a node gets in, where replicas go, and how the whole is doing.

mod admission;
mod founding;
pub mod gauges;
mod health;
mod joining;
mod rebalancer;
mod status;

pub use self::admission::Admission;
pub use self::health::Health;
pub use self::joining::Joiner;
pub use self::rebalancer::Rebalancer;
pub use self::status::ClusterAdmin;
