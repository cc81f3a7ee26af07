//! Makes a new table of a backup. Each replica downloads and verifies the same files.

use std::path::{Component, Path};
use std::sync::Arc;

use futures::future::try_join_all;
use lockstep_catalog::{Phase, TableRecord};
use lockstep_model::{Error, EventKind, Result, ShardId, TableId, check_name, quoted};
use lockstep_shard::{Restore, Shard};

use super::Backups;
use super::repository::Manifest;
use crate::env::blocking;
use crate::peers::StoredFile;
use crate::replica::seeded_mark;

impl Backups {
    /// It goes on to its end even if the caller stops waiting.
    pub async fn restore_backup(self: &Arc<Self>, id: &str, table: &str) -> Result<()> {
        check_name("backup", id)?;
        check_name("table", table)?;
        let repository = self.repository()?;
        let manifest = repository.manifest(id).await?;
        repository.check_complete(&manifest).await?;
        let (backups, name) = (self.clone(), table.to_owned());
        let restored = self.tables.to_its_end(async move { backups.restore(&manifest, name).await }).await;
        restored.map_err(|error| error.at(format_args!("backup {id}")))
    }

    async fn restore(&self, manifest: &Manifest, name: String) -> Result<()> {
        let catalog = self.metadata.refresh().await?;
        self.metadata.check_level(manifest.table.level, "restoring it")?;
        let mut table = manifest.table.clone();
        (table.name, table.replicas) = (name, table.replicas.min(catalog.staying().count() as u32));
        let assignments = self.tables.place(&catalog, &table)?;
        let (id, name) = (&manifest.info.backup, quoted(&table.name));
        let fill = |record: Arc<TableRecord>| async move { self.fill(&record, manifest).await };
        let table = self.tables.seed(table, manifest.era, assignments, fill).await?;
        self.process.record(EventKind::Backup, format!("backup {id} was restored as table {name}"));
        self.tables.announce(table).await
    }

    /// A replica on a node that is down is filled by its leader later.
    async fn fill(&self, record: &TableRecord, manifest: &Manifest) -> Result<()> {
        if manifest.shards.len() != record.shards.len() {
            return Err(Error::internal("its manifest does not list every shard"));
        }
        let mut downloads = Vec::new();
        for ((shard, placement), backup) in record.placements().zip(&manifest.shards) {
            let up: Vec<_> = placement.nodes.iter().copied().filter(|&node| self.peers.is_up(node)).collect();
            if up.len() <= placement.nodes.len() / 2 {
                return Err(Error::unavailable(format!("shard {shard} would have no majority of its replicas up")));
            }
            downloads
                .extend(up.into_iter().map(|node| self.peers.download(node, record.table.id, shard, &backup.files)));
        }
        try_join_all(downloads).await.map(drop)
    }

    pub async fn download_here(&self, table: TableId, shard: ShardId, files: &[StoredFile]) -> Result<()> {
        let repository = self.repository()?;
        let catalog = self.metadata.refresh().await?;
        let record = catalog.tables.get(&table).filter(|record| matches!(record.phase, Phase::Restoring { .. }));
        let record = record.ok_or_else(abandoned)?;
        let (dir, resources) = (self.process.dir.clone(), self.replicas.resources.clone());
        let scratch = dir.scratch()?;
        for file in files {
            if !Path::new(&file.name).components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(Error::internal(format!("its manifest names the file {}", quoted(&file.name))));
            }
            repository.download(file, &scratch.path().join(&file.name)).await?;
        }
        let placement = record.placement(shard);
        let restore =
            Restore { table: Some(record.table.as_ref().clone()), gap: 0, mark: seeded_mark(&placement.first_voters) };
        let group = placement.group;
        blocking(&self.env, move || {
            Shard::restore(scratch.path(), resources, restore)?.close();
            dir.replace_shard(group, scratch)
        })
        .await
    }
}

fn abandoned() -> Error {
    Error::unavailable("the restore was abandoned")
}
