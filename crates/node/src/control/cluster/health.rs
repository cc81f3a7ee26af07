//! Watches this node's own condition: its readiness, and its record in the catalog.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use lockstep_catalog::{Catalog, Change, Member, has_majority};
use lockstep_consensus::CallError;
use lockstep_env::Env;

use crate::env::{Identity, Process};
use crate::metadata::Metadata;
use crate::peers::Peers;
use crate::replica::Replicas;

const ROUND: Duration = Duration::from_secs(1);
const ROUND_WHILE_UNREADY: Duration = Duration::from_millis(25);
/// A node that cannot read the catalog for this long is not ready.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Health {
    pub env: Env,
    pub process: Arc<Process>,
    pub peers: Arc<Peers>,
    pub metadata: Arc<Metadata>,
    pub replicas: Arc<Replicas>,
}

impl Health {
    pub async fn run(self) {
        tokio::join!(self.watch_readiness(), self.stay_in_touch(), self.announce_while_leading());
    }

    async fn watch_readiness(&self) {
        // A replica that starts later, for a new table or a move, does not take the node out of service.
        let mut caught_up = false;
        loop {
            let catalog = self.metadata.refresh_within(PROBE_TIMEOUT).await;
            caught_up = caught_up || catalog.as_ref().is_some_and(|catalog| self.has_caught_up(catalog));
            let ready = caught_up && catalog.is_some();
            if self.process.set_ready(ready) {
                let state = if ready { "ready" } else { "not ready: the catalog has no majority" };
                tracing::info!(node = self.process.name(), "{state}");
            }
            self.env.sleep(if ready { ROUND } else { ROUND_WHILE_UNREADY }).await;
        }
    }

    /// A replica that is set aside, or whose group has no majority, is not waited for: the node's others can serve.
    fn has_caught_up(&self, catalog: &Catalog) -> bool {
        let here = self.peers.own_id();
        catalog.members.contains_key(&here)
            && catalog.live_tables().all(|record| {
                record.placements().filter(|(_, placement)| placement.nodes.contains(&here)).all(
                    |(shard, placement)| {
                        self.replicas.get(record.table.id, shard).is_some_and(|replica| replica.has_caught_up())
                            || self.replicas.outage(record.table.id, shard).is_some()
                            || !has_majority(&placement.nodes, |peer| self.peers.is_up(peer))
                    },
                )
            })
    }

    /// Greets the members while something suggests that an address has changed, and records this node's own.
    async fn stay_in_touch(&self) {
        let (node, Member { address, zone, .. }) = (self.peers.own_id(), &self.peers.own);
        loop {
            let recorded = self.metadata.catalog().members.get(&node).cloned();
            let moved = recorded.is_some_and(|recorded| recorded.address != *address || recorded.zone != *zone);
            if (moved || !self.process.is_ready()) && !self.greet_members().await {
                return self.process.fail_as_removed();
            }
            let relocate = || Change::Relocate { node, address: address.clone(), zone: zone.clone() };
            if moved && let Err(error) = self.metadata.commit(relocate()).await {
                tracing::warn!(%error, "cannot record this node's address yet");
            }
            self.env.sleep(ROUND).await;
        }
    }

    /// A member that was away when this node joined has no address for it. Checkpoints are fetched, not sent, so if
    /// that member needs one from this node, it could never learn the address from the catalog.
    async fn announce_while_leading(&self) {
        loop {
            if self.metadata.led_group().is_some() {
                self.peers.announce_address(self.metadata.catalog().members.keys().copied()).await;
            }
            self.env.sleep(ROUND).await;
        }
    }

    /// Tells every node that this one knows of where it is, and learns where they are.
    /// False if one of them shows that this node was removed.
    async fn greet_members(&self) -> bool {
        let Identity { addresses, cluster, admitted_at, recovery, .. } = self.metadata.identity();
        let mut addresses: BTreeSet<String> = addresses.into_values().collect();
        // After a forced recovery the command line names the cluster that this node has left.
        if recovery.is_none() {
            addresses.extend(self.process.config.bootstrap.addresses().iter().cloned());
        }
        addresses.remove(&self.peers.own.address);
        let answers = join_all(addresses.iter().map(|address| self.peers.greet(address))).await;
        for (address, answer) in addresses.iter().zip(answers) {
            match answer {
                Ok(greeting) if greeting.cluster == cluster => {
                    if !greeting.knows_caller && greeting.catalog_index > admitted_at {
                        return false;
                    }
                    self.peers.host.set_address(greeting.node, &greeting.member.address);
                }
                Err(CallError::Refused(why)) => tracing::warn!(address, why, "a peer refuses this node"),
                _ => {}
            }
        }
        true
    }
}
