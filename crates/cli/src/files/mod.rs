//! Reads CSV, JSON, Parquet and Arrow files as one stream of records with named cells.
//!
//! Invariant: memory is bounded by one record (or one Arrow batch), and every line that is not blank, a
//! heading or a comment becomes a record or is reported as broken.

mod cell;
mod columnar;
mod csv;
mod delimited;
mod encoding;
mod input;
pub mod json;
mod lines;

use std::borrow::Cow;

use anyhow::Result;
use lockstep_model::ColumnType;

pub use cell::Cell;
pub use csv::CsvOptions;
pub use input::{Input, InputFormat, Traits};

/// The key of the schema metadata under which Parquet and Arrow exports keep their table's definition.
pub const DEFINITION_KEY: &str = "lockstep.table";

pub type Field<'a> = (Cow<'a, str>, Cell<'a>);

/// Where a record is in its file.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    /// From 1: the line on which it starts, or its row in a columnar file.
    pub line: u64,
    /// As it was written, in UTF-8; `None` in a columnar file.
    pub text: Option<&'a [u8]>,
}

pub enum Event<'a> {
    /// The columns that the file states before its records, and the line that states them.
    Columns {
        columns: &'a [(String, Option<ColumnType>)],
        text: Option<&'a [u8]>,
    },
    Record(Origin<'a>, &'a [Field<'a>]),
    Broken(Origin<'a>, String),
    /// The next record has not arrived yet.
    Waiting,
}

pub type Sink<'s> = &'s mut dyn FnMut(Event<'_>) -> Result<()>;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Reading files")]
pub struct ReadOptions {
    /// The files' format [default: from their content and name]
    #[arg(long, value_name = "FORMAT")]
    pub input_format: Option<InputFormat>,
    /// The text encoding, such as windows-1251 or shift_jis [default: UTF-8, UTF-16 or Windows-1252, detected]
    #[arg(long, value_parser = encoding::by_label)]
    pub encoding: Option<&'static encoding_rs::Encoding>,
    #[command(flatten)]
    pub csv: CsvOptions,
}

#[cfg(test)]
pub mod testing {
    use super::*;

    /// A file's events: `line: name=value …` for a record, and `line! why` for a broken one.
    pub fn events(name: &str, bytes: impl AsRef<[u8]>, options: &ReadOptions) -> Result<Vec<String>> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join(name);
        std::fs::write(&path, bytes)?;
        let mut seen = Vec::new();
        Input::open(&path, options)?.read(options, &indicatif::ProgressBar::hidden(), &mut |event| {
            match event {
                Event::Record(origin, fields) => {
                    let fields: Vec<_> =
                        fields.iter().map(|(name, cell)| format!("{name}={}", cell.to_json())).collect();
                    seen.push(format!("{}: {}", origin.line, fields.join(" ")));
                }
                Event::Broken(origin, why) => seen.push(format!("{}! {why}", origin.line)),
                Event::Columns { .. } | Event::Waiting => {}
            }
            Ok(())
        })?;
        Ok(seen)
    }
}
