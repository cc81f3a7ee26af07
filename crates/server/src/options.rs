//! The flags of `lockstep serve`, and the rule that nothing listens beyond loopback unguarded.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use lockstep_model::{Error, Result};
use lockstep_node::{Bootstrap, MemoryBudget, NodeConfig, TlsFiles};
use sysinfo::{ProcessesToUpdate, System};

/// The Raft libraries warn at every retry to a peer that is down.
const DEFAULT_LOG: &str = "warn,lockstep=info,openraft=off,raft_engine=error";

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug, Args)]
pub struct ServeOptions {
    /// Where this node keeps its data
    #[arg(long, env = "LOCKSTEP_DATA_DIR", value_name = "DIR", default_value = "lockstep-data")]
    data_dir: PathBuf,
    /// The address for clients: gRPC and HTTP
    #[arg(long, env = "LOCKSTEP_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7400", value_parser = resolve)]
    pub(crate) listen: SocketAddr,
    /// This node's name in its cluster
    #[arg(long, env = "LOCKSTEP_NAME", default_value = "n1")]
    pub(crate) name: String,
    /// Where backups go: file:///path or s3://bucket/prefix
    #[arg(long, env = "LOCKSTEP_BACKUP_URL", value_name = "URL", hide_env_values = true)]
    backup_url: Option<String>,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    pub(crate) security: SecurityOptions,
    #[command(flatten)]
    pub(crate) resources: ResourceOptions,
    #[command(flatten)]
    pub(crate) logs: LogOptions,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Cluster")]
struct ClusterOptions {
    /// The address for other nodes
    #[arg(long, env = "LOCKSTEP_PEER_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7401")]
    #[arg(value_parser = resolve)]
    peer_listen: SocketAddr,
    /// The host:port at which other nodes reach this one [default: --peer-listen]
    #[arg(long, env = "LOCKSTEP_PEER_ADVERTISE", value_name = "ADDR")]
    peer_advertise: Option<String>,
    /// The advertised peer addresses of a new cluster, this node's included
    #[arg(long, env = "LOCKSTEP_PEERS", value_name = "ADDR,ADDR", value_delimiter = ',', conflicts_with = "join")]
    peers: Vec<String>,
    /// A member's peer address, to join its cluster
    #[arg(long, env = "LOCKSTEP_JOIN", value_name = "ADDR")]
    join: Option<String>,
    /// With an empty data directory, take the place of the member that has this name
    #[arg(long, env = "LOCKSTEP_REPLACE", value_parser = BoolishValueParser::new())]
    replace: bool,
    /// This node's zone; a shard's replicas are spread over zones
    #[arg(long, env = "LOCKSTEP_ZONE")]
    zone: Option<String>,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Security")]
pub(crate) struct SecurityOptions {
    /// Require bearer tokens from this file, one a line: TOKEN read|write|admin [TABLE,TABLE]
    #[arg(long, env = "LOCKSTEP_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Serve clients over TLS with this PEM certificate chain
    #[arg(long, env = "LOCKSTEP_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM key of --tls-cert
    #[arg(long, env = "LOCKSTEP_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Use mutual TLS between nodes, with this PEM certificate for the advertised host
    #[arg(long, env = "LOCKSTEP_PEER_TLS_CERT", value_name = "FILE", requires_all = ["peer_tls_key", "peer_tls_ca"])]
    peer_tls_cert: Option<PathBuf>,
    /// The PEM key of --peer-tls-cert
    #[arg(long, env = "LOCKSTEP_PEER_TLS_KEY", value_name = "FILE", requires = "peer_tls_cert")]
    peer_tls_key: Option<PathBuf>,
    /// The PEM authority that signed every node's peer certificate
    #[arg(long, env = "LOCKSTEP_PEER_TLS_CA", value_name = "FILE", requires = "peer_tls_cert")]
    peer_tls_ca: Option<PathBuf>,
    /// Further host names by which HTTP clients may address this node
    #[arg(long, env = "LOCKSTEP_ALLOWED_HOSTS", value_name = "HOST,HOST", value_delimiter = ',')]
    pub allowed_hosts: Vec<String>,
    /// Listen beyond loopback without authentication
    #[arg(long, env = "LOCKSTEP_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Resources")]
pub(crate) struct ResourceOptions {
    /// The memory that memtables, caches, proposals, requests and queries share [default: half of the container's or the machine's]
    #[arg(long, env = "LOCKSTEP_MEMORY_BYTES", value_name = "BYTES", value_parser = memory_size)]
    memory_bytes: Option<u64>,
    /// Requests served at once, and as many that wait for changes; more are refused as overloaded
    #[arg(long, env = "LOCKSTEP_MAX_REQUESTS", value_name = "N", default_value_t = 512)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub max_requests: u32,
    /// Bytes of requests held at once, and a quarter of those of replies; more are refused as overloaded [default: a sixteenth of --memory-bytes, at most 128MiB]
    #[arg(long, env = "LOCKSTEP_MAX_INFLIGHT_BYTES", value_name = "BYTES", value_parser = size)]
    max_inflight_bytes: Option<u64>,
    /// Client connections open at once, up to half of the limit on open files; more wait to be accepted
    #[arg(long, env = "LOCKSTEP_MAX_CONNECTIONS", value_name = "N", default_value_t = 4096)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub max_connections: u32,
    /// The memory that all memtables share [default: a quarter of --memory-bytes, at most 256MiB]
    #[arg(long, env = "LOCKSTEP_MEMTABLE_BYTES", value_name = "BYTES", value_parser = size)]
    memtable_bytes: Option<u64>,
    /// Refuse writes that add data when less than this is free [default: a tenth of the disk, at most 512MiB]
    #[arg(long, env = "LOCKSTEP_DISK_RESERVE_BYTES", value_name = "BYTES", value_parser = size)]
    disk_reserve_bytes: Option<u64>,
    /// Flushed entries that each log keeps; a replica that is further behind copies files [default: 10000]
    #[arg(long, env = "LOCKSTEP_LOG_SLACK_ENTRIES", value_name = "N")]
    log_slack_entries: Option<u64>,
    /// The rate at which this node sends replicas to others [default: 64MiB]
    #[arg(long, env = "LOCKSTEP_MOVE_BYTES_PER_SECOND", value_name = "BYTES", value_parser = size)]
    move_bytes_per_second: Option<u64>,
    /// The rate at which stored files are reread in search of damage; 0 turns that off [default: 8MiB]
    #[arg(long, env = "LOCKSTEP_SCRUB_BYTES_PER_SECOND", value_name = "BYTES", value_parser = size)]
    scrub_bytes_per_second: Option<u64>,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Logs")]
pub(crate) struct LogOptions {
    /// What to log to standard error: a level, or target=level pairs
    #[arg(long, env = "LOCKSTEP_LOG", value_name = "FILTER", default_value = DEFAULT_LOG)]
    pub log: String,
    /// One line of text, or one JSON object, for each event
    #[arg(long, env = "LOCKSTEP_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Log reads and writes that take at least this long
    #[arg(long, env = "LOCKSTEP_SLOW_QUERY_MS", value_name = "MS", default_value_t = 1000)]
    pub slow_query_ms: u64,
}

impl ServeOptions {
    pub(crate) fn check_exposure(&self) -> Result<()> {
        let SecurityOptions { token_file, peer_tls_cert, insecure, .. } = &self.security;
        let ports = [
            ("--listen", self.listen, token_file, "--token-file"),
            (
                "--peer-listen",
                self.cluster.peer_listen,
                peer_tls_cert,
                "--peer-tls-cert, --peer-tls-key and --peer-tls-ca",
            ),
        ];
        for (flag, address, _, remedy) in ports.iter().filter(|port| !is_loopback(port.1) && port.2.is_none()) {
            if !insecure {
                return Err(Error::invalid_argument(format!(
                    "{flag} {address} is beyond loopback and has no authentication; give {remedy}, or --insecure"
                )));
            }
            tracing::warn!("{flag} {address} has no authentication: whoever reaches it controls the cluster");
        }
        if token_file.is_some() && self.security.tls_cert.is_none() && !is_loopback(self.listen) {
            tracing::warn!("tokens reach {} unencrypted; give --tls-cert, or put a TLS proxy in front", self.listen);
        }
        Ok(())
    }

    /// Refuses a peer certificate with which this node could not call the others, or answer them.
    pub(crate) fn check_peer_certificate(&self) -> Result<()> {
        let files = self.security.peer_tls_cert.as_deref().zip(self.security.peer_tls_ca.as_deref());
        files.map_or(Ok(()), |(certificate, authority)| crate::tls::check_purposes(certificate, authority))
    }

    fn memory_budget(&self) -> MemoryBudget {
        let ResourceOptions { memory_bytes, memtable_bytes, max_inflight_bytes, .. } = self.resources;
        // The other half is for merges, the allocator's slack and the pages of mapped files.
        let total = memory_bytes.or_else(|| Some(memory_limit()? / 2));
        let total = total.map_or(MemoryBudget::AMPLE_BYTES, |bytes| bytes as usize);
        let [memtables, requests] = [memtable_bytes, max_inflight_bytes].map(|bytes| bytes.map(|bytes| bytes as usize));
        MemoryBudget::divide(total, memtables, requests)
    }

    pub(crate) fn node_config(&self) -> NodeConfig {
        let Self { cluster, security, resources, .. } = self.clone();
        let defaults = NodeConfig::new(&self.name, &self.data_dir, cluster.peer_listen);
        let peer_tls = match (security.peer_tls_cert, security.peer_tls_key, security.peer_tls_ca) {
            (Some(certificate), Some(key), Some(authority)) => Some(TlsFiles { certificate, key, authority }),
            _ => None,
        };
        let bootstrap = match cluster.join {
            Some(member) => Bootstrap::Join(member),
            None if cluster.peers.is_empty() => Bootstrap::Alone,
            None => Bootstrap::Peers(cluster.peers.iter().map(|peer| peer.trim().to_owned()).collect()),
        };
        NodeConfig {
            peer_advertise: cluster.peer_advertise,
            peer_tls,
            bootstrap,
            replace: cluster.replace,
            zone: cluster.zone,
            backup_url: self.backup_url.clone(),
            memory: self.memory_budget(),
            disk_reserve_bytes: resources.disk_reserve_bytes,
            log_slack_entries: resources.log_slack_entries,
            move_bytes_per_second: resources.move_bytes_per_second.unwrap_or(defaults.move_bytes_per_second),
            scrub_bytes_per_second: resources.scrub_bytes_per_second.unwrap_or(defaults.scrub_bytes_per_second),
            ..defaults
        }
    }
}

pub(crate) fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Prefers IPv4, since `localhost` also names `::1` and the clients' default is `127.0.0.1`.
fn resolve(address: &str) -> Result<SocketAddr, String> {
    let found = address.to_socket_addrs().map_err(|error| format!("{error}; expected host:port"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the host has no address".to_owned())
}

/// That of this process's control group, or else the machine's.
fn memory_limit() -> Option<u64> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes(ProcessesToUpdate::Some(&[own]), false);
    let group = system.process(own).and_then(|process| process.cgroup_limits());
    Some(group.map_or(system.total_memory(), |limits| limits.total_memory)).filter(|&bytes| bytes > 0)
}

fn memory_size(text: &str) -> Result<u64, String> {
    Some(size(text)?).filter(|&bytes| bytes >= 64 << 20).ok_or_else(|| "a node needs at least 64MiB".to_owned())
}

/// Reads a flag's number of bytes.
pub fn size(text: &str) -> Result<u64, String> {
    let units = [("KiB", 10), ("MiB", 20), ("GiB", 30), ("TiB", 40), ("", 0)];
    let bytes =
        units.iter().find_map(|(unit, bits)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(1 << bits));
    bytes.ok_or_else(|| "expected a number of bytes, or one such as 512KiB, 64MiB or 2GiB".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units() {
        assert_eq!((size("7"), size("2KiB"), size("3GiB")), (Ok(7), Ok(2048), Ok(3 << 30)));
        assert!(["", "MiB", "1MB", "-1", "99999999999TiB"].iter().all(|text| size(text).is_err()));
    }
}
