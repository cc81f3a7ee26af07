//! The commands that operate a cluster: `cluster`, `flush`, `compact`, `verify`, `backup` and `restore`.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use lockstep_client::Client;
use lockstep_model::{Verdict, VerifyReport};
use lockstep_proto::json;

use super::Group;
use crate::output::{Format, Grid, Output, count, note, print};

#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep cluster status\n  lockstep cluster remove n3 --wait")]
pub struct ClusterArgs {
    #[command(subcommand)]
    command: Option<ClusterCommand>,
}

#[derive(Subcommand)]
enum ClusterCommand {
    /// Show each node's state, leaders and lag, and whether it is safe to stop (the default)
    Status,
    /// Move a node's replicas away, whether it is alive or dead, and then remove it
    Remove {
        node: String,
        /// Return only when the node has left the cluster
        #[arg(long)]
        wait: bool,
    },
}

pub async fn cluster(client: &Client, args: ClusterArgs, output: Output) -> Result<()> {
    let Some(ClusterCommand::Remove { node, wait }) = args.command else {
        let status = client.cluster_status().await?;
        let moves = count(status.moves, "replica move");
        output.list(&json::ClusterStatus::from(status), "nodes")?;
        return output.heading(&format!("{moves} in progress"));
    };
    client.remove_node(&node).await?;
    while client.cluster_status().await?.nodes.iter().any(|member| member.name == node) {
        if !wait {
            note(format!("{node} is draining; keep it running until `lockstep cluster status` no longer lists it"));
            break;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep flush notes\n  lockstep compact notes --node n2")]
pub struct ReplicaArgs {
    table: String,
    /// Only this node's replicas
    #[arg(long)]
    node: Option<String>,
}

pub async fn flush(client: &Client, args: ReplicaArgs, _: Output) -> Result<()> {
    Ok(client.flush(&args.table, args.node.as_deref()).await?)
}

pub async fn compact(client: &Client, args: ReplicaArgs, _: Output) -> Result<()> {
    Ok(client.compact(&args.table, args.node.as_deref()).await?)
}

#[derive(Args)]
#[command(after_help = "Example:\n  lockstep verify notes")]
pub struct VerifyArgs {
    table: String,
}

pub async fn verify(client: &Client, args: VerifyArgs, output: Output) -> Result<()> {
    let report = client.verify(&args.table).await?;
    let status = report.status;
    let printed = match output.format {
        Format::Table => print(&format!("{}\n{}\n", replicas(&report).render(), status.name())),
        _ => output.object(&json::VerifyReport::from(report)),
    };
    match status {
        Verdict::Identical => printed,
        Verdict::Incomplete => bail!("a replica did not answer; see `lockstep cluster status`, and verify again"),
        Verdict::Diverged => bail!("the replicas hold different rows; keep their data directories, and report this"),
    }
}

fn replicas(report: &VerifyReport) -> Grid {
    let mut grid = Grid::default();
    for (shard, replica) in
        report.shards.iter().flat_map(|shard| shard.replicas.iter().map(move |replica| (shard, replica)))
    {
        grid.add_row();
        grid.set_text("shard", &shard.shard.to_string());
        grid.set_text("position", &shard.position.to_string());
        grid.set_text("node", &replica.node);
        grid.set_text("rows", &replica.rows.to_string());
        grid.set_text("hash", replica.hash.as_deref().or(replica.error.as_deref()).unwrap_or_default());
    }
    grid
}

#[derive(Subcommand)]
#[command(after_help = "Examples:\n  lockstep backup create notes\n  lockstep backup list")]
pub enum BackupCommand {
    /// Back a table up under the nodes' --backup-url
    Create { table: String },
    /// List the complete backups
    List,
    /// Delete a backup, and the files that no other backup needs
    Delete { backup: String },
}

pub(super) async fn backup(client: &Client, group: Group<BackupCommand>, output: Output) -> Result<()> {
    match group.command {
        BackupCommand::Create { table } => output.object(&json::Backup::from(client.create_backup(&table).await?)),
        BackupCommand::List => output.list(&json::BackupList::from(client.list_backups().await?), "backups"),
        BackupCommand::Delete { backup } => Ok(client.delete_backup(&backup).await?),
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  lockstep restore BACKUP notes_restored")]
pub struct RestoreArgs {
    /// An id from `lockstep backup list`
    backup: String,
    /// The new table's name
    table: String,
}

pub async fn restore(client: &Client, args: RestoreArgs, _: Output) -> Result<()> {
    Ok(client.restore_backup(&args.backup, &args.table).await?)
}
