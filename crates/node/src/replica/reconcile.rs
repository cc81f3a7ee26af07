//! Makes this node match the catalog: its peers' addresses, a supervisor for each replica, and no stray files.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lockstep_consensus::GroupId;
use lockstep_model::{NodeId, Result};
use tokio::time::{sleep, timeout};

use super::{Slot, supervise};
use crate::Node;
use crate::catalog::{CATALOG_GROUP, Catalog, Change, Phase, addresses_of};
use crate::identity::Identity;
use crate::node::blocking;

const RECHECK: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) async fn run(node: Node) {
    tokio::join!(follow(&node), sweep(&node));
}

async fn follow(node: &Node) {
    let mut changes = node.inner.catalog.changes();
    let Identity { mut addresses, admitted_at, .. } = node.identity();
    loop {
        let catalog = node.catalog();
        if catalog.members.contains_key(&node.id()) {
            update_addresses(node, &mut addresses, addresses_of(&catalog.members)).await;
            node.inner.leader_hints.prune(&catalog);
            start_supervisors(node, &catalog);
        } else if catalog.index > admitted_at {
            return node.fail(node.removed());
        }
        timeout(RECHECK, changes.changed()).await.ok();
    }
}

/// Passes on changes only, so that an address that a peer gave in a greeting lasts until the catalog has it.
async fn update_addresses(node: &Node, known: &mut BTreeMap<NodeId, String>, now: BTreeMap<NodeId, String>) {
    if *known == now {
        return;
    }
    known.keys().filter(|peer| !now.contains_key(peer)).for_each(|&peer| node.host().forget(peer));
    for (&peer, address) in now.iter().filter(|&(peer, address)| known.get(peer) != Some(address)) {
        node.host().set_address(peer, address);
    }
    known.clone_from(&now);
    if let Err(error) = node.store_identity(Identity { addresses: now, ..node.identity() }).await {
        tracing::warn!(%error, "cannot record the members' addresses");
    }
}

fn start_supervisors(node: &Node, catalog: &Catalog) {
    let mut slots = node.inner.replicas.slots.write();
    for record in catalog.tables.values().filter(|record| !matches!(record.phase, Phase::Restoring { .. })) {
        for (shard, placement) in record.placements().filter(|(_, placement)| placement.is_held_by(node.id())) {
            slots.entry((record.table.id, shard)).or_insert_with(|| {
                node.spawn(supervise::run(node.clone(), record.table.id, shard, placement.group));
                Slot::Changing
            });
        }
    }
}

/// Clears away what a crash of this node left: replicas that are no longer its own, and restores that it led.
async fn sweep(node: &Node) {
    loop {
        if let Err(error) = sweep_once(node).await {
            tracing::debug!(%error, "leftovers stay for now");
        }
        sleep(SWEEP_INTERVAL).await;
    }
}

async fn sweep_once(node: &Node) -> Result<()> {
    let catalog = node.catalog();
    for record in catalog.tables.values().filter(|record| record.phase == Phase::Restoring { by: node.id() }) {
        if !node.inner.restores.lock().contains(&record.token_salt) {
            node.commit(Change::AbortRestore(record.table.id)).await?;
        }
    }
    let dir = node.dir().clone();
    let mut strays: BTreeSet<GroupId> = blocking(move || Ok(dir.stored_shards())).await?.into_iter().collect();
    strays.extend(node.host().stored_groups());
    strays.remove(&CATALOG_GROUP);
    for record in node.catalog().tables.values() {
        for (shard, placement) in record.placements() {
            if placement.is_held_by(node.id()) {
                strays.remove(&placement.group);
            } else if strays.remove(&placement.group) {
                // The catalog may yet put it here again, so only a supervisor may delete it.
                node.inner.replicas.slots.write().entry((record.table.id, shard)).or_insert_with(|| {
                    node.spawn(supervise::run(node.clone(), record.table.id, shard, placement.group));
                    Slot::Changing
                });
            }
        }
    }
    if strays.is_empty() {
        return Ok(());
    }
    let catalog = node.refresh_catalog().await?;
    let supervised = node.inner.replicas.slots.read().keys().any(|(table, _)| !catalog.tables.contains_key(table));
    if !supervised {
        for placement in catalog.tables.values().flat_map(|record| &record.shards) {
            strays.remove(&placement.group);
        }
        for group in strays {
            supervise::delete(node, group).await?;
        }
    }
    Ok(())
}
