//! `lockstep changes`, and `lockstep feed` for its named consumers.

use std::pin::pin;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, Subcommand};
use lockstep_client::{ChangeOptions, ChangePages, ChangesReply, Client};
use lockstep_model::{Code, quoted};
use lockstep_proto::json::{self, Rows};

use super::{Group, interrupted};
use crate::output::{Format, Output, note};

#[derive(Args)]
#[command(after_help = "\
Prints a line of JSON for each change, and at the end the token to go on from, on standard error.
With --format json, each line is a page as the HTTP API gives it, with that token as \"next\".

Examples:
  lockstep changes notes --since monday
  lockstep changes notes --follow --feed mirror")]
pub struct ChangesArgs {
    table: String,
    /// Where to begin [default: the place of --feed, or else an empty table]
    #[arg(long, value_name = "TOKEN|NAME")]
    since: Option<String>,
    /// Wait for more changes until interrupted
    #[arg(long)]
    follow: bool,
    /// Record in this named feed how far the changes were printed. It keeps history until `lockstep feed drop`
    #[arg(long, value_name = "NAME")]
    feed: Option<String>,
    /// The most changes to ask for at once [default: 1000]
    #[arg(long, value_name = "N")]
    page_size: Option<u64>,
}

pub async fn changes(client: &Client, args: ChangesArgs, output: Output) -> Result<()> {
    let ChangesArgs { table, since, follow, feed, page_size } = args;
    let options = ChangeOptions { since, limit: page_size, follow, feed: feed.clone() };
    let mut pages = client.change_pages(&table, options).await?;
    if let (Some(name), None) = (&feed, pages.since()) {
        note(format!("there is no feed {} yet, so the changes begin from an empty table", quoted(name)));
    }
    let (mut interrupt, mut has_printed) = (pin!(interrupted()?), false);
    let ended = loop {
        let page = tokio::select! {
            biased;
            () = &mut interrupt => break stop(&mut pages, follow).await,
            page = pages.next() => page,
        };
        match page {
            // If this fails, the place is past changes that nobody has seen, so it is neither recorded nor shown.
            Ok(Some(page)) => print_page(&page, output)?,
            Ok(None) => break Ok(()),
            Err(error) if error.code == Code::SnapshotExpired => {
                return Err(anyhow!("{error}; begin again with an empty copy, and keep history with --feed"));
            }
            Err(error) => break Err(error.into()),
        }
        has_printed = true;
    };
    if let Some(token) = pages.since().filter(|_| has_printed) {
        note(format!("go on with --since {token}"));
    }
    ended
}

/// An interrupt is the only way to end `--follow`, so it is a failure only otherwise.
async fn stop(pages: &mut ChangePages, follow: bool) -> Result<()> {
    tokio::select! {
        recorded = pages.record() => recorded?,
        () = interrupted()? => return Err(anyhow!("interrupted again, before the feed was moved")),
    }
    ensure!(follow, "interrupted before the last change");
    Ok(())
}

fn print_page(page: &ChangesReply, output: Output) -> Result<()> {
    let rows = Rows::new(&page.rows)?;
    let page = json::ChangesReply::new(page, &rows);
    match output.format {
        Format::Json => output.object(&page),
        Format::Jsonl | Format::Table => Output { format: Format::Jsonl }.rows(page.changes),
    }
}

#[derive(Subcommand)]
#[command(after_help = "\
Examples:
  lockstep feed set notes mirror --since monday
  lockstep feed list notes
  lockstep feed drop notes mirror")]
pub enum FeedCommand {
    /// Record a consumer's place, and keep the table's history from there on
    Set {
        table: String,
        name: String,
        /// [default: the present]
        #[arg(long, value_name = "TOKEN|NAME")]
        since: Option<String>,
    },
    /// Show a consumer's place, and how far behind it is
    Get { table: String, name: String },
    /// List a table's named feeds
    List { table: String },
    /// Forget a consumer, so that compaction can free the history that it held
    Drop { table: String, name: String },
}

pub(super) async fn feed(client: &Client, group: Group<FeedCommand>, output: Output) -> Result<()> {
    match group.command {
        FeedCommand::Set { table, name, since } => {
            output.object(&json::Feed::from(client.set_feed(&table, &name, since.as_deref()).await?))
        }
        FeedCommand::Get { table, name } => output.object(&json::Feed::from(client.get_feed(&table, &name).await?)),
        FeedCommand::List { table } => output.list(&json::FeedList::from(client.list_feeds(&table).await?), "feeds"),
        FeedCommand::Drop { table, name } => Ok(client.drop_feed(&table, &name).await?),
    }
}
