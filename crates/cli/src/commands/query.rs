//! `lockstep query`, `lockstep queries` and `lockstep aggregate`.

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, ValueEnum};
use lockstep_client::Client;
use lockstep_model::{
    AggregateRequest, Collapse, FacetQuery, Fusion, FusionMethod, Highlight, QueryBatch, QueryReply, QueryRequest,
    Value, VectorQuery,
};
use lockstep_proto::json::{self, FacetCount, Param, Rows};

use super::flags::{FilterFlags, ReadFlags, TextFlags, parse_param};
use super::{lists, parse_pair};
use crate::files::Cell;
use crate::output::{Format, Grid, Output, count, note, print};

const PAGE_ROWS: u64 = 1000;

#[derive(Args)]
#[command(after_help = "\
Examples:
  lockstep query notes --text 'raft log' --highlight
  lockstep query notes --near '[0.1, 0.2, 0.3]' --filter 'year >= 2020' --limit 5
  lockstep query notes --order-by year:desc --select id,year --count --facet author
  lockstep query notes --text raft --score '_score * ln(2 + stars)' --collapse author --ranges year=2000,2010,2020
  lockstep query notes --filter 'author = $name' --param name=Ada --all")]
pub struct QueryArgs {
    table: String,
    /// The columns to show [default: all but vectors]
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    select: Option<Vec<String>>,
    /// Rank by an expression over columns, _score and _distance
    #[arg(long, value_name = "SQL", allow_hyphen_values = true)]
    score: Option<String>,
    /// Columns, JSON paths, _score, _distance or expressions, each with an optional :desc
    #[arg(long, value_name = "COL[:desc]")]
    order_by: Vec<String>,
    /// Keep only the best row, or the best N, of each value
    #[arg(long, value_name = "COL[:N]")]
    collapse: Option<String>,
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
    #[arg(long = "facet", value_name = "COL[:N]")]
    facets: Vec<String>,
    /// Also count a column's values from each bound up to the next
    #[arg(long, value_name = "COL=BOUND,BOUND", value_parser = parse_ranges)]
    ranges: Vec<FacetQuery>,
    /// Count a --facet or --ranges under this filter instead; "true" lifts the filter
    #[arg(long = "facet-filter", value_name = "COL=SQL", value_parser = parse_pair::<String>)]
    facet_filters: Vec<(String, String)>,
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
#[command(next_help_heading = "Vector search", group = ArgGroup::new("target").args(["near", "like"]))]
struct VectorFlags {
    /// Numbers, as 0.1,0.2 or [0.1, 0.2], or @FILE to read them. With --text, the search is hybrid
    #[arg(long, value_name = "VECTOR", value_parser = parse_vector, allow_hyphen_values = true)]
    near: Option<Box<[f32]>>,
    /// Search with the vector of the row that has this key. Give it once for each key column
    #[arg(long, value_name = "COL=VALUE", value_parser = parse_param)]
    like: Vec<(String, Value)>,
    /// Where to search [default: the only column with a vector index]
    #[arg(long, value_name = "COL", requires = "target")]
    vector_column: Option<String>,
    /// How many nearest rows to find and page through [default: the limit, or 100 if hybrid]
    #[arg(short, long, value_name = "N", requires = "target")]
    k: Option<u64>,
    /// Compare with every row
    #[arg(long, requires = "target")]
    exact: bool,
    /// Scale the approximate search's candidates [default: 1]
    #[arg(long, value_name = "N", requires = "target")]
    effort: Option<f64>,
    /// Scale the shortlist that is ranked at full precision
    #[arg(long, value_name = "N", requires = "target")]
    overfetch: Option<f64>,
    /// Drop rows that are further away
    #[arg(long, value_name = "N", requires = "target", allow_negative_numbers = true)]
    max_distance: Option<f64>,
    /// How a hybrid search joins its two lists
    #[arg(long, value_name = "METHOD", requires = "target")]
    fusion: Option<Method>,
    /// Multiply the text list's part of a hybrid score [default: 1]
    #[arg(long, value_name = "N", requires = "target")]
    text_weight: Option<f64>,
    /// Multiply the vector list's part of a hybrid score [default: 1]
    #[arg(long, value_name = "N", requires = "target")]
    vector_weight: Option<f64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Method {
    Rrf,
    Linear,
}

impl VectorFlags {
    fn fusion(&self) -> Option<Fusion> {
        let (text, vector) = (self.text_weight, self.vector_weight);
        let method = match self.fusion {
            Some(Method::Linear) => FusionMethod::Linear,
            Some(Method::Rrf) => FusionMethod::Rrf,
            None => text.or(vector).map(|_| FusionMethod::default())?,
        };
        Some(Fusion { method, text, vector })
    }

    fn into_query(self) -> Option<VectorQuery> {
        let Self { near, like, vector_column: column, k, exact, effort, overfetch, max_distance, .. } = self;
        let like = (!like.is_empty()).then(|| like.into_iter().collect());
        let near = near.map(Vec::from).or(like.as_ref().map(|_| Vec::new()))?;
        Some(VectorQuery { column, near, like, k, exact, effort, overfetch, max_distance })
    }
}

fn parse_ranges(text: &str) -> Result<FacetQuery, String> {
    let (column, bounds) = text.rsplit_once('=').ok_or("expected a column and its bounds, as in price=0,10,50")?;
    let bound = |text: &str| serde_json::from_str(text).map_or_else(|_| text.trim().into(), |Param(value)| value);
    Ok(FacetQuery { column: column.into(), bounds: bounds.split(',').map(bound).collect(), ..FacetQuery::default() })
}

fn parse_vector(text: &str) -> Result<Box<[f32]>, String> {
    let text = text
        .strip_prefix('@')
        .map_or(Ok(text.to_owned()), std::fs::read_to_string)
        .map_err(|error| error.to_string())?;
    Ok(crate::load::vector(&Cell::Text(text.into())).ok_or("expected finite numbers, as in 0.1,0.2")?.into())
}

pub async fn query(client: &Client, args: QueryArgs, output: Output) -> Result<()> {
    let (fusion, vector) = (args.vector.fusion(), args.vector.into_query());
    let has_k = vector.as_ref().is_none_or(|vector| vector.k.is_some());
    ensure!(!args.all || has_k, "--all with --near needs -k, the number of nearest rows");
    let mut facets = [lists::facets(&args.facets), args.ranges].concat();
    for (column, filter) in args.facet_filters {
        let facet = facets.iter_mut().find(|facet| facet.column == column);
        facet.with_context(|| format!("--facet-filter names {column:?}, which no --facet or --ranges does"))?.filter =
            Some(filter);
    }
    let request = QueryRequest {
        text: args.text.into_query(),
        vector,
        fusion,
        params: args.filter.params(),
        filter: args.filter.filter,
        score: args.score,
        order_by: lists::order(&args.order_by),
        collapse: args.collapse.as_deref().map(lists::with_count).map(|(column, rows)| Collapse { column, rows }),
        count: args.count,
        facets: Vec::new(),
        facet_queries: facets,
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

#[derive(Args)]
#[command(after_help = r#"Example:
  lockstep queries notes '{"queries": [{"text": {"query": "raft"}}, {"count": true, "limit": 0}]}'"#)]
pub struct QueriesArgs {
    table: String,
    /// The request as the HTTP API takes it, or @FILE to read it
    #[arg(value_name = "JSON", value_parser = parse_batch)]
    batch: QueryBatch,
}

fn parse_batch(text: &str) -> Result<QueryBatch, String> {
    let body = text
        .strip_prefix('@')
        .map_or(Ok(text.to_owned()), std::fs::read_to_string)
        .map_err(|error| error.to_string())?;
    json::parse::<json::QueriesRequest>(body.trim_start_matches('\u{feff}').as_bytes())
        .map(Into::into)
        .map_err(|error| error.message)
}

pub async fn queries(client: &Client, args: QueriesArgs, output: Output) -> Result<()> {
    for (number, page) in client.queries(&args.table, args.batch).await?.iter().enumerate() {
        output.heading(&format!("Query {number}"))?;
        print_page(page, true, output)?;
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
    let reply = serde_json::to_string(reply)?;
    let members = crate::files::json::fields(&reply)?;
    let mut extras = members.iter().filter(|(name, _)| matches!(&**name, "total" | "facets" | "plan"));
    if output.format == Format::Jsonl {
        extras.for_each(|(name, value)| note(format!("{name}: {}", value.to_json())));
        return Ok(());
    }
    page.total.map_or(Ok(()), |total| output.heading(&format!("{} in all", count(total, "matching row"))))?;
    for facet in &page.facets {
        output.heading(&format!("By {}", facet.name))?;
        output.rows(FacetCount::all(facet))?;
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
    /// count(*), or count, sum, min, max or avg of a column or expression, or count(distinct COL)
    #[arg(value_name = "METRIC", default_value = "count(*)")]
    metrics: Vec<String>,
    /// The columns or expressions whose values make the groups
    #[arg(long, value_name = "COL,COL")]
    group_by: Vec<String>,
    /// Groups or metrics as they are written, each with an optional :desc
    #[arg(long, value_name = "COL[:desc]")]
    order_by: Vec<String>,
    /// The most groups to show
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    read: ReadFlags,
}

pub async fn aggregate(client: &Client, args: AggregateArgs, output: Output) -> Result<()> {
    let AggregateArgs { table, metrics, group_by, order_by, limit, text, filter, read } = args;
    let (group_by, order_by) = (lists::items(&group_by).map(String::from).collect(), lists::order(&order_by));
    let (params, text, options) = (filter.params(), text.into_query(), read.into());
    let request = AggregateRequest { filter: filter.filter, params, text, group_by, metrics, order_by, limit, options };
    let reply = client.aggregate(&table, request).await?;
    output.list(&json::AggregateReply::new(&reply, &Rows::new(&reply.rows)?), "rows")
}
