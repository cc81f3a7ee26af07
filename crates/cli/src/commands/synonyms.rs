//! `lockstep synonyms`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;
use lockstep_client::Client;
use lockstep_model::TableChange;
use lockstep_proto::json;

use super::Group;
use crate::output::{Format, Output, print};

#[derive(Subcommand)]
#[command(after_help = "\
Examples:
  lockstep synonyms set products 'tv,television,flat screen' sofa,couch
  lockstep synonyms set products --file synonyms.json
  lockstep synonyms list products")]
pub enum SynonymsCommand {
    /// Replace all of a table's synonyms
    Set {
        table: String,
        /// Words or phrases that are equivalent, separated by commas
        #[arg(value_name = "GROUP", required_unless_present = "file")]
        groups: Vec<String>,
        /// A body as the HTTP API takes it, or as `list --format json` prints it
        #[arg(long, conflicts_with = "groups")]
        file: Option<PathBuf>,
    },
    /// List them, a group on each line
    List { table: String },
    /// Remove them all
    Clear { table: String },
}

pub(super) async fn run(client: &Client, group: Group<SynonymsCommand>, output: Output) -> Result<()> {
    let (table, groups) = match group.command {
        SynonymsCommand::Set { table, file: Some(path), .. } => {
            let read = || -> Result<json::Synonyms> { Ok(json::parse(&std::fs::read(&path)?)?) };
            (table, read().with_context(|| path.display().to_string())?.synonyms)
        }
        SynonymsCommand::Set { table, groups, .. } => {
            (table, groups.iter().map(|group| group.split(',').map(|phrase| phrase.trim().into()).collect()).collect())
        }
        SynonymsCommand::Clear { table } => (table, Vec::new()),
        SynonymsCommand::List { table } => {
            let list = json::Synonyms::from(client.describe_table(&table).await?);
            return match output.format {
                Format::Json => output.object(&list),
                _ => list.synonyms.iter().try_for_each(|group| print(&(serde_json::to_string(group)? + "\n"))),
            };
        }
    };
    Ok(client.alter_table(&table, TableChange::SetSynonyms(groups)).await?)
}
