//! Answers the nodes that are not members yet, or have a new address: it greets them, and admits them to the catalog.

use std::sync::Arc;

use lockstep_catalog::{Catalog, Change, Member, addresses_of};
use lockstep_model::{Error, EventKind, FeatureLevel, NodeId, Result, codec, quoted};

use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::{Admitted, Greeting, JoinRequest, Peers};

pub struct Admission {
    pub process: Arc<Process>,
    pub peers: Arc<Peers>,
    pub metadata: Arc<Metadata>,
}

impl Admission {
    pub async fn answer(&self, request: JoinRequest, same_cluster: bool) -> Vec<u8> {
        match request {
            JoinRequest::Hello { node, address } => codec::encode(&self.greet(node, &address, same_cluster)),
            JoinRequest::Join { node, member, replace, only_as_replacement } => {
                codec::encode(&self.join(node, member, replace, only_as_replacement).await)
            }
            JoinRequest::StartOver { node, member } => codec::encode(&self.start_over(node, member).await),
        }
    }

    fn greet(&self, caller: NodeId, address: &str, same_cluster: bool) -> Greeting {
        let (identity, catalog) = (self.metadata.identity(), self.metadata.catalog());
        let knows_caller = catalog.members.contains_key(&caller);
        if same_cluster && knows_caller {
            self.peers.host.set_address(caller, address);
        }
        Greeting {
            node: identity.node,
            member: self.peers.own.clone(),
            peers: self.process.config.bootstrap.founders().iter().cloned().collect(),
            cluster: identity.cluster,
            founders: identity.founders,
            founding_level: identity.founding_level,
            build_level: FeatureLevel::NEWEST,
            catalog_index: catalog.index,
            knows_caller,
        }
    }

    async fn join(&self, node: NodeId, member: Member, replace: bool, only_as_replacement: bool) -> Result<Admitted> {
        let catalog = self.metadata.refresh().await?;
        if only_as_replacement && catalog.node_named(&member.name).is_err() {
            let name = quoted(&member.name);
            let message = format!("--peers names a cluster that exists and has no node {name}; use --join");
            return Err(Error::invalid_argument(message));
        }
        self.admit(&catalog, node, member, replace).await
    }

    async fn start_over(&self, node: NodeId, member: Member) -> Result<Admitted> {
        let catalog = self.metadata.refresh().await?;
        catalog.check_rebuild(&member, |peer| self.peers.is_up(peer))?;
        self.admit(&catalog, node, member, true).await
    }

    async fn admit(&self, catalog: &Catalog, node: NodeId, member: Member, replace: bool) -> Result<Admitted> {
        if let Some((&id, old)) = catalog.members.iter().find(|(_, old)| replace && old.name == member.name)
            && id != node
            && old.address != member.address
            && self.peers.is_up(id)
        {
            let (name, address) = (quoted(&old.name), &old.address);
            let message = format!("node {name} is running at {address}; stop it before it is replaced");
            return Err(Error::already_exists(message));
        }
        let (is_new, name) = (!catalog.members.contains_key(&node), quoted(&member.name));
        let catalog = self.metadata.commit(Change::Admit { node, member, replace }).await?;
        if is_new {
            self.process.record(EventKind::Membership, format!("node {name} has joined"));
        }
        let cluster = self.metadata.identity().cluster;
        let cluster = cluster.ok_or_else(|| Error::unavailable("this node has no cluster yet"))?;
        Ok(Admitted { cluster, catalog_index: catalog.index, addresses: addresses_of(&catalog.members) })
    }
}
