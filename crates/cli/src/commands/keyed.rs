//! The commands that take keys: `get`, `contains` and `delete`.

use anyhow::{Context, Result, ensure};
use clap::Args;
use lockstep_client::Client;
use lockstep_model::{ColumnType, ContainsRequest, GetRequest, Op, OpResult, TableSpec, WriteRequest, ipc, quoted};
use lockstep_proto::json::{self, Rows};
use serde_json::json;

use super::flags::{FilterFlags, ReadFlags};
use crate::load::key_rows;
use crate::output::{Format, Output, count, note, print};
use crate::spelling::Style;

const KEY_HELP: &str = "A value; for a key of several columns, values separated by commas, or a JSON object";

#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep get notes 1 2 3\n  lockstep get orders acme,1042 --select total")]
pub struct GetArgs {
    table: String,
    #[arg(value_name = "KEY", required = true, allow_negative_numbers = true, help = KEY_HELP)]
    keys: Vec<String>,
    /// The columns to show [default: all]
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    select: Option<Vec<String>>,
    #[command(flatten)]
    read: ReadFlags,
}

pub async fn get(client: &Client, args: GetArgs, output: Output) -> Result<()> {
    let keys = key_rows(&client.describe_table(&args.table).await?.definition, &args.keys, None)?;
    let reply = client.get(&args.table, GetRequest { keys, select: args.select, options: args.read.into() }).await?;
    output.list(&json::GetReply::new(&reply, &Rows::new(&reply.rows)?), "rows")?;
    if output.format == Format::Table {
        let absent = args.keys.iter().zip(&reply.found).filter(|(_, found)| !**found);
        absent.for_each(|(key, _)| note(format!("no row has the key {}", quoted(key))));
    }
    Ok(())
}

#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep contains notes 1 2 3\n  lockstep contains notes 1 --since monday")]
pub struct ContainsArgs {
    table: String,
    #[arg(value_name = "KEY", required = true, allow_negative_numbers = true, help = KEY_HELP)]
    keys: Vec<String>,
    /// Tell instead whether each key was written or deleted after this snapshot
    #[arg(long, value_name = "TOKEN|NAME")]
    since: Option<String>,
    #[command(flatten)]
    read: ReadFlags,
}

pub async fn contains(client: &Client, args: ContainsArgs, output: Output) -> Result<()> {
    #[derive(serde::Serialize)]
    struct Answer<'a> {
        key: &'a str,
        contains: bool,
    }

    let keys = key_rows(&client.describe_table(&args.table).await?.definition, &args.keys, None)?;
    let contains =
        client.contains(&args.table, ContainsRequest { keys, since: args.since, options: args.read.into() }).await?;
    if output.format == Format::Json {
        return output.object(&json::ContainsReply::from(contains));
    }
    output.rows(args.keys.iter().zip(contains).map(|(key, contains)| Answer { key, contains }))
}

#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep delete notes 1 2 3\n  lockstep delete notes --filter 'year < 2000'")]
pub struct DeleteArgs {
    table: String,
    #[arg(value_name = "KEY", allow_negative_numbers = true, help = KEY_HELP)]
    #[arg(required_unless_present = "filter", conflicts_with = "filter")]
    keys: Vec<String>,
    /// In a table with a sequence column, the delete's place in it. Newer rows are spared
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
    sequence: Option<String>,
    #[command(flatten)]
    filter: FilterFlags,
}

pub async fn delete(client: &Client, args: DeleteArgs, output: Output) -> Result<()> {
    let (spec, sequence) = (client.describe_table(&args.table).await?.definition, args.sequence.as_deref());
    match &spec.sequence {
        Some(column) => {
            ensure!(sequence.is_some(), "this table orders writes by {}; pass --sequence VALUE", quoted(column))
        }
        None => ensure!(sequence.is_none(), "this table has no sequence column; leave out --sequence"),
    }
    let params = args.filter.params();
    let (ops, rows) = match args.filter.filter {
        Some(filter) => {
            let sequence = sequence.map(|text| sequence_value(&spec, text)).transpose()?;
            (vec![Op::DeleteWhere { filter, sequence }], ipc::no_rows())
        }
        None => (vec![Op::Delete { if_version: None }; args.keys.len()], key_rows(&spec, &args.keys, sequence)?),
    };
    let reply =
        client.write(&args.table, WriteRequest { request_id: None, ops, rows, params, all_or_nothing: false }).await?;
    let mut deleted = 0;
    for (index, result) in reply.results.into_iter().enumerate() {
        match (result, args.keys.get(index)) {
            (OpResult::Deleted(rows), _) => deleted += rows,
            (OpResult::Applied(_), _) => deleted += 1,
            (other, key) => note(format!("key {}: {}", quoted(key.map_or("", |key| key)), other.status())),
        }
    }
    match output.format {
        Format::Table => print(&format!("{} deleted\n", count(deleted, "row"))),
        _ => output.object(&json!({"deleted": deleted, "after": reply.after})),
    }
}

fn sequence_value(spec: &TableSpec, text: &str) -> Result<i64> {
    let is_time = spec
        .columns
        .iter()
        .any(|column| Some(&column.name) == spec.sequence.as_ref() && column.ty == ColumnType::Timestamp);
    let value = if is_time { Style::default().date(text).ok().flatten() } else { text.parse().ok() };
    value.with_context(|| {
        format!("--sequence: expected {}", if is_time { "a time such as 2024-05-31T12:00:00Z" } else { "an integer" })
    })
}
