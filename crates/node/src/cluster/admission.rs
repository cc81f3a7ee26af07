//! How a node gets into its cluster. All but its founders are admitted by a change to the catalog.
//!
//! Invariant: a node id that has lost its log never votes again, because the id is lost with the log.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_consensus::{CallError, ClusterId, Group, Start};
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Code, Error, NodeId, Result, quoted};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::greeting::Knock;
use crate::catalog::{CATALOG_GROUP, Change, Member, Placement, addresses_of};
use crate::identity::Identity;
use crate::{Bootstrap, Node};

pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How often a node that is still waiting says why.
pub(super) const REMINDER: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub(crate) struct Admitted {
    cluster: ClusterId,
    catalog_index: u64,
    addresses: BTreeMap<NodeId, String>,
}

impl Admitted {
    pub fn grant(self, to: Identity) -> Identity {
        Identity { cluster: Some(self.cluster), admitted_at: self.catalog_index, addresses: self.addresses, ..to }
    }
}

impl Node {
    /// Gets this node into its cluster, if it is in none yet, and starts its replica of the catalog.
    pub(crate) async fn enter_cluster(&self) -> Result<Group> {
        if self.identity().cluster.is_none() {
            match &self.config().bootstrap {
                Bootstrap::Alone => self.found(BTreeMap::from([(self.id(), self.as_member())])).await?,
                Bootstrap::Peers(peers) => self.meet_founders(peers).await?,
                Bootstrap::Join(address) => self.join(std::slice::from_ref(address), false).await?,
            }
        }
        let identity = self.identity();
        identity.cluster.into_iter().for_each(|cluster| self.host().set_cluster(cluster));
        identity.addresses.iter().for_each(|(&node, address)| self.host().set_address(node, address));
        if let Bootstrap::Join(address) = &self.config().bootstrap
            && identity.recovery.is_none()
            && let Err(CallError::Refused(why)) = self.hello(address).await
        {
            return Err(Error::invalid_argument(format!("--join {address} refuses this node: {why}")));
        }
        self.load_catalog(&identity).await?;
        let voters: Vec<NodeId> = identity.founders.keys().copied().collect();
        let start = voters.first().copied().map_or(Start::Join, |leader| Start::Found { voters, leader });
        Ok(self.host().start_group(CATALOG_GROUP, Default::default(), start, self.inner.catalog.clone()).await?)
    }

    pub(super) async fn admit(
        &self,
        node: NodeId,
        member: Member,
        replace: bool,
        only_as_replacement: bool,
    ) -> Result<Admitted> {
        let catalog = self.refresh_catalog().await?;
        let name = quoted(&member.name);
        match catalog.members.iter().find(|(_, old)| old.name == member.name) {
            None if only_as_replacement => {
                let message = format!("--peers names a cluster that exists and has no node {name}; use --join");
                return Err(Error::invalid_argument(message));
            }
            Some((&id, old)) if replace && id != node && old.address != member.address && self.is_up(id) => {
                let message = format!("node {name} is running at {}; stop it before it is replaced", old.address);
                return Err(Error::already_exists(message));
            }
            _ => {}
        }
        let catalog = self.commit(Change::Admit { node, member, replace }).await?;
        let cluster = self.identity().cluster.ok_or_else(|| Error::unavailable("this node has no cluster yet"))?;
        Ok(Admitted { cluster, catalog_index: catalog.index, addresses: addresses_of(&catalog.members) })
    }

    /// No operator has asked for this replacement, so it must cost no shard its majority.
    pub(super) async fn admit_again(&self, node: NodeId, member: Member) -> Result<Admitted> {
        let catalog = self.refresh_catalog().await?;
        let is_its_place = |old: &Member| old.name == member.name && old.address == member.address && !old.draining;
        let Some((&old, _)) = catalog.members.iter().find(|(_, old)| is_its_place(old)) else {
            let (name, address) = (quoted(&member.name), &member.address);
            return Err(Error::invalid_argument(format!("the cluster keeps no node {name} at {address}")));
        };
        let stays = |&&other: &&NodeId| other != old && catalog.members.contains_key(&other) && self.is_up(other);
        let has_majority = |voters: &[NodeId]| voters.iter().filter(stays).count() > voters.len() / 2;
        // While nodes are coming in, only the shard's own log tells which of them vote.
        let needs_it = |placement: &Placement| {
            let is_safe =
                placement.incoming.is_empty() && has_majority(&placement.nodes) && has_majority(&placement.goal);
            placement.is_held_by(old) && !is_safe
        };
        if let Some(record) = catalog.live_tables().find(|record| record.shards.iter().any(needs_it)) {
            let table = quoted(&record.table.name);
            return Err(Error::unavailable(format!(
                "a shard of table {table} is moving, or has no majority without it"
            )));
        }
        self.admit(node, member, true, true).await
    }

    pub(super) async fn join(&self, through: &[String], only_as_replacement: bool) -> Result<()> {
        let (node, member, replace) = (self.id(), self.as_member(), self.config().replace);
        let knock = Knock::Join { node, member, replace, only_as_replacement };
        let others: Vec<&String> = through.iter().filter(|&address| *address != self.inner.address).collect();
        let mut reminder = Instant::now() + REMINDER;
        for address in others.into_iter().cycle() {
            let why = match knock.send::<Result<Admitted>>(self.host(), address, 2 * PATIENCE).await {
                Ok(Ok(admitted)) => {
                    tracing::info!(cluster = %admitted.cluster, "joined a cluster");
                    return self.store_identity(admitted.grant(self.identity())).await;
                }
                Ok(Err(error)) if error.code != Code::Unavailable => return Err(error),
                Err(CallError::Refused(why)) => return Err(Error::invalid_argument(why).at(address)),
                Ok(Err(error)) => error.to_string(),
                Err(error) => error.to_string(),
            };
            if Instant::now() >= reminder {
                tracing::warn!(address, why, "waiting to join the cluster");
                reminder += REMINDER;
            }
            sleep(RETRY_PAUSE).await;
        }
        Err(Error::invalid_argument("--join must name another node"))
    }
}
