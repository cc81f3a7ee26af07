//! How nodes with empty data directories found a cluster.
//!
//! Founders greet each other until all have answered. Each then derives the same cluster id and the same
//! first catalog from the same set of node ids, so founding needs no agreement of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use lockstep_consensus::{CallError, ClusterId, Mark};
use lockstep_model::{Error, NodeId, Result, codec, quoted};
use tokio::time::{Instant, sleep};
use xxhash_rust::xxh3::xxh3_64;

use super::admission::{REMINDER, RETRY_PAUSE};
use super::greeting::Greeting;
use crate::Node;
use crate::catalog::{Catalog, Member, addresses_of};
use crate::identity::Identity;
use crate::node::blocking;

impl Node {
    pub(super) async fn meet_founders(&self, peers: &[String]) -> Result<()> {
        let mut reminder = Instant::now() + REMINDER;
        loop {
            let answers = join_all(peers.iter().map(|address| self.hello(address))).await;
            if let Some(member) = answers.iter().flatten().find(|greeting| greeting.founders.contains_key(&self.id())) {
                return self.found(member.founders.clone()).await;
            }
            if answers.iter().flatten().any(|greeting| greeting.cluster.is_some()) {
                return self.join(peers, true).await;
            }
            match answers.into_iter().collect::<Result<Vec<Greeting>, CallError>>() {
                Ok(greetings) => return self.found(self.founders_among(greetings)?).await,
                Err(error) if Instant::now() >= reminder => {
                    tracing::warn!(%error, "a new cluster is waiting for all of --peers to answer");
                    reminder += REMINDER;
                }
                Err(_) => {}
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    fn founders_among(&self, greetings: Vec<Greeting>) -> Result<BTreeMap<NodeId, Member>> {
        let (mut founders, peers) = (BTreeMap::<NodeId, Member>::new(), self.listed_peers());
        for Greeting { node, member, peers: theirs, .. } in greetings {
            let name = quoted(&member.name);
            if theirs != peers {
                return Err(Error::invalid_argument(format!("node {name} was started with other --peers")));
            }
            if founders.iter().any(|(&id, other)| id != node && other.name == member.name) {
                return Err(Error::invalid_argument(format!(
                    "two of --peers are named {name}; give each its own --name"
                )));
            }
            founders.insert(node, member);
        }
        if !founders.contains_key(&self.id()) {
            let own = &self.inner.address;
            return Err(Error::invalid_argument(format!("--peers must include this node's own address, {own}")));
        }
        Ok(founders)
    }

    pub(super) async fn found(&self, founders: BTreeMap<NodeId, Member>) -> Result<()> {
        let voters: Vec<NodeId> = founders.keys().copied().collect();
        let cluster = ClusterId(xxh3_64(&codec::encode(&voters)));
        let (machine, catalog) = (self.inner.catalog.clone(), Arc::new(Catalog::founded_by(founders.clone())));
        blocking(move || machine.store(catalog, Mark::seeded(&voters))).await?;
        tracing::info!(%cluster, nodes = founders.len(), "founding a cluster");
        let addresses = addresses_of(&founders);
        self.store_identity(Identity { cluster: Some(cluster), founders, addresses, ..self.identity() }).await
    }
}
