//! Backs tables up to an object store, and makes new tables of backups.
//!
//! A backup is one replica's checkpoint of each shard. Generations never change, so a backup uploads only
//! the files that the store lacks; replicas' files differ, so it keeps to the replica that it used last.
//!
//! Invariant: a backup's manifest is written after all its files, and a restored table gets its name's
//! traffic only after every file has been verified. Neither is ever seen half done.

mod lease;
mod repository;
mod restore;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use futures::future::try_join_all;
use lockstep_env::Env;
use lockstep_model::{BackupInfo, Error, EventKind, NodeId, Result, ShardId, TableId, check_name, quoted};

use xxhash_rust::xxh3::xxh3_128;

use self::lease::{Lease, Purpose};
pub use self::repository::Repository;
use self::repository::{Manifest, new_backup_id};
use super::tables::Tables;
use crate::env::Process;
use crate::metadata::Metadata;
use crate::peers::{Peers, ShardBackup, StoredFile};
use crate::replica::{Replicas, SchemaPublisher};
use crate::routing::Router;

/// How often a backup begins again because the table's definition changed under it.
const ATTEMPTS: usize = 3;

pub struct Backups {
    pub env: Env,
    pub process: Arc<Process>,
    pub peers: Arc<Peers>,
    pub metadata: Arc<Metadata>,
    pub replicas: Arc<Replicas>,
    pub router: Arc<Router>,
    pub tables: Arc<Tables>,
    /// `None` without `--backup-url`.
    pub repository: Option<Repository>,
}

impl Backups {
    pub async fn create_backup(&self, table: &str) -> Result<BackupInfo> {
        let repository = self.repository()?;
        let table = self.metadata.current_record(table).await?.table.id;
        let lease = Lease::take(repository, Purpose::Backup).await?;
        let result = async {
            lease.wait_for_sweeps(repository).await?;
            self.back_up(repository, table).await
        };
        let result = result.await;
        lease.release().await;
        // An interrupted backup, or a delete that had to give way to this one, may have left files.
        if result.is_ok()
            && let Err(error) = sweep(repository, None).await
        {
            tracing::warn!(%error, "files that no backup needs stay for now");
        }
        result
    }

    /// Oldest first. A backup whose manifest cannot be read is logged and left out.
    pub async fn list_backups(&self) -> Result<Vec<BackupInfo>> {
        let manifests = self.repository()?.manifests().await?.into_iter();
        let readable = manifests
            .filter_map(|read| read.inspect_err(|error| tracing::error!(%error, "a backup is unreadable")).ok());
        let mut backups: Vec<BackupInfo> = readable.map(|manifest| manifest.info).collect();
        backups.sort_by(|a, b| (a.created_at, &a.backup).cmp(&(b.created_at, &b.backup)));
        Ok(backups)
    }

    /// Removes a backup, and the files that no other needs.
    pub async fn delete_backup(&self, id: &str) -> Result<()> {
        check_name("backup", id)?;
        let repository = self.repository()?;
        let deleted = repository.manifest(id).await.ok();
        repository.delete_manifest(id).await?;
        sweep(repository, deleted.as_ref())
            .await
            .map_err(|error| error.at("the backup is deleted, but its files are not"))
    }

    async fn back_up(&self, repository: &Repository, table: TableId) -> Result<BackupInfo> {
        let cluster = self.metadata.identity().cluster;
        let earlier = repository.manifests().await?.into_iter().flatten();
        let earlier = earlier.filter(|manifest| manifest.cluster == cluster && manifest.table.id == table);
        let mut used = BTreeMap::new();
        if let Some(last) = earlier.max_by_key(|manifest| manifest.info.created_at) {
            used.extend(last.table.shard_ids().zip(last.shards.iter().map(|shard| shard.node)));
        }
        let (mut bytes_uploaded, mut attempts) = (0, 0);
        while attempts < ATTEMPTS {
            let record = self.metadata.refresh().await?.live_table(table).cloned();
            let record = record.ok_or_else(dropped)?;
            let created_at = self.env.wall_clock();
            let used_last = |shard| record.table.shards.lineage(shard).find_map(|shard| used.get(&shard).copied());
            let shards = record.table.shard_ids().map(|shard| self.back_up_shard(table, shard, used_last(shard)));
            let shards = try_join_all(shards.collect::<Vec<_>>()).await?;
            bytes_uploaded += shards.iter().flatten().map(|shard| shard.bytes_uploaded).sum::<u64>();
            // Splits come to an end, and the files that were uploaded meanwhile need not be again.
            let Some(shards) = shards.into_iter().collect::<Option<Vec<_>>>() else { continue };
            attempts += 1;

            if shards.iter().any(|shard| shard.schema != record.table.version) {
                used.extend(record.table.shard_ids().zip(shards.iter().map(|shard| shard.node)));
                self.router.publish_schema(table).await?;
                continue;
            }
            let info = BackupInfo {
                backup: new_backup_id(created_at, self.env.random()),
                table: record.table.name.clone(),
                created_at,
                rows: shards.iter().map(|shard| shard.rows).sum(),
                bytes: shards.iter().flat_map(|shard| &shard.files).map(|file| file.bytes).sum(),
                bytes_uploaded,
            };
            let manifest = Manifest { info, cluster, table: record.table.as_ref().clone(), era: record.era, shards };
            repository.check_complete(&manifest).await?;
            repository.put_manifest(&manifest).await?;
            let (id, name) = (&manifest.info.backup, quoted(&manifest.info.table));
            self.process.record(EventKind::Backup, format!("backup {id} of table {name} is complete"));
            return Ok(manifest.info);
        }
        Err(Error::unavailable("the table's definition kept changing during the backup"))
    }

    /// Tries each replica once. The shard may move meanwhile, so each try looks at where it is now.
    /// `None` if it has been split and is gone.
    async fn back_up_shard(
        &self,
        table: TableId,
        shard: ShardId,
        used_last: Option<NodeId>,
    ) -> Result<Option<ShardBackup>> {
        let mut tried = Vec::new();
        let mut failure = Error::unavailable(format!("shard {shard} has no replica that is up"));
        loop {
            let catalog = self.metadata.catalog();
            catalog.live_table(table).ok_or_else(dropped)?;
            let Some(placement) = catalog.placement(table, shard) else { return Ok(None) };
            let untried = placement.nodes.iter().filter(|&&node| self.peers.is_up(node) && !tried.contains(&node));
            let Some(&node) = untried.min_by_key(|&&node| (Some(node) != used_last, node != placement.leader)) else {
                return Err(failure);
            };
            match self.peers.upload(node, table, shard).await {
                Ok(backup) => return Ok(Some(backup)),
                Err(error) => failure = error,
            }
            tried.push(node);
            // The replicas that are known can be tried without the catalog's leader.
            self.metadata.refresh().await.ok();
        }
    }

    pub async fn upload_here(&self, table: TableId, shard: ShardId) -> Result<ShardBackup> {
        let repository = self.repository()?;
        let replica = self.replicas.current(table, shard).await?;
        // Scrubbed, so that damage is found now and not on the day of the restore.
        let checkpoint = replica.work(|shard| shard.checkpoint().and_then(|made| shard.scrub().map(|()| made))).await?;
        let schema = checkpoint.table.as_ref().map(|table| table.version).unwrap_or_default();
        let mut backup = ShardBackup {
            node: self.peers.own_id(),
            schema,
            rows: checkpoint.rows,
            files: Vec::new(),
            bytes_uploaded: 0,
        };
        for file in checkpoint.files.iter().filter(|file| file.needed_by_restore) {
            let content = xxh3_128(format!("{} {} {}", file.name, file.bytes, file.checksum).as_bytes());
            let stored = StoredFile { name: file.name.clone(), object: format!("{content:032x}"), bytes: file.bytes };
            if !repository.has_file(&stored).await? {
                // A replica that moves away or is rebuilt takes its files with it.
                let stopped = |error| replica.shard().proceed().err().map_or(error, Error::from);
                repository.upload(&file.path, &stored).await.map_err(stopped)?;
                backup.bytes_uploaded += file.bytes;
            }
            backup.files.push(stored);
        }
        Ok(backup)
    }

    fn repository(&self) -> Result<&Repository> {
        let unset =
            || Error::invalid_argument(format!("node {} was started without --backup-url", self.process.name()));
        self.repository.as_ref().ok_or_else(unset)
    }
}

fn dropped() -> Error {
    Error::not_found("the table was dropped")
}

/// Deletes the files that no backup needs, unless a backup is running and may be counting on them.
/// The files of `deleted` are known to be Lockstep's, so they go even if they are damaged.
async fn sweep(repository: &Repository, deleted: Option<&Manifest>) -> Result<()> {
    let lease = Lease::take(repository, Purpose::Sweep).await?;
    let result = async {
        if lease.opponent(repository).await?.is_some() {
            return Ok(());
        }
        let mut unneeded = BTreeMap::from_iter(repository.objects().await?);
        // A manifest that cannot be read may be a newer build's, and need any file.
        for manifest in repository.manifests().await? {
            manifest?.files().for_each(|file| _ = unneeded.remove(&file.object));
        }
        let known: HashSet<&String> = deleted.iter().flat_map(|it| it.files()).map(|file| &file.object).collect();
        for (object, size) in unneeded {
            if known.contains(&object) || repository.is_own_file(&object, size).await? {
                lease.while_held(repository.delete_file(&object)).await?;
            }
        }
        Ok(())
    };
    let result = result.await;
    lease.release().await;
    result
}
