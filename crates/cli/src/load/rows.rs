//! The second pass over a file: its records become batches of writes, and its broken ones errors or rejects.

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use lockstep_model::{TableSpec, nearest_hint, quoted};

use super::LoadArgs;
use super::batch::{Batch, Batcher};
use super::change::Changes;
use super::convert::{Datum, convert};
use super::names::NameCache;
use super::rejects::Rejects;
use super::survey::Survey;
use crate::files::{Event, Field, Input, InputFormat};
use crate::output::note;
use crate::spelling::{Style, find_name};

/// The causes of this many rejects are printed.
const REPORTED_REJECTS: u64 = 20;

/// Where batches go.
pub type Outlet<'o> = &'o mut dyn FnMut(Batch) -> Result<()>;

pub struct Loader<'a> {
    args: &'a LoadArgs,
    spec: &'a TableSpec,
    batcher: Batcher,
    changes: Changes<'a>,
    pub rejects: Option<Rejects>,
}

/// The table's column that a field goes to, and how its values are written.
type Binding = Option<(usize, Style)>;

impl<'a> Loader<'a> {
    pub fn new(args: &'a LoadArgs, spec: &'a TableSpec, rejects: Option<Rejects>) -> Self {
        Self { args, spec, batcher: Batcher::new(spec), changes: Changes::new(args, spec.sequence.as_deref()), rejects }
    }

    /// Sends all that comes before the file's end, or before the record at which it fails.
    pub fn load(&mut self, input: &mut Input, survey: &Survey, progress: &ProgressBar, outlet: Outlet) -> Result<()> {
        let (file, mut names) = (input.name.clone(), NameCache::default());
        let unit = if input.format == InputFormat::Columnar { " row " } else { "" };
        let read = input.read(&self.args.read, progress, &mut |event| {
            let (origin, fields, why) = match event {
                Event::Columns { text, .. } => {
                    self.rejects.iter_mut().for_each(|rejects| rejects.set_header(text.unwrap_or_default()));
                    return Ok(());
                }
                Event::Waiting => return self.flush(outlet),
                Event::Broken(origin, why) => (origin, &[][..], why),
                Event::Record(origin, fields) => match self.add(fields, survey, &mut names) {
                    Ok(()) if self.batcher.is_full() => return self.flush(outlet),
                    Ok(()) => return Ok(()),
                    Err(why) => (origin, fields, why),
                },
            };
            let message = format!("{file}:{unit}{}: {why}", origin.line);
            let Some(rejects) = &mut self.rejects else { bail!(BrokenRecord(message)) };
            if rejects.count < REPORTED_REJECTS {
                progress.suspend(|| note(format!("set aside {message}")));
            }
            rejects.add(origin.text, fields)
        });
        self.flush(outlet).and(read.map(drop))
    }

    fn flush(&mut self, outlet: Outlet) -> Result<()> {
        self.batcher.take()?.map_or(Ok(()), outlet)
    }

    fn add(&mut self, fields: &[Field], survey: &Survey, names: &mut NameCache<Binding>) -> Result<(), String> {
        let Some(change) = self.changes.of(fields)? else { return Ok(()) };
        let mut row: Vec<Option<Datum>> = self.spec.columns.iter().map(|_| None).collect();
        for (position, (name, cell)) in change.fields.iter().enumerate() {
            let Some((index, style)) = names.get(position, name, || self.bind(name, survey))? else { continue };
            let column = &self.spec.columns[index];
            if self.batcher.reads(change.action, index) {
                let datum =
                    convert(cell, column.ty, style).map_err(|why| format!("column {}: {why}", quoted(&column.name)))?;
                if row[index].replace(datum).is_some() {
                    return Err(format!("column {} is given twice", quoted(&column.name)));
                }
            }
        }
        self.batcher.push(change.action, &row)
    }

    fn bind(&self, field: &str, survey: &Survey) -> Result<Binding, String> {
        let Some(name) = self.args.column_of(field) else { return Ok(None) };
        let evidence = survey.columns.iter().find(|column| column.name == name);
        let style = evidence.map_or(self.args.style(), |column| survey.style(column, self.args.style()));
        Ok(place(self.args, self.spec, name)?.map(|index| (index, style)))
    }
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
