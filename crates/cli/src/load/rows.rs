//! The second pass over a file: its records become batches of writes, and its broken ones errors or rejects.

use std::collections::HashSet;

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use lockstep_model::{ColumnType, TableSpec, nearest_hint, quoted, timestamp};

use super::LoadArgs;
use super::change::{Action, Changes, Fault};
use super::convert::{Datum, caveat, check_plain, convert};
use super::names::NameCache;
use super::outlet::Outlet;
use super::rejects::Rejects;
use super::survey::Survey;
use super::writer::{Row, Writer};
use crate::files::{Event, Field, Input, InputFormat, Origin};
use crate::output::note;
use crate::spelling::{Style, find_name};

/// The causes of this many rejects are printed.
const REPORTED_REJECTS: u64 = 20;

pub struct Loader<'a> {
    args: &'a LoadArgs,
    writer: Writer,
    changes: Changes<'a>,
    names: NameCache<Binding>,
    /// Whether the input may outlast the table's present columns.
    is_live: bool,
    /// Whether the input states its columns' types.
    is_typed: bool,
    /// What comes before a line's number in a message, and the line that is being read.
    at: (String, u64),
    /// The caveats that have been printed, each with its column.
    noticed: HashSet<(usize, &'static str)>,
    pub rejects: Option<Rejects>,
}

/// The table's column that a field goes to, and how its values are written.
type Binding = Option<(usize, Style)>;

impl<'a> Loader<'a> {
    pub fn new(args: &'a LoadArgs, spec: TableSpec, outlet: Outlet, rejects: Option<Rejects>) -> Self {
        let changes = Changes::new(args, &spec.key, spec.sequence.as_deref());
        Self {
            args,
            writer: Writer::new(spec, outlet),
            changes,
            names: NameCache::default(),
            is_live: false,
            is_typed: false,
            at: Default::default(),
            noticed: HashSet::new(),
            rejects,
        }
    }

    /// Sends all that comes before the file's end, or before the record at which it fails.
    pub fn load(&mut self, input: &mut Input, survey: &Survey, progress: &ProgressBar) -> Result<()> {
        let (file, unit) = (input.name.clone(), if input.format.is_text() { "" } else { " row " });
        (self.names, self.is_live) = (NameCache::default(), input.is_stream());
        self.is_typed = input.format == InputFormat::Columnar;
        self.at.0 = format!("{file}:{unit}");
        self.changes.start_file(input, false);
        let read = input.read(&self.args.read, progress, &mut |event| {
            let (origin, fields, why) = match event {
                Event::Columns { text, .. } => {
                    self.rejects.iter_mut().for_each(|rejects| rejects.set_header(text.unwrap_or_default()));
                    return Ok(());
                }
                Event::Notice(_) => return Ok(()),
                Event::Waiting => return self.writer.pause(),
                Event::Broken(origin, why) => {
                    self.changes.skip_broken();
                    (origin, &[][..], why)
                }
                Event::Record(origin, fields) => match self.add(origin, fields, survey) {
                    Ok(()) => return Ok(()),
                    Err(Fault::Record(why)) => (origin, fields, why),
                    Err(Fault::Load(error)) => return Err(error.context(format!("{file}:{unit}{}", origin.line))),
                },
            };
            let message = format!("{file}:{unit}{}: {why}", origin.line);
            let Some(rejects) = &mut self.rejects else { bail!(BrokenRecord(message)) };
            if rejects.count < REPORTED_REJECTS {
                progress.suspend(|| note(format!("set aside {message}")));
            }
            rejects.add(self.changes.preamble(), origin.text, fields)
        });
        // The next file may start with the other half of a change of key.
        self.writer.pause().and(read).and_then(|()| self.changes.end_file())
    }

    fn add(&mut self, origin: Origin, fields: &[Field], survey: &Survey) -> Result<(), Fault> {
        self.at.1 = origin.line;
        let Some(change) = self.changes.of(origin, fields)? else { return Ok(()) };
        let row = match self.row(change.action, &change.fields, survey) {
            Err(_) if self.is_live && self.writer.refresh()? => {
                self.names = NameCache::default();
                self.row(change.action, &change.fields, survey)?
            }
            row => row?,
        };
        if let Some(old_key) = &change.old_key {
            self.writer.batcher.check(&row)?;
            let delete = self.row(Action::Delete, old_key, survey)?;
            self.writer.write(Action::Delete, delete, change.position.as_deref())?;
        }
        self.writer.write(change.action, row, change.position.as_deref())
    }

    fn row<'r>(&mut self, action: Action, fields: &'r [Field], survey: &Survey) -> Result<Row<'r>, String> {
        let (args, spec) = (self.args, &self.writer.spec);
        let mut row: Row = spec.columns.iter().map(|_| None).collect();
        for (position, (name, cell)) in fields.iter().enumerate() {
            let Some((index, style)) = self.names.get(position, name, || bind(args, spec, name, survey))? else {
                continue;
            };
            let column = &spec.columns[index];
            if self.writer.batcher.reads(action, index) {
                let datum = (if self.is_typed { check_plain(cell, column.ty, args.style()) } else { Ok(()) })
                    .and_then(|()| convert(cell, column.ty, style))
                    .map_err(|why| format!("column {}: {why}", quoted(&column.name)))?;
                if let Some(why) = caveat(cell, &datum, column.ty, style)
                    && self.noticed.insert((index, why))
                {
                    let ((file, line), name, text) = (&self.at, quoted(&column.name), quoted(&cell.to_text()));
                    note(format!("{file}{line}: column {name}: {text} {why}: it becomes {}", shown(&datum, column.ty)));
                }
                if row[index].replace(datum).is_some() {
                    return Err(format!("column {} is given twice", quoted(&column.name)));
                }
            }
        }
        Ok(row)
    }
}

/// A number or a timestamp, for a message.
fn shown(datum: &Datum, ty: ColumnType) -> String {
    match *datum {
        Datum::Int(micros) if ty == ColumnType::Timestamp => timestamp::format(micros),
        Datum::Int(number) => number.to_string(),
        Datum::Float(number) => format!("{number:?}"),
        _ => String::new(),
    }
}

fn bind(args: &LoadArgs, spec: &TableSpec, field: &str, survey: &Survey) -> Result<Binding, String> {
    let Some(name) = args.column_of(field) else { return Ok(None) };
    let evidence = survey.columns.iter().find(|column| column.name == name);
    let style = evidence.map_or(args.style(), |column| survey.style(column, args.style()));
    Ok(place(args, spec, name)?.map(|index| (index, style)))
}

/// The table's column for a name from a file. A marker of deletes need not have one.
pub fn place(args: &LoadArgs, spec: &TableSpec, name: &str) -> Result<Option<usize>, String> {
    let known = spec.columns.iter().map(|column| column.name.as_str());
    match find_name(name, known.clone()) {
        None if !args.is_marker(name) => {
            let advice = "add it with `lockstep column add`, or pass --ignore or --rename, or --columns if the file has no header";
            Err(format!("the table has no column {}: {advice}{}", quoted(name), nearest_hint(name, known)))
        }
        index => Ok(index),
    }
}

/// The failure that `--rejects` would have passed over.
#[derive(Debug)]
pub struct BrokenRecord(String);

impl std::fmt::Display for BrokenRecord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}
