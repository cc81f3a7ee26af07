//! The cluster's membership: how a node gets in, where replicas go, and how the whole is doing.

pub(crate) mod admission;
mod founding;
pub(crate) mod gauges;
pub(crate) mod greeting;
pub(crate) mod health;
pub(crate) mod plan;
mod status;
pub(crate) mod steward;
pub(crate) mod voters;
