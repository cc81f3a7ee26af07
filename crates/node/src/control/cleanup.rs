//! Ends the drops, changes of aliases, snapshots and restores whose requester may have died. If it is alive and at
//! work too, no harm is done.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use lockstep_catalog::{Catalog, Change, Phase, TableRecord};
use lockstep_env::Env;
use lockstep_model::Result;

use super::tables::Tables;
use crate::metadata::Metadata;
use crate::peers::Peers;

const ROUND: Duration = Duration::from_secs(2);

pub struct Cleanup {
    pub env: Env,
    pub peers: Arc<Peers>,
    pub metadata: Arc<Metadata>,
    pub tables: Arc<Tables>,
}

impl Cleanup {
    pub async fn run(self) {
        loop {
            let catalog = self.metadata.catalog();
            let results = join_all(catalog.tables.values().map(|record| self.finish(&catalog, record))).await;
            for error in results.into_iter().filter_map(Result::err) {
                tracing::debug!(%error, "work stays unfinished");
            }
            self.env.sleep(ROUND).await;
        }
    }

    /// Only a restore's own node can tell that a restart has ended it. The rest is for the catalog's leader.
    async fn finish(&self, catalog: &Catalog, record: &TableRecord) -> Result<()> {
        let leads = self.metadata.led_group().is_some();
        match record.phase {
            Phase::Restoring { by } => {
                let is_abandoned = match by == self.peers.own_id() {
                    true => !self.tables.is_seeding(record),
                    false => leads && !(catalog.members.contains_key(&by) && self.peers.is_up(by)),
                };
                if is_abandoned {
                    self.metadata.commit(Change::AbortRestore(record.table.id)).await?;
                }
            }
            Phase::Dropping if leads => self.tables.fence(record).await?,
            Phase::Live if leads => {
                if !record.former_aliases.is_empty() {
                    self.tables.fence(record).await?;
                }
                for snapshot in record.snapshots.values().filter(|snapshot| snapshot.positions.is_none()) {
                    self.tables.finish_snapshot(record, snapshot.id).await?;
                }
            }
            Phase::Dropping | Phase::Live => {}
        }
        Ok(())
    }
}
