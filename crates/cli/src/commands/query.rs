//! `lockstep query` and `lockstep aggregate`.

use anyhow::{Result, ensure};
use clap::Args;
use lockstep_client::Client;
use lockstep_model::{AggregateRequest, Facet, Highlight, OrderBy, QueryReply, QueryRequest, VectorQuery};
use lockstep_proto::json::{self, JsonValue, Rows};
use serde::Serialize;

use super::flags::{FilterFlags, ReadFlags, TextFlags};
use crate::files::Cell;
use crate::output::{Format, Grid, Output, count, note, print};

const PAGE_ROWS: u64 = 1000;

#[derive(Args)]
#[command(after_help = "\
Examples:
  lockstep query notes --text 'raft log' --highlight
  lockstep query notes --near '[0.1, 0.2, 0.3]' --filter 'year >= 2020' --limit 5
  lockstep query notes --order-by year:desc --select id,year --count --facet author
  lockstep query notes --filter 'author = $name' --param name=Ada --all")]
pub struct QueryArgs {
    table: String,
    /// The columns to show [default: all but vectors]
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    select: Option<Vec<String>>,
    /// Columns, JSON paths, _score or _distance, each with an optional :desc
    #[arg(long, value_name = "COL[:desc]", value_delimiter = ',', value_parser = parse_order)]
    order_by: Vec<OrderBy>,
    /// The rows in a page [default: 10]
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// The rows to pass over first
    #[arg(long, value_name = "N", default_value_t = 0)]
    offset: u64,
    /// Go on from the cursor that --format json printed
    #[arg(long, value_name = "TOKEN")]
    cursor: Option<String>,
    /// Print every page, from one snapshot
    #[arg(long)]
    all: bool,
    /// Also count the matches
    #[arg(long)]
    count: bool,
    /// Also count a column's most frequent values
    #[arg(long = "facet", value_name = "COL[:N]", value_delimiter = ',', value_parser = parse_facet)]
    facets: Vec<Facet>,
    /// Show where the words match [default: in the searched columns]
    #[arg(long, value_name = "COL,COL", value_delimiter = ',', num_args = 0..=1, require_equals = true, requires = "any_text")]
    highlight: Option<Vec<String>>,
    /// Also show the work done in each shard
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    vector: VectorFlags,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    read: ReadFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Vector search")]
struct VectorFlags {
    /// Numbers, as 0.1,0.2 or [0.1, 0.2], or @FILE to read them. With --text, the search is hybrid
    #[arg(long, value_name = "VECTOR", value_parser = parse_vector, allow_hyphen_values = true)]
    near: Option<Box<[f32]>>,
    /// Where to search [default: the only column with a vector index]
    #[arg(long, value_name = "COL", requires = "near")]
    vector_column: Option<String>,
    /// How many nearest rows to find and page through [default: the limit, or 100 if hybrid]
    #[arg(short, long, value_name = "N", requires = "near")]
    k: Option<u64>,
    /// Compare with every row
    #[arg(long, requires = "near")]
    exact: bool,
    /// Scale the approximate search's candidates [default: 1]
    #[arg(long, value_name = "N", requires = "near")]
    effort: Option<f64>,
    /// Scale the shortlist that is ranked at full precision
    #[arg(long, value_name = "N", requires = "near")]
    overfetch: Option<f64>,
}

fn parse_order(text: &str) -> Result<OrderBy, String> {
    Ok(match text.trim().rsplit_once([':', ' ']).map(|(column, direction)| (column, direction.to_lowercase())) {
        Some((column, way)) if way == "asc" || way == "desc" => {
            OrderBy { column: column.into(), descending: way == "desc" }
        }
        _ => OrderBy { column: text.trim().into(), descending: false },
    })
}

fn parse_facet(text: &str) -> Result<Facet, String> {
    let limited = text.rsplit_once(':').and_then(|(column, limit)| Some((column, Some(limit.parse().ok()?))));
    let (column, limit) = limited.unwrap_or((text, None));
    Ok(Facet { column: column.into(), limit })
}

fn parse_vector(text: &str) -> Result<Box<[f32]>, String> {
    let text = text
        .strip_prefix('@')
        .map_or(Ok(text.to_owned()), std::fs::read_to_string)
        .map_err(|error| error.to_string())?;
    Ok(crate::load::vector(&Cell::Text(text.into())).ok_or("expected finite numbers, as in 0.1,0.2")?.into())
}

pub async fn query(client: &Client, args: QueryArgs, output: Output) -> Result<()> {
    let VectorFlags { near, vector_column: column, k, exact, effort, overfetch } = args.vector;
    ensure!(!args.all || near.is_none() || k.is_some(), "--all with --near needs -k, the number of nearest rows");
    let request = QueryRequest {
        text: args.text.into_query(),
        vector: near.map(|near| VectorQuery { column, near: near.into(), k, exact, effort, overfetch }),
        params: args.filter.params(),
        filter: args.filter.filter,
        order_by: args.order_by,
        count: args.count,
        facets: args.facets,
        highlight: args.highlight,
        select: args.select,
        limit: args.limit.or(args.all.then_some(PAGE_ROWS)),
        offset: args.offset,
        cursor: args.cursor,
        explain: args.explain,
        options: args.read.into(),
    };
    let (mut pages, mut is_first) = (client.pages(&args.table, request), true);
    while let Some(page) = pages.next().await? {
        print_page(&page, std::mem::take(&mut is_first), output)?;
        if !args.all || page.rows.num_rows() == 0 {
            break;
        }
    }
    Ok(())
}

pub(super) fn print_page(page: &QueryReply, is_first: bool, output: Output) -> Result<()> {
    let rows = Rows::new(&page.rows)?;
    let reply = json::QueryReply::new(page, &rows);
    match (output.format, &page.highlights) {
        (Format::Table, Some(highlights)) => {
            let objects = rows.iter().map(|row| serde_json::to_string(&row)).collect::<Result<Vec<_>, _>>()?;
            let mut grid = Grid::default();
            for (object, highlights) in objects.iter().zip(highlights) {
                grid.add_object(object)?;
                highlights.iter().for_each(|(column, highlight)| grid.set_text(column, &marked(highlight)));
            }
            print(&grid.render())?;
        }
        _ => output.list(&reply, "rows")?,
    }
    if is_first && output.format != Format::Json { print_extras(page, &reply, output) } else { Ok(()) }
}

/// The total, the facets and the plan. Beside JSON Lines they go to standard error, so that each line is a row.
fn print_extras(page: &QueryReply, reply: &json::QueryReply, output: Output) -> Result<()> {
    #[derive(Serialize)]
    struct Counted<'a> {
        value: JsonValue<'a>,
        count: u64,
    }

    let reply = serde_json::to_string(reply)?;
    let members = crate::files::json::fields(&reply)?;
    let mut extras = members.iter().filter(|(name, _)| matches!(&**name, "total" | "facets" | "plan"));
    if output.format == Format::Jsonl {
        extras.for_each(|(name, value)| note(format!("{name}: {}", value.to_json())));
        return Ok(());
    }
    page.total.map_or(Ok(()), |total| output.heading(&format!("{} in all", count(total, "matching row"))))?;
    for facet in &page.facets {
        let counts = facet.counts.iter().map(|(value, count)| Counted { value: JsonValue(value), count: *count });
        output.heading(&format!("By {}", facet.column))?;
        output.rows(counts)?;
    }
    if let Some((_, plan)) = extras.find(|(name, _)| name == "plan") {
        output.heading("Plan")?;
        output.list(&serde_json::value::RawValue::from_string(plan.to_json().into_owned())?, "shards")?;
    }
    Ok(())
}

/// The snippet with its matches in brackets.
fn marked(highlight: &Highlight) -> String {
    let mut text = String::new();
    for (at, c) in (0..).zip(highlight.text.chars()) {
        text.extend(highlight.matches.iter().any(|&(start, _)| start == at).then_some('['));
        text.push(c);
        text.extend(highlight.matches.iter().any(|&(_, end)| end == at + 1).then_some(']'));
    }
    text
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lockstep aggregate orders\n  lockstep aggregate orders 'count(*)' 'sum(price)' --group-by country"
)]
pub struct AggregateArgs {
    table: String,
    /// count(*), or count, sum, min, max or avg of a column
    #[arg(value_name = "METRIC", default_value = "count(*)")]
    metrics: Vec<String>,
    /// The columns whose values make the groups
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    group_by: Vec<String>,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    read: ReadFlags,
}

pub async fn aggregate(client: &Client, args: AggregateArgs, output: Output) -> Result<()> {
    let AggregateArgs { table, metrics, group_by, text, filter, read } = args;
    let (params, text, options) = (filter.params(), text.into_query(), read.into());
    let request = AggregateRequest { filter: filter.filter, params, text, group_by, metrics, options };
    let reply = client.aggregate(&table, request).await?;
    output.list(&json::AggregateReply::new(&reply, &Rows::new(&reply.rows)?), "rows")
}
