//! The flags that several reading commands share.

use clap::{Args, ValueEnum};
use lockstep_model::{Consistency, Operator, Params, ReadOptions, TextQuery, Value};
use lockstep_proto::json::Param;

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
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    text: Option<String>,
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
}

#[derive(Clone, Copy, ValueEnum)]
enum Connective {
    Or,
    And,
}

impl TextFlags {
    pub fn into_query(self) -> Option<TextQuery> {
        let operator = match self.operator {
            Connective::Or => Operator::Or,
            Connective::And => Operator::And,
        };
        let weights = self.weights.into_iter().collect();
        Some(TextQuery { query: self.text?, columns: self.text_columns, operator, weights, prefix: self.prefix })
    }
}
