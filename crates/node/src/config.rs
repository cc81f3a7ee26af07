//! What a node is told when it starts.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use lockstep_consensus::{MemoryLogs, Network, TlsFiles};
use lockstep_env::Env;
use object_store::ObjectStore;

use crate::budget::MemoryBudget;

/// How a node with an empty data directory finds its cluster. A node that has one only greets these addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Bootstrap {
    /// It founds a cluster of one.
    #[default]
    Alone,
    /// It founds a cluster with the nodes at these peer addresses, its own included.
    Peers(Vec<String>),
    /// It asks the member at this peer address to admit it.
    Join(String),
}

impl Bootstrap {
    /// The addresses in `--peers`.
    pub(crate) fn founders(&self) -> &[String] {
        if let Self::Peers(peers) = self { peers } else { &[] }
    }

    pub(crate) fn addresses(&self) -> &[String] {
        if let Self::Join(address) = self { std::slice::from_ref(address) } else { self.founders() }
    }
}

/// Carries a trace across calls to peers, whatever library records it.
#[derive(Clone, Copy, Debug)]
pub struct TraceHooks {
    /// The W3C `traceparent` of the current span, if it is being recorded.
    pub current: fn() -> Option<String>,
    /// Makes a span, not yet entered, the child of a `traceparent`.
    pub adopt: fn(&tracing::Span, &str),
}

#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub name: String,
    pub data_dir: PathBuf,
    pub peer_listen: SocketAddr,
    /// The `host:port` at which peers reach this node; by default, the address that it listens on.
    pub peer_advertise: Option<String>,
    pub peer_tls: Option<TlsFiles>,
    pub bootstrap: Bootstrap,
    /// Lets a node with an empty data directory take the place of the member that has its name.
    pub replace: bool,
    /// A shard's replicas are spread over as many zones as there are.
    pub zone: Option<String>,
    /// `file:///path` or `s3://bucket/prefix`.
    pub backup_url: Option<String>,
    pub memory: MemoryBudget,
    /// Writes that add data are refused when the disk has less than this free. By default it is a tenth of
    /// the disk, and at most 512 MiB.
    pub disk_reserve_bytes: Option<u64>,
    /// How many flushed entries each log keeps, so that a replica which is behind needs no copy of the files.
    pub log_slack_entries: Option<u64>,
    /// Caps the rate at which this node sends replicas to others.
    pub move_bytes_per_second: u64,
    /// Caps the rate at which stored files are reread in search of damage; 0 turns that off.
    pub scrub_bytes_per_second: u64,
    pub trace_hooks: Option<TraceHooks>,
}

impl NodeConfig {
    /// A cluster of one, with every default.
    pub fn new(name: impl Into<String>, data_dir: impl Into<PathBuf>, peer_listen: SocketAddr) -> Self {
        Self {
            name: name.into(),
            data_dir: data_dir.into(),
            peer_listen,
            peer_advertise: None,
            peer_tls: None,
            bootstrap: Bootstrap::Alone,
            replace: false,
            zone: None,
            backup_url: None,
            memory: MemoryBudget::default(),
            disk_reserve_bytes: None,
            log_slack_entries: None,
            move_bytes_per_second: 64 << 20,
            scrub_bytes_per_second: 8 << 20,
            trace_hooks: None,
        }
    }
}

/// What a simulation gives a node in place of a machine, a peer port, log files and a backup store.
#[derive(Clone)]
pub struct Simulated {
    pub env: Env,
    pub network: Arc<dyn Network>,
    pub logs: MemoryLogs,
    pub backups: Arc<dyn ObjectStore>,
}
