//! Makes this node match the catalog: its peers' addresses, a supervisor for each replica, and no stray files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use lockstep_catalog::{CATALOG_GROUP, Phase, addresses_of};
use lockstep_model::{FeatureLevel, GroupId, NodeId, Result};

use super::registry::Replicas;
use super::supervise;
use crate::env::{Identity, blocking};

const RECHECK: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(replicas: Arc<Replicas>) {
    tokio::join!(follow(&replicas), sweep(&replicas));
}

async fn follow(replicas: &Arc<Replicas>) {
    let Replicas { env, process, peers, metadata, .. } = &**replicas;
    let (mut changes, here) = (metadata.changes(), peers.own_id());
    let Identity { mut addresses, admitted_at, .. } = metadata.identity();
    loop {
        let catalog = metadata.catalog();
        if catalog.members.contains_key(&here) {
            peers.learn_names(&catalog.members);
            update_addresses(replicas, &mut addresses, addresses_of(&catalog.members)).await;
            update_level(replicas, catalog.level).await;
            for record in catalog.tables.values().filter(|record| !matches!(record.phase, Phase::Restoring { .. })) {
                for (shard, placement) in record.groups().filter(|(_, placement)| placement.is_held_by(here)) {
                    supervise::ensure(replicas, record.table.id, shard, placement.group);
                }
            }
        } else if catalog.index > admitted_at {
            return process.fail_as_removed();
        }
        env.timeout(RECHECK, changes.changed()).await.ok();
    }
}

/// Passes on changes only, so that an address that a peer gave in a greeting lasts until the catalog has it.
async fn update_addresses(replicas: &Replicas, known: &mut BTreeMap<NodeId, String>, now: BTreeMap<NodeId, String>) {
    if *known == now {
        return;
    }
    let host = &replicas.peers.host;
    known.keys().filter(|peer| !now.contains_key(peer)).for_each(|&peer| host.forget(peer));
    for (&peer, address) in now.iter().filter(|&(peer, address)| known.get(peer) != Some(address)) {
        host.set_address(peer, address);
    }
    known.clone_from(&now);
    if let Err(error) = replicas.metadata.update_identity(|identity| Identity { addresses: now, ..identity }).await {
        tracing::warn!(%error, "cannot record the members' addresses");
    }
}

async fn update_level(replicas: &Replicas, level: FeatureLevel) {
    if replicas.metadata.identity().level < level
        && let Err(error) = replicas.metadata.update_identity(move |identity| Identity { level, ..identity }).await
    {
        tracing::warn!(%error, "cannot record the cluster's feature level");
    }
}

/// Clears away the replicas that stopped being this node's while it was down.
async fn sweep(replicas: &Arc<Replicas>) {
    loop {
        if let Err(error) = sweep_once(replicas).await {
            tracing::debug!(%error, "leftovers stay for now");
        }
        replicas.env.sleep(SWEEP_INTERVAL).await;
    }
}

async fn sweep_once(replicas: &Arc<Replicas>) -> Result<()> {
    let Replicas { env, process, peers, metadata, slots, .. } = &**replicas;
    let dir = process.dir.clone();
    let mut strays: BTreeSet<GroupId> = blocking(env, move || Ok(dir.stored_shards())).await?.into_iter().collect();
    strays.extend(peers.host.stored_groups());
    strays.remove(&CATALOG_GROUP);
    for record in metadata.catalog().tables.values() {
        for (shard, placement) in record.groups() {
            // The catalog may yet put it here again, so only a supervisor may delete it.
            if strays.remove(&placement.group) && !placement.is_held_by(peers.own_id()) {
                supervise::ensure(replicas, record.table.id, shard, placement.group);
            }
        }
    }
    if strays.is_empty() {
        return Ok(());
    }
    let catalog = metadata.refresh().await?;
    let supervised = slots.read().keys().any(|&(table, shard)| catalog.placement(table, shard).is_none());
    if !supervised {
        for (_, placement) in catalog.tables.values().flat_map(|record| record.groups()) {
            strays.remove(&placement.group);
        }
        for group in strays {
            supervise::delete(replicas, group).await?;
        }
    }
    Ok(())
}
