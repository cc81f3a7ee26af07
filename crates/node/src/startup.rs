//! Opens a node's identity, its log and its peer port, or starts the node over if one of the first two is damaged.
//!
//! Such a node may have lost a vote, so it can only come back under a new id, and be rebuilt from its peers.
//!
//! Invariant: its files go only after a peer has shown that the catalog and every shard have a majority without them.

use std::path::PathBuf;
use std::sync::Arc;

use lockstep_consensus::{CallError, GrpcNetwork, Host, Network};
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Code, Error, NodeId, Result};
use tokio::time::{Instant, sleep};

use crate::NodeConfig;
use crate::catalog::{CATALOG_GROUP, CatalogMachine, Member, addresses_of};
use crate::cluster::admission::{Admitted, RETRY_PAUSE};
use crate::cluster::greeting::Knock;
use crate::data_dir::DataDir;
use crate::identity::Identity;
use crate::node::blocking;

pub(crate) struct Opened {
    pub identity: Identity,
    pub host: Host,
    /// Where peers reach this node.
    pub address: String,
}

enum Unopened {
    Damaged(Error),
    Failed(Error),
}

pub(crate) async fn open(config: &NodeConfig, dir: &Arc<DataDir>) -> Result<Opened> {
    let damage = match open_as_it_is(config, dir).await {
        Ok(opened) => return Ok(opened),
        Err(Unopened::Failed(error)) => return Err(error),
        Err(Unopened::Damaged(damage)) => damage,
    };
    tracing::error!(%damage, "this node may have lost a vote, and asks its peers to rebuild it");
    let identity = take_a_new_id(config, dir)
        .await
        .map_err(|why| Error::internal(format!("{damage}; the node cannot be rebuilt from its peers: {why}")))?;
    let replaced = dir.clone();
    blocking(move || replaced.store_identity(&Identity { has_leftovers: true, ..identity })).await?;
    metrics::counter!("lockstep_replica_repairs_total").increment(1);
    Ok(open_as_it_is(config, dir).await?)
}

async fn open_as_it_is(config: &NodeConfig, dir: &Arc<DataDir>) -> Result<Opened, Unopened> {
    let (prepared, name) = (dir.clone(), config.name.clone());
    let identity = match blocking(move || prepared.prepare(&name)).await {
        Err(damage) if dir.has_lost_its_identity() => return Err(Unopened::Damaged(damage)),
        identity => identity.map_err(Unopened::Failed)?,
    };
    let (host, address) = open_host(config, identity.node, dir.log()).await?;
    if identity.cluster.is_some() && !host.stored_groups().contains(&CATALOG_GROUP) && has_had_a_log(dir, &identity) {
        host.shutdown().await;
        return Err(Unopened::Damaged(Error::internal(format!("the log in {} is missing", dir.log().display()))));
    }
    identity.cluster.into_iter().for_each(|cluster| host.set_cluster(cluster));
    Ok(Opened { identity, host, address })
}

async fn open_host(config: &NodeConfig, node: NodeId, log: PathBuf) -> Result<(Host, String), Unopened> {
    let network = GrpcNetwork::bind(config.peer_listen, config.peer_tls.as_ref()).await;
    let network = network.map_err(|error| Unopened::Failed(error.into()))?;
    let bound = network.address();
    let mut consensus = lockstep_consensus::Config::new(node, log);
    consensus.log_slack_entries = config.log_slack_entries.unwrap_or(consensus.log_slack_entries);
    consensus.checkpoint_bytes_per_second = Some(config.move_bytes_per_second).filter(|&rate| rate > 0);
    match Host::open(consensus, lockstep_env::Env::real(), Arc::new(network)).await {
        Ok(host) => Ok((host, config.peer_advertise.clone().unwrap_or(bound))),
        Err(damage @ lockstep_consensus::Error::Damaged(_)) => Err(Unopened::Damaged(damage.into())),
        Err(error) => Err(Unopened::Failed(error.into())),
    }
}

/// A founder stores its first catalog before it has a log, and any other member has neither at first.
fn has_had_a_log(dir: &Arc<DataDir>, identity: &Identity) -> bool {
    match CatalogMachine::stored_in(dir) {
        Ok(catalog) => catalog.index > 0,
        Err(_) => !identity.founders.is_empty() || dir.catalog().exists(),
    }
}

/// Has the cluster put a new member in the place of this one. Nothing that the node stores is changed.
async fn take_a_new_id(config: &NodeConfig, dir: &Arc<DataDir>) -> Result<Identity> {
    // The command line is not asked: after a forced recovery it names the cluster that this node has left.
    let (addresses, recovery) = match dir.identity() {
        Ok(Some(identity)) => (identity.addresses, identity.recovery),
        _ => (addresses_of(&CatalogMachine::stored_in(dir)?.members), None),
    };
    let (identity, scratch) = (Identity { recovery, ..Identity::draw(&config.name) }, dir.scratch()?);
    let (host, address) = open_host(config, identity.node, scratch.path().to_owned()).await?;
    let peers: Vec<String> = addresses.into_values().filter(|peer| *peer != address).collect();
    let member = Member { name: config.name.clone(), address, zone: config.zone.clone(), draining: false };
    let admitted = ask_in_turn(&host, &peers, &Knock::StartOver { node: identity.node, member }).await;
    host.shutdown().await;
    Ok(admitted?.grant(identity))
}

async fn ask_in_turn(host: &Host, peers: &[String], knock: &Knock) -> Result<Admitted> {
    let deadline = Instant::now() + PATIENCE;
    for address in peers.iter().cycle() {
        let why = match knock.send::<Result<Admitted>>(host, address, PATIENCE / 3).await {
            Ok(Err(error)) if error.code == Code::Unavailable => error,
            Ok(answer) => return answer,
            Err(CallError::Refused(why)) => return Err(Error::invalid_argument(why)),
            Err(error) => Error::unavailable(error.to_string()),
        };
        if Instant::now() >= deadline {
            return Err(why);
        }
        sleep(RETRY_PAUSE).await;
    }
    Err(Error::unavailable("it has none"))
}

impl From<Unopened> for Error {
    fn from((Unopened::Damaged(error) | Unopened::Failed(error)): Unopened) -> Self {
        error
    }
}
