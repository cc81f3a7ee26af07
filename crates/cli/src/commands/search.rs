//! `lockstep search`: a text query in `search` mode, with the few options that a search box has.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;
use lockstep_client::Client;
use lockstep_model::{QueryRequest, TextMode, TextQuery};

use super::flags::{FilterFlags, ReadFlags};
use super::parse_pair;
use super::query::print_page;
use crate::output::Output;

#[derive(Args)]
#[command(after_help = "\
Examples:
  lockstep search products steel kettle
  lockstep search products 'kettle -electric' --filter 'price < 50' --highlight
  lockstep query products --text 'steel kettle' --mode search --facet brand")]
pub struct SearchArgs {
    table: String,
    /// What to look for. -word excludes, +word requires, and double quotes mark a phrase
    #[arg(allow_hyphen_values = true)]
    words: String,
    /// Further words, if they are not quoted as one argument
    #[arg(value_name = "WORD")]
    more_words: Vec<String>,
    /// Where to search [default: every column with a text index]
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    text_columns: Vec<String>,
    /// Multiply a column's part of the score
    #[arg(long = "weight", value_name = "COL=N", value_parser = parse_pair::<f64>)]
    weights: Vec<(String, f64)>,
    /// Take the last word as the start of a word
    #[arg(long)]
    prefix: bool,
    /// Allow no typos, and no words run together or apart
    #[arg(long)]
    no_typos: bool,
    /// Search only the rows that pass this filter, and score them as if there were no others
    #[arg(long, value_name = "SQL")]
    statistics: Option<String>,
    /// The columns to show [default: all but vectors]
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    select: Option<Vec<String>>,
    /// The rows to show [default: 10]
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Also count the matches
    #[arg(long)]
    count: bool,
    /// Show where the words match
    #[arg(long)]
    highlight: bool,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    read: ReadFlags,
}

/// Puts a space before each `-word` of a search, which would otherwise be read as a run of short options.
pub fn keep_exclusions(arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments = Vec::from_iter(arguments);
    if arguments.get(1).is_some_and(|command| command == "search") {
        for argument in &mut arguments[2..] {
            if let Some(text) =
                argument.to_str().filter(|text| text.starts_with('-') && !text.starts_with("--") && text.len() > 2)
            {
                *argument = format!(" {text}").into();
            }
        }
    }
    arguments
}

pub async fn run(client: &Client, args: SearchArgs, output: Output) -> Result<()> {
    let text = TextQuery {
        query: [vec![args.words], args.more_words].concat().join(" "),
        mode: TextMode::Search,
        typos: args.no_typos.then_some(false),
        columns: args.text_columns,
        weights: args.weights.into_iter().collect(),
        prefix: args.prefix,
        statistics: args.statistics,
        ..TextQuery::default()
    };
    let request = QueryRequest {
        text: Some(text),
        params: args.filter.params(),
        filter: args.filter.filter,
        select: args.select,
        limit: args.limit,
        count: args.count,
        highlight: args.highlight.then(Vec::new),
        options: args.read.into(),
        ..QueryRequest::default()
    };
    print_page(&client.query(&args.table, request).await?, true, output)
}
