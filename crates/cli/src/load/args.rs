//! The flags of `lockstep load`.

use std::path::PathBuf;

use lockstep_model::ColumnSpec;

use super::change::Marker;
use crate::commands::definition::parse_column;
use crate::commands::layout::LayoutFlags;
use crate::commands::parse_pair;
use crate::files::ReadOptions;
use crate::spelling::{DateOrder, DecimalMark, Style};

#[derive(Debug, Default, clap::Parser)]
#[command(after_help = "\
Examples:
  lockstep load products products.csv --key sku --search title,description --language english
  lockstep load passages part-*.parquet --key doc,chunk --vector embedding
  lockstep load reviews reviews/ --row-number id
  lockstep load products changes.jsonl --sequence updated_at --delete-when op=delete
  kcat -C -t shop.products | lockstep load products - --debezium --sequence lsn")]
pub struct LoadArgs {
    pub table: String,
    /// CSV, TSV, JSON, JSON Lines, Parquet, Arrow or xlsx; plain, gzip or zstd; or a folder of them. "-" is standard
    /// input
    #[arg(value_name = "FILE", default_value = "-")]
    pub files: Vec<PathBuf>,
    /// Print the table and check every row, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Copy broken records to FILE and go on
    #[arg(long, value_name = "FILE")]
    pub rejects: Option<PathBuf>,
    /// Fields to leave out
    #[arg(long, value_name = "COL,COL", value_delimiter = ',')]
    pub ignore: Vec<String>,
    /// Load a field into a column of another name
    #[arg(long, value_name = "OLD=NEW", value_parser = parse_pair::<String>)]
    pub rename: Vec<(String, String)>,
    /// Take each JSON object for a row as it is, even if it looks like another tool's export
    #[arg(long)]
    pub plain_json: bool,
    /// The decimal mark, where 1,234 or 1.234 leaves it open
    #[arg(long, value_name = "MARK")]
    pub decimal: Option<DecimalMark>,
    /// The order of day and month, where 01/02/2024 leaves it open
    #[arg(long, value_name = "ORDER")]
    pub dates: Option<DateOrder>,

    /// The columns that identify a row [default: id or _id]
    #[arg(long, value_name = "COL,COL", value_delimiter = ',', help_heading = "The table")]
    pub key: Vec<String>,
    /// Add each record's number, from 1, as a column, which is the key unless --key names one
    #[arg(long, value_name = "COL", conflicts_with = "debezium", help_heading = "The table")]
    pub row_number: Option<String>,
    /// A column's type, in place of the inferred one, as in zip=string or emb=vector(384)
    #[arg(long = "type", value_name = "COL=TYPE", value_parser = parse_column, help_heading = "The table")]
    pub types: Vec<ColumnSpec>,
    #[command(flatten)]
    pub layout: LayoutFlags,

    /// The integer or timestamp that orders the changes to a key, so that they may arrive in any order
    #[arg(long, value_name = "COL", help_heading = "Change streams")]
    pub sequence: Option<String>,
    /// Set only the columns that a record has, and keep the row's others
    #[arg(long, help_heading = "Change streams")]
    pub patch: bool,
    /// Delete the key of a record that has this value, or in which a bare COL is true
    #[arg(long, value_name = "COL[=VALUE]", value_parser = Marker::parse, help_heading = "Change streams")]
    pub delete_when: Vec<Marker>,
    /// Read Debezium's JSON envelopes. --sequence may then name a field of "source", or binlog
    #[arg(long, help_heading = "Change streams")]
    pub debezium: bool,
    /// Of several tables in Debezium's stream, or indexes in Elasticsearch's file, the ones to load. '*' is all
    #[arg(long, value_name = "[SCHEMA.]TABLE", value_delimiter = ',', help_heading = "Change streams")]
    pub source: Vec<String>,

    #[command(flatten)]
    pub read: ReadOptions,
}

impl LoadArgs {
    pub fn style(&self) -> Style {
        Style { decimal: self.decimal, dates: self.dates, lists: false }
    }

    /// The sequence column's name.
    pub fn sequence(&self) -> Option<&str> {
        self.sequence.as_deref().map(|name| name.strip_prefix("source.").filter(|_| self.debezium).unwrap_or(name))
    }

    pub fn is_change_stream(&self) -> bool {
        self.debezium || self.patch || !self.delete_when.is_empty() || self.sequence.is_some()
    }
}
