//! What an operator does to a cluster while other faults go on.

use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::try_join_all;
use lockstep_client::{Code, Error, TableChange, TableSettings};
use rand::prelude::*;
use tokio::sync::SetOnce;
use tokio::time::timeout;

use crate::history::{Fault, is_outage};
use crate::members::{Node, eventually};
use crate::workload::names_no_member;

const CHORE_PATIENCE: Duration = Duration::from_secs(1);
/// With this many replicas, and as many nodes, every group keeps a majority when one node is lost for good.
pub const SAFE_COPIES: u32 = 3;

/// Whether an operator's request was carried out. It may name a node, an index or a column that is not there just
/// now, or ask for more replicas than there are nodes.
pub async fn chore(request: impl Future<Output = Result<(), Error>>) -> Result<bool> {
    let is_untimely = |error: &Error| {
        let is_overtaken =
            ["replicas must be 1 to", "shards can only grow"].iter().any(|text| error.message.contains(text));
        error.code == Code::NotFound || names_no_member(error) || is_overtaken
    };
    match timeout(CHORE_PATIENCE, request).await {
        Ok(Ok(())) => Ok(true),
        Ok(Err(error)) if !is_outage(&error) && !is_untimely(&error) => {
            bail!("an operator's request failed with {}: {error}", error.code.name())
        }
        _ => Ok(false),
    }
}

/// How many seconds a wall clock is set wrong by: from a few, past the ten minutes that request ids last, to years.
pub fn clock_offset(rng: &mut StdRng) -> i64 {
    [3, 900, 86_400, 400_000_000][rng.random_range(0..4)] * if rng.random() { 1 } else { -1 }
}

/// Flushes or compacts the node's replicas of `tables`. False if none was.
pub async fn flush(node: &Node, tables: &[&str], compact: bool) -> Result<bool> {
    let name = node.name();
    let done = try_join_all(tables.iter().map(|table| chore(node.client.flush(table, &name, compact)))).await?;
    Ok(done.contains(&true))
}

pub async fn set_replicas(through: &Node, table: &str, replicas: u32) -> Result<bool> {
    let change = TableChange::Settings { replicas: Some(replicas), history_seconds: None, auto_compact: None };
    chore(through.client.alter_table(table, change)).await
}

/// Asks for a few more shards than `earlier` faults did for this table. Gives what it did.
pub fn split<'a>(
    through: &'a Node,
    table: &'a str,
    earlier: &[Fault],
    rng: &mut StdRng,
) -> impl Future<Output = Result<Option<String>>> + use<'a> {
    // Every replica costs the harness time, and so tables stay small.
    const MOST_SHARDS: u32 = 7;
    let asked = earlier.iter().filter(|fault| fault.kind == "split");
    let asked = asked.filter_map(|fault| fault.detail.strip_prefix(table)?.strip_prefix(" to ")?.parse().ok()).max();
    let shards = MOST_SHARDS.min(asked.unwrap_or(1) + *[1, 1, 2, 3].choose(rng).expect("there are choices"));
    async move {
        let change = TableChange::Configure(TableSettings { shards: Some(shards), ..Default::default() });
        let is_done = asked != Some(shards) && chore(through.client.alter_table(table, change)).await?;
        Ok(is_done.then(|| format!("{table} to {shards}")))
    }
}

/// Asks for the removal of a node, and succeeds once it is no member.
pub async fn remove(through: &Node, name: &str) -> Result<()> {
    // Unlike a node's status, this answer never comes from a catalog that is behind.
    match through.client.remove_node(name).await {
        Ok(()) => bail!("it is still a member"),
        Err(error) if names_no_member(&error) => Ok(()),
        Err(error) => {
            if error.message.contains("nowhere to go") {
                let tables = through.client.list_tables().await?;
                try_join_all(tables.iter().map(|table| set_replicas(through, &table.name, SAFE_COPIES))).await?;
            }
            Err(error.into())
        }
    }
}

/// Other faults may hold a change of members up for as long as they last, so its time runs from when `calm` is set.
pub async fn in_the_end<F: Future<Output = Result<()>>>(
    calm: &SetOnce<()>,
    what: &str,
    mut attempt: impl FnMut() -> F,
) -> Result<()> {
    loop {
        let is_calm = calm.initialized();
        let outcome = eventually(what, &mut attempt).await;
        if outcome.is_ok() || is_calm {
            return outcome;
        }
    }
}
