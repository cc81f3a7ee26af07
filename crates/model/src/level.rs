//! The feature level, which lets builds of different releases share a cluster.
//!
//! A build can work at its own level and at every lower one. A cluster works at one level, which the catalog holds
//! and which rises once every member's build has a higher one. Nothing that an older build would refuse or read
//! otherwise is made below the level that brought it: no entry, grammar, peer message or file.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FeatureLevel(pub u32);

impl FeatureLevel {
    /// The first release, which knows nothing of levels. Whatever names no level has this one.
    pub const FIRST: Self = Self(1);
    /// Replicas have incarnations, an unstated `replicas` follows the cluster, and nodes share their events.
    pub const SECOND: Self = Self(2);
    /// This build's.
    pub const NEWEST: Self = Self::SECOND;

    /// Refuses `what`, which needs the level `needed`, if this one is lower.
    pub fn allow(self, needed: Self, what: &str) -> Result<()> {
        if self < needed {
            let cause =
                format!("{what} needs feature level {needed}, and the cluster is at {self}; upgrade every node");
            return Err(Error::invalid_argument(cause));
        }
        Ok(())
    }

    /// For serde: the first level is left out, so that the bytes are those that the first release wrote.
    pub fn is_first(&self) -> bool {
        *self == Self::FIRST
    }
}

impl Default for FeatureLevel {
    fn default() -> Self {
        Self::FIRST
    }
}

impl std::fmt::Display for FeatureLevel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
