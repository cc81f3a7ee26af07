//! How nodes with empty data directories found a cluster.
//!
//! Founders greet each other until all have answered. Each then derives the same cluster id and the same
//! first catalog from the same set of node ids, so founding needs no agreement of its own.
//! The cluster begins at the highest feature level that every founder has.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_catalog::{Catalog, Member, addresses_of};
use lockstep_consensus::ClusterId;
use lockstep_model::{Error, FeatureLevel, NodeId, Result, codec, quoted};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::env::Identity;
use crate::metadata::Metadata;
use crate::peers::{Greeting, Peers};

/// `greetings` has one from each of `addresses`, which are this node's `--peers`.
pub fn founders_among(peers: &Peers, addresses: &[String], greetings: &[Greeting]) -> Result<BTreeMap<NodeId, Member>> {
    let (mut founders, addresses) = (BTreeMap::<NodeId, Member>::new(), BTreeSet::from_iter(addresses.to_vec()));
    for Greeting { node, member, peers: theirs, .. } in greetings {
        let name = quoted(&member.name);
        if *theirs != addresses {
            return Err(Error::invalid_argument(format!("node {name} was started with other --peers")));
        }
        if founders.iter().any(|(id, other)| id != node && other.name == member.name) {
            return Err(Error::invalid_argument(format!("two of --peers are named {name}; give each its own --name")));
        }
        founders.insert(*node, member.clone());
    }
    if !founders.contains_key(&peers.own_id()) {
        let own = &peers.own.address;
        return Err(Error::invalid_argument(format!("--peers must include this node's own address, {own}")));
    }
    Ok(founders)
}

pub async fn found(metadata: &Metadata, founders: BTreeMap<NodeId, Member>, level: FeatureLevel) -> Result<()> {
    // A founder that changes its build meanwhile may show two others different levels. They must not take their
    // catalogs for the same, so the level is part of the id. At the first level the seed is 0, as in the first release.
    let seed = u64::from(level.0.saturating_sub(FeatureLevel::FIRST.0));
    let cluster = ClusterId(xxh3_64_with_seed(&codec::encode(&Vec::from_iter(founders.keys())), seed));
    metadata.found(Catalog::founded_by(founders.clone(), level)).await?;
    tracing::info!(%cluster, nodes = founders.len(), "founding a cluster");
    let (cluster, addresses) = (Some(cluster), addresses_of(&founders));
    metadata
        .update_identity(move |identity| Identity {
            cluster,
            founders,
            founding_level: level,
            level,
            addresses,
            ..identity
        })
        .await
}
