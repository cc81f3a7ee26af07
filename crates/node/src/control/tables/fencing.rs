//! Keeps nodes with an older catalog away from a table that a name has left, by a drop or a change of an alias.
//!
//! Such a node would acknowledge writes that the name no longer leads to. It is fenced off once the table's shards
//! have heard, since they then refuse it. If one cannot be told, every node must have heard instead, or be stopped: a
//! node that starts refreshes its catalog before it serves.
//!
//! Invariant: the catalog remembers a name's old table until that is done, and until then the name gets no other.

use futures::future::{join_all, try_join_all};
use lockstep_catalog::{Catalog, Change, Phase, TableRecord, has_majority};
use lockstep_model::{Command, Error, FeatureLevel, NodeId, Result, quoted};

use super::Tables;

impl Tables {
    /// Finishes whatever took `name` from a table and was cut off.
    pub async fn fence_name(&self, catalog: &Catalog, name: &str) -> Result<()> {
        try_join_all(Vec::from_iter(catalog.left_by(name).map(|record| self.fence(record)))).await.map(drop)
    }

    /// Then the catalog forgets a table that is being dropped, or the former aliases of one that stays.
    pub async fn fence(&self, record: &TableRecord) -> Result<()> {
        let (table, version) = (record.table.id, record.table.version);
        let is_dropped = record.phase == Phase::Dropping;
        let command = if is_dropped { Command::Drop } else { Command::SetSchema(Box::new((*record.table).clone())) };
        if let Err(untold) = self.tell_every_shard(record, &command).await {
            match self.metadata.catalog().level >= FeatureLevel::SECOND {
                true => self.tell_every_node(record).await?,
                // An older build cannot be asked, and a lost table must still be dropped.
                false if is_dropped => {}
                false => return Err(untold),
            }
        }
        let change = match is_dropped {
            true => Change::ForgetTable(table),
            false if record.former_aliases.is_empty() => return Ok(()),
            false => Change::ForgetAliases { table, version },
        };
        self.metadata.commit(change).await.map(drop)
    }

    /// Tells all that it can, and waits for none that lacks a majority.
    async fn tell_every_shard(&self, record: &TableRecord, command: &Command) -> Result<()> {
        let tell = |shard| async move {
            if !has_majority(&record.placement(shard).nodes, |node| self.peers.is_up(node)) {
                let name = self.metadata.catalog().shard_name(record.table.id, shard);
                return Err(Error::unavailable(format!("{name} has no majority of its replicas up")));
            }
            self.router.tell_shard(record.table.id, shard, command).await.map(drop)
        };
        join_all(record.table.shard_ids().map(tell)).await.into_iter().collect()
    }

    async fn tell_every_node(&self, record: &TableRecord) -> Result<()> {
        let catalog = self.metadata.catalog();
        let told = self.peers.refresh(catalog.members.keys().copied()).await;
        let may_serve = |node: NodeId| {
            let member = &catalog.members[&node];
            // To remove a node that does not answer is to say that it is gone for good.
            let is_gone = member.draining && !self.peers.is_up(node);
            async move { (!is_gone && !self.peers.host.is_vacant(&member.address).await).then_some(node) }
        };
        let untold = catalog.members.keys().copied().filter(|node| !told.contains(node));
        let silent: Vec<NodeId> = join_all(Vec::from_iter(untold.map(may_serve))).await.into_iter().flatten().collect();
        if silent.is_empty() {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "table {} may still be served under a name that it has lost, by nodes that do not answer: {}; \
             bring them back, or remove or replace those that are gone for good, and try again",
            quoted(&record.table.name),
            catalog.node_names(&silent)
        )))
    }
}
