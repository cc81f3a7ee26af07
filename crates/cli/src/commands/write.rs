//! `lockstep write`: one request of mixed or conditional ops, as the HTTP API takes it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use lockstep_client::Client;
use lockstep_model::{OpResult, Table, TableId};
use lockstep_proto::json;

use crate::output::Output;

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  lockstep write chunks request.json
  echo '{"ops": [{"patch": {"id": 1, "year": 2025}, "if_version": 18}]}' | lockstep write notes -"#)]
pub struct WriteArgs {
    table: String,
    /// A JSON object with "ops", and perhaps "params", "all_or_nothing" and "request_id". "-" is standard input
    file: PathBuf,
}

pub async fn run(client: &Client, WriteArgs { table, file }: WriteArgs, output: Output) -> Result<()> {
    let body = if file.as_os_str() == "-" {
        std::io::read_to_string(std::io::stdin()).context("cannot read standard input")?
    } else {
        std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?
    };
    let request: json::WriteRequest = json::parse(body.trim_start_matches('\u{feff}').as_bytes())?;
    let schema = Table::create(TableId(0), &table, &client.describe_table(&table).await?.definition, u32::MAX)?;
    let reply = client.write(&table, request.to_model(&schema)?).await?;
    let held = !reply.results.iter().any(|result| matches!(result, OpResult::Conflict | OpResult::Aborted));
    let printed = output.list(&json::WriteReply::from(reply), "results");
    ensure!(held, "a condition did not hold; read the rows again, and repeat the ops that were not applied");
    printed
}
