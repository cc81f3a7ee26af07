//! A replica's part in a split or a clone: it makes the new shards' files from its own.

use std::sync::Arc;
use std::time::Duration;

use lockstep_catalog::{Phase, TableRecord};
use lockstep_model::limits::PATIENCE;
use lockstep_model::{Error, Position, Result, ShardId, TableId};

use super::machine::seeded_mark;
use super::registry::Replicas;
use crate::env::blocking;

/// How long a child waits for its parent before it looks at the catalog again.
const PARENT_PATIENCE: Duration = Duration::from_millis(500);

impl Replicas {
    pub async fn middle_hash(&self, table: TableId, shard: ShardId) -> Result<Option<u64>> {
        let (replica, table) = (self.current(table, shard).await?, self.live_record(table)?.table.clone());
        replica.work(move |shard| shard.middle_hash(&table)).await
    }

    /// A shard takes no writes from its split until a majority has made its children. So this fails if that could not
    /// be done here, and otherwise does most of the work ahead.
    pub async fn prepare_split(&self, table: TableId, shard: ShardId, cuts: &[u64]) -> Result<()> {
        if self.disks.is_full(self.peers.own_id()) {
            return Err(Error::disk_full("a split needs disk space"));
        }
        let dir = self.process.dir.clone();
        blocking(&self.env, move || dir.check_hard_links()).await?;
        let (replica, table) = (self.current(table, shard).await?, self.live_record(table)?.table.clone());
        let mut divided = table.shards.clone();
        let ranges = Vec::from_iter(divided.split(shard, cuts)?.into_iter().map(|child| divided.range(child)));
        replica.work(move |shard| shard.prepare_split(&table, &ranges)).await
    }

    /// Gives `child` its files, once the replica of `parent` here has applied the split.
    pub(super) async fn make_child(&self, record: &Arc<TableRecord>, parent: ShardId, child: ShardId) -> Result<()> {
        let not_yet = || Error::unavailable("its parent has yet to be split here");
        let parent = self.get(record.table.id, parent).ok_or_else(not_yet)?;
        while let view = parent.shard().view()
            && !view.is_split()
        {
            let next = parent.group().wait_applied(view.index() + 1);
            self.env.timeout(PARENT_PATIENCE, next).await.map_err(|_| not_yet())??;
        }
        let (dir, table, placement) = (self.process.dir.clone(), record.table.clone(), record.placement(child));
        let (group, mark) = (placement.group, seeded_mark(&placement.first_voters));
        let write = move |parent: &lockstep_shard::Shard| match dir.scratch() {
            Ok(fresh) => parent.write_child(fresh.path(), &table, child, mark).map(|()| dir.add_shard(group, fresh)),
            Err(error) => Ok(Err(error)),
        };
        parent.work(write).await?
    }

    pub async fn fill_clone(&self, table: TableId, clone: TableId, shard: ShardId, position: Position) -> Result<()> {
        let catalog = self.metadata.refresh().await?;
        let record = catalog.tables.get(&clone).filter(|record| matches!(record.phase, Phase::Restoring { .. }));
        let record = record.ok_or_else(|| Error::unavailable("the clone was abandoned"))?;
        let replica = self.get(table, shard).ok_or_else(|| Error::unavailable("the replica is not running"))?;
        let caught_up = self.env.timeout(PATIENCE, replica.wait_position(position)).await;
        caught_up.map_err(|_| Error::unavailable("the replica is behind"))??;

        let (dir, table, placement) = (self.process.dir.clone(), record.table.clone(), record.placement(shard));
        let (group, mark) = (placement.group, seeded_mark(&placement.first_voters));
        let write = move |source: &lockstep_shard::Shard| match dir.scratch() {
            Ok(fresh) if source.write_clone(fresh.path(), &table, position, mark)? => Ok(dir.add_shard(group, fresh)),
            Ok(_) => Ok(Err(Error::unavailable("the table's definition changed, or its history was freed, meanwhile"))),
            Err(error) => Ok(Err(error)),
        };
        replica.work(write).await?
    }

    fn live_record(&self, table: TableId) -> Result<Arc<TableRecord>> {
        self.metadata.catalog().live_table(table).cloned().ok_or_else(|| Error::not_found("the table was dropped"))
    }
}
