//! Managing tables, snapshots, nodes and backups.

use lockstep_model::{
    BackupInfo, ClusterStatus, Code, Error, Event, Result, SnapshotInfo, TableChange, TableDescription, TableSpec,
    TableSummary, VerifyReport,
};
use lockstep_proto::v1;
use tonic::{Response, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;

use crate::Client;
use crate::connection::Stub;
use crate::retry::{Attempts, method};

impl Client {
    /// Creates a table. A repeat succeeds if all that `spec` states is true of the table.
    pub async fn create_table(&self, table: &str, spec: TableSpec) -> Result<()> {
        Attempts::new(self).run(&v1::CreateTableRequest::new(table, spec), method!(create_table)).await.map(drop)
    }

    /// A table's definition, the state of its indexes and the layout of its replicas.
    pub async fn describe_table(&self, table: &str) -> Result<TableDescription> {
        let request = v1::DescribeTableRequest { table: table.into() };
        Attempts::new(self).run(&request, method!(describe_table)).await?.try_into()
    }

    /// The tables that this client may read.
    pub async fn list_tables(&self) -> Result<Vec<TableSummary>> {
        let reply = Attempts::new(self).run(&v1::ListTablesRequest {}, method!(list_tables)).await?;
        Ok(reply.tables.into_iter().map(Into::into).collect())
    }

    /// Adds or drops a column or an index, or changes settings. More `shards` are made in the background.
    pub async fn alter_table(&self, table: &str, change: TableChange) -> Result<()> {
        let removes = matches!(change, TableChange::DropColumn(_) | TableChange::DropIndex(_));
        let request = v1::AlterTableRequest::new(table, change);
        if removes {
            return self.remove(request, method!(alter_table)).await;
        }
        Attempts::new(self).run(&request, method!(alter_table)).await.map(drop)
    }

    /// Drops a table and its rows.
    pub async fn drop_table(&self, table: &str) -> Result<()> {
        self.remove(v1::DropTableRequest { table: table.into() }, method!(drop_table)).await
    }

    /// Makes an independent table of the same rows and indexes, which shares files until it differs.
    pub async fn clone_table(&self, table: &str, new_name: &str) -> Result<()> {
        let request = v1::CloneTableRequest { table: table.into(), new_name: new_name.into() };
        self.take_name(request, method!(clone_table), &[Code::AlreadyExists], "made this clone").await.map(drop)
    }

    /// Changes a table's name.
    pub async fn rename_table(&self, table: &str, new_name: &str) -> Result<()> {
        let request = v1::RenameTableRequest { table: table.into(), new_name: new_name.into() };
        let codes = [Code::NotFound, Code::AlreadyExists];
        self.take_name(request, method!(rename_table), &codes, "renamed the table").await.map(drop)
    }

    /// Points a second name at a table, atomically.
    pub async fn set_alias(&self, alias: &str, table: &str) -> Result<()> {
        let request = v1::SetAliasRequest { alias: alias.into(), table: table.into() };
        Attempts::new(self).run(&request, method!(set_alias)).await.map(drop)
    }

    /// Removes an alias and leaves its table.
    pub async fn drop_alias(&self, alias: &str) -> Result<()> {
        self.remove(v1::DropAliasRequest { alias: alias.into() }, method!(drop_alias)).await
    }

    /// Writes memtables to files, on one node or on all.
    pub async fn flush(&self, table: &str, node: Option<&str>) -> Result<()> {
        let request = v1::FlushRequest { table: table.into(), node: node.map(Into::into) };
        Attempts::new(self).run(&request, method!(flush)).await.map(drop)
    }

    /// Flushes, then rewrites files without their hidden rows, on one node or on all.
    pub async fn compact(&self, table: &str, node: Option<&str>) -> Result<()> {
        let request = v1::CompactRequest { table: table.into(), node: node.map(Into::into) };
        Attempts::new(self).run(&request, method!(compact)).await.map(drop)
    }

    /// Compares the replicas' rows.
    pub async fn verify(&self, table: &str) -> Result<VerifyReport> {
        Attempts::new(self).run(&v1::VerifyRequest { table: table.into() }, method!(verify)).await?.try_into()
    }

    /// Keeps the table's present state readable under a name.
    pub async fn create_snapshot(&self, table: &str, name: &str) -> Result<SnapshotInfo> {
        let request = v1::CreateSnapshotRequest { table: table.into(), name: name.into() };
        let reply =
            self.take_name(request, method!(create_snapshot), &[Code::AlreadyExists], "made this snapshot").await?;
        reply.snapshot.map(Into::into).ok_or_else(|| Error::internal("the reply has no snapshot"))
    }

    /// A table's named snapshots.
    pub async fn list_snapshots(&self, table: &str) -> Result<Vec<SnapshotInfo>> {
        let request = v1::ListSnapshotsRequest { table: table.into() };
        let reply = Attempts::new(self).run(&request, method!(list_snapshots)).await?;
        Ok(reply.snapshots.into_iter().map(Into::into).collect())
    }

    /// Releases a named snapshot.
    pub async fn drop_snapshot(&self, table: &str, name: &str) -> Result<()> {
        self.remove(v1::DropSnapshotRequest { table: table.into(), name: name.into() }, method!(drop_snapshot)).await
    }

    /// The state of each node, and the replica moves in progress.
    pub async fn cluster_status(&self) -> Result<ClusterStatus> {
        Attempts::new(self).run(&v1::DescribeClusterRequest {}, method!(describe_cluster)).await?.try_into()
    }

    /// The newest events of every node that answers, newest first: `limit` of them, or 1,000.
    pub async fn events(&self, limit: Option<u32>) -> Result<Vec<Event>> {
        let reply = Attempts::new(self).run(&v1::ListEventsRequest { limit }, method!(list_events)).await?;
        Ok(reply.events.into_iter().map(Into::into).collect())
    }

    /// Asks each of this client's nodes, once, whether it is ready to serve, and fails at the first that is not.
    pub async fn check_ready(&self) -> Result<()> {
        for node in &self.0.nodes {
            let why = match node.health.clone().check(HealthCheckRequest::default()).await {
                Ok(reply) if reply.get_ref().status() == ServingStatus::Serving => continue,
                Ok(_) => "it is starting, stopping, or cut off from a majority".to_owned(),
                Err(status) => status.message().to_owned(),
            };
            return Err(Error::unavailable(format!("{} is not ready: {why}", node.url)));
        }
        Ok(())
    }

    /// Moves a node's replicas away, whether it is alive or dead, and then removes it.
    pub async fn remove_node(&self, name: &str) -> Result<()> {
        self.remove(v1::RemoveNodeRequest { name: name.into() }, method!(remove_node)).await
    }

    /// Backs a table up under the servers' backup URL.
    pub async fn create_backup(&self, table: &str) -> Result<BackupInfo> {
        let request = v1::CreateBackupRequest { table: table.into() };
        let reply = Attempts::new(self).run(&request, method!(create_backup)).await?;
        reply.backup.map(Into::into).ok_or_else(|| Error::internal("the reply has no backup"))
    }

    /// The complete backups.
    pub async fn list_backups(&self) -> Result<Vec<BackupInfo>> {
        let reply = Attempts::new(self).run(&v1::ListBackupsRequest {}, method!(list_backups)).await?;
        Ok(reply.backups.into_iter().map(Into::into).collect())
    }

    /// Deletes a backup, and the files that no other backup needs.
    pub async fn delete_backup(&self, backup: &str) -> Result<()> {
        self.remove(v1::DeleteBackupRequest { backup: backup.into() }, method!(delete_backup)).await
    }

    /// Makes a new table of a backup.
    pub async fn restore_backup(&self, backup: &str, table: &str) -> Result<()> {
        let request = v1::RestoreBackupRequest { backup: backup.into(), table: table.into() };
        self.take_name(request, method!(restore_backup), &[Code::AlreadyExists], "restored this table").await.map(drop)
    }

    /// A request that takes a name, and whose reply was lost, fails with one of `codes` when it is repeated. So would
    /// it if somebody else had the name, so that is no success, and the error says what it may have `done`.
    async fn take_name<Q: Clone, R, F>(
        &self,
        request: Q,
        send: impl Fn(Stub, Q) -> F,
        codes: &[Code],
        done: &str,
    ) -> Result<R>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let mut attempts = Attempts::new(self);
        match attempts.run(&request, send).await {
            Err(error) if codes.contains(&error.code) && attempts.earlier_may_have_applied => {
                Err(error.at(format_args!("an earlier attempt, whose reply was lost, may have {done}")))
            }
            result => result,
        }
    }

    /// A removal whose reply was lost finds nothing when it is repeated, and has done what was asked.
    pub(crate) async fn remove<Q: Clone, R, F>(&self, request: Q, send: impl Fn(Stub, Q) -> F) -> Result<()>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let mut attempts = Attempts::new(self);
        match attempts.run(&request, send).await {
            Err(error) if error.code == Code::NotFound && attempts.earlier_may_have_applied => Ok(()),
            result => result.map(drop),
        }
    }
}
