//! Reads Debezium's JSON envelopes, with or without their schemas.

use std::collections::HashMap;

use base64::prelude::*;
use lockstep_model::quoted;
use serde::Deserialize;

use super::change::{Action, Change};
use crate::files::{Cell, Field, json};
use crate::spelling::same_name;

/// What stands for a large value that an update left alone: in a string, in bytes, and in a list of UUIDs.
const PLACEHOLDERS: [&str; 3] = [
    "__debezium_unavailable_value",
    "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
    "b68a35a7-17ad-35b3-af2a-ae46edb4545a",
];

pub fn is_placeholder(cell: &Cell) -> bool {
    if !matches!(cell, Cell::Text(_) | Cell::Json(_) | Cell::String(_) | Cell::Binary(_)) {
        return false;
    }
    let text = cell.to_text();
    // A list holds it as its element, a map as its key and value, and a list of numbers as its bytes.
    let mut words = text.split(['[', ']', '{', '}', '"', ':', ',', ' ']).filter(|word| !word.is_empty()).peekable();
    let as_bytes = PLACEHOLDERS[0].bytes().map(Some);
    words.peek().is_some()
        && (words.clone().all(|word| PLACEHOLDERS.contains(&word)) || words.map(|word| word.parse().ok()).eq(as_bytes))
}

pub struct Debezium {
    sequence: Option<String>,
    /// The last schema seen, as text, and the logical types of its row's fields.
    schema: String,
    logical: HashMap<String, Logical>,
}

/// Kafka Connect's types whose JSON does not show their meaning.
#[derive(Clone, Copy)]
enum Logical {
    /// A count since 1970, of this many nanoseconds.
    Time(i128),
    Decimal {
        scale: i32,
    },
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Schema {
    field: String,
    name: String,
    parameters: HashMap<String, String>,
    fields: Vec<Schema>,
}

fn find<'f, 'a>(fields: &'f [Field<'a>], name: &str) -> Option<&'f Cell<'a>> {
    fields.iter().find(|(field, cell)| field == name && *cell != Cell::Null).map(|(_, cell)| cell)
}

/// The members of the object called `name`.
fn object<'a>(fields: &[Field<'a>], name: &str) -> Option<Vec<Field<'a>>> {
    match find(fields, name)? {
        Cell::Json(std::borrow::Cow::Borrowed(text)) => json::fields(text).ok(),
        _ => None,
    }
}

impl Debezium {
    pub fn new(sequence: Option<&str>) -> Self {
        Self { sequence: sequence.map(str::to_owned), schema: String::new(), logical: HashMap::new() }
    }

    pub fn change<'r>(&mut self, message: &'r [Field<'r>]) -> Result<Option<Change<'r>>, String> {
        let is_wrapped = message.iter().any(|(name, _)| name == "payload");
        let payload = if is_wrapped { object(message, "payload").unwrap_or_default() } else { message.to_vec() };
        let Some(op) = find(&payload, "op") else {
            // Tombstones, heartbeats, schema changes and the bounds of transactions.
            let is_notice = payload.iter().all(|(name, _)| name.starts_with("ts_"))
                || payload.iter().any(|(name, _)| matches!(&**name, "ddl" | "tableChanges" | "data_collections"));
            return if is_notice { Ok(None) } else { Err("this is not a Debezium envelope: it has no \"op\"".into()) };
        };
        let row = |name| object(&payload, name).ok_or_else(|| format!("the event has no row in {name:?}"));
        let (action, mut fields) = match &*op.to_text() {
            "c" | "r" | "u" => (Action::Upsert, row("after")?),
            "d" => (Action::Delete, row("before")?),
            "t" => (Action::Truncate, Vec::new()),
            "m" => return Ok(None),
            other => return Err(format!("unknown op {}", quoted(other))),
        };
        self.learn(find(message, "schema").map(Cell::to_json).as_deref().unwrap_or_default());
        for (name, cell) in fields.iter_mut().filter(|(_, cell)| *cell != Cell::Null && !is_placeholder(cell)) {
            if let Some(logical) = self.logical.get(&**name) {
                *cell = logical
                    .decode(&cell.to_text())
                    .ok_or_else(|| format!("{} is not what its schema says", quoted(name)))?;
            }
        }
        if let Some(name) =
            self.sequence.as_ref().filter(|name| !fields.iter().any(|(field, _)| same_name(field, name)))
        {
            let source = object(&payload, "source").unwrap_or_default();
            let position = find(&source, name).or(find(&payload, name)).cloned();
            let position = position.or_else(|| binlog_position(&source).filter(|_| name == "binlog"));
            let missing = || format!("neither the row nor its \"source\" has the sequence {}", quoted(name));
            fields.push((name.clone().into(), position.ok_or_else(missing)?));
        }
        Ok(Some(Change { action, fields: fields.into() }))
    }

    fn learn(&mut self, schema: &str) {
        if self.schema != schema {
            schema.clone_into(&mut self.schema);
            let envelope: Schema = serde_json::from_str(schema).unwrap_or_default();
            let columns = envelope.fields.into_iter().filter(|part| part.field == "after").flat_map(|row| row.fields);
            self.logical = columns.filter_map(|column| Some((column.field.clone(), Logical::of(&column)?))).collect();
        }
    }
}

/// MySQL's position starts again in each file, so the file's number goes above it.
fn binlog_position(source: &[Field]) -> Option<Cell<'static>> {
    let file: i64 = find(source, "file")?.to_text().rsplit('.').next()?.parse().ok()?;
    let position: i64 = find(source, "pos")?.to_text().parse().ok()?;
    Some(Cell::Int(file.checked_mul(1 << 36)?.checked_add(position)?))
}

impl Logical {
    fn of(column: &Schema) -> Option<Self> {
        let names = ["io.debezium.time.", "org.apache.kafka.connect.data."];
        Some(match names.iter().find_map(|prefix| column.name.strip_prefix(prefix))? {
            "Date" => Self::Time(86_400_000_000_000),
            "Timestamp" => Self::Time(1_000_000),
            "MicroTimestamp" => Self::Time(1000),
            "NanoTimestamp" => Self::Time(1),
            "Decimal" => Self::Decimal { scale: column.parameters.get("scale")?.parse().ok()? },
            _ => return None,
        })
    }

    fn decode(self, text: &str) -> Option<Cell<'static>> {
        match self {
            Self::Time(nanos) => {
                let micros = (i128::from(text.parse::<i64>().ok()?) * nanos).div_euclid(1000);
                Some(Cell::Timestamp(micros.try_into().ok()?))
            }
            // With `decimal.format=numeric`, it is a number already.
            Self::Decimal { .. } if !text.ends_with('=') && (text.contains('.') || !text.len().is_multiple_of(4)) => {
                json::is_valid(text).then(|| Cell::Json(text.to_owned().into()))
            }
            Self::Decimal { scale } => {
                let bytes = BASE64_STANDARD.decode(text).ok().filter(|bytes| bytes.len() <= 16)?;
                let sign = -i128::from(*bytes.first()? >= 0x80);
                let unscaled = bytes.iter().fold(sign, |number, &byte| number << 8 | i128::from(byte));
                let scale = usize::try_from(scale).ok().filter(|&scale| scale <= 38)?;
                let digits = format!("{:01$}", unscaled.unsigned_abs(), scale + 1);
                let (whole, fraction) = digits.split_at(digits.len() - scale);
                let (minus, point) = (if unscaled < 0 { "-" } else { "" }, if scale > 0 { "." } else { "" });
                Some(Cell::Json(format!("{minus}{whole}{point}{fraction}").into()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(sequence: &str, message: &str) -> Result<Option<String>, String> {
        let message = json::fields(message).unwrap();
        Ok(Debezium::new(Some(sequence)).change(&message)?.map(|Change { action, fields }| {
            fields.iter().fold(format!("{action:?}"), |text, (name, cell)| format!("{text} {name}={}", cell.to_text()))
        }))
    }

    #[test]
    fn envelopes_become_changes_and_notices_nothing() {
        let cases = [
            ("lsn", r#"{"op":"u","before":null,"after":{"id":1},"source":{"lsn":7}}"#, Some("Upsert id=1 lsn=7")),
            ("lsn", r#"{"payload":{"op":"d","before":{"id":1},"source":{"lsn":8}}}"#, Some("Delete id=1 lsn=8")),
            ("binlog", r#"{"op":"t","source":{"file":"bin.000001","pos":4}}"#, Some("Truncate binlog=68719476740")),
            ("lsn", r#"{"schema":null,"payload":null}"#, None),
            ("lsn", r#"{"ts_ms":1}"#, None),
        ];
        for (sequence, message, expected) in cases {
            assert_eq!(change(sequence, message).unwrap().as_deref(), expected);
        }
        assert!(change("lsn", r#"{"id":1}"#).unwrap_err().contains("not a Debezium envelope"));
    }

    #[test]
    fn a_schema_gives_dates_and_decimals_their_meaning() {
        let message = r#"{"schema":{"fields":[{"field":"after","fields":[{"field":"day","name":"io.debezium.time.Date"},
            {"field":"price","name":"org.apache.kafka.connect.data.Decimal","parameters":{"scale":"2"}}]}]},
            "payload":{"op":"c","after":{"n":1,"day":2,"price":"+w=="}}}"#;
        assert_eq!(change("n", message).unwrap().unwrap(), "Upsert n=1 day=1970-01-03T00:00:00Z price=-0.05");
    }

    #[test]
    fn the_placeholder_is_known_in_each_type() {
        let word = PLACEHOLDERS[0];
        let bytes = serde_json::to_string(word.as_bytes()).unwrap();
        let base64 = json::quote(&BASE64_STANDARD.encode(word));
        for json in [format!("{word:?}"), format!("[{word:?}]"), format!("{{{word:?}:{word:?}}}"), bytes, base64] {
            assert!(is_placeholder(&Cell::of_json(&json)), "{json}");
        }
        for json in [format!("\"see {word}\""), "\"\"".into(), "[]".into(), "[95]".into()] {
            assert!(!is_placeholder(&Cell::of_json(&json)), "{json}");
        }
    }
}
