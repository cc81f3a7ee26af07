//! The first pass over a file: all of it is read, so that no late value can contradict a type or a style.

use anyhow::{Result, bail, ensure};
use indicatif::ProgressBar;
use lockstep_model::{ColumnType, limits, quoted};

use super::LoadArgs;
use super::change::{Action, Changes};
use super::evidence::Evidence;
use super::names::NameCache;
use crate::files::{Cell, Event, Input, Traits};
use crate::spelling::{DecimalMark, Style, ambiguous_date, ambiguous_number, same_name};

#[derive(Default)]
pub struct Survey {
    pub file: String,
    pub columns: Vec<Evidence>,
    pub traits: Traits,
    /// Whether the file lists its columns, so that one which is not among them is in no record.
    pub has_header: bool,
    /// The first record that could not be read, as a message.
    pub first_broken: Option<String>,
}

impl Survey {
    /// `key` and `sequence` name the columns that a delete carries. The rest of it may be filler.
    pub fn of(
        input: &mut Input,
        args: &LoadArgs,
        key: &[String],
        sequence: Option<&str>,
        progress: &ProgressBar,
    ) -> Result<Self> {
        let mut survey = Self { file: input.name.clone(), ..Self::default() };
        let (mut changes, mut names) = (Changes::new(args, sequence), NameCache::default());
        let is_key = |name: &str| key.iter().any(|key| same_name(key, name));
        survey.traits = input.read(&args.read, progress, &mut |event| {
            let (origin, change) = match event {
                Event::Columns { columns, .. } if !args.debezium => {
                    survey.has_header = !columns.is_empty();
                    for (name, stated) in columns {
                        survey.column(args, name)?.inspect(|&index| survey.columns[index].stated = *stated);
                    }
                    return Ok(());
                }
                Event::Record(origin, fields) => (origin, changes.of(fields)),
                Event::Broken(origin, why) => (origin, Err(why)),
                Event::Columns { .. } | Event::Waiting => return Ok(()),
            };
            match change {
                // A row without its key is refused later, and is often not data: units, or a remark.
                Ok(Some(change)) if change.fields.iter().any(|(name, cell)| *cell == Cell::Null && is_key(name)) => {}
                Ok(Some(change)) => {
                    for (position, (name, cell)) in change.fields.iter().enumerate() {
                        let Some(index) = names.get(position, name, || survey.column(args, name))? else { continue };
                        let column = &mut survey.columns[index];
                        let is_sequence = || sequence.is_some_and(|sequence| same_name(sequence, &column.name));
                        if change.action != Action::Delete || is_key(&column.name) || is_sequence() {
                            column.see(cell, origin.line);
                        }
                    }
                }
                Ok(None) => {}
                Err(why) => {
                    _ = survey.first_broken.get_or_insert_with(|| format!("{}:{}: {why}", survey.file, origin.line))
                }
            }
            Ok(())
        })?;
        Ok(survey)
    }

    fn column(&mut self, args: &LoadArgs, field: &str) -> Result<Option<usize>> {
        let Some(name) = args.column_of(field) else { return Ok(None) };
        if let Some(index) = self.columns.iter().position(|column| column.name == name) {
            return Ok(Some(index));
        }
        ensure!(
            self.columns.len() < limits::COLUMNS,
            "{} has more fields than the {} columns of a table",
            self.file,
            limits::COLUMNS
        );
        self.columns.push(Evidence::new(name));
        Ok(Some(self.columns.len() - 1))
    }

    /// How `column` is written: as the user said, as it shows itself, or as the file's other columns all show.
    pub fn style(&self, column: &Evidence, stated: Style) -> Style {
        let numeric = self.columns.iter().filter(|other| other.is_numeric());
        // A comma cannot be ruled out where semicolons stand in for it; elsewhere 1.234 is what it seems.
        let seems_plain =
            !self.traits.semicolons && column.doubtful_number.as_ref().is_some_and(|(_, text)| text.contains('.'));
        let of_file = unanimous(numeric.filter_map(|other| other.shown.decimal));
        Style {
            decimal: stated.decimal.or(column.shown.decimal).or(of_file).or(seems_plain.then_some(DecimalMark::Point)),
            dates: stated
                .dates
                .or(column.shown.dates)
                .or(unanimous(self.columns.iter().filter_map(|other| other.shown.dates))),
        }
    }

    /// Refuses a column of type `ty` if it has a value with two readings, and nothing says which is meant.
    pub fn check_settled(&self, column: &Evidence, ty: ColumnType, stated: Style) -> Result<()> {
        let style = self.style(column, stated);
        let (line, why) = match (ty, &column.doubtful_number, &column.doubtful_date) {
            (ColumnType::Int64 | ColumnType::Float64, Some((line, text)), _) if style.decimal.is_none() => {
                (line, ambiguous_number(text))
            }
            (ColumnType::Timestamp, _, Some((line, text))) if style.dates.is_none() => (line, ambiguous_date(text)),
            _ => return Ok(()),
        };
        bail!("{}:{line}: column {}: {why}", self.file, quoted(&column.name))
    }
}

fn unanimous<T: PartialEq>(mut votes: impl Iterator<Item = T>) -> Option<T> {
    votes.next().filter(|first| votes.all(|vote| vote == *first))
}
