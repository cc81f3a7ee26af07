//! Turns a file's record into a change: which op it is, and which of its fields are columns.

use std::borrow::Cow;

use lockstep_model::{DISTANCE_COLUMN, SCORE_COLUMN, VERSION_COLUMN};

use super::LoadArgs;
use super::debezium::{self, Debezium};
use crate::files::{Cell, Field};
use crate::spelling::{any_bool, same_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Upsert,
    Patch,
    Delete,
    /// Deletes every row.
    Truncate,
}

pub struct Change<'a> {
    pub action: Action,
    pub fields: Cow<'a, [Field<'a>]>,
}

/// `COL=VALUE`, or a bare `COL` that is true.
#[derive(Clone, Debug)]
pub struct Marker {
    pub column: String,
    value: Option<String>,
}

impl Marker {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (column, value) = text.split_once('=').map_or((text, None), |(column, value)| (column, Some(value)));
        let unquoted = |text: &str| text.trim_start_matches('=').trim().trim_matches(['\'', '"']).to_owned();
        if column.contains(['<', '>', '!', '(']) || column.trim().is_empty() {
            return Err("expected COL=VALUE, or the name of a column that is true for a delete".into());
        }
        Ok(Self { column: unquoted(column), value: value.map(unquoted) })
    }

    fn matches(&self, (name, cell): &Field) -> bool {
        *cell != Cell::Null
            && same_name(name, &self.column)
            && match &self.value {
                Some(value) => cell.to_text().eq_ignore_ascii_case(value),
                None => any_bool(&cell.to_text()) == Some(true),
            }
    }
}

pub struct Changes<'a> {
    args: &'a LoadArgs,
    debezium: Option<Debezium>,
}

impl<'a> Changes<'a> {
    /// `sequence` is the table's sequence column.
    pub fn new(args: &'a LoadArgs, sequence: Option<&str>) -> Self {
        Self { args, debezium: args.debezium.then(|| Debezium::new(sequence)) }
    }

    /// `None` for a record that changes no row, such as a heartbeat.
    pub fn of<'r>(&mut self, fields: &'r [Field<'r>]) -> Result<Option<Change<'r>>, String> {
        let plain = Change { action: Action::Upsert, fields: fields.into() };
        let change = self.debezium.as_mut().map_or(Ok(Some(plain)), |debezium| debezium.change(fields))?;
        let Some(mut change) = change else { return Ok(None) };
        if change.action != Action::Upsert {
            return Ok(Some(change));
        }
        if self.args.delete_when.iter().any(|marker| change.fields.iter().any(|field| marker.matches(field))) {
            change.action = Action::Delete;
        } else if self.args.is_change_stream() && change.fields.iter().any(|(_, cell)| debezium::is_placeholder(cell)) {
            change.fields.to_mut().retain(|(_, cell)| !debezium::is_placeholder(cell));
            change.action = Action::Patch;
        } else if self.args.patch {
            change.action = Action::Patch;
        }
        Ok(Some(change))
    }
}

impl LoadArgs {
    /// The name of the column that a field goes to, or `None` if it is left out.
    pub fn column_of<'a>(&'a self, field: &'a str) -> Option<&'a str> {
        if let Some((_, new)) = self.rename.iter().find(|(old, _)| same_name(old, field)) {
            return Some(new);
        }
        // What a query prints loads back.
        let computed = [VERSION_COLUMN, SCORE_COLUMN, DISTANCE_COLUMN, "_highlights"].contains(&field);
        (!computed && !self.ignore.iter().any(|ignored| same_name(ignored, field))).then_some(field)
    }

    pub fn is_marker(&self, name: &str) -> bool {
        self.delete_when.iter().any(|marker| same_name(&marker.column, name))
    }
}
