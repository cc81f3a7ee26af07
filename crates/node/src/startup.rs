//! Opens a node's identity, its log and its peer port, or starts the node over if one of the first two is damaged.
//!
//! Such a node may have lost a vote, so it can only come back under a new id, and be rebuilt from its peers.
//!
//! Invariant: its files go only after a peer has shown that the catalog and every shard have a majority without them.

use std::path::PathBuf;
use std::sync::Arc;

use lockstep_catalog::{CATALOG_GROUP, addresses_of};
use lockstep_consensus::{GrpcNetwork, Host, LogBackend, Network};
use lockstep_env::Env;
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Error, NodeId, Result};

use crate::config::{NodeConfig, Simulated};
use crate::env::{DataDir, Identity, blocking};
use crate::metadata::CatalogMachine;
use crate::peers::{JoinRequest, Peers};

pub struct Startup<'a> {
    pub env: &'a Env,
    pub config: &'a NodeConfig,
    pub dir: &'a Arc<DataDir>,
    pub simulated: Option<&'a Simulated>,
}

pub struct Started {
    pub identity: Identity,
    pub peers: Peers,
    /// The damage for which the node has started over under a new id.
    pub rebuilt_for: Option<Error>,
}

enum OpenError {
    Damaged(Error),
    Failed(Error),
}

impl Startup<'_> {
    pub async fn open(&self) -> Result<Started> {
        let damage = match self.open_as_it_is().await {
            Ok((identity, peers)) => return Ok(Started { identity, peers, rebuilt_for: None }),
            Err(OpenError::Failed(error)) => return Err(error),
            Err(OpenError::Damaged(damage)) => damage,
        };
        tracing::error!(%damage, "this node may have lost a vote, and asks its peers to rebuild it");
        let refused = |why| Error::internal(format!("{damage}; the node cannot be rebuilt from its peers: {why}"));
        let (identity, dir) = (self.take_a_new_id().await.map_err(refused)?, self.dir.clone());
        blocking(self.env, move || dir.store_identity(&Identity { has_leftovers: true, ..identity })).await?;
        metrics::counter!("lockstep_replica_repairs_total").increment(1);
        let (identity, peers) = self.open_as_it_is().await?;
        Ok(Started { identity, peers, rebuilt_for: Some(damage) })
    }

    async fn open_as_it_is(&self) -> Result<(Identity, Peers), OpenError> {
        let (dir, name) = (self.dir.clone(), self.config.name.clone());
        let identity = match blocking(self.env, move || dir.prepare(&name)).await {
            Err(damage) if self.dir.has_lost_its_identity() => return Err(OpenError::Damaged(damage)),
            identity => identity.map_err(OpenError::Failed)?,
        };
        let peers = self.open_host(identity.node, self.dir.log()).await?;
        let has_log = peers.host.stored_groups().contains(&CATALOG_GROUP);
        if identity.cluster.is_some() && !has_log && self.has_had_a_log(&identity) {
            peers.host.shutdown().await;
            let log = self.dir.log();
            return Err(OpenError::Damaged(Error::internal(format!("the log in {} is missing", log.display()))));
        }
        identity.cluster.into_iter().for_each(|cluster| peers.host.set_cluster(cluster));
        Ok((identity, peers))
    }

    async fn open_host(&self, node: NodeId, log: PathBuf) -> Result<Peers, OpenError> {
        let config = self.config;
        let mut consensus = lockstep_consensus::Config::new(node, log);
        consensus.log_slack_entries = config.log_slack_entries.unwrap_or(consensus.log_slack_entries);
        (consensus.log_cache_bytes, consensus.proposal_bytes) = (config.memory.log_cache, config.memory.proposals);
        consensus.checkpoint_bytes_per_second = Some(config.move_bytes_per_second).filter(|&rate| rate > 0);
        let network: Arc<dyn Network> = match self.simulated {
            Some(simulated) => {
                consensus.log = LogBackend::Memory(simulated.logs.clone());
                simulated.network.clone()
            }
            None => Arc::new(GrpcNetwork::bind(config.peer_listen, config.peer_tls.as_ref()).await?),
        };
        let address = config.peer_advertise.clone().unwrap_or_else(|| network.address());
        // So that no request can hold up a ping, a vote or an append.
        let raft = self.env.with_own_threads("lockstep-raft", self.env.cores().div_ceil(2));
        let raft =
            raft.map_err(|error| OpenError::Failed(Error::internal(format!("cannot start threads: {error}"))))?;
        let host = Host::open(consensus, raft, network).await?;
        Ok(Peers::new(self.env.clone(), host, config, address))
    }

    /// A founder stores its first catalog before it has a log, and any other member has neither at first.
    fn has_had_a_log(&self, identity: &Identity) -> bool {
        match CatalogMachine::stored_in(self.dir) {
            Ok(catalog) => catalog.index > 0,
            Err(_) => !identity.founders.is_empty() || self.dir.files().exists(&self.dir.catalog()),
        }
    }

    /// Has the cluster put a new member in the place of this one. Nothing that the node stores is changed.
    async fn take_a_new_id(&self) -> Result<Identity> {
        // The command line is not asked: after a forced recovery it names the cluster that this node has left.
        let (addresses, recovery) = match self.dir.identity() {
            Ok(Some(identity)) => (identity.addresses, identity.recovery),
            _ => (addresses_of(&CatalogMachine::stored_in(self.dir)?.members), None),
        };
        let (identity, scratch) =
            (Identity { recovery, ..Identity::draw(self.env, &self.config.name) }, self.dir.scratch()?);
        let peers = self.open_host(identity.node, scratch.path().to_owned()).await?;
        let request = JoinRequest::StartOver { node: identity.node, member: peers.own.clone() };
        let (addresses, deadline) = (Vec::from_iter(addresses.into_values()), self.env.now() + PATIENCE);
        let goes_on = |_: &str, _: &Error| self.env.now() < deadline;
        let admitted = peers.request_admission(&addresses, &request, PATIENCE / 3, goes_on).await;
        peers.host.shutdown().await;
        Ok(admitted.ok_or_else(|| Error::unavailable("it has none"))??.grant(identity))
    }
}

impl From<lockstep_consensus::Error> for OpenError {
    fn from(error: lockstep_consensus::Error) -> Self {
        match error {
            lockstep_consensus::Error::Damaged(_) => Self::Damaged(error.into()),
            _ => Self::Failed(error.into()),
        }
    }
}

impl From<OpenError> for Error {
    fn from((OpenError::Damaged(error) | OpenError::Failed(error)): OpenError) -> Self {
        error
    }
}
