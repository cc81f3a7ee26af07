//! How this node gets into its cluster: as one of its founders, or admitted by a change to the catalog.
//!
//! Invariant: a node id that has lost its log never votes again, because the id is lost with the log.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use lockstep_consensus::CallError;
use lockstep_env::Env;
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Error, FeatureLevel, Result};

use super::founding::{found, founders_among};
use crate::config::Bootstrap;
use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::{Greeting, JoinRequest, Peers};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How often a node that is still waiting says why.
const REMINDER: Duration = Duration::from_secs(10);

pub struct Joiner<'a> {
    pub env: &'a Env,
    pub process: &'a Process,
    pub peers: &'a Peers,
    pub metadata: &'a Metadata,
}

impl Joiner<'_> {
    /// Gets this node into its cluster, if it is in none yet, and connects it to the members.
    pub async fn enter_cluster(&self) -> Result<()> {
        let (bootstrap, host) = (&self.process.config.bootstrap, &self.peers.host);
        if self.metadata.identity().cluster.is_none() {
            match bootstrap {
                Bootstrap::Alone => {
                    found(self.metadata, BTreeMap::from([(host.node(), self.peers.own.clone())]), FeatureLevel::NEWEST)
                        .await?
                }
                Bootstrap::Peers(addresses) => self.meet_founders(addresses).await?,
                Bootstrap::Join(_) => self.join(bootstrap.addresses(), false).await?,
            }
        }
        let identity = self.metadata.identity();
        identity.cluster.into_iter().for_each(|cluster| host.set_cluster(cluster));
        identity.addresses.iter().for_each(|(&node, address)| host.set_address(node, address));
        if let Bootstrap::Join(address) = bootstrap
            && identity.recovery.is_none()
            && let Err(CallError::Refused(why)) = self.peers.greet(address).await
        {
            return Err(Error::invalid_argument(format!("--join {address} refuses this node: {why}")));
        }
        Ok(())
    }

    async fn meet_founders(&self, addresses: &[String]) -> Result<()> {
        let (mut reminder, here) = (self.env.now() + REMINDER, self.peers.own_id());
        loop {
            let answers = join_all(addresses.iter().map(|address| self.peers.greet(address))).await;
            if let Some(founder) = answers.iter().flatten().find(|greeting| greeting.founders.contains_key(&here)) {
                return found(self.metadata, founder.founders.clone(), founder.founding_level).await;
            }
            if answers.iter().flatten().any(|greeting| greeting.cluster.is_some()) {
                return self.join(addresses, true).await;
            }
            match answers.into_iter().collect::<Result<Vec<Greeting>, CallError>>() {
                Ok(greetings) => {
                    let level = greetings.iter().map(|greeting| greeting.build_level).min().unwrap_or_default();
                    return found(self.metadata, founders_among(self.peers, addresses, &greetings)?, level).await;
                }
                Err(error) if self.env.now() >= reminder => {
                    tracing::warn!(%error, "a new cluster is waiting for all of --peers to answer");
                    reminder += REMINDER;
                }
                Err(_) => {}
            }
            self.env.sleep(RETRY_PAUSE).await;
        }
    }

    async fn join(&self, through: &[String], only_as_replacement: bool) -> Result<()> {
        let (node, member, replace) = (self.peers.own_id(), self.peers.own.clone(), self.process.config.replace);
        let request = JoinRequest::Join { node, member, replace, only_as_replacement };
        let mut reminder = self.env.now() + REMINDER;
        let remind = |address: &str, why: &Error| {
            if self.env.now() >= reminder {
                tracing::warn!(address, %why, "waiting to join the cluster");
                reminder += REMINDER;
            }
            true
        };
        let admitted = self.peers.request_admission(through, &request, 2 * PATIENCE, remind).await;
        let admitted = admitted.ok_or_else(|| Error::invalid_argument("--join must name another node"))??;
        tracing::info!(cluster = %admitted.cluster, "joined a cluster");
        self.metadata.update_identity(|identity| admitted.grant(identity)).await
    }
}
