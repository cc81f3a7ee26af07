//! Flushes and compacts on request. Each replica does so by itself, once it has every acknowledged write.

use std::collections::BTreeSet;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use lockstep_model::{Command, Error, NodeId, Result, ShardId, TableId};
use lockstep_shard::Shard;

use crate::Node;
use crate::peer::Request;

/// How many of a table's replicas one node works on at a time.
const SHARDS_AT_ONCE: usize = 2;

impl Node {
    /// Flushes on `node`, or on every node that is up.
    pub async fn flush(&self, table: &str, node: Option<&str>) -> Result<()> {
        self.flush_on(table, node, false).await
    }

    /// Flushes and compacts on `node`, or on every node that is up.
    pub async fn compact(&self, table: &str, node: Option<&str>) -> Result<()> {
        self.flush_on(table, node, true).await
    }

    async fn flush_on(&self, table: &str, node: Option<&str>, compact: bool) -> Result<()> {
        let catalog = self.refresh_catalog().await?;
        let record = catalog.resolve(table)?;
        let nodes: BTreeSet<NodeId> = match node {
            Some(name) => BTreeSet::from([catalog.node_named(name)?]),
            None => {
                if let Some((shard, _)) = record.placements().find(|(_, at)| !at.nodes.iter().any(|&n| self.is_up(n))) {
                    return Err(Error::unavailable(format!("no replica of shard {shard} is up")));
                }
                record.shards.iter().flat_map(|at| at.nodes.iter().copied()).filter(|&node| self.is_up(node)).collect()
            }
        };
        if compact {
            // Moves the history horizon, so that hidden rows which nothing needs can go.
            self.tell_shards(record, &Command::Tick).await?;
        }
        let table = record.table.id;
        join_all(nodes.into_iter().map(|node| self.ask::<()>(node, Request::Flush { table, compact })))
            .await
            .into_iter()
            .collect()
    }

    pub(crate) async fn flush_here(&self, table: TableId, compact: bool) -> Result<()> {
        let catalog = self.refresh_catalog().await?;
        let placements = catalog.live_table(table).into_iter().flat_map(|record| record.placements());
        let shards: Vec<ShardId> =
            placements.filter(|(_, at)| at.nodes.contains(&self.id())).map(|(shard, _)| shard).collect();
        let flush = |shard| async move {
            let work = if compact { Shard::compact } else { Shard::flush };
            let result = async { self.current_replica(table, shard).await?.work(work).await }.await;
            // A replica that has moved away meanwhile needs nothing more.
            let catalog = self.catalog();
            let is_held = catalog.live_table(table).is_some_and(|record| record.placement(shard).is_held_by(self.id()));
            if is_held { result } else { Ok(()) }
        };
        stream::iter(shards).map(flush).buffer_unordered(SHARDS_AT_ONCE).try_collect().await
    }
}
