//! The flags that several reading commands share.

use clap::{Args, ValueEnum};
use lockstep_model::{Consistency, Operator, Params, ReadOptions, TextMode, TextQuery, Value};
use lockstep_proto::json::{self, Param};

use super::parse_pair;

#[derive(Args)]
#[command(next_help_heading = "Consistency")]
pub struct ReadFlags {
    /// Local reads may lag, and need no quorum
    #[arg(long, value_name = "LEVEL", default_value = "linearizable")]
    consistency: Level,
    /// Read something at least as new as this token
    #[arg(long, value_name = "TOKEN")]
    after: Option<String>,
    /// Read exactly at this token or named snapshot
    #[arg(long, value_name = "TOKEN|NAME")]
    snapshot: Option<String>,
    /// Read on this node, for the shards that it holds
    #[arg(long, value_name = "NODE")]
    replica: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    Linearizable,
    Local,
}

impl From<ReadFlags> for ReadOptions {
    fn from(ReadFlags { consistency, after, snapshot, replica }: ReadFlags) -> Self {
        let consistency = match consistency {
            Level::Linearizable => Consistency::Linearizable,
            Level::Local => Consistency::Local,
        };
        Self { consistency, after, snapshot, replica }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Filter")]
pub struct FilterFlags {
    /// A SQL condition, such as "price < 10 AND meta.colour = 'red'"
    #[arg(long, value_name = "SQL", allow_hyphen_values = true)]
    pub filter: Option<String>,
    /// The value of a $NAME in a filter or an expression: JSON, or else a string
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parse_param)]
    params: Vec<(String, Value)>,
}

impl FilterFlags {
    pub fn params(&self) -> Params {
        self.params.iter().cloned().collect()
    }
}

pub fn parse_param(text: &str) -> Result<(String, Value), String> {
    let (name, value) = parse_pair::<String>(text)?;
    Ok((name, serde_json::from_str(&value).map_or(Value::String(value), |Param(value)| value)))
}

#[derive(Args)]
#[command(next_help_heading = "Text search")]
pub struct TextFlags {
    /// Words to rank by; double quotes mark a phrase
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true, group = "any_text")]
    text: Option<String>,
    /// A text object of the HTTP API, for must, should, must_not and boost
    #[arg(long, value_name = "JSON", value_parser = parse_text, group = "any_text")]
    #[arg(conflicts_with_all = ["mode", "no_typos", "text_columns", "operator", "weights", "prefix", "statistics"])]
    text_json: Option<TextQuery>,
    /// search puts exact matches first, allows typos, and reads -word and +word
    #[arg(long, default_value = "bm25", requires = "text")]
    mode: Mode,
    /// In search mode, allow no typos, and no words run together or apart
    #[arg(long, requires = "text")]
    no_typos: bool,
    /// Where to search [default: every column with a text index]
    #[arg(long, value_name = "COL,COL", value_delimiter = ',', requires = "text")]
    text_columns: Vec<String>,
    /// Whether any word is enough, or each is needed
    #[arg(long, default_value = "or", requires = "text")]
    operator: Connective,
    /// Multiply a column's part of the score
    #[arg(long = "weight", value_name = "COL=N", value_parser = parse_pair::<f64>, requires = "text")]
    weights: Vec<(String, f64)>,
    /// Take the last word as the start of a word
    #[arg(long, requires = "text")]
    prefix: bool,
    /// Search only the rows that pass this filter, and score them as if there were no others
    #[arg(long, value_name = "SQL", requires = "text")]
    statistics: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Connective {
    Or,
    And,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Bm25,
    Search,
}

fn parse_text(text: &str) -> Result<TextQuery, String> {
    json::parse(text.as_bytes()).map(|json::Text(text)| text).map_err(|error| error.message)
}

impl TextFlags {
    pub fn into_query(self) -> Option<TextQuery> {
        let operator = match self.operator {
            Connective::Or => Operator::Or,
            Connective::And => Operator::And,
        };
        let mode = match self.mode {
            Mode::Bm25 => TextMode::Bm25,
            Mode::Search => TextMode::Search,
        };
        let Some(query) = self.text else { return self.text_json };
        let (weights, typos) = (self.weights.into_iter().collect(), self.no_typos.then_some(false));
        let (columns, prefix, statistics) = (self.text_columns, self.prefix, self.statistics);
        Some(TextQuery { query, mode, typos, columns, operator, weights, prefix, statistics, ..TextQuery::default() })
    }
}
