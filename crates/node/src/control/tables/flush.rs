//! Flushes and compacts on request. Each replica does so by itself, once it has every acknowledged write.

use std::collections::BTreeSet;

use futures::future::join_all;
use lockstep_model::{Command, Error, NodeId, Result};

use super::Tables;

impl Tables {
    /// Flushes, and perhaps compacts, on `node` or on every node that is up.
    pub async fn flush(&self, table: &str, node: Option<&str>, compact: bool) -> Result<()> {
        let catalog = self.metadata.refresh().await?;
        let record = catalog.resolve(table)?;
        let nodes: BTreeSet<NodeId> = match node {
            Some(name) => BTreeSet::from([catalog.node_named(name)?]),
            None => {
                if let Some((shard, _)) =
                    record.placements().find(|(_, at)| !at.nodes.iter().any(|&n| self.peers.is_up(n)))
                {
                    return Err(Error::unavailable(format!("no replica of shard {shard} is up")));
                }
                record
                    .shards
                    .iter()
                    .flat_map(|at| at.nodes.iter().copied())
                    .filter(|&node| self.peers.is_up(node))
                    .collect()
            }
        };
        if compact {
            // Moves the history horizon, so that hidden rows which nothing needs can go.
            self.router.tell_shards(record, &Command::Tick).await?;
        }
        let table = record.table.id;
        join_all(nodes.into_iter().map(|node| self.peers.flush(node, table, compact))).await.into_iter().collect()
    }
}
