//! Named snapshots: a record in the catalog, and a pin in each shard.
//!
//! Invariant: the record is made before any pin and removed before any release. Shard leaders release the
//! pins that have no record, so no crash can leak one.

use lockstep_catalog::{Change, TableRecord};
use lockstep_model::{Applied, Command, Error, Result, SnapshotId, SnapshotInfo, check_name, quoted};

use super::Tables;
use crate::coordinator::token;

impl Tables {
    /// A repeat gives the snapshot that has the name already.
    pub async fn create_snapshot(&self, table: &str, name: &str) -> Result<SnapshotInfo> {
        check_name("snapshot", name)?;
        let table = self.metadata.current_record(table).await?.table.id;
        let gone = || Error::not_found(format!("snapshot {} was dropped while it was being taken", quoted(name)));
        let catalog = self
            .metadata
            .commit(Change::BeginSnapshot { table, name: name.to_owned(), created_at: self.env.wall_clock() })
            .await?;
        let record = catalog.live_table(table).ok_or_else(gone)?;
        if let Some(snapshot) = record.snapshots.get(name).filter(|snapshot| snapshot.positions.is_none()) {
            self.finish_snapshot(record, snapshot.id).await?;
        }
        self.metadata.catalog().live_table(table).and_then(|record| info(record, name)).ok_or_else(gone)
    }

    pub async fn drop_snapshot(&self, table: &str, name: &str) -> Result<()> {
        let record = self.metadata.current_record(table).await?;
        self.metadata.commit(Change::DropSnapshot { table: record.table.id, name: name.to_owned() }).await?;
        // Released now, so that a compaction that follows can reclaim its rows.
        if let Some(snapshot) = record.snapshots.get(name)
            && let Err(error) = self.router.tell_shards(&record, &Command::ReleaseSnapshot(snapshot.id)).await
        {
            tracing::warn!(%error, "a shard keeps a dropped snapshot until it has a leader");
        }
        Ok(())
    }

    pub async fn list_snapshots(&self, table: &str) -> Result<Vec<SnapshotInfo>> {
        let record = self.metadata.current_record(table).await?;
        Ok(record.snapshots.keys().filter_map(|name| info(&record, name)).collect())
    }

    pub async fn finish_snapshot(&self, record: &TableRecord, snapshot: SnapshotId) -> Result<()> {
        let pinned = self.router.tell_shards(record, &Command::PinSnapshot(snapshot)).await?;
        let mut shards = Vec::from_iter(pinned.iter().map(|&(shard, _)| shard));
        // So that the entry of a table that was never split is the first release's.
        if shards.len() == record.table.shards.first_count() as usize {
            shards.clear();
        }
        let positions = pinned.into_iter().map(|(_, applied)| match applied {
            Applied::Done(position) => Ok(position),
            _ => Err(Error::not_found("the table was dropped")),
        });
        let positions = positions.collect::<Result<_>>()?;
        self.metadata
            .commit(Change::FinishSnapshot { table: record.table.id, snapshot, positions, shards })
            .await
            .map(drop)
    }
}

/// `None` until the snapshot is complete.
fn info(record: &TableRecord, name: &str) -> Option<SnapshotInfo> {
    let positions: Vec<_> = record.snapshot(name)?.into_iter().collect();
    let token = token::encode(record.table.id, record.token_salt, &positions);
    Some(SnapshotInfo { name: name.to_owned(), token, created_at: record.snapshots.get(name)?.created_at })
}
