//! The commands that take keys: `get`, `contains`, `update` and `delete`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clap::Args;
use lockstep_client::Client;
use lockstep_model::{
    ColumnType, ContainsRequest, GetRequest, Op, OpResult, Position, TableSpec, WriteReply, WriteRequest, ipc, quoted,
};
use lockstep_proto::json::{self, Rows};
use serde_json::json;

use super::flags::{FilterFlags, ReadFlags};
use super::parse_pair;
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
    check_sequence(&spec, sequence)?;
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
    report(reply, &args.keys, "deleted", output)
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  lockstep update products 1 2 --set 'stock=stock - $n' --param n=2
  lockstep update products --filter 'stock >= 100' --set 'price=price * 0.9' --set sale=true")]
pub struct UpdateArgs {
    table: String,
    #[arg(value_name = "KEY", allow_negative_numbers = true, help = KEY_HELP)]
    #[arg(required_unless_present = "filter", conflicts_with = "filter")]
    keys: Vec<String>,
    /// A column and its new value, as SQL over the row as it was. Put a string in single quotes
    #[arg(long, value_name = "COL=SQL", required = true, value_parser = parse_pair::<String>)]
    set: Vec<(String, String)>,
    /// Update only a row that has this _version, and fail otherwise
    #[arg(long, value_name = "N", conflicts_with = "filter")]
    if_version: Option<u64>,
    /// In a table with a sequence column, the update's place in it. Newer rows are spared
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
    sequence: Option<String>,
    #[command(flatten)]
    filter: FilterFlags,
}

pub async fn update(client: &Client, args: UpdateArgs, output: Output) -> Result<()> {
    let mut set = BTreeMap::new();
    for (column, sql) in &args.set {
        ensure!(
            set.insert(column.trim().to_owned(), sql.clone()).is_none(),
            "--set names {} twice",
            quoted(column.trim())
        );
    }
    let (spec, sequence) = (client.describe_table(&args.table).await?.definition, args.sequence.as_deref());
    if sequence.is_some() || args.if_version.is_none() {
        check_sequence(&spec, sequence)?;
    }
    let sequence = sequence.map(|text| sequence_value(&spec, text)).transpose()?;
    let (params, if_version) = (args.filter.params(), args.if_version.map(Position));
    let (ops, rows) = match args.filter.filter {
        Some(filter) => (vec![Op::UpdateWhere { filter, set, sequence }], ipc::no_rows()),
        None => (vec![Op::Update { set, if_version, sequence }; args.keys.len()], key_rows(&spec, &args.keys, None)?),
    };
    let reply =
        client.write(&args.table, WriteRequest { request_id: None, ops, rows, params, all_or_nothing: false }).await?;
    let held = !reply.results.contains(&OpResult::Conflict);
    let printed = report(reply, &args.keys, "updated", output);
    ensure!(held, "--if-version did not hold; read the row again");
    printed
}

/// Prints the number of rows to which something was `done`, and remarks on the keys to which it was not.
fn report(reply: WriteReply, keys: &[String], done: &str, output: Output) -> Result<()> {
    let mut total = 0;
    for (index, result) in reply.results.into_iter().enumerate() {
        match (result, keys.get(index)) {
            (OpResult::Deleted(rows) | OpResult::Updated(rows), _) => total += rows,
            (OpResult::Applied(_), _) => total += 1,
            (other, key) => note(format!("key {}: {}", quoted(key.map_or("", |key| key)), other.status())),
        }
    }
    match output.format {
        Format::Table => print(&format!("{} {done}\n", count(total, "row"))),
        _ => output.object(&json!({done: total, "after": reply.after})),
    }
}

fn check_sequence(spec: &TableSpec, sequence: Option<&str>) -> Result<()> {
    match &spec.sequence {
        Some(column) => {
            ensure!(sequence.is_some(), "this table orders writes by {}; pass --sequence VALUE", quoted(column))
        }
        None => ensure!(sequence.is_none(), "this table has no sequence column; leave out --sequence"),
    }
    Ok(())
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
