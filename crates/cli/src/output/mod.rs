//! Prints replies as tables or JSON. Data goes to standard output, and remarks to standard error.
//!
//! Invariant: no stored text reaches a terminal with its control characters unescaped.

mod grid;

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::value::RawValue;

pub use grid::Grid;

use crate::files::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Aligned columns
    Table,
    /// One document, shaped as the HTTP API's reply
    Json,
    /// One JSON object for each row
    Jsonl,
}

#[derive(Clone, Copy)]
pub struct Output {
    pub format: Format,
}

impl Output {
    pub fn new(format: Option<Format>) -> Self {
        Self { format: format.unwrap_or(if io::stdout().is_terminal() { Format::Table } else { Format::Jsonl }) }
    }

    /// One object: in a table, one row.
    pub fn object(self, reply: &impl Serialize) -> Result<()> {
        self.rows([reply])
    }

    /// A reply whose rows are under `list`. Only `json` prints the rest of it.
    pub fn list(self, reply: &impl Serialize, list: &str) -> Result<()> {
        if self.format == Format::Json {
            return self.object(reply);
        }
        let reply = serde_json::to_string(reply)?;
        let rows = json::fields(&reply)?.into_iter().find(|(name, _)| name == list).map(|(_, rows)| rows);
        let rows = rows.as_ref().map_or("[]".into(), |rows| rows.to_json());
        self.rows(serde_json::from_str::<Vec<&RawValue>>(&rows)?)
    }

    /// Objects as the rows of a table, or as a line of JSON each.
    pub fn rows(self, objects: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        let objects =
            objects.into_iter().map(|object| serde_json::to_string(&object)).collect::<Result<Vec<_>, _>>()?;
        if self.format == Format::Table {
            let mut grid = Grid::default();
            // A key that `get` did not find has `null` for its row.
            objects.iter().filter(|object| *object != "null").try_for_each(|object| grid.add_object(object))?;
            return print(&grid.render());
        }
        print_json(&objects.iter().flat_map(|object| [object, "\n"]).collect::<String>())
    }

    /// A heading between tables, which other formats have no place for.
    pub fn heading(self, text: &str) -> Result<()> {
        if self.format == Format::Table { print(&format!("\n{}\n", printable(text))) } else { Ok(()) }
    }
}

/// The reader of standard output has had enough, as `head` does. Any other broken pipe is a failure.
#[derive(Debug)]
pub struct ReaderLeft;

impl std::fmt::Display for ReaderLeft {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("standard output was closed")
    }
}

/// Unlike `print!`, this does not panic when the pipe is closed.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => bail!(ReaderLeft),
        result => result.context("cannot write to standard output"),
    }
}

/// JSON escapes only the first 32 control characters, so for a terminal the others are escaped here.
pub fn print_json(lines: &str) -> Result<()> {
    if !io::stdout().is_terminal() {
        return print(lines);
    }
    print(&escaped(lines, |c| c > ' ' && is_unsafe(c), |c| format!("\\u{:04x}", u32::from(c))))
}

pub fn note(text: impl AsRef<str>) {
    _ = writeln!(io::stderr(), "{}", printable(text.as_ref()));
}

/// One line that cannot move the cursor, change colours or reorder what is around it.
pub fn printable(text: &str) -> Cow<'_, str> {
    escaped(text, is_unsafe, |c| c.escape_default().to_string())
}

fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escaped(text: &str, needs: impl Fn(char) -> bool, escape: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(&needs) {
        return text.into();
    }
    text.chars().map(|c| if needs(c) { escape(c) } else { c.into() }).collect()
}

/// `1 row`, `2 rows`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A bar on standard error, if that is a terminal. `amounts` is a template for what is counted.
pub fn progress(verb: &'static str, total: Option<u64>, amounts: &str) -> ProgressBar {
    let bar = if total.is_some() { "{wide_bar} {percent:>3}% {eta:>3} left," } else { "{spinner}" };
    let style = ProgressStyle::with_template(&format!("{verb} {bar} {amounts}"))
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    total
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_escaped_and_letters_are_not() {
        assert_eq!(super::printable("Zoë\x1b[2J\n\u{9b}\u{202e}"), "Zoë\\u{1b}[2J\\n\\u{9b}\\u{202e}");
    }
}
