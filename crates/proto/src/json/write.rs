//! The bodies of writes. Rows stay as text until the table's schema is known.

use std::collections::BTreeMap;

use lockstep_model::{
    self as model, ColumnType, Error, OpResult, Params, Position, Result, Table, Value, quoted, timestamp,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::parse::cause;
use super::{List, Object, Param, RowReader, Small};
use crate::FIELD_BYTES;

/// A row or a key, not yet parsed.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(transparent)]
pub(super) struct RawRow<'a>(#[serde(borrow)] &'a RawValue);

super::schema!(RawRow<'_>, "Columns", {"description": "Values by column name.", "type": "object"});

impl<'a> RawRow<'a> {
    pub fn text(self) -> &'a str {
        self.0.get()
    }
}

/// An update's `set`, not yet parsed.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(transparent)]
struct RawSet<'a>(#[serde(borrow)] &'a RawValue);

super::schema!(RawSet<'_>, "Assignments", {
    "description": "A SQL expression for each column to set. Each sees the row as it was before the op.",
    "type": "object",
    "additionalProperties": {"type": "string"},
});

pub(super) fn bound(params: BTreeMap<String, Param>) -> Params {
    params.into_iter().map(|(name, Param(value))| (name, value)).collect()
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteRequest<'a> {
    /// A request that is repeated with the same id within 10 minutes is applied once.
    pub request_id: Option<String>,
    /// Applied in order.
    #[serde(borrow)]
    ops: List<Object<Op<'a>>>,
    #[serde(default)]
    params: Small<BTreeMap<String, Param>>,
    /// If one op is not applied, abort the others. The ops must then fall in one shard.
    #[serde(default)]
    all_or_nothing: bool,
}

/// Has exactly one of `upsert`, `patch`, `update`, `delete`, `update_where` and `delete_where`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Op<'a> {
    /// The whole row. Omitted columns become NULL.
    #[serde(borrow)]
    upsert: Option<RawRow<'a>>,
    /// The key, and the columns to set.
    patch: Option<RawRow<'a>>,
    /// The key of the row in which to `set` columns.
    update: Option<RawRow<'a>>,
    /// The key, and the sequence if the table has one.
    delete: Option<RawRow<'a>>,
    /// A filter: deletes what matches at this point.
    delete_where: Option<String>,
    /// A filter: `set`s columns in what matches at this point.
    update_where: Option<String>,
    /// For an `update` or an `update_where`.
    set: Option<RawSet<'a>>,
    /// Apply only if the row has this `_version`; 0 means that it must be absent.
    if_version: Option<u64>,
    /// For a patch: create the row if it is absent.
    create: Option<bool>,
    /// For an `update`, `update_where` or `delete_where` on a table with a sequence column. Newer rows are spared.
    #[schemars(with = "Option<Sequence>")]
    sequence: Option<Small<Param>>,
}

struct Sequence;

super::schema!(Sequence, "Sequence", {"description": "An integer, or a timestamp.", "type": ["integer", "string"]});

impl WriteRequest<'_> {
    pub fn to_model(&self, table: &Table) -> Result<model::WriteRequest> {
        let mut rows = RowReader::new(&table.columns);
        let stated = self.ops.items("ops")?;
        if stated.iter().filter_map(|Object(op)| op.set).map(|set| set.0.get().len()).sum::<usize>() > FIELD_BYTES {
            return Err(Error::too_large(format!("the \"set\"s of a request have at most {} MiB", FIELD_BYTES >> 20)));
        }
        let mut ops = Vec::with_capacity(stated.len());
        for (index, Object(op)) in stated.iter().enumerate() {
            ops.push(op.to_model(table, &mut rows).map_err(|error| error.at(format_args!("op {index}")))?);
        }
        Ok(model::WriteRequest {
            request_id: self.request_id.clone(),
            ops,
            rows: rows.finish()?,
            params: bound(self.params.0.clone()),
            all_or_nothing: self.all_or_nothing,
        })
    }
}

impl Op<'_> {
    fn to_model(&self, table: &Table, rows: &mut RowReader) -> Result<model::Op> {
        let refuse = |message| Err(Error::invalid_argument(message));
        if self.create.is_some() && self.patch.is_none() {
            return refuse("\"create\" belongs to a patch");
        }
        let is_update = self.update.is_some() || self.update_where.is_some();
        if self.set.is_some() && !is_update {
            return refuse("\"set\" belongs to an update or an update_where");
        }
        if self.sequence.is_some() && self.delete_where.is_none() && !is_update {
            return refuse("\"sequence\" belongs to a delete_where or an update; other ops give it as a column");
        }
        let if_version = self.if_version.map(Position);
        let sequence = || sequence_number(table, self.sequence.as_ref());
        match (self.upsert, self.patch, self.update, self.delete, &self.update_where, &self.delete_where) {
            (Some(row), None, None, None, None, None) => {
                rows.push(row.text()).map(|()| model::Op::Upsert { if_version })
            }
            (None, None, None, Some(row), None, None) => {
                rows.push(row.text()).map(|()| model::Op::Delete { if_version })
            }
            (None, Some(row), None, None, None, None) => {
                rows.push(row.text())?;
                let columns = rows.last_columns().filter(|column| !table.key.contains(&column.id));
                let columns = columns.map(|column| column.name.clone()).collect();
                Ok(model::Op::Patch { columns, create: self.create.unwrap_or(false), if_version })
            }
            (None, None, Some(key), None, None, None) => {
                rows.push(key.text())?;
                if let Some(column) = rows.last_columns().find(|column| !table.key.contains(&column.id)) {
                    let (name, is_sequence) = (quoted(&column.name), table.sequence == Some(column.id));
                    let place = if is_sequence { "as \"sequence\"" } else { "in \"set\"" };
                    return Err(Error::invalid_argument(format!("\"update\" holds only the key; give {name} {place}")));
                }
                Ok(model::Op::Update { set: self.assignments()?, if_version, sequence: sequence()? })
            }
            (None, None, None, None, Some(_), None) if if_version.is_some() => {
                refuse("an update_where takes no \"if_version\"")
            }
            (None, None, None, None, Some(filter), None) => {
                Ok(model::Op::UpdateWhere { filter: filter.clone(), set: self.assignments()?, sequence: sequence()? })
            }
            (None, None, None, None, None, Some(_)) if if_version.is_some() => {
                refuse("a delete_where takes no \"if_version\"")
            }
            (None, None, None, None, None, Some(filter)) => {
                Ok(model::Op::DeleteWhere { filter: filter.clone(), sequence: sequence()? })
            }
            _ => refuse(
                "expected exactly one of \"upsert\", \"patch\", \"update\", \"delete\", \"update_where\" and \"delete_where\"",
            ),
        }
    }

    fn assignments(&self) -> Result<BTreeMap<String, String>> {
        let RawSet(text) = self.set.ok_or_else(|| Error::invalid_argument("an update needs \"set\""))?;
        let set: BTreeMap<String, &RawValue> =
            serde_json::from_str(text.get()).map_err(|error| Error::invalid_argument(cause(&error)).at("set"))?;
        let expression = |(column, text): (String, &RawValue)| match serde_json::from_str(text.get()) {
            Ok(sql) => Ok((column, sql)),
            Err(_) => Err(Error::invalid_argument(format!(
                "set: column {}: expected an expression in a string, such as \"5\", \"NULL\" or \"n + $by\"",
                quoted(&column)
            ))),
        };
        set.into_iter().map(expression).collect()
    }
}

fn sequence_number(table: &Table, sequence: Option<&Small<Param>>) -> Result<Option<i64>> {
    let number = |Small(Param(value)): &Small<Param>| match (table.sequence_column().map(|column| column.ty), value) {
        (Some(ColumnType::Int64), Value::Int(number)) => Ok(*number),
        (Some(ColumnType::Timestamp), Value::String(text)) => timestamp::parse(text),
        (Some(ty), _) => Err(Error::invalid_argument(format!("expected {ty}, got {}", value.kind_name()))),
        (None, _) => Err(Error::invalid_argument("the table has no sequence column")),
    };
    sequence.map(number).transpose().map_err(|error| error.at("sequence"))
}

/// A write of one `delete_where`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeleteRequest {
    /// A SQL boolean expression.
    filter: String,
    #[serde(default)]
    params: Small<BTreeMap<String, Param>>,
    /// For a table with a sequence column. Newer rows are spared.
    #[schemars(with = "Option<Sequence>")]
    sequence: Option<Small<Param>>,
    pub request_id: Option<String>,
    #[serde(default)]
    all_or_nothing: bool,
}

impl DeleteRequest {
    pub fn to_model(&self, table: &Table) -> Result<model::WriteRequest> {
        let sequence = sequence_number(table, self.sequence.as_ref())?;
        Ok(model::WriteRequest {
            request_id: self.request_id.clone(),
            ops: vec![model::Op::DeleteWhere { filter: self.filter.clone(), sequence }],
            rows: model::ipc::no_rows(),
            params: bound(self.params.0.clone()),
            all_or_nothing: self.all_or_nothing,
        })
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct WriteReply {
    /// One for each op.
    results: Vec<WriteResult>,
    /// A token for a read's `after`.
    after: String,
}

#[derive(Debug, Serialize, JsonSchema)]
struct WriteResult {
    #[schemars(extend("enum" = ["applied", "aborted", "conflict", "not_found", "stale"]))]
    status: &'static str,
    /// The key's new `_version`.
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<u64>,
    /// The rows that a `delete_where` deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    deleted: Option<u64>,
    /// The rows that an `update_where` updated.
    #[serde(skip_serializing_if = "Option::is_none")]
    updated: Option<u64>,
}

impl From<OpResult> for WriteResult {
    fn from(result: OpResult) -> Self {
        let plain = Self { status: result.status(), version: None, deleted: None, updated: None };
        match result {
            OpResult::Applied(version) => Self { version: Some(version.0), ..plain },
            OpResult::Deleted(rows) => Self { deleted: Some(rows), ..plain },
            OpResult::Updated(rows) => Self { updated: Some(rows), ..plain },
            _ => plain,
        }
    }
}

impl From<model::WriteReply> for WriteReply {
    fn from(reply: model::WriteReply) -> Self {
        Self { results: reply.results.into_iter().map(Into::into).collect(), after: reply.after }
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct DeleteReply {
    deleted: u64,
    /// A token for a read's `after`.
    after: String,
}

impl From<model::WriteReply> for DeleteReply {
    fn from(reply: model::WriteReply) -> Self {
        let deleted = reply.results.into_iter().filter_map(|result| WriteResult::from(result).deleted).sum();
        Self { deleted, after: reply.after }
    }
}
