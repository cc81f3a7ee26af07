//! The commands that define tables: `table`, `column`, `index`, `alias` and `snapshot`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand, ValueEnum};
use lockstep_client::Client;
use lockstep_model::{
    Analyzer, ColumnSpec, IndexKindSpec, IndexSpec, Language, Metric, TableChange, TableSettings, TableSpec, ValueType,
    analyzer_in,
};
use lockstep_proto::json;

use super::Group;
use super::definition::{default_index_name, is_alike, parse_column, print_definition};
use crate::output::{Format, Output, count, note};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Subcommand)]
#[command(after_help = "\
Examples:
  lockstep table create notes id=int64 body=string 'emb=vector(384)' --key id
  lockstep table create notes --file notes.json
  lockstep table describe notes
  lockstep table alter notes --history-seconds 3600
  lockstep table alter notes --shards 8 --wait
  lockstep table clone notes notes_trial")]
pub enum TableCommand {
    /// Create a table from its columns, or from a JSON definition
    Create(CreateArgs),
    /// List the tables and their aliases
    List,
    /// Show a table's columns, indexes and replicas
    Describe { table: String },
    /// Change a table's settings, or split it into more shards
    Alter(AlterArgs),
    /// Make an independent table of the same rows and indexes, which shares files until it differs
    Clone { table: String, new_name: String },
    /// Change a table's name
    Rename { table: String, new_name: String },
    /// Drop a table and its rows
    Drop { table: String },
}

#[derive(Args)]
pub struct CreateArgs {
    table: String,
    /// Types: bool, int64, float64, string, binary, timestamp, string_list, json, vector(N), vector(N, f16)
    #[arg(value_name = "COL=TYPE", value_parser = parse_column, required_unless_present = "file", requires = "key")]
    columns: Vec<ColumnSpec>,
    /// A definition as the HTTP API takes it, or as `load --dry-run --format json` prints it
    #[arg(long, conflicts_with_all = ["columns", "key", "shard_by", "sequence"])]
    file: Option<PathBuf>,
    /// The columns that identify a row
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    key: Vec<String>,
    /// The leading key columns that alone pick the shard
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    shard_by: Option<Vec<String>>,
    /// The int64 or timestamp column that orders the writes to a key
    #[arg(long, value_name = "COL")]
    sequence: Option<String>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
pub struct AlterArgs {
    table: String,
    #[command(flatten)]
    settings: Settings,
    /// Let rows expire no longer
    #[arg(long, conflicts_with = "expires")]
    no_expires: bool,
    /// Return only when the table has that many shards. Reads and writes do not need that
    #[arg(long, requires = "shards")]
    wait: bool,
}

#[derive(Args)]
pub struct Settings {
    /// The number of shards, which can only grow
    #[arg(long, value_name = "N")]
    shards: Option<u32>,
    /// Split a shard once it is larger than this, such as 8GiB; 0 for never
    #[arg(long, value_name = "BYTES", value_parser = lockstep_server::size)]
    max_shard_bytes: Option<u64>,
    /// A timestamp column: a row is deleted once that time has passed
    #[arg(long, value_name = "COL")]
    expires: Option<String>,
    /// The copies of each shard
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// How long a snapshot token or cursor stays readable
    #[arg(long, value_name = "SECONDS")]
    history_seconds: Option<u64>,
    /// False leaves compaction to `lockstep compact`
    #[arg(long, value_name = "BOOL")]
    auto_compact: Option<bool>,
}

pub(super) async fn table(client: &Client, group: Group<TableCommand>, output: Output) -> Result<()> {
    match group.command {
        TableCommand::Create(args) => client.create_table(&args.table.clone(), args.into_spec()?).await?,
        TableCommand::List => output.list(&json::TableList::from(client.list_tables().await?), "tables")?,
        TableCommand::Describe { table } => describe(client, &table, output).await?,
        TableCommand::Alter(args) => alter(client, args).await?,
        TableCommand::Clone { table, new_name } => client.clone_table(&table, &new_name).await?,
        TableCommand::Rename { table, new_name } => client.rename_table(&table, &new_name).await?,
        TableCommand::Drop { table } => client.drop_table(&table).await?,
    }
    Ok(())
}

async fn alter(client: &Client, AlterArgs { table, settings, no_expires, wait }: AlterArgs) -> Result<()> {
    let Settings { shards, max_shard_bytes, expires, replicas, history_seconds, auto_compact } = settings;
    let expires = (no_expires || expires.is_some()).then_some(expires);
    let settings = TableSettings { replicas, history_seconds, auto_compact, shards, max_shard_bytes, expires };
    if settings == TableSettings::default() {
        bail!(
            "name a setting to change: --shards, --max-shard-bytes, --expires, --replicas, --history-seconds or --auto-compact"
        );
    }
    client.alter_table(&table, settings.into_change()).await?;
    while wait && client.describe_table(&table).await?.definition.shards < shards {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

impl CreateArgs {
    fn into_spec(self) -> Result<TableSpec> {
        let Self { columns, key, shard_by, sequence, settings, file, .. } = self;
        let base = match file {
            Some(path) => {
                let read = || -> Result<TableSpec> {
                    Ok(json::parse::<json::TableDefinition>(&std::fs::read(&path)?)?.try_into()?)
                };
                read().with_context(|| path.display().to_string())?
            }
            None => TableSpec { columns, key, shard_by, sequence, ..TableSpec::default() },
        };
        Ok(TableSpec {
            shards: settings.shards.or(base.shards),
            max_shard_bytes: settings.max_shard_bytes.or(base.max_shard_bytes),
            expires: settings.expires.or(base.expires),
            replicas: settings.replicas.or(base.replicas),
            history_seconds: settings.history_seconds.or(base.history_seconds),
            auto_compact: settings.auto_compact.or(base.auto_compact),
            ..base
        })
    }
}

async fn describe(client: &Client, table: &str, output: Output) -> Result<()> {
    let description = client.describe_table(table).await?;
    let (spec, rows) = (description.definition.clone(), description.rows);
    let reply = json::TableDescription::from(description);
    if output.format != Format::Table {
        return output.object(&reply);
    }
    print_definition(&spec, output)?;
    if !spec.indexes.is_empty() {
        output.heading("Indexes")?;
        output.list(&reply, "indexes")?;
    }
    let (shards, replicas) = (spec.shards.unwrap_or_default().into(), spec.replicas.unwrap_or_default().into());
    output.heading(&format!(
        "{} in {}, with {} each",
        count(rows, "row"),
        count(shards, "shard"),
        count(replicas, "replica")
    ))?;
    output.list(&reply, "layout")
}

#[derive(Subcommand)]
#[command(after_help = "Examples:\n  lockstep column add notes tags=string_list\n  lockstep column drop notes tags")]
pub enum ColumnCommand {
    /// Add a column, which is NULL in the rows that exist
    Add {
        table: String,
        #[arg(value_name = "COL=TYPE", value_parser = parse_column)]
        column: ColumnSpec,
    },
    /// Drop a column and its indexes
    Drop { table: String, column: String },
}

pub(super) async fn column(client: &Client, group: Group<ColumnCommand>, _: Output) -> Result<()> {
    let (table, change) = match group.command {
        ColumnCommand::Add { table, column } => (table, TableChange::AddColumn(column)),
        ColumnCommand::Drop { table, column } => (table, TableChange::DropColumn(column)),
    };
    Ok(client.alter_table(&table, change).await?)
}

#[derive(Subcommand)]
#[command(after_help = "\
Examples:
  lockstep index create notes text body --analyzer natural --language english
  lockstep index create notes vector emb --metric l2 --wait
  lockstep index create notes value meta --path price")]
pub enum IndexCommand {
    /// Index a column, or a path in a JSON column
    Create(IndexArgs),
    /// List a table's indexes and their states
    List { table: String },
    /// Drop an index
    Drop { table: String, name: String },
}

#[derive(Args)]
pub struct IndexArgs {
    table: String,
    kind: IndexKind,
    column: String,
    /// A place inside a JSON column, such as a.b
    #[arg(long)]
    path: Option<String>,
    /// A place that may lie inside arrays, such as 'items[*].name' or 'items[0].name'
    #[arg(long, value_name = "PATH", conflicts_with = "path")]
    json_path: Option<String>,
    /// [default: the column's name]
    #[arg(long)]
    name: Option<String>,
    /// For text: standard, natural, english, keyword or keyword_lowercase [default: standard]
    #[arg(long)]
    analyzer: Option<Analyzer>,
    /// For the natural analyzer: also match other forms of a word, in english, german, french and more
    #[arg(long)]
    language: Option<Language>,
    /// For vectors: cosine, l2 or dot [default: cosine]
    #[arg(long)]
    metric: Option<Metric>,
    /// For a value index on a path: bool, int64, float64 or string [default: from the data]
    #[arg(long, value_name = "TYPE")]
    value_type: Option<ValueType>,
    /// Return only when every replica has built it. Queries do not need that
    #[arg(long)]
    wait: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum IndexKind {
    Text,
    Vector,
    Value,
}

pub(super) async fn index(client: &Client, group: Group<IndexCommand>, output: Output) -> Result<()> {
    match group.command {
        IndexCommand::Create(args) => create_index(client, args).await,
        IndexCommand::List { table } => {
            output.list(&json::TableDescription::from(client.describe_table(&table).await?), "indexes")
        }
        IndexCommand::Drop { table, name } => Ok(client.alter_table(&table, TableChange::DropIndex(name)).await?),
    }
}

async fn create_index(client: &Client, args: IndexArgs) -> Result<()> {
    let IndexArgs { table, column, path, json_path, .. } = args;
    let path = IndexSpec::path_of(path, json_path)?;
    let kind = match (args.kind, analyzer_in(args.analyzer, args.language)?, args.metric, args.value_type) {
        (IndexKind::Text, analyzer, None, None) => IndexKindSpec::Text { analyzer },
        (IndexKind::Vector, None, metric, None) => IndexKindSpec::Vector { metric },
        (IndexKind::Value, None, None, value_type) => IndexKindSpec::Value { value_type },
        _ => bail!("--analyzer is for a text index, --metric for a vector index and --value-type for a value index"),
    };
    let existing = client.describe_table(&table).await?.definition.indexes;
    // The same command again gets the same name, and so succeeds.
    let others: Vec<_> = existing.iter().filter(|index| !is_alike(index, &column, path.as_deref(), kind)).collect();
    let name = args.name.unwrap_or_else(|| default_index_name(&column, path.as_deref(), &others));
    client.alter_table(&table, TableChange::AddIndex(IndexSpec { name: name.clone(), column, path, kind })).await?;
    note(format!("created index {name}"));
    while args.wait && is_building(client, &table, &name).await? {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

async fn is_building(client: &Client, table: &str, name: &str) -> Result<bool> {
    let table = client.describe_table(table).await?;
    Ok(table.definition.indexes.iter().zip(&table.indexes).any(|(index, status)| index.name == name && !status.ready))
}

#[derive(Subcommand)]
#[command(after_help = "Example:\n  lockstep alias set products products_v2")]
pub enum AliasCommand {
    /// Point an alias at a table, atomically
    Set { alias: String, table: String },
    /// Remove an alias and leave its table
    Drop { alias: String },
}

pub(super) async fn alias(client: &Client, group: Group<AliasCommand>, _: Output) -> Result<()> {
    match group.command {
        AliasCommand::Set { alias, table } => Ok(client.set_alias(&alias, &table).await?),
        AliasCommand::Drop { alias } => Ok(client.drop_alias(&alias).await?),
    }
}

#[derive(Subcommand)]
#[command(after_help = "Examples:\n  lockstep snapshot create notes monday\n  lockstep query notes --snapshot monday")]
pub enum SnapshotCommand {
    /// Keep the present state under a name
    Create { table: String, name: String },
    /// List a table's named snapshots
    List { table: String },
    /// Release a snapshot, so that compaction can free its rows
    Drop { table: String, name: String },
}

pub(super) async fn snapshot(client: &Client, group: Group<SnapshotCommand>, output: Output) -> Result<()> {
    match group.command {
        SnapshotCommand::Create { table, name } => {
            output.object(&json::Snapshot::from(client.create_snapshot(&table, &name).await?))
        }
        SnapshotCommand::List { table } => {
            output.list(&json::SnapshotList::from(client.list_snapshots(&table).await?), "snapshots")
        }
        SnapshotCommand::Drop { table, name } => Ok(client.drop_snapshot(&table, &name).await?),
    }
}
