//! Holds writes back while flushes are behind: on a shard's leader, or on so many replicas that the rest are no majority.
//!
//! A slow minority does not slow the shard. It stops applying until it has flushed, and its backlog waits in the log.

use std::sync::Arc;
use std::time::Duration;

use lockstep_catalog::has_majority;
use lockstep_env::Env;
use lockstep_model::{Error, FeatureLevel, NodeId, Result, ShardId, TableId};
use lockstep_shard::Resources;

use super::notices::{Notices, POLL};
use crate::metadata::Metadata;
use crate::peers::Peers;

/// How long a write waits for flushes to free memory before it is refused.
const MEMORY_WAIT: Duration = Duration::from_secs(1);
const RECHECK: Duration = Duration::from_millis(40);

pub struct BackPressure {
    env: Env,
    peers: Arc<Peers>,
    metadata: Arc<Metadata>,
    resources: Arc<Resources>,
    behind: Notices,
}

impl BackPressure {
    pub fn new(env: Env, peers: Arc<Peers>, metadata: Arc<Metadata>, resources: Arc<Resources>) -> Self {
        Self { behind: Notices::new(env.clone()), env, peers, metadata, resources }
    }

    pub fn note(&self, node: NodeId, is_behind: bool) {
        self.behind.note(node, is_behind);
    }

    /// For the shard's leader.
    pub fn check(&self, table: TableId, shard: ShardId) -> Result<()> {
        let refuse =
            |name: &str| Err(Error::overloaded(format!("node {name} takes writes faster than it flushes them")));
        if self.resources.is_overloaded() {
            return refuse(&self.peers.own.name);
        } else if self.behind.is_empty() {
            return Ok(());
        }
        let catalog = self.metadata.catalog();
        let Some(placement) = catalog.placement(table, shard) else { return Ok(()) };
        match placement.nodes.iter().find(|&&node| self.behind.is_short(node)) {
            Some(&slow)
                if !has_majority(&placement.nodes, |node| self.peers.is_up(node) && !self.behind.is_short(node)) =>
            {
                refuse(catalog.node_name(slow))
            }
            _ => Ok(()),
        }
    }

    pub async fn wait(&self, table: TableId, shard: ShardId) -> Result<()> {
        let mut waited = Duration::ZERO;
        while let Err(refusal) = self.check(table, shard) {
            if waited >= MEMORY_WAIT {
                return Err(refusal);
            }
            self.env.sleep(RECHECK).await;
            waited += RECHECK;
        }
        Ok(())
    }

    /// Tells the other nodes, for ever, while this one is behind.
    pub async fn watch(&self) {
        let mut was_behind = false;
        loop {
            let (is_behind, catalog) = (self.resources.is_overloaded(), self.metadata.catalog());
            if (is_behind || was_behind) && catalog.level >= FeatureLevel::SECOND {
                let others =
                    Vec::from_iter(catalog.members.keys().copied().filter(|&node| node != self.peers.own_id()));
                self.env.timeout(POLL, self.peers.tell_flushes_are_behind(others.into_iter(), is_behind)).await.ok();
            }
            was_behind = is_behind;
            self.env.sleep(POLL).await;
        }
    }
}
