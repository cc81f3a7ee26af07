//! The commands `backup` and `restore`.

use anyhow::Result;
use clap::{Args, Subcommand};
use lockstep_client::Client;
use lockstep_proto::json;

use super::Group;
use crate::output::Output;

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
