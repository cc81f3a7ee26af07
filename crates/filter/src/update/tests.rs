//! What an update stores and refuses, by example.

use lockstep_model::rows::cell_bytes;
use lockstep_model::{Code, ColumnSpec, IndexKindSpec, IndexSpec, Metric, TableId, TableSpec, timestamp, vectors};

use super::*;
use crate::NOW;

fn time(text: &str) -> Value {
    Value::Timestamp(timestamp::parse(text).unwrap())
}

fn floats(numbers: &[f32]) -> Value {
    Value::List(numbers.iter().map(|&number| f64::from(number).into()).collect())
}

fn strings(texts: &[&str]) -> Value {
    Value::List(texts.iter().map(|&text| text.into()).collect())
}

fn json(text: &str) -> Value {
    Value::Json(text.into())
}

/// Each column, with its cell in the one row.
fn example() -> Vec<(&'static str, ColumnType, Value)> {
    vec![
        ("id", ColumnType::Int64, 7.into()),
        ("seq", ColumnType::Timestamp, time("2024-01-01T00:00:00Z")),
        ("n", ColumnType::Int64, 10.into()),
        ("none", ColumnType::Int64, Value::Null),
        ("x", ColumnType::Float64, 2.5.into()),
        ("s", ColumnType::String, "a\"b".into()),
        ("ok", ColumnType::Bool, true.into()),
        ("at", ColumnType::Timestamp, time("2024-05-31T12:00:00Z")),
        ("raw", ColumnType::Binary, Value::Binary(vec![0, 255])),
        ("tags", ColumnType::StringList, strings(&["a", "b"])),
        ("meta", ColumnType::Json, json(r#"{"f": 1.50, "i": 3, "s": "x", "l": ["p"], "v": [3, 4], "z": null}"#)),
        ("emb", ColumnType::Vector { dimensions: 2 }, floats(&[0.1, 1e6])),
        ("half", ColumnType::HalfVector { dimensions: 2 }, floats(&[0.5, 2.0])),
        ("wide", ColumnType::Vector { dimensions: 3 }, Value::Null),
    ]
}

fn table() -> Table {
    let columns = example().into_iter().map(|(name, ty, _)| ColumnSpec { name: name.into(), ty }).collect();
    let kind = IndexKindSpec::Vector { metric: Some(Metric::Cosine) };
    let indexes = vec![IndexSpec { name: "emb".into(), column: "emb".into(), path: None, kind }];
    let spec =
        TableSpec { columns, indexes, key: vec!["id".into()], sequence: Some("seq".into()), ..TableSpec::default() };
    let mut table = Table::create(TableId(1), "t", &spec, 1).unwrap();
    table.level = FeatureLevel::NEWEST;
    table
}

fn compile(column: &str, sql: &str) -> Result<Update> {
    let params = Params::from([
        (NOW.into(), time("2024-06-07T12:00:00Z")),
        ("zero".into(), 0.into()),
        ("words".into(), strings(&["y", "z"])),
        ("point".into(), vec![1.into(), 0.1.into()].into()),
        ("doc".into(), json(r#"{"k": 1.0}"#)),
        ("broken".into(), json("{")),
        ("long".into(), "x".repeat(5 << 20).into()),
    ]);
    Update::compile(&table(), &[(column.into(), sql.into())].into(), None, &params)
}

fn evaluate(update: &Update) -> Result<Value> {
    let array = |column: &Column| {
        let (_, ty, value) = example().into_iter().find(|(name, ..)| *name == column.name).unwrap();
        Value::to_array(ty, &[value]).ok()
    };
    let arrays = Vec::from_iter(update.columns().iter().map(array));
    let mut cells = update.start(&arrays, 1);
    let bytes = cells.push(0)?;
    let (array, ty) = (cells.finish()?.remove(0), update.targets().next().unwrap().ty);
    assert!(vectors::fits(&array, ty));
    assert_eq!(bytes, cell_bytes(&array, ty, 0));
    Ok(Value::of_cell(&array, ty, 0))
}

#[test]
fn every_type_is_set_from_constants_parameters_and_columns() {
    let cases = [
        ("n", "n - 1", 9.into()),
        ("n", "round(n * 0.94)", 9.into()),
        ("n", "meta.i", 3.into()),
        ("n", "none + 1", Value::Null),
        ("n", "none / 0", Value::Null),
        ("n", "nullif(n, 10)", Value::Null),
        ("n", "least(none, meta.z)", Value::Null),
        ("n", "coalesce(none, n, 1 / 0)", 10.into()),
        ("n", "1 + CASE WHEN $zero = 0 THEN 0 ELSE 1 / $zero END", 1.into()),
        ("n", "CASE s WHEN 'b' THEN 1 END", Value::Null),
        ("x", "n", 10.0.into()),
        ("s", "s || n", "a\"b10".into()),
        ("s", "s || none", Value::Null),
        ("ok", "n > 10", false.into()),
        ("at", "now() + interval '1 day'", time("2024-06-08T12:00:00Z")),
        ("at", "CASE WHEN ok THEN '2025-01-01' END", time("2025-01-01T00:00:00Z")),
        ("raw", "'AQI='", Value::Binary(vec![1, 2])),
        ("raw", "raw", Value::Binary(vec![0, 255])),
        ("tags", "$words", strings(&["y", "z"])),
        ("tags", "[]", strings(&[])),
        ("tags", "[tags[1], s]", strings(&["b", "a\"b"])),
        ("tags", "coalesce(tags, $words)", strings(&["a", "b"])),
        ("tags", "meta.l", strings(&["p"])),
        ("tags", "meta.l[*]", strings(&["p"])),
        ("meta", "$doc", json(r#"{"k": 1.0}"#)),
        ("meta", "$point", json("[1,0.1]")),
        ("meta", "'[{}, 1.0]'::json", json("[{}, 1.0]")),
        ("meta", "CAST('[' || n || ']' AS json)", json("[10]")),
        ("meta", "'null'::json", Value::Null),
        ("meta", "meta.f", json("1.50")),
        ("meta", "coalesce(meta.z, meta.missing, s)", json(r#""a\"b""#)),
        ("meta", "[at, raw, tags, none]", json(r#"["2024-05-31T12:00:00Z","AP8=",["a","b"],null]"#)),
        ("emb", "$point", floats(&[1.0, 0.1])),
        ("emb", "meta.v", floats(&[3.0, 4.0])),
        ("emb", "CASE WHEN ok THEN half ELSE emb END", floats(&[0.5, 2.0])),
        ("half", "$point", floats(&[1.0, 0.099_975_586])),
        ("wide", "[n, x, -1]", floats(&[10.0, 2.5, -1.0])),
    ];
    for (column, sql, expected) in cases {
        assert_eq!(compile(column, sql).and_then(|update| evaluate(&update)), Ok(expected), "{column} = {sql}");
    }
    for (column, _, value) in example().into_iter().skip(2) {
        assert_eq!(evaluate(&compile(column, column).unwrap()), Ok(value), "{column}");
        assert_eq!(evaluate(&compile(column, "NULL").unwrap()), Ok(Value::Null), "{column}");
    }
}

#[test]
fn what_can_never_fit_is_refused_before_any_row() {
    let cases = [
        ("id", "1", "key column \"id\" cannot be set"),
        ("m", "1", "unknown column \"m\""),
        ("n", "$missing", "value of \"n\", position 1: parameter \"missing\""),
        ("n", "s", "expected int64, found a string; use CAST"),
        ("n", "coalesce(n, 0.5)", "position 13: 0.5 is not a whole number"),
        ("n", "9223372036854775808", "overflows int64"),
        ("n", "_score", "there is no _score here"),
        ("s", "n", "expected string, found a number; use CAST"),
        ("at", "at - at", "found an interval"),
        ("at", "'soon'", "not an RFC 3339 timestamp"),
        ("tags", "$point", "a list of strings"),
        ("tags", "s", "found a string"),
        ("meta", "$broken", "not usable JSON"),
        ("meta", "n::json", "expected a string"),
        ("meta", "emb", "found a vector"),
        ("emb", "wide", "expected vector"),
        ("emb", "[1]", "expected 2 dimensions, found 1"),
        ("emb", "[0, 0]", "no direction for cosine"),
        ("emb", "[1e39, 0]", "not finite"),
        ("emb", "$doc", "found a JSON object"),
    ];
    for (column, sql, cause) in cases {
        let error = compile(column, sql).unwrap_err();
        assert!(error.code == Code::InvalidArgument && error.message.contains(cause), "{column} = {sql}: {error}");
    }
}

#[test]
fn a_row_without_a_fitting_value_is_refused_where_a_query_would_give_null() {
    let cases = [
        ("n", "n * 9223372036854775807", "overflow"),
        ("n", "coalesce(9223372036854775807 + 1, 0)", "overflow"),
        ("n", "1 + coalesce(n / $zero, 0)", "division by zero"),
        ("n", "1 % 0", "division by zero"),
        ("n", "CASE WHEN n / 0 > 1 THEN 1 ELSE 2 END", "division by zero"),
        ("n", "x", "2.5 is not a whole number"),
        ("n", "x * 1e30", "overflows int64"),
        ("n", "meta.s", "expected int64, found a string"),
        ("n", "meta.s + 1", "of a kind"),
        ("n", "greatest(meta.s, meta.i, none)", "of a kind"),
        ("n", "s::bigint", "CAST"),
        ("x", "x / 0.0", "division by zero"),
        ("x", "x * 1e308", "overflow"),
        ("x", "ln(n - 10)", "no result"),
        ("s", "$long || s || $long", "overflows"),
        ("at", "at + interval '9000 years'", "overflow"),
        ("meta", "s::json", "not usable JSON"),
        ("seq", "NULL", "a sequence cannot be NULL"),
        ("tags", "[s, meta.z]", "a list of strings"),
        ("tags", "[$long, s, $long]", "8 MiB"),
        ("emb", "[n - 10, 0]", "no direction for cosine"),
        ("half", "emb", "the range of f16"),
    ];
    for (column, sql, cause) in cases {
        let error = evaluate(&compile(column, sql).unwrap()).unwrap_err();
        assert!(error.message.starts_with(&format!("column {column:?}: ")) && error.message.contains(cause), "{error}");
    }
}

#[test]
fn the_deepest_formula_fits_the_stack_of_a_thread() {
    let nested = |depth| format!("{}tags{}", "coalesce(NULL, ".repeat(depth), ")".repeat(depth));
    assert_eq!(evaluate(&compile("tags", &nested(limits::FILTER_DEPTH - 2)).unwrap()), Ok(strings(&["a", "b"])));
    assert!(compile("tags", &nested(10_000)).unwrap_err().message.contains("64"));
}

#[test]
fn the_sequence_is_one_more_column_that_is_set() {
    let compile = |table: &Table, column: &str, sequence| {
        Update::compile(table, &[(column.into(), "NULL".into())].into(), Some(sequence), &Params::new())
    };
    let mut table = table();
    assert!(compile(&table, "n", 5).unwrap().targets().map(|column| &column.name).eq(["n", "seq"]));
    assert!(compile(&table, "seq", 5).unwrap_err().message.contains("leave it out"));
    assert!(compile(&table, "n", i64::MAX).unwrap_err().message.contains("outside the years"));
    table.level = FeatureLevel::FIRST;
    assert!(compile(&table, "n", 5).unwrap_err().message.contains("needs feature level 2"));
}
