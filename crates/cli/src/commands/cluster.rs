//! The commands that operate a cluster: `cluster`, `flush`, `compact` and `verify`.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use lockstep_client::Client;
use lockstep_model::{Event, NodeStatus, Verdict, VerifyReport, quoted};
use lockstep_proto::json;

use crate::output::{Format, Grid, Output, count, note, print};

const POLL: Duration = Duration::from_millis(500);

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lockstep cluster status\n  lockstep cluster events --limit 50\n  lockstep cluster safe-to-stop n2 --wait\n  lockstep cluster remove n3 --wait"
)]
pub struct ClusterArgs {
    #[command(subcommand)]
    command: Option<ClusterCommand>,
}

#[derive(Subcommand)]
enum ClusterCommand {
    /// Show each node's state, leaders and lag, whether it is safe to stop, and any warnings (the default)
    Status,
    /// Show the starts, elections, moves, repairs, schema changes and slow queries of every node, newest first
    Events {
        /// How many to show, up to 10000
        #[arg(long, default_value_t = Event::DEFAULT_LIMIT)]
        limit: u32,
    },
    /// Succeed if every node in --url is ready to serve; for health checks, so it needs no token and never retries
    Ready,
    /// Succeed if every shard, and the catalog, would keep a caught-up majority without a node
    SafeToStop {
        node: String,
        /// Wait until that is so
        #[arg(long)]
        wait: bool,
    },
    /// Move a node's replicas away, whether it is alive or dead, and then remove it
    Remove {
        node: String,
        /// Return only when the node has left the cluster
        #[arg(long)]
        wait: bool,
    },
}

pub async fn cluster(client: &Client, args: ClusterArgs, output: Output) -> Result<()> {
    match args.command.unwrap_or(ClusterCommand::Status) {
        ClusterCommand::Status => status(client, output).await,
        ClusterCommand::Events { limit } => {
            output.list(&json::EventList::from(client.events(Some(limit)).await?), "events")
        }
        ClusterCommand::Ready => Ok(client.check_ready().await?),
        ClusterCommand::SafeToStop { node, wait } => safe_to_stop(client, &node, wait).await,
        ClusterCommand::Remove { node, wait } => remove(client, &node, wait).await,
    }
}

async fn status(client: &Client, output: Output) -> Result<()> {
    let status = client.cluster_status().await?;
    let moves = count(status.moves, "replica move");
    output.list(&json::ClusterStatus::from(status.clone()), "nodes")?;
    output.heading(&format!("{moves} to finish; feature level {}", status.feature_level))?;
    // Only `json` has them among its data.
    if output.format != Format::Json {
        for warning in &status.warnings {
            note(format!("warning: table {}: {}", quoted(&warning.table), warning.message));
        }
    }
    Ok(())
}

async fn safe_to_stop(client: &Client, node: &str, wait: bool) -> Result<()> {
    loop {
        let nodes = client.cluster_status().await?.nodes;
        match nodes.iter().find(|member| member.name == node) {
            None => bail!("the cluster has no node {}; see `lockstep cluster status`", quoted(node)),
            Some(member) if member.safe_to_stop => return Ok(()),
            Some(_) if wait => tokio::time::sleep(POLL).await,
            Some(member) => bail!("without {node}, {} would have no caught-up majority", in_the_way(member)),
        }
    }
}

/// No table is named if only the catalog needs the node, if the token is for other tables, or by a server of level 1.
fn in_the_way(node: &NodeStatus) -> String {
    let names: Vec<_> = node.needed_by.iter().map(|table| quoted(table).to_string()).collect();
    match names.as_slice() {
        [] => "a shard or the catalog".into(),
        [table] => format!("table {table}"),
        tables => format!("tables {}", tables.join(", ")),
    }
}

async fn remove(client: &Client, node: &str, wait: bool) -> Result<()> {
    client.remove_node(node).await?;
    while client.cluster_status().await?.nodes.iter().any(|member| member.name == node) {
        if !wait {
            note(format!("{node} is draining; keep it running until `lockstep cluster status` no longer lists it"));
            break;
        }
        tokio::time::sleep(POLL).await;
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
