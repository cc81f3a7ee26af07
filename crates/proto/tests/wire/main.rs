//! Both wire formats, from the outside: round trips, and refusals that name their place.

mod json;
mod protobuf;

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use lockstep_model::{Table, TableId, TableSpec, Value};

fn spec(definition: &str) -> TableSpec {
    lockstep_proto::json::parse::<lockstep_proto::json::TableDefinition>(definition.as_bytes())
        .unwrap()
        .try_into()
        .unwrap()
}

fn every_type() -> Table {
    let spec = spec(
        r#"{"key": ["id"], "columns": [
            {"name": "id", "type": "int64"}, {"name": "b", "type": "bool"}, {"name": "f", "type": "float64"},
            {"name": "s", "type": "string"}, {"name": "raw", "type": "binary"}, {"name": "at", "type": "timestamp"},
            {"name": "tags", "type": "string_list"}, {"name": "meta", "type": "json"},
            {"name": "emb", "type": "vector", "dimensions": 2}],
        "indexes": [
            {"name": "s", "kind": "text", "column": "s", "analyzer": "english"},
            {"name": "emb", "kind": "vector", "column": "emb", "metric": "dot"},
            {"name": "p", "kind": "value", "column": "meta", "path": "p", "value_type": "string"}]}"#,
    );
    Table::create(TableId(1), "t", &spec, 1).unwrap()
}

/// The slow, obvious way to a batch.
fn batch(table: &Table, rows: &[Vec<Value>]) -> RecordBatch {
    let arrays = table.columns.iter().enumerate().map(|(index, column)| {
        Value::to_array(column.ty, &rows.iter().map(|row| row[index].clone()).collect::<Vec<_>>()).unwrap()
    });
    let schema = Schema::new(table.columns.iter().map(|column| column.field()).collect::<Vec<_>>());
    RecordBatch::try_new(Arc::new(schema), arrays.collect()).unwrap()
}
