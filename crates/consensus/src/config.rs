//! What a host is told when it opens, and the ids that it deals in.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use lockstep_model::NodeId;
use serde::{Deserialize, Serialize};

use crate::MemoryLogs;

/// A cluster. Nodes with different ids refuse each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ClusterId(pub u64);

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// PEM files for mutual TLS between peers. A certificate must name the host of its node's peer address.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authority that signed every peer's certificate.
    pub authority: PathBuf,
}

/// Where the Raft log is kept.
#[derive(Clone, Debug, Default)]
pub enum LogBackend {
    /// In `raft-engine`, on the operating system's files whatever the `Env` has.
    #[default]
    Files,
    /// For simulation.
    Memory(MemoryLogs),
}

#[derive(Clone, Debug)]
pub struct Config {
    pub node: NodeId,
    /// A directory for the host alone: the log, and checkpoints while they arrive. It must be on the same
    /// file system as the machines' files.
    pub dir: PathBuf,
    pub log: LogBackend,
    /// How often each peer is pinged. One ping stands for the heartbeats of all groups.
    pub heartbeat: Duration,
    /// How long a leader that is silent, but whose connection is open, keeps its followers.
    pub election_timeout: Duration,
    /// How long a peer may be silent before it counts as down and calls to it fail.
    pub peer_timeout: Duration,
    /// Entries kept before a machine's durable mark, so that a slow follower needs no checkpoint.
    pub log_slack_entries: u64,
    /// Past this size the log drops its slack, and asks the machines that pin its oldest files to flush.
    pub log_bytes: u64,
    /// Recent entries held in memory, over all groups.
    pub log_cache_bytes: usize,
    /// Proposals that have not been applied yet, over all groups. Past it they wait a little, and are then refused.
    pub proposal_bytes: usize,
    /// Caps the rate at which this node sends checkpoints, over all groups.
    pub checkpoint_bytes_per_second: Option<u64>,
}

impl Config {
    pub fn new(node: NodeId, dir: impl Into<PathBuf>) -> Self {
        Self {
            node,
            dir: dir.into(),
            log: LogBackend::Files,
            heartbeat: Duration::from_millis(100),
            election_timeout: Duration::from_millis(1000),
            peer_timeout: Duration::from_millis(1500),
            log_slack_entries: 10_000,
            log_bytes: 256 << 20,
            log_cache_bytes: 32 << 20,
            proposal_bytes: 256 << 20,
            checkpoint_bytes_per_second: None,
        }
    }

    /// Silence is counted in heartbeats that this node lived through, so its own stall blames no peer.
    pub(crate) fn ticks(&self, timeout: Duration) -> u32 {
        timeout.div_duration_f64(self.heartbeat).ceil() as u32
    }
}
